"The package in other environments: built and installed away from the checkout, and on other versions of torch."

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from stand_ins import private_hub

from eara_nb import PromptModel, SimilarityModel, load_dataset, load_model
from eara_nb.engine import _training

ROOT = Path(__file__).parents[1]
SCRIPT = """
import json, eara_nb
from importlib.metadata import distributions
print(json.dumps({
    "file": eara_nb.__file__,
    "installed": [each.name for each in distributions()],
    "names": [name for name in eara_nb.__all__ if getattr(eara_nb, name)],
}))
"""


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "EARA_DATA")}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    "A folder with the working tree as a fresh repository, its wheel, and one environment for both installs."
    home = tmp_path_factory.mktemp("install")
    source = home / "source"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "The working tree"]):
        run(*git, *step, cwd=source)
    run(sys.executable, "-m", "build", "--outdir", home / "dist", cwd=source)  # by way of the source archive
    run(sys.executable, "-m", "venv", home / "venv", cwd=home)
    yield home
    shutil.rmtree(home / "venv")  # over a GB, and pytest keeps its last few folders


def install(home, what):
    pip = [home / "venv/bin/python", "-m", "pip"]
    run(*pip, "uninstall", "--yes", "eara_nb", cwd=home)
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", what, cwd=home)

    found = json.loads(run(home / "venv/bin/python", "-c", SCRIPT, cwd=home))
    package = Path(found["file"]).parent
    assert package.is_relative_to(home / "venv") and "SimilarityModel" in found["names"]
    assert not {"nbdev", "fastcore", "ipython", "pytest", "dask", "sentence-transformers"} & set(found["installed"])
    assert files_in(home / "source/eara_nb") <= files_in(package)


def files_in(folder):
    return {file.relative_to(folder) for file in folder.rglob("*.*") if "__pycache__" not in file.parts}


def demo(home, folder, **variables):
    "Run the demo with no word list compiled yet, use its model, and return the three scores that it printed."
    eara, variables = home / "venv/bin/eara", variables | {"EARA_CACHE": str(folder / "cache")}
    text = run(eara, "demo", "--out", "model", cwd=folder, **variables)
    assert "pearson" in text and "macro_f1" in text and "tachycardic (" in text
    (folder / "new.csv").write_text("sentence1,sentence2\nPt afebrile.,No fever.\n")
    assert 0 <= float(run(eara, "predict", "model", "new.csv", cwd=folder, **variables).rpartition(",")[2]) <= 5
    return [float(score) for score in re.findall(r"^ *(\d\.\d) \(.*metformin", text, re.MULTILINE)]


@pytest.mark.slow
def test_demo_from_a_git_url_on_toys(home, toys, tmp_path):
    install(home, f"git+{(home / 'source').as_uri()}")
    assert len(demo(home, tmp_path, **private_hub(tmp_path / "hub", toys))) == 3


@pytest.mark.slow
def test_demo_from_a_wheel_on_the_real_models(home, tmp_path):
    install(home, *home.glob("dist/*.whl"))
    reworded, related, unrelated = demo(home, tmp_path)
    assert reworded > max(related, unrelated)


@pytest.mark.slow
def test_the_papers_chapters_run_on_the_installed_package_alone(home, tmp_path):
    install(home, *home.glob("dist/*.whl"))
    notebooks = [
        shutil.copy(file, tmp_path / f"{file.parent.name}-{file.name}") for file in ROOT.glob("nbs/[12]_*/*.ipynb")
    ]
    script = shutil.copy(ROOT / "tests/notebook_cells.py", tmp_path)
    printed = run(home / "venv/bin/python", script, *notebooks, cwd=tmp_path, MPLBACKEND="agg")
    assert len(re.findall(r"^ran .*ipynb$", printed, re.MULTILINE)) == len(notebooks) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("mpnet", SimilarityModel(settings={"epochs": 1, "trial": False})),
        ("bert", SimilarityModel(recipe="paper", retrieval=False, settings={"epochs": 1, "folds": 2})),
        ("roberta", PromptModel(recipe="tuned", settings={"epochs": 1})),
    ],
    ids=["default", "paper", "prompt"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # toys spell words out, and cut long pairs short
def test_a_model_resumes_saves_loads_and_scores_fast(family, model, toys, tmp_path, monkeypatch):
    "The path that `make test-lowest` takes through the oldest torch."

    def step(*args, **kwargs):
        steps.append(1)
        if len(steps) == 2:
            raise KeyboardInterrupt
        return real_step(*args, **kwargs)

    pairs, steps, real_step = load_dataset("sample").head(20), [], torch.optim.AdamW.step
    expected = model.set_params(backbone=toys[family], verbose=False).fit(pairs).predict(pairs)
    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    monkeypatch.setattr(_training, "EVERY", 0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(pairs, checkpoints=tmp_path / "work")
    assert any(tmp_path.glob("work/*.safetensors"))
    model.fit(pairs, checkpoints=tmp_path / "work").save(tmp_path / "model")
    assert np.array_equal(load_model(tmp_path / "model").predict(pairs), expected)
    assert np.abs(load_model(tmp_path / "model", fast=True).predict(pairs) - expected).max() < 0.3
