"The built package, away from the checkout."

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import json, eara_nb
print(json.dumps([eara_nb.__file__, len(eara_nb.load_dataset("sample-nli")), eara_nb.add_paraphrases("afebrile"),
                  eara_nb.tag("left knee")[-1].type]))
"""


@pytest.mark.slow
def test_installed_package_carries_its_samples_and_word_lists(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(Path(__file__).parents[1], source, ignore=shutil.ignore_patterns(".*", "nbs", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    shutil.rmtree(source)
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, check=True)
    file, rows, explained, kind = json.loads(done.stdout)
    assert Path(file).is_relative_to(site) and (site / "eara_nb/py.typed").exists()
    assert (rows, kind) == (300, "anatomy") and explained.startswith("afebrile (")
