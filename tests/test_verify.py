"From claims to verdicts, with a toy retriever and a judge whose answers are known."

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from eara_nb import InputError, PromptModel, load_dataset, verify
from eara_nb.data._corpora import read_collection
from eara_nb.engine._labels import usual_word
from eara_nb.engine._toys import toy_checkpoint
from eara_nb.meaning._verify import vectors_of, verdicts_of
from eara_nb.study._verification import measure, save_verification, verification_tables
from eara_nb.tools._cli import main

RESULTS = Path(__file__).parents[1] / "data/results"
NOTES = pd.DataFrame(
    [
        ("007", "01", "Fever is present. Cough is absent.", "Fever is present. Cough is present. Rash is absent."),
        ("008", "02", "Fever is absent. Rash is absent.", "Fever is present."),
    ],
    columns=["patient", "note_id", "note", "summary"],
)


class Literal(PromptModel):
    "Entails what the evidence says word for word, and contradicts its opposite."

    classes_ = np.array(["contradiction", "entailment", "neutral"])

    def predict_proba(self, pairs):
        return np.eye(3)[[1 if b in a else 0 if f"{b.split()[0]} is" in a else 2 for a, b in pairs]]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return toy_checkpoint(tmp_path_factory.mktemp("judge"), "bert", classes=tuple(Literal.classes_))


def test_each_summary_is_held_to_its_own_note(toy):
    found = verify(NOTES, NOTES, Literal(), group="patient", retriever=toy)
    assert found[["group", "id", "position", "verdict", "source"]].to_numpy().tolist() == [
        ["007", "01", 1, "entailment", "01"],
        ["007", "01", 2, "contradiction", "01"],
        ["007", "01", 3, "neutral", "01"],
        ["008", "02", 1, "contradiction", "02"],
    ]
    assert found["dissent"].isna().all()
    with pytest.warns(UserWarning, match="the corpus itself"):
        verify(*[NOTES.rename(columns={"summary": "letter"})] * 2, Literal(), retriever=toy)


def test_sources_that_disagree_are_both_named(toy):
    (row,) = verify(["Fever is present."], NOTES, Literal(), top=4, retriever=toy).itertuples()
    assert (row.verdict, row.source, row.dissent) == ("entailment", "01", "02")


SENTENCES = st.builds(
    "{} is {}.".format, st.sampled_from(["Fever", "Cough", "Rash"]), st.sampled_from(["present", "absent"])
)
TEXTS = st.lists(SENTENCES, min_size=1, max_size=3).map(" ".join)


@pytest.mark.filterwarnings("ignore:The claims are the corpus")
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(TEXTS, min_size=2, max_size=3), st.lists(TEXTS, min_size=1, max_size=4), st.integers(1, 5))
def test_evidence_stands_where_it_is_said_to_and_ignores_other_claims(toy, claims, notes, top):
    found = verify(claims, notes, Literal(), top=top, retriever=toy)
    assert " ".join(found["claim"]) == " ".join(claims)
    for row in found.itertuples():
        sentences = notes[row.source - 1].replace(". ", ".|").split("|")
        quoted = [sentences[int(position) - 1] for position in row.source_positions.split()]
        assert row.evidence == " ".join(quoted) and len(set(quoted)) == len(quoted) <= top
    alone = verify(claims[:1], notes, Literal(), top=top, retriever=toy)
    assert alone.to_csv() == found.head(len(alone)).to_csv()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1, max_size=4))
def test_the_best_passage_decides_and_the_next_that_differs_dissents(claims):
    rows = [(number, place) for number, answers in enumerate(claims) for place in range(len(answers))]
    passages = pd.DataFrame(rows, columns=["claim", "source"]).set_index("claim")
    decided = verdicts_of(passages, np.eye(3)[np.concatenate(claims)], {0: "No", 1: "Yes", 2: "maybe"})
    for answers, row in zip(claims, decided.itertuples(), strict=True):
        assert (row.source, row.verdict) == (0, answers[0])
        against = [i for i, answer in enumerate(answers) if answer not in (2, answers[0])]
        assert row.dissent == against[0] if against else pd.isna(row.dissent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top": 0}, "^top is 0"),
        ({"top": True}, "^top is"),
        ({"whole": "no"}, "^whole is"),
        ({"model": "zero-shot"}, "^model is"),
        ({"claim_column": "text"}, "Cannot read the claims.*no column 'text'"),
        ({"claims": pd.DataFrame({"a": ["Secret."], "b": ["Secret."]})}, "`claim_column`"),
        ({"claims": "Secret fever is present."}, "Cannot read the claims.*go in a list"),
        ({"claims": []}, "Cannot read the claims.*no sentences"),
        ({"corpus": NOTES.head(1), "group": "patient"}, "id or row 02"),
    ],
)
def test_mistakes_are_refused_before_any_model_is_opened(change, message):
    with pytest.raises(InputError, match=message) as refusal:
        verify(**{"claims": NOTES, "corpus": NOTES, "model": Literal(), "retriever": "./absent"} | change)
    assert "Secret" not in str(refusal.value)


