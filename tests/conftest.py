import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def open_data():
    "The folder of open data sets. They are not ours to ship, so tests that need them skip without it."
    folder = os.environ.get("EARA_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the open data sets: set EARA_DATA to their folder")
    return Path(folder)
