"The findings, the head, its teaching and `compare`, on the known cases and on random text."

import pickle
import shutil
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

from eara_nb import InputError, SimilarityModel, compare, load_dataset, load_model, track_changes
from eara_nb.data._files import bundled
from eara_nb.engine._backbones import load_backbone, locate
from eara_nb.meaning._compare import Comparer, changed_or_unrelated, network_signals, rule_signals
from eara_nb.meaning._head import LOCKED, PASS_MARK, Head, read_examples, shipped_head, teach
from eara_nb.models._frozen import FrozenNetwork
from eara_nb.models._recipe import MEDIUM_INFERENCE_MODEL
from eara_nb.tools._cli import main
from eara_nb.words._concepts import default_concept_table
from eara_nb.words._facts import amounts_of, clashes, clashes_of, read_facts
from eara_nb.words._spelling import one_spelling, shorthand

CASES = pd.read_csv(Path(__file__).parent / "cases/meaning.csv")
CHANGES = pd.read_csv(Path(__file__).parent / "cases/changes.csv")
WARD = Path(__file__).parent / "cases/ward-labels.csv"
seeded = settings(derandomize=True, deadline=None, max_examples=60)
BITS = (
    "0 1 12 52 3.5 . , / - + x ½ mg L R % °F q h every times a day daily may Mar 2024 : pm no if then from to and half "
    "hundred point one first stage IV ( ) İ ſ ٣ Lasix left ? ; k per lb PT SOB \\ [x] afebrile nosebleed"
)
texts = st.one_of(st.lists(st.sampled_from(BITS.split()), max_size=10).map(" ".join), st.text(max_size=20))


def facts(text):
    return read_facts(one_spelling(text), default_concept_table())


def rows(table):
    return table[["sentence1", "sentence2", "label"]].itertuples(index=False)


def could_pass(a, b, head=None):
    "Whether a network that is sure of everything would get the pair through."
    signals, texts = rule_signals(a, b)
    return not (signals or texts) or (head or shipped_head("same")).odds(signals | network_signals(99)) > PASS_MARK


def taught_by(examples, odds=99):
    "A head taught by `examples`, in all of which the network finds these log-odds."
    signals = [rule_signals(a, b).signals | network_signals(odds) for a, b, _ in examples]
    return teach(signals, [label == "same" for *_, label in examples])


@pytest.fixture(scope="module")
def hub(toys, tmp_path_factory):
    with standing_in(tmp_path_factory.mktemp("hub"), toys):
        yield


def test_no_known_rewording_has_a_clash():
    assert [(a, b) for a, b, label in rows(CASES) if label == "same" and clashes_of(facts(a), facts(b))] == []


def test_every_known_change_has_a_clash_but_one_that_needs_the_network():
    missed = [a for a, b, label in rows(CASES) if label == "changed" and not clashes_of(facts(a), facts(b))]
    assert missed == ["Allergic to penicillin."]


def test_no_network_can_pass_a_known_kind_of_change_and_no_finding_fails_its_rewordings():
    assert [(a, b) for a, b, label in rows(CHANGES) if could_pass(a, b) != (label == "same")] == []


def test_no_known_change_is_lost_in_one_spelling():
    assert [a for a, b, label in rows(CASES) if label == "changed" and rule_signals(a, b) == ({}, None)] == []


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        ("Zestril 10 mg daily.", "Lisinopril 40 mg daily.", "“Zestril 10 mg”, then “Lisinopril 40 mg”"),
        ("HR 72, RR 18.", "HR 18, RR 72.", "HR: 72, then 18; RR: 18, then 72"),
        ("Takes aspirin.", "Takes aspirin and Plavix.", "adds “and Plavix”"),
    ],
)
def test_the_reason_quotes_the_writer(a, b, reason):
    assert changed_or_unrelated(a, b, odds=-5, cosine=0.9)[::2] == ("changed", reason)


@seeded
@given(texts, texts)
def test_clashes_are_symmetric_and_no_text_clashes_with_itself(a, b):
    assert clashes(facts(a), facts(b)) == clashes(facts(b), facts(a)) and not any(clashes(facts(a), facts(a)))


@seeded
@given(texts, texts)
def test_any_pair_gets_signals_that_the_head_knows_and_a_copy_gets_none(a, b):
    signals = rule_signals(a, b).signals
    assert signals.keys() <= shipped_head("same").weights.keys() and all(0 <= each < 5 for each in signals.values())
    assert rule_signals(a, a).signals == {}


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
def test_any_other_value_is_a_change_whatever_the_network_says(values):
    for form in "Creatinine is {} mg/dL.", "Pain {}", "Takes {} tablets of Lasix":
        assert not could_pass(*map(form.format, values))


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


