"Matching, against scoring every pair by `predict`."

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import InputError, load_model, match, read_corpus, read_pairs
from eara_nb.data._pairs import as_pairs, pairs_hash, where
from eara_nb.meaning import _match, _search
from eara_nb.tools._cli import main

STORED = Path(__file__).parent / "stored"
MODELS = {kind: load_model(STORED / f"model-1-{kind}") for kind in ("twin", "cross", "scores")}
WORDINGS = [
    "No fever.",
    "Pt is afebrile.",
    "Take aspirin 81 mg.",
    "Take aspirin 325 mg.",
    "She has pyrexia.",
    "=1+1 is two, é😀",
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


def test_a_forms_lines_cost_no_more_than_their_number_and_stay_one_cluster(monkeypatch):
    scored, score = [], _search.Scorer.score
    monkeypatch.setattr(_search.Scorer, "score", lambda self, pairs: scored.extend(pairs) or score(self, pairs))
    lines, model = [f"The pulse is {n} today." for n in range(400)], MODELS["twin"]
    low = model.about_["labels"]["scale"][0] + 1e-6
    with pytest.warns(UserWarning, match="400 sentences have very many matches"):
        found = match(model, lines, threshold=low, whole=True, candidates=2)
    assert len(scored) < 40 * len(lines) and found.clusters["cluster"].tolist() == [1] * len(lines)
    assert found.pairs["incomplete"].all() and found.clusters["incomplete"].all()
    in_full = match(model, lines[:60], threshold=low, whole=True, candidates=2).pairs
    assert len(in_full) == 60 * 59 and not in_full["incomplete"].any()


def test_a_damaged_network_proposes_no_pairs():
    model = load_model(STORED / "model-1-twin")
    model.networks_[0].encoder.norm.bias.data.fill_(np.nan)
    with pytest.raises(InputError, match="not finite"):
        match(model, WORDINGS, top=1, candidates=2, whole=True)


def unordered(pairs):
    return {frozenset(pair) for pair in pairs[["sentence1", "sentence2"]].to_numpy()}


def test_two_rounds_from_notes_to_a_model(tmp_path, monkeypatch, capsys, toy):
    monkeypatch.chdir(tmp_path)
    sentences = [*list(read_corpus("sample"))[:29], "=2 cm, as before."]
    notes = [f"PHYSICAL EXAM{'INATION' * (i % 2)}\n\n" + "\n\n".join(sentences[i::6]) for i in range(6)]
    table([("AB"[i % 2], note) for i, note in enumerate(notes)]).to_csv("notes.csv", index=False)
    train = ["--backbone", str(toy), "--set", "epochs=0", "--quiet", "--out"]

    assert main(["match", "untrained", "notes.csv", "--backbone", str(toy), "--to-label", "15", "--out", "1.csv"]) == 0
    assert main(["train", "1.csv", *train, "first"]) == 1 and "no label filled in" in capsys.readouterr().err
    first = pd.read_csv("1.csv").assign(label=[0, 1, None, 2, 3, 4, 0, 1, 2, 3, *[None] * 5])
    first.to_csv("1.csv", index=False, sep=";", decimal=",")
    assert main(["train", "1.csv", *train, "first"]) == 0
    said = capsys.readouterr()
    assert "Trained on 9 pairs" in said.out and "6 of 15 rows have no label" in said.err

    again = ["match", "first", "notes.csv", "--to-label", "12", "--labelled", "1.csv", "--overwrite", "--out"]
    assert main([*again, "1.csv"]) == 1 and "also an input" in capsys.readouterr().err
    assert main([*again, "2.xlsx"]) == 0
    book = openpyxl.load_workbook("2.xlsx")
    assert book.active.column_dimensions["A"].width == 50 and book.active["A2"].alignment.wrap_text
    for row in (2, 3, 5, 13):
        book.active.cell(row, 3, 5)
    book.save("2.xlsx")
    second = pd.read_excel("2.xlsx")
    assert len(second) == 12 and not unordered(first) & unordered(second)
    assert set(second["rubric"]) == set(first["rubric"])  # though the first model's labels stop at 4
    assert set().union(*unordered(second)) <= set(sentences)

    assert main(["train", "1.csv", "2.xlsx", *train, "second"]) == 0
    assert "8 of 12 rows have no label" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="have no label"):
        both = read_pairs(["1.csv", "2.xlsx"])
    assert both["label"].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 5, 5, 5, 5]
    assert load_model("second").about_["data"] == {"rows": 13, "sha256": pairs_hash(both)}
    assert [where(both, 2), where(both, 12)] == ["1.csv, line 5", "2.xlsx, row 13"]


@pytest.mark.filterwarnings("ignore:Only", "ignore:.*not in the second collection")
@settings(derandomize=True, deadline=None, max_examples=10)
@given(ours=rows, theirs=st.none() | rows)
def test_rounds_offer_each_pair_once_from_one_patient(ours, theirs):
    ours, theirs = table(ours), theirs and table(theirs)
    found, sheets = match(MODELS["twin"], ours, theirs, group="patient", whole=True), []
    while len(sheet := found.to_label(3, labelled=sheets)):
        sheets.append(sheet.rename(columns={"sentence1": "sentence2", "sentence2": "sentence1"}))
        for side, notes in (("1", ours), ("2", ours if theirs is None else theirs)):
            places = {f"{note.patient}, note {note.id}, sentence 1": note.text for note in notes.itertuples()}
            assert sheet["source" + side].map(places).tolist() == sheet["sentence" + side].tolist()
        assert (sheet["source1"].str[0] == sheet["source2"].str[0]).all()
    every = ours.merge(ours if theirs is None else theirs, on="patient").query("text_x != text_y")
    expected = set(map(frozenset, zip(every["text_x"], every["text_y"], strict=True)))
    assert set().union(*map(unordered, sheets)) == expected and sum(map(len, sheets)) == len(expected)


def test_sheets_in_memory_and_files_that_do_not_join(tmp_path):
    sheet = match(MODELS["twin"], WORDINGS, whole=True).to_label(3)
    assert "ran from 0 to 4.5" in sheet["rubric"][0]
    sheet.loc[1, "label"] = 4
    for _ in range(2):  # each time, not only the first
        with pytest.warns(UserWarning, match="2 of 3 rows"):
            assert unordered(as_pairs(sheet, labelled=True)) == unordered(sheet[1:2])
    assert len(as_pairs(sheet, labelled=False)) == len(as_pairs(sheet, [1, 2, 3], labelled=True)) == 3

    for name, text in {
        "a": "label\nx,y,1\nz,y,2",
        "b": "score\ny,x,3",
        "c": "label\nu,v,same",
        "d": "id\nu,v,7",
    }.items():
        (tmp_path / f"{name}.csv").write_text(f"sentence1,sentence2,{text}\n")
    with pytest.warns(UserWarning, match="1 pair.* in more than one"):
        assert read_pairs([tmp_path / "a.csv", tmp_path / "b.csv"])["label"].tolist() == [1, 2, 3]
    for name, cause in [
        ("c", "c.csv, line 2: the label is not a number"),
        ("d", "d.csv has no labels"),
        ("e", "e.csv"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_pairs([tmp_path / "a.csv", tmp_path / f"{name}.csv"])
    with pytest.raises(InputError, match="row 1 is a string"):
        read_pairs(WORDINGS[:2])


def test_what_cannot_be_matched_is_refused():
    with pytest.raises(InputError, match="predicts classes"):
        match(load_model(STORED / "model-1-classes"), WORDINGS)
    with pytest.raises(InputError, match="top is 0"):
        match(MODELS["twin"], WORDINGS, top=0)
