"""The Colab notebook's own branches, against an imitation of `google.colab`. nbdev_test runs the others."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import matplotlib.pyplot as plt
import pytest
import torch
from notebook_cells import code_cells
from stand_ins import standing_in

from eara_nb import load_dataset, load_model
from eara_nb.models import _frozen

(NOTEBOOK,) = Path(__file__).parents[1].glob("nbs/*/*_colab.ipynb")
SETTINGS, *CELLS = code_cells(NOTEBOOK)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # toys spell words out, and cut long pairs short


def run_all(until=None, **settings):
    "Run the notebook from the top, as far as the cell that holds `until`."
    namespace = {}
    exec(SETTINGS, namespace)
    namespace |= settings
    for cell in CELLS:
        exec(cell, namespace)
        if until and until in cell:
            break
    plt.close("all")
    return namespace


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    "Imitate Colab. Each request for files takes the next `{name: bytes}` from this list."

    def upload():
        chosen = waiting.pop(0)
        for name, content in chosen.items():
            Path(name).write_bytes(content)
        return chosen

    def mount(path):
        Path(path, "MyDrive").mkdir(parents=True, exist_ok=True)

    waiting = []
    colab = SimpleNamespace(files=SimpleNamespace(upload=upload), drive=SimpleNamespace(mount=mount))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return waiting


@pytest.fixture
def pip(monkeypatch):
    "Make the package seem absent, and stand in for the pip that would install it."
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "eara_nb" else find(name, *rest)
    )
    monkeypatch.setattr(subprocess, "run", run := Mock(return_value=SimpleNamespace(returncode=0)))
    return run


def test_it_installs_an_upload_or_an_address_and_keeps_torch(uploads, pip):
    uploads.append({"eara_nb.zip": b"the package"})
    run_all(until='"pip"', REPOSITORY="")
    run_all(until='"pip"', REPOSITORY="file:///clone")
    (*_, file, pin), (*_, address, _) = (call.args[0] for call in pip.call_args_list)
    assert (file.read_bytes(), address) == (b"the package", "git+file:///clone")
    assert pin.split("+")[0] == f"torch=={torch.__version__}".split("+")[0]


def test_a_cancelled_upload_or_a_failed_install_stops_it(uploads, pip):
    uploads.append({})
    with pytest.raises(ValueError, match="One file is needed"):
        run_all(REPOSITORY="")
    pip.return_value = SimpleNamespace(returncode=1, stderr="ResolutionImpossible")
    with pytest.raises(RuntimeError, match="ResolutionImpossible"):
        run_all(REPOSITORY="file:///clone")


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["sample", "sample-nli"])
def test_run_all_goes_on_after_a_disconnection(sample, uploads, toys, tmp_path, monkeypatch):
    def step(*args, **kwargs):
        steps.append(1)
        if len(steps) == 3:  # within the first fold, after which the trial may end the fit
            raise ConnectionError
        return real_step(*args, **kwargs)

    # A frozen network takes no step. Its fit is six heads, which are made again; the folds are not.
    owner, name, repeated = (torch.optim.AdamW, "step", 0) if sample == "sample" else (_frozen, "fit_head", 6)
    steps, real_step = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, step)
    pairs = load_dataset(sample, "train").head(20)
    sheet = pairs[["label", "sentence1", "sentence2"]].set_axis(["Grade", "Was", "Is"], axis=1)
    uploads.append({"ward.csv": sheet.to_csv(index=False).encode()})  # once: a second request would fail
    settings, saved = {"COLUMNS": "Was,Is,Grade"}, tmp_path / "drive/MyDrive/eara/first-model/model"

    with standing_in(tmp_path / "hub", toys):
        with pytest.raises(ConnectionError):
            run_all(**settings)
        assert not saved.exists()
        first = run_all(**settings)
        assert load_model(saved).predict(pairs).tolist() == first["model"].predict(pairs).tolist()

        taken, again = len(steps), run_all(**settings)
        assert len(steps) == taken + repeated and again["result"].record == first["result"].record

        (saved.parent / "checkpoints").rename(tmp_path / "deleted")
        sheet.assign(Grade=sheet["Grade"].to_numpy()[::-1]).to_csv(saved.parent / "pairs/ward.csv", index=False)
        with pytest.raises(RuntimeError, match="from another run"):
            run_all(**settings)
