"The known cases, with the real networks. They stand apart from the tests that put toys in the hub's place."

import re
from pathlib import Path

import pandas as pd
import pytest
from test_compare import CASES, CHANGES, UNTEACHABLE, WARD

from eara_nb import compare, verify

pytestmark = pytest.mark.slow


def test_the_default_gets_every_known_case_right():
    known = pd.concat([CASES, CHANGES], ignore_index=True)
    assert known[compare(known)["relation"] != known["label"]].empty


def test_the_default_learns_the_wards_idea_of_a_change(capsys):
    found = compare([("Chloride 101.", "Chloride 103."), ("Cl 101.", "Cl 80."), *UNTEACHABLE], examples=WARD)
    assert (found["relation"] == "same").tolist() == [True] + [False] * (1 + len(UNTEACHABLE))
    caught, passed = re.search(r"catches (\d+) of 20 changed and passes (\d+)", capsys.readouterr().err).groups()
    assert int(caught) >= 18 and int(passed) >= 17


@pytest.mark.filterwarnings("ignore:.*bare heading")
def test_the_default_gets_nine_in_ten_of_the_known_cases():
    cases = pd.read_csv(Path(__file__).parent / "cases/claims.csv").assign(patient=lambda table: table.index)
    found = verify(cases, cases, group="patient", column="sentence1", claim_column="sentence2")
    said = found.groupby("group", sort=False)["verdict"].last().to_numpy()
    is_right = (said == cases["label"]) | ((cases["label"] == "not entailment") & (said != "entailment"))
    assert is_right.mean() >= 0.9, cases["sentence2"][~is_right].tolist()
