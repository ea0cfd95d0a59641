"The facts, the one spelling and `compare`, on the known cases and on random text."

import pickle
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_ins import standing_in

from eara_nb import InputError, SimilarityModel, compare, load_dataset, load_model
from eara_nb.data._files import bundled
from eara_nb.engine._backbones import load_backbone, locate
from eara_nb.meaning._compare import Comparer, Relation, by_rules
from eara_nb.models._frozen import FrozenNetwork
from eara_nb.models._recipe import MEDIUM_INFERENCE_MODEL
from eara_nb.words._concepts import default_concept_table
from eara_nb.words._facts import amounts_of, clashes, clashes_of, read_facts
from eara_nb.words._spelling import one_spelling, shorthand

CASES = pd.read_csv(Path(__file__).parent / "cases/meaning.csv")
DEV = pd.read_csv(bundled("sample/meaning-dev.csv"))
seeded = settings(derandomize=True, deadline=None, max_examples=120)
BITS = (
    "0 1 12 52 3.5 . , / - + x ½ mg L R % °F q h every times a day daily may Mar 2024 : pm no if then from to and half "
    "hundred point one first stage IV ( ) İ ſ ٣ Lasix left ? ; k per lb PT SOB \\ [x] afebrile nosebleed"
)
texts = st.one_of(st.lists(st.sampled_from(BITS.split()), max_size=10).map(" ".join), st.text(max_size=20))


def facts(text):
    return read_facts(one_spelling(text), default_concept_table())


def rows(table):
    return table[["sentence1", "sentence2", "label"]].itertuples(index=False)


@pytest.fixture(scope="module")
def hub(toys, tmp_path_factory):
    with standing_in(tmp_path_factory.mktemp("hub"), toys):
        yield


def test_no_known_rewording_has_a_clash():
    assert [(a, b) for a, b, label in rows(CASES) if label == "same" and clashes_of(facts(a), facts(b))] == []


def test_every_known_change_has_a_clash_but_one_that_needs_the_network():
    missed = [a for a, b, label in rows(CASES) if label == "changed" and not clashes_of(facts(a), facts(b))]
    assert missed == ["Allergic to penicillin."]


def test_the_rules_never_call_a_change_the_same():
    verdicts = [by_rules(a, b, 0.9) for a, b, label in rows(pd.concat([CASES, DEV])) if label == "changed"]
    decided = [each.relation for each in verdicts if isinstance(each, Relation)]
    assert set(decided) == {"changed"} and len(decided) > len(verdicts) / 2


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        ("Zestril 10 mg daily.", "Lisinopril 40 mg daily.", "dose of lisinopril: 10 mg, then 40 mg"),
        ("Lisinopril 10 mg daily.", "Lisinopril 10 mg BID.", "frequency of lisinopril: daily, then 2 times a day"),
        ("HR 72, RR 18.", "HR 18, RR 72.", "heart rate: 72, then 18; respiratory rate: 18, then 72"),
        ("L knee effusion.", "R knee effusion.", "side of knee: left, then right"),
        ("Takes aspirin.", "Takes aspirin and Plavix.", "drug: none, then clopidogrel"),
        ("Exam: -edema", "Exam: +edema", "edema: -, then +"),
        ("A 6-year-old.", "A 6-month-old.", "time: 6 years, then 6 months"),
        ("Has hemiplegia.", "Has monoplegia.", "term: hemiplegia, then monoplegia"),
        ("Ureteral stone.", "Urethral stone.", "term: ureteral, then urethral"),
    ],
)
def test_the_reason_names_what_changed(a, b, reason):
    assert by_rules(a, b, 0.9)[::2] == ("changed", reason)


@seeded
@given(texts, texts)
def test_clashes_are_symmetric_and_no_text_clashes_with_itself(a, b):
    assert clashes(facts(a), facts(b)) == clashes(facts(b), facts(a)) and not any(clashes(facts(a), facts(a)))


@seeded
@given(texts, texts, st.floats(-1, 1))
def test_the_rules_answer_any_pair(a, b, cosine):
    found = by_rules(a, b, cosine)
    assert not isinstance(found, Relation) or (0.5 <= found.probability <= 1 and found.reason)


@seeded
@given(st.integers(1, 10**7), st.integers(1, 10**7))
def test_doses_are_compared_exactly_in_any_unit(first, second):
    (ours,), (theirs,) = (amounts_of(one_spelling(text)) for text in (f"{first:,} mcg", f"{second / 1000:.3f}mg"))
    (same,) = amounts_of(one_spelling(f"{first / 1000:.3f} milligrams"))
    assert ours.value == Fraction(first, 1000) and ours == same and (ours == theirs) == (first == second)


@seeded
@given(
    st.lists(
        st.sampled_from(["1", "1.1", "11", "1.9", "2.2", "1/1", "1-1", "0.1"]), min_size=2, max_size=2, unique=True
    )
)
def test_any_other_value_is_a_change_by_rule(values):
    for form in "Creatinine is {} mg/dL.", "Pain {}", "Takes {} tablets of Lasix":
        assert by_rules(*map(form.format, values), 0.9)[:2] == ("changed", 0.98)


