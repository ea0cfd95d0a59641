"""The frozen inference model, from no labels up, on toy checkpoints. The slow tests use the real default."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError

from eara_nb import InputError, PromptModel, load_dataset, load_model, read_pairs
from eara_nb.engine._backbones import load_backbone
from eara_nb.engine._networks import CutWarning
from eara_nb.engine._toys import toy_checkpoint
from eara_nb.models import _frozen
from eara_nb.models._estimators import result_of
from eara_nb.models._frozen import windows
from eara_nb.store._models import MODEL_VERSION
from eara_nb.study._protocols import Split
from eara_nb.study._runner import Run
from eara_nb.tools._export import export

NAMES = ["NEUTRAL", "Contradiction", "entailment"]  # in an order of the checkpoint's own
PAIRS = load_dataset("sample-nli", "train").head(18)
TEXTS = list(zip(PAIRS["sentence1"], PAIRS["sentence2"], strict=True))


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return toy_checkpoint(tmp_path_factory.mktemp("nli"), "deberta-v2", classes=NAMES)


@pytest.fixture(scope="module")
def fitted(nli, toy):
    return PromptModel(backbone=nli, companion=toy, paraphrases=False).fit(PAIRS)


def test_with_no_labels_it_is_the_checkpoints_answer_shifted(nli):
    inputs = transformers.AutoTokenizer.from_pretrained(nli)(TEXTS[:4], padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForSequenceClassification.from_pretrained(nli)(**inputs).logits.numpy()
    model = PromptModel(backbone=nli, paraphrases=False)
    expected = softmax((logits[:, [1, 2, 0]] + [0, 1, -2]) / 2.5, 1)
    assert model.classes_.tolist() == ["contradiction", "entailment", "neutral"]
    assert model.predict_proba(TEXTS[:4]) == pytest.approx(expected, abs=1e-4)
    assert not is_classifier(model)  # its labels may yet be scores

    model.set_params(label_words={"follows": "Yes", "does not": "No"})
    assert model.classes_.tolist() == ["does not", "follows"]
    assert model.predict_proba(TEXTS[:4])[:, 1] == pytest.approx(expected[:, 1], abs=1e-4)


def test_it_is_judged_under_any_usual_names_but_not_under_numbers(nli):
    model = PromptModel(backbone=nli, paraphrases=False)
    other = PAIRS["label"].map({"entailment": "SUPPORT", "neutral": "NOTENOUGHINFO", "contradiction": "Refutes"})
    report = model.evaluate(TEXTS, other)
    assert report == model.evaluate(PAIRS) and report["accuracy"] == (model.predict(PAIRS) == PAIRS["label"]).mean()
    assert {name: each["n"] for name, each in report["by_class"].items()} == PAIRS["label"].value_counts().to_dict()
    for unclear in ([0, 1], ["not entailment", "entailment"]):
        with pytest.raises(InputError, match=r"row 1: unknown label.*label_words"):
            model.evaluate(TEXTS[:2], unclear)


def test_what_cannot_answer_without_labels_says_so(nli, tmp_path):
    nameless = toy_checkpoint(tmp_path, "bert", classes=["LABEL_0", "LABEL_1", "LABEL_2"])
    with pytest.raises(InputError, match="id2label"):
        PromptModel(backbone=nameless).predict(TEXTS)
    failed = PromptModel(backbone=nli)
    with pytest.raises(InputError, match="too few"):
        failed.fit(PAIRS.head(3))
    for model in (failed, PromptModel(backbone=nli, recipe="tuned")):
        assert not hasattr(model, "classes_")
        with pytest.raises(NotFittedError):
            model.predict(TEXTS)


def test_labels_raise_their_own_likelihood_and_leave_the_backbone_alone(fitted, nli, toy):
    fresh = PromptModel(backbone=nli, companion=toy, paraphrases=False)
    gold = PAIRS["label"].to_numpy()[:, None] == fitted.classes_
    assert np.log(fitted.predict_proba(PAIRS)[gold]).mean() > np.log(fresh.predict_proba(PAIRS)[gold]).mean() + 0.02
    assert fitted.about_["history"] == [] and fitted.about_["held_out"]["n"] == len(PAIRS)


def test_an_answer_does_not_depend_on_the_other_pairs(fitted):
    alone = np.vstack([fitted.predict_proba([pair]) for pair in TEXTS[:5]])
    assert fitted.predict_proba(TEXTS[::-1])[::-1][:5] == pytest.approx(alone, abs=1e-4)


def test_it_is_saved_whole_and_fits_again_the_same_way(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert json.loads((tmp_path / "model/model.json").read_text())["version"] == MODEL_VERSION
    assert loaded.about_ == fitted.about_
    for same in (loaded, copy.deepcopy(loaded), copy.copy(loaded).fit(PAIRS)):
        assert same.predict_proba(PAIRS) == pytest.approx(fitted.predict_proba(PAIRS), abs=1e-5)
    assert loaded.set_params(fast=True).predict_proba(PAIRS) == pytest.approx(fitted.predict_proba(PAIRS), abs=0.1)


def test_fast_mode_makes_its_close_calls_in_full_precision(nli):
    model = PromptModel(backbone=nli, companion=False, paraphrases=False)
    exact, result = model.predict_proba(PAIRS), result_of(model)
    rounded = copy.deepcopy(result.networks[0])
    rounded.bias += torch.tensor([0.05, 0, -0.05])  # an error that shows on any machine
    rough, mended = (
        replace(result, networks=(rounded,), exact=originals).predict(PAIRS).probabilities
        for originals in ((), result.networks)
    )
    close = np.sort(rough)[:, -1] - np.sort(rough)[:, -2] < 0.1
    assert 0 < close.sum() < len(close) and not np.allclose(rough[close], exact[close], atol=1e-3)
    assert mended == pytest.approx(np.where(close[:, None], exact, rough), abs=1e-5)
    assert result_of(model.set_params(fast=True)).exact


def test_its_export_is_the_checkpoint_under_the_users_classes(fitted, nli, tmp_path):
    with pytest.warns(UserWarning, match="NOT the model.*probabilities differ"):
        record = export(fitted, tmp_path / "out", PAIRS.head(4), "a sample")
    assert "nearly all that the labels taught" in json.dumps(record)
    inputs = transformers.AutoTokenizer.from_pretrained(nli)(TEXTS[:4], padding=True, return_tensors="pt")
    opened = (transformers.AutoModelForSequenceClassification.from_pretrained(each) for each in (tmp_path / "out", nli))
    ours, theirs = (model(**inputs).logits.detach() for model in opened)
    assert (ours - theirs[:, [1, 2, 0]] / 2.5).std(0).max() < 1e-4


def test_threads_share_one_start_and_get_the_same_answers(nli, monkeypatch):
    starts, start = [], _frozen.frozen_network
    monkeypatch.setattr(_frozen, "frozen_network", lambda *args: starts.append(1) or start(*args))
    model = PromptModel(backbone=nli, paraphrases=False)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(model.predict_proba, [TEXTS[i::6] for i in range(6)]))
    alone = model.predict_proba(TEXTS)
    assert len(starts) == 1 and all(np.allclose(each, alone[i::6], atol=1e-5) for i, each in enumerate(answers))


def test_asking_for_tuning_gets_the_papers_prompt(nli, tmp_path):
    model = PromptModel(backbone=nli, recipe="tuned", settings={"epochs": 1, "folds": 1}, verbose=False)
    model.fit(PAIRS.head(8))
    assert model.about_["head"]["kind"] == "classifier" and model.about_["history"]
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").predict_proba(TEXTS[:3]) == pytest.approx(model.predict_proba(TEXTS[:3]))


def test_no_setting_and_no_checkpoint_swaps_the_recipe(nli, tmp_path):
    with pytest.raises(InputError, match=r'batch_size.*recipe="tuned"'):
        PromptModel(backbone=nli, settings={"batch_size": 4}).fit(PAIRS)
    tuned = PromptModel(backbone=nli, recipe="tuned", paraphrases=False, settings={"epochs": 1}, verbose=False)
    tuned.fit(PAIRS.head(8), checkpoints=tmp_path)
    with pytest.raises(InputError, match="differs in its settings"):
        PromptModel(backbone=nli, paraphrases=False).fit(PAIRS.head(8), checkpoints=tmp_path)


def test_a_study_tells_its_settings_apart(nli):
    changes = [{}, {"settings": {"explain": "all"}}, {"recipe": "tuned"}]
    keys = {Run(PromptModel(backbone=nli, **each), Split(PAIRS, PAIRS)).key for each in changes}
    assert len(keys) == len(changes)


def test_long_evidence_is_read_to_its_end_and_only_a_long_claim_is_cut(nli):
    model = PromptModel(backbone=nli, paraphrases=False, settings={"max_length": 96})
    evidence, claim = " ".join(PAIRS["sentence1"].head(8)), "he has a fever"
    (pieces,) = load_backbone(nli).vocabulary.split([evidence])
    room = 96 - 3 - len(load_backbone(nli).vocabulary.split([claim])[0].ids)
    parts = list(windows(pieces, room))
    each, whole = model.predict_proba([(part, claim) for part in parts]), model.predict_proba([(evidence, claim)])
    assert len(parts) > 2 and abs(each - whole).max(1).min() < 1e-5 and whole.argmax() == each.argmax(1).min()
    assert "read in windows" in model.explain(evidence, claim).to_html()
    assert model.truncated([(evidence, claim), (claim, evidence)]).tolist() == [False, True]
    with pytest.warns(CutWarning, match="1 of 1"):
        model.predict([(claim, evidence)])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(2, 40), st.sampled_from([". ", "\n", "? "]))
def test_windows_fit_and_lose_nothing(toy, lengths, room, stop):
    letters = iter(map(chr, range(0x4E00, 0x5000)))  # each is one piece, and stands once
    sentences = [" ".join(next(letters) for _ in range(length)) for length in lengths]
    vocabulary = load_backbone(toy).vocabulary
    parts = list(windows(vocabulary.split([stop.join(sentences)])[0], room))
    assert all(0 < len(part.ids) <= room for part in vocabulary.split(parts))
    assert set("".join(sentences)) <= set(" ".join(parts)) | {" "}
    short = [sentence for sentence, length in zip(sentences, lengths, strict=True) if length < room // 2]
    assert all(any(sentence in part for part in parts) for sentence in short)


@pytest.mark.slow
def test_the_default_gets_the_known_cases_right_before_and_after_training():
    cases, model = read_pairs(Path(__file__).parent / "cases/inference.csv"), PromptModel()
    assert model.predict(cases).tolist() == cases["label"].tolist()
    assert model.fit(PAIRS).predict(cases.tail(3)).tolist() == cases["label"].tail(3).tolist()