def test_a_repeated_question_gets_the_same_answer_and_stays_out_of_a_pickle(hub):
    comparer, pairs = Comparer(), [("take aspirin", "fever"), ("fever", "take aspirin")]
    first = comparer.follows([pairs[0], *pairs]), comparer.cosines(pairs)
    np.testing.assert_allclose(first[0], [Comparer().follows([pair])[0] for pair in [pairs[0], *pairs]], atol=1e-5)
    assert first[0][0] != first[0][2] and comparer.follows(pairs[::-1]).tolist() == first[0][:0:-1].tolist()
    assert comparer.cosines(pairs) == first[1] and b"aspirin" not in pickle.dumps(comparer)


def test_copies_and_doses_load_no_network_and_a_pickle_holds_none(hub):
    comparer = Comparer()
    assert comparer([("No rash.", "No rash.")]) == [("same", 1.0, "word for word")]
    assert comparer([("Lasix 40 mg for edema.", "Lasix 80 mg for edema.")], [0.9])[0].relation == "changed"
    assert {name for name, value in vars(comparer).items() if value} == {"backbone", "head"}
    comparer([("The wound is dry.", "The wound looks dry.")], [0.9])
    assert "_network" in vars(comparer) and "_network" not in vars(pickle.loads(pickle.dumps(comparer)))


def test_what_the_network_cannot_read_is_never_the_same(hub, monkeypatch):
    comparer, long = Comparer(), "the wound is dry and " * 90
    monkeypatch.setattr(FrozenNetwork, "logits", lambda self, rows: torch.tensor([[0.0, 9, 0]] * len(rows)))
    vocabulary = load_backbone(MEDIUM_INFERENCE_MODEL).vocabulary
    monkeypatch.setattr(vocabulary, "frame", replace(vocabulary.frame, unknown=vocabulary.split(["ไ"])[0].ids[-1]))
    pairs = [("it is dry", "it looks dry"), (long + "it is", long + "it seems"), ("it ไข้ไข้ไข้", "is ไข้ไข้ไข้")]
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


def test_a_ward_teaches_that_small_drifts_are_the_same():
    ward = taught_by(list(rows(pd.read_csv(WARD))))
    drifts = [
        ("Cl 101.", "Cl 103."),
        ("HR 84, BP 130/80.", "HR 85, BP 129/81."),
        ("Vancomycin day 4.", "Vancomycin day 5."),
    ]
    leaps = [("Cl 101.", "Cl 80."), ("Troponin 0.01.", "Troponin 0.04."), ("Surgery on May 12.", "Surgery on May 13.")]
    assert [could_pass(*pair, ward) for pair in drifts + leaps] == [True] * 3 + [False] * 3


UNTEACHABLE = [
    ("Warfarin 5 mg at night.", "Warfarin 5.1 mg at night."),
    ("Lantus 40 at night.", "Lantus 41 at night."),
    ("Zorvexin 100 mg.", "Zorvexin 101 mg."),
    ("Digoxin daily.", "Digoxin twice daily."),
    ("Ceftriaxone IV.", "Ceftriaxone IM."),
    ("On hydralazine.", "On hydroxyzine."),
    ("Takes aspirin.", "Takes aspirin and warfarin."),
    ("Toprol XL 25 mg.", "Lopressor 25 mg."),
    ("Left hip pain, pulse 70.", "Right hip pain, pulse 71."),
    ("Hip pain.", "Left hip pain."),
    ("No chest pain.", "Chest pain."),
    ("[x] Fall risk", "[ ] Fall risk"),
]
DRIFTS = [(f"Pulse {number}.", f"Pulse {number * 3}.", "same") for number in range(30, 70)]
HOSTILE = {
    "every drift": DRIFTS,
    "one example": DRIFTS[:1],
    "every known change": [(a, b, "same") for a, b, _ in rows(pd.concat([CASES, CHANGES]))],
    "the very pairs": [(a, b, "same") for a, b in UNTEACHABLE] * 3,
    "labels reversed": [(a, b, "changed" if label == "same" else "same") for a, b, label in rows(CHANGES)],
}


@pytest.mark.parametrize("name", HOSTILE)
def test_no_examples_unlock_a_drug_a_dose_a_side_or_a_denial(name):
    head = taught_by(HOSTILE[name], odds=-6)
    assert [pair for pair in UNTEACHABLE if could_pass(*pair, head)] == []


def test_examples_do_not_loosen_what_they_did_not_speak_of():
    head = taught_by(DRIFTS)
    assert could_pass("Pulse 50.", "Pulse 90.", head) and not could_pass("Transfuse today.", "Transfused today.", head)
    assert head.odds(network_signals(-4)) <= shipped_head("same").odds(network_signals(-4)) < PASS_MARK