def test_no_spelling_is_listed_twice():
    lines = bundled("words/shorthand.tsv").read_text(encoding="utf-8").splitlines()[1:]
    assert sum(line.split("\t")[0].count("|") + 1 for line in lines) == len(shorthand())
    names = bundled("words/synonyms.tsv").read_text(encoding="utf-8").replace("\n", "|").strip("|").split("|")
    assert len(names) == len(set(names))


def test_the_network_gives_transformers_own_odds(hub):
    pairs, folder = (
        [("no fever today", "the patient has a cough"), ("rash", "a rash")],
        locate(MEDIUM_INFERENCE_MODEL)[0],
    )
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    with torch.no_grad():
        batch = transformers.AutoTokenizer.from_pretrained(folder)(pairs, padding=True, return_tensors="pt")
        entailed = theirs(**batch).logits.double().softmax(1)[:, 0]
    np.testing.assert_allclose(Comparer().follows(pairs), entailed.logit(), atol=1e-5)


def test_an_answer_keeps_its_row_and_ignores_the_other_rows(hub):
    table = CASES.iloc[::-5]
    found = compare(table)
    assert found.index.equals(table.index) and list(found) == ["relation", "probability", "reason"]
    alone = pd.concat([compare(table.iloc[[i]]) for i in (0, 5, 9)])
    pd.testing.assert_frame_equal(alone, found.iloc[[0, 5, 9]])
    assert compare([]).empty


def test_copies_load_no_network_and_a_pickle_holds_none(hub):
    comparer = Comparer()
    assert comparer([("No rash.", "No rash.")]) == [("same", 1.0, "word for word")]
    assert set(vars(comparer)) == {"backbone", "device"}
    comparer([("The wound is dry.", "The wound looks dry.")], [0.9])
    assert "_network" in vars(comparer) and set(vars(pickle.loads(pickle.dumps(comparer)))) == {"backbone", "device"}


def test_what_the_network_cannot_read_is_never_the_same(hub, monkeypatch):
    comparer, long = Comparer(), "the wound is dry and " * 90
    monkeypatch.setattr(FrozenNetwork, "logits", lambda self, rows: torch.tensor([[0.0, 9, 0]] * len(rows)))
    vocabulary = load_backbone(MEDIUM_INFERENCE_MODEL).vocabulary
    monkeypatch.setattr(vocabulary, "frame", replace(vocabulary.frame, unknown=vocabulary.split(["ไ"])[0].ids[-1]))
    pairs = [("it is dry", "it looks dry"), (long + "it is", long + "it was"), ("it ไข้ไข้ไข้", "is ไข้ไข้ไข้")]
    assert [each[::2] for each in comparer(pairs, [0.9] * 3)] == [
        ("same", "each follows from the other"),
        ("changed", "too long to compare"),
        ("changed", "unreadable to the model"),
    ]


def test_no_rule_settles_what_cannot_be_spelled(hub):
    pairs = [("♀ aged 40 with fever", "♂ aged 40 with fever"), ("ผู้ป่วยมีไข้", "เข่าบวม"), ("เข่าบวม", "เข่าบวม")]
    assert [each.relation for each in Comparer()(pairs, [1.0, 0.0, 1.0])] == ["changed", "changed", "same"]


def test_bad_input_is_refused(hub, toy):
    with pytest.raises(InputError, match=r"row 2.*over 2,000 characters"):
        compare([("a", "b"), ("secret " * 300, "b")])
    with pytest.raises(InputError, match="no head for entailment"):
        compare([("Take 1 mg.", "Take 2 mg.")], backbone=toy)
    with pytest.raises(InputError, match="backbone"):
        compare([("a", "b")], backbone=3)
    with pytest.raises(InputError, match=r"verbose is 0.*True or False"):
        compare([("a", "b")], verbose=0)


def test_a_sentence_against_itself_scores_the_top_and_our_paraphrases_do_not_clash(toy, tmp_path):
    model = SimilarityModel(backbone=toy, settings={"epochs": 0}, verbose=False).fit(load_dataset("sample").head(40))
    model.save(tmp_path / "model")
    pairs = [("Platelets 1,204.",) * 2, ("Zosyn", "piperacillin-tazobactam"), ("Platelets 1,204.", "Platelets 1,198.")]
    for each in model, load_model(tmp_path / "model"):
        same, brand, other = each.predict(pairs)
        assert same == brand == 5 > other
    model.set_params(settings={"epochs": 0, "explain": "all"}).fit(load_dataset("sample").head(40))
    why = model.explain("She has ataxia and anuria.", "She has ataxia.")
    assert any(" no " in f" {each.paraphrase} " for each in why.paraphrases[0]) and why.clashes == []


@pytest.mark.slow
def test_the_default_gets_every_known_case_right():
    assert compare(CASES)["relation"].tolist() == CASES["label"].tolist()
