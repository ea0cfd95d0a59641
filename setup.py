"""Build the package from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(delimiters=["="])
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
dask = settings["dask_requirements"].split()

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"],
    license=settings["license"],
    python_requires=f">={settings['min_python']}",
    # The samples, word lists, weights and page templates stand once, in data/, and are installed as eara_nb/bundled.
    packages=[*find_packages(include=["eara_nb", "eara_nb.*"]), "eara_nb.bundled"],
    package_dir={"eara_nb.bundled": "data"},
    package_data={"eara_nb": ["py.typed"], "eara_nb.bundled": ["sample/*", "words/*", "weights/*", "pages/*"]},
    install_requires=settings["requirements"].split(),
    extras_require={"dask": dask, "dev": [*settings["dev_requirements"].split(), *dask]},
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