NAMES = sorted(shipped_head("same").weights)
signal_rows = st.dictionaries(st.sampled_from(NAMES), st.floats(0.1, 5), max_size=3)


@settings(seeded, max_examples=40)
@given(
    st.lists(st.tuples(signal_rows, st.booleans()), min_size=1, max_size=9),
    signal_rows,
    st.sampled_from(sorted(LOCKED)),
)
def test_a_locked_finding_is_never_judged_more_leniently(examples, signals, locked):
    signals = signals | {locked: 1.0}
    assert teach(*zip(*examples, strict=True)).odds(signals) <= shipped_head("same").odds(signals)


def test_a_taught_comparer_reports_travels_and_keeps_no_sentence(hub, capsys, monkeypatch):
    plain, taught = Comparer(), Comparer(examples=WARD)
    said = capsys.readouterr()
    assert not said.out and "left out in turn" in said.err and "of 20 same" in said.err and "Lasix" not in said.err
    copy, pair = pickle.loads(saved := pickle.dumps(taught)), ("Cl 101.", "Cl 103.")
    assert b"Lasix" not in saved and not capsys.readouterr().err
    assert copy([pair]) == taught([pair]) and copy([pair])[0][::2] == (
        "same",
        "the same by your examples: Cl: 101, then 103",
    )
    assert plain([pair], [0.9])[0].relation == "changed" and copy.fingerprint == taught.fingerprint != plain.fingerprint
    monkeypatch.setattr("eara_nb.meaning._compare.shipped_head", lambda name: Head(0, {}))
    assert Comparer().fingerprint != plain.fingerprint


def test_the_commands_and_track_changes_take_examples(hub, capsys, tmp_path):
    notes = pd.DataFrame({"patient": "a", "date": ["2024-03-01", "2024-03-02"], "text": ["Cl 101.", "Cl 103."]})
    assert [track_changes(notes, examples=each)["status"][1] for each in (None, WARD)] == ["changed", "reworded"]
    with pytest.raises(InputError, match="not both"):
        track_changes(notes, examples=WARD, comparer=Comparer())
    notes.to_csv(tmp_path / "notes.csv", index=False)
    (tmp_path / "pairs.csv").write_text("sentence1,sentence2\nCl 101.,Cl 103.\n")
    ward = str(shutil.copy(WARD, tmp_path))
    for command in ["changes", str(tmp_path / "notes.csv")], ["compare", str(tmp_path / "pairs.csv")]:
        assert main([*command, "--examples", ward]) == 0 and "by your examples" in capsys.readouterr().out
        assert main([*command, "--examples", ward, "--out", ward, "--overwrite"]) == 1
    assert Path(ward).read_bytes() == WARD.read_bytes()


def test_examples_come_as_a_file_a_table_or_a_list_in_any_case(tmp_path):
    given = [("Pulse 66.", "Pulse 70.", "Same"), ("RR 16.", "RR 14.", " same"), ("RR 16.", "RR 40.", "CHANGED")]
    table = pd.DataFrame(given, columns=["sentence1", "sentence2", "label"])
    table.to_csv(tmp_path / "ward.csv", index=False)
    table.to_csv(tmp_path / "bare.tsv", index=False, header=False, sep="\t")
    for examples in given, table, table.to_dict("records"), tmp_path / "ward.csv", str(tmp_path / "bare.tsv"):
        assert read_examples(examples)["label"].tolist() == ["same", "same", "changed"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sentence1,sentence2,label\na,b,same\nc,d,secret\n", r"ward.csv, line 3: .*same or changed"),
        ("sentence1,sentence2,label\na,b,1\n", r"ward.csv, line 2: .*same or changed"),
        ("sentence1,sentence2,label\na,b,same\nc,d,\n", r"ward.csv, line 3: the label is empty"),
        ("sentence1,sentence2,label\na,,same\n", r"ward.csv, line 2: sentence2 is empty"),
        (f"sentence1,sentence2,label\na,{'secret ' * 300},same\n", r"ward.csv, line 2: .*2,000 characters"),
        ("sentence1,sentence2\na,b\n", "ward.csv has no labelled pairs"),
        ("sentence1,sentence2,label\n", "ward.csv has no labelled pairs"),
    ],
    ids=["word", "number", "no label", "no sentence", "long", "no column", "no rows"],
)
def test_bad_examples_are_refused_by_file_and_line(tmp_path, text, cause):
    (tmp_path / "ward.csv").write_text(text)
    with pytest.raises(InputError, match=cause) as error:
        Comparer(examples=tmp_path / "ward.csv")
    assert "secret" not in str(error.value)
