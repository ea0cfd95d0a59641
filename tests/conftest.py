import gc
import os
from pathlib import Path

import pytest

# torch, transformers and the word lists are millions of objects that never die. Walking them took a tenth of the time.
gc.set_threshold(50_000, 20, 50)


@pytest.fixture(scope="session")
def open_data():
    "The folder of open data sets. They are not ours to ship, so tests that need them skip without it."
    folder = os.environ.get("EARA_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the open data sets: set EARA_DATA to their folder")
    return Path(folder)


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    "A toy checkpoint of each family."
    from eara_nb.engine._backbones import FAMILIES  # here, so that xdist's controller does not import torch
    from eara_nb.engine._toys import toy_checkpoint

    folder = tmp_path_factory.mktemp("toys")
    return {family: toy_checkpoint(folder / family, family) for family in FAMILIES}


@pytest.fixture(scope="session")
def toy(toys):
    return toys["bert"]


@pytest.fixture
def no_training(monkeypatch):
    "Fail the test if a training step is taken or a corpus is embedded."

    def forbidden(*args, **kwargs):
        pytest.fail("work began before the input was refused")

    for name in ("_jobs.train", "_neighbours.build_index"):
        monkeypatch.setattr(f"eara_nb.engine.{name}", forbidden)
