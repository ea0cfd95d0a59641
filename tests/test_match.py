"Matching, against scoring every pair by `predict`."

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import InputError, load_model, match, read_corpus, read_pairs
from eara_nb.models import _search
from eara_nb.tools import _match
from eara_nb.tools._cli import main

STORED = Path(__file__).parent / "stored"
MODELS = {kind: load_model(STORED / f"model-1-{kind}") for kind in ("twin", "cross", "scores")}
WORDINGS = [
    "No fever.",
    "Pt is afebrile.",
    "Take aspirin 81 mg.",
    "Take aspirin 325 mg.",
    "She has pyrexia.",
    "=1+1 é😀",
]
rows = st.lists(st.tuples(st.sampled_from("AB"), st.sampled_from(WORDINGS)), min_size=1, max_size=8)


def table(rows):
    return pd.DataFrame([(f"n{i}", *row) for i, row in enumerate(rows)], columns=["id", "patient", "text"])


@pytest.mark.filterwarnings("ignore:.*not in the second collection")
@pytest.mark.parametrize("kind", MODELS)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(ours=rows, theirs=st.none() | rows, top=st.integers(1, 3))
def test_matches_are_the_best_of_all_pairs(kind, ours, theirs, top):
    model, ours, theirs = MODELS[kind], table(ours), theirs and table(theirs)
    found = match(model, ours, theirs, top=top, group="patient", whole=True).pairs
    assert found["id1"].is_monotonic_increasing
    for row in ours.itertuples():
        pool = (ours[ours["id"] != row.id] if theirs is None else theirs).query("patient == @row.patient")
        wordings, mine = pool.drop_duplicates("text").set_index("text"), found[found["id1"] == row.id]
        scores = model.predict([(row.text, other) for other in wordings.index]) if len(pool) else []
        assert np.allclose(mine["score"], sorted(scores, reverse=True)[:top], atol=1e-4)
        assert mine["id2"].tolist() == wordings.loc[mine["sentence2"], "id"].tolist()
        assert mine["copies"].tolist() == [(pool["text"] == text).sum() for text in mine["sentence2"]]


@settings(derandomize=True, deadline=None, max_examples=15)
@given(ours=rows, threshold=st.floats(0.5, 4))
def test_each_repeat_passes_the_threshold_against_its_clusters_head(ours, threshold):
    model, ours = MODELS["twin"], table(ours)
    found = match(model, ours, threshold=threshold, group="patient", whole=True)
    assert (found.pairs["score"] >= threshold).all()
    assert set(ours.loc[ours.duplicated(["patient", "text"], keep=False), "id"]) <= set(found.clusters["id"])
    for _, cluster in found.clusters.groupby("cluster"):
        head, *others = cluster["sentence"]
        assert (
            others and cluster["group"].nunique() == 1 and cluster["repeat"].tolist() == [False] + [True] * len(others)
        )
        assert all(text == head or model.predict([(head, text)])[0] >= threshold - 1e-4 for text in others)


def test_no_wording_is_encoded_twice_and_batches_change_nothing(monkeypatch):
    notes = table([(str(i % 3), text) for i, text in enumerate(list(read_corpus("sample"))[:60])])
    seen, encode = [], _search.encode
    monkeypatch.setattr(_search, "encode", lambda encoder, rows: seen.extend(rows) or encode(encoder, rows))
    whole = match(MODELS["twin"], notes, group="patient", candidates=8, whole=True).pairs
    assert len(seen) == len(set(seen)) < 75
    monkeypatch.setattr(_match._batches, "__defaults__", (25,))
    pd.testing.assert_frame_equal(
        match(MODELS["twin"], notes, group="patient", candidates=8, whole=True).pairs, whole, atol=1e-4
    )


def test_from_notes_to_a_file_that_trains(tmp_path, capsys):
    out, model = tmp_path / "to label.csv", str(STORED / "model-1-twin")
    (tmp_path / "notes.txt").write_text("\n\n".join(list(read_corpus("sample"))[:30]))
    assert main(["match", model, str(tmp_path / "notes.txt"), "--to-label", "10", "--out", str(out)]) == 0
    header, *pairs = csv.reader(out.open(encoding="utf-8"))
    assert len(pairs) == 10 and {pair[2] for pair in pairs} == {""}
    pd.DataFrame([[a, b, i % 5] for i, (a, b, _) in enumerate(pairs)], columns=header).to_csv(out, index=False)
    assert len(read_pairs(out)) == 10
    assert main(["match", model, "sample", "--out", str(out)]) == 1 and "already in use" in capsys.readouterr().err


def test_what_cannot_be_matched_is_refused():
    with pytest.raises(InputError, match="predicts classes"):
        match(load_model(STORED / "model-1-classes"), WORDINGS)
    with pytest.raises(InputError, match="top is 0"):
        match(MODELS["twin"], WORDINGS, top=0)
    with pytest.warns(UserWarning, match="were cut"):
        match(MODELS["twin"], ["No fever.", "pain " * 300])