def test_doubtful_claims_are_named_by_their_rows_in_the_answer(toy, judge):
    claims = ["Fever is present.", "Fever " * 300, "ไม่มีไข้"]
    with pytest.warns(UserWarning, match=r"too long or unreadable \(row 2, 3 of the answer"):
        found = verify(claims, NOTES, PromptModel(backbone=judge, paraphrases=False), whole=True, retriever=toy)
    assert found["verdict"].isna().tolist() == found["probability"].isna().tolist() == [False, True, True]
    assert found["dissent"][1:].isna().all()


def run(capsys, *args):
    assert main(list(map(str, args))) == 0
    return capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_command_gives_a_trained_models_own_classes(capsys, toy, tmp_path):
    pairs = load_dataset("sample-nli").head(12)
    names = {"entailment": "Supports", "contradiction": "Refutes", "neutral": "NEI"}
    model = PromptModel(backbone=toy, recipe="tuned", paraphrases=False, settings={"epochs": 0}, verbose=False)
    model.fit(pairs.assign(label=pairs["label"].map(names))).save(tmp_path / "model")
    NOTES.to_csv(file := tmp_path / "visits.csv", index=False)
    flags = ["--model", tmp_path / "model", "--retriever", toy, "--group", "patient", "--whole"]
    rows = pd.read_csv(io.StringIO(run(capsys, "verify", file, file, *flags)), dtype=str)
    assert (
        rows[["group", "claim", "evidence"]].to_numpy().tolist()
        == NOTES[["patient", "summary", "note"]].to_numpy().tolist()
    )
    assert rows["verdict"].tolist() == model.predict(list(zip(NOTES["note"], NOTES["summary"], strict=True))).tolist()
    assert main(["verify", str(file), "sample", "--out", str(file), "--overwrite"]) == 1
    assert "also an input" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_zero_shot_is_a_model_to_the_commands(capsys, judge, tmp_path):
    pairs, model = load_dataset("sample-nli").head(6), PromptModel(backbone=judge)
    names = {"entailment": "SUPPORT", "contradiction": "REFUTE", "neutral": "NOTENOUGHINFO"}
    pairs.assign(label=pairs["label"].map(names)).to_csv(file := tmp_path / "pairs.csv", index=False)
    rows = pd.read_csv(io.StringIO(run(capsys, "predict", "zero-shot", file, "--backbone", judge)))
    assert np.allclose(rows[[f"probability_{name}" for name in model.classes_]], model.predict_proba(pairs), atol=1e-5)
    page = tmp_path / "report.html"
    report = json.loads(run(capsys, "evaluate", "zero-shot", file, "--backbone", judge, "--json", "--report", page))
    assert report["accuracy"] == pytest.approx((rows["prediction"] == pairs["label"]).mean())
    assert sum(each["n"] for each in report["by_class"].values()) == 6 and "Precision" in page.read_text("utf-8")
    assert "neutral" in run(capsys, "explain", "zero-shot", "No fever.", "Fever.", "--backbone", judge)


def test_the_benchmark_on_a_set_worked_by_hand(toy, tmp_path):
    corpus = read_collection(
        pd.DataFrame({"id": [*"ab"], "text": ["Fever is present. Pain is absent.", "Rash is absent."]})
    )
    rows = [
        ("Fever is present.", "Fever is present.", "SUPPORT", "a", "0 1"),
        ("Pain is absent.", "Fever is present.", "NOTENOUGHINFO", "a", "1"),
        ("Rash is absent.", "Rash is present.", "REFUTE", "b", "0"),
    ]
    pairs = pd.DataFrame(rows, columns=["sentence1", "sentence2", "label", "group", "places"]).assign(id=[*"123"])
    record = measure(pairs, corpus, vectors_of([*pairs["sentence2"], *corpus["sentence"]], toy), Literal())
    save_verification(tmp_path, record)
    recall, f1 = verification_tables(tmp_path)
    assert recall.loc["verify", "recall at 1"] == "0.750 [0.500, 1.000]" and "Fever" not in str(record)
    assert f1["macro-F1"].str[:5].tolist()[:3] == ["1.000", "0.556", "1.000"]  # as published: (2/3 + 0 + 1) / 3


def test_the_stored_figures_follow_from_the_stored_rows(open_data):
    record, pairs = json.loads((RESULTS / "verification.json").read_text()), load_dataset("check-covid", "test")
    verdicts, found = (pd.DataFrame(record[part]).set_index("id") for part in ("verdicts", "found"))
    for name, answers in verdicts.loc[pairs["id"]].items():
        expected = f1_score(pairs["label"].map(usual_word), answers.map(usual_word), average="macro")
        assert record["macro_f1"][name]["value"] == pytest.approx(expected)
    for name, lists in found.items():
        shares = [
            np.mean([f"{row.group}:{int(i) + 1}" in lists[row.id].split()[:3] for i in set(row.places.split())])
            for row in pairs[pairs["label"] != "NOTENOUGHINFO"].itertuples()
        ]
        assert record["recall"][name]["3"]["value"] == pytest.approx(np.mean(shares))
