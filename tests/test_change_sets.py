"The loaders of the open sets of changes, against a second reading of each."

import pandas as pd
import pytest

from eara_nb.study._change_sets import preprints, trial_outcomes


@pytest.mark.parametrize(
    ("name", "load", "least"), [("trial-outcomes", trial_outcomes, 1), ("preprints", preprints, 0.95)]
)
def test_a_loader_agrees_with_a_second_reading(open_data, name, load, least):
    ours, theirs = (
        {(" ".join(a.split()), " ".join(b.split()), label) for a, b, label in table.iloc[:, :3].to_numpy()}
        for table in (load(), pd.read_csv(open_data / name / "read.csv"))
    )
    assert len(ours & theirs) >= least * max(len(ours), len(theirs))  # the readings split a few sentences differently
