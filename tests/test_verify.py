"From claims to verdicts, with a toy retriever and a judge whose answers are known."

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

from eara_nb import InputError, PromptModel, load_dataset, verify
from eara_nb.data._corpora import read_collection
from eara_nb.engine._labels import usual_word
from eara_nb.engine._toys import toy_checkpoint
from eara_nb.meaning._evidence import Search, sought, statements_of, vectors_of
from eara_nb.meaning._verify import Auditor
from eara_nb.study._summary_sets import infolossqa, tn_eval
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

    def __sklearn_is_fitted__(self):
        return True

    def predict_proba(self, pairs):
        return np.eye(3)[[1 if b in a else 0 if f"{b.split()[0]} is" in a else 2 for a, b in pairs]]


class Credulous(PromptModel):
    "An untrained network that is as sure as the default ever gets that every claim follows."

    classes_ = Literal.classes_

    def predict_proba(self, pairs):
        return np.tile([0.04, 0.92, 0.04], (len(pairs), 1))


class Contrary(Credulous):
    def predict_proba(self, pairs):
        return np.tile([0.96, 0.02, 0.02], (len(pairs), 1))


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


SLIPS = [
    ("He takes digoxin 125 mcg daily.", "He takes digoxin 125 mg daily.", "125 mcg"),
    ("The left hip is sore.", "The right hip is sore.", "left"),
    ("His lodger has tuberculosis.", "The patient has tuberculosis.", "lodger"),
    ("Family history:\nColon cancer", "She has colon cancer.", "Family history"),
    ("Allergies:\n- Codeine", "He takes codeine.", "Allergies"),
    ("Pertinent negatives: fever, night sweats.", "She has night sweats.", "denied"),
    ("Metformin was begun. It was stopped in June.", "She takes metformin.", "stopped"),
    ("We changed from ramipril to losartan.", "He takes ramipril.", "changed from"),
    ("Plan: colonoscopy.", "She had a colonoscopy.", "Plan"),
    ("The fall caused the bleed.", "The bleed caused the fall.", "caused"),
    ("Doctor: Which knee is sore?\nPatient: The left knee.", "The right knee is sore.", "left"),
    ("Doctor: Any chest pain?\nPatient: No.", "He has chest pain.", "No"),
]


@pytest.mark.filterwarnings("ignore:.*bare heading")
def test_no_network_can_pass_a_slip_of_fact_and_the_reason_names_it(toy):
    table = pd.DataFrame(SLIPS, columns=["note", "summary", "word"]).assign(patient=range(len(SLIPS)))
    found = verify(table, table, Credulous(), group="patient", retriever=toy)
    assert found["claim"][found["verdict"] == "entailment"].tolist() == []
    assert [word for word, reason in zip(table["word"], found["reason"], strict=True) if word not in reason] == []
    with pytest.warns(UserWarning, match="the corpus itself"):
        copies = verify(*[table[:-2]] * 2, Credulous(), group="patient", claim_column="note", retriever=toy)
    assert copies["claim"][copies["verdict"] != "entailment"].tolist() == []


def test_a_contradiction_needs_the_same_subject(toy):
    claims = ["He takes metformin 5 mg daily.", "He does not take warfarin."]
    found = verify(claims, ["He takes warfarin 5 mg daily."], Contrary(), retriever=toy)
    assert found["verdict"].tolist() == ["neutral", "contradiction"] and "metformin" in found["reason"][0]


@pytest.mark.filterwarnings("ignore:.*bare heading")
def test_a_question_stays_with_its_answer_and_a_heading_is_no_claim(toy):
    chatter = "".join(f"Doctor: Tell me about day {n} of the trip.\nPatient: We saw sight {n}.\n" for n in range(30))
    source = f"{chatter}Doctor: Any pain in the calf?\nPatient: No.\n{chatter}"
    (row,) = verify(["Review of systems:\n- No pain in the calf"], [source], Credulous(), retriever=toy).itertuples()
    assert "Any pain in the calf? Patient: No." in row.evidence and row.section == "Review of systems"


def test_the_command_lists_omissions_and_writes_a_page_of_text(capsys, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("eara_nb.PromptModel", Contrary)
    (tmp_path / "claims.txt").write_text("Hb is 7 < 9 & falling.")
    (tmp_path / "note.txt").write_text("Penicillin gave him anaphylaxis.")
    files, page = [tmp_path / "claims.txt", tmp_path / "note.txt"], tmp_path / "audit.html"
    rows = pd.read_csv(io.StringIO(run(capsys, "verify", *files, "--retriever", toy, "--omissions", "--report", page)))
    assert rows["verdict"].tolist() == ["neutral", "omitted"] and "anaphylaxis" in rows["reason"][1]
    assert "&lt;" in (html := page.read_text("utf-8")) and "7 < 9" not in html and "<b>1</b> left out" in html


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top": 0}, "^top is 0"),
        ({"top": True}, "^top is"),
        ({"whole": "no"}, "^whole is"),
        ({"omissions": True}, "Omissions are found with an untrained model"),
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
    claims = ["Fever is present.", "Fever " * 600, "ไม่มีไข้"]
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
    known = statements_of(corpus)
    record = measure(pairs, Search(known, vectors_of([*pairs["sentence2"], *sought(known)], toy)), Auditor(Literal()))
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


def test_the_stored_figures_on_summaries_follow_from_the_stored_rows(open_data):
    record = json.loads((RESULTS / "summaries.json").read_text())
    notes, abstracts = tn_eval().query("label != 'disputed'"), infolossqa()
    for table, head, lost, name in [
        (notes, "supported in speech", "unsupported", "TN-Eval sentences, AUC"),
        (abstracts, "kept", "omission", "InfoLossQA omissions against all others, AUC"),
    ]:
        rows = table.query("split == 'test'")
        expected = roc_auc_score(rows["label"] != lost, rows["id"].map(record["probabilities"][head]))
        assert record["figures"][name]["verify"]["value"] == pytest.approx(expected, abs=1e-3)
