"The `notes` recipe: the bi-encoder that also weighs lengths and coverage."

import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import SimilarityModel, load_model, match
from eara_nb.models._recipe import find
from eara_nb.study._baselines import Baseline
from eara_nb.tools._export import export

WORDS = ["cough", "fever", "rash", "nausea", "pain", "knee", "wound", "sleep", "diet", "pulse", "gait", "mood"]


def summaries(count, seed):
    "A list of findings beside its first few. The label is the share that was kept."
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        whole = random.permutation(WORDS)[: random.integers(2, 12)]
        part = whole[: random.integers(1, len(whole) + 1)]
        rows.append((", ".join(whole), ", ".join(part), len(part) / len(whole)))
    return pd.DataFrame(rows, columns=["sentence1", "sentence2", "label"])


TRAIN, TEST = summaries(60, 0), summaries(20, 1)


def notes(backbone, recipe="notes", **changes):
    return SimilarityModel(backbone=backbone, recipe=recipe, retrieval=False, settings=changes, verbose=False)


@pytest.fixture(scope="module")
def model(toy):
    return notes(toy).fit(TRAIN)


def test_it_learns_what_the_default_cannot_see(toy):
    def graded_by_length(pairs):
        return pairs.assign(sentence2=pairs["sentence1"] + "!", label=np.log(pairs["sentence1"].str.count(",") + 2))

    train, test = graded_by_length(TRAIN), graded_by_length(TEST)
    alike = {"epochs": 0, "max_length": 512}
    ours, plain = (notes(toy, recipe, **alike).fit(train).score(test) for recipe in ("notes", "default"))
    assert ours > 0.95 and plain < 0.8


texts = st.lists(st.sampled_from([*WORDS[:4], "no", "5 mg", "é", "."]), min_size=1, max_size=12).map(" ".join)


@pytest.mark.filterwarnings("ignore:.*pairs")
@settings(derandomize=True, deadline=None, max_examples=10)
@given(pairs=st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_a_score_ignores_order_and_company(model, pairs):
    scores = model.predict(pairs)
    assert np.isfinite(scores).all() and np.allclose([model.predict([(b, a)])[0] for a, b in pairs], scores, atol=1e-4)


def test_a_tuned_model_opens_without_its_backbone(toy, tmp_path):
    backbone = shutil.copytree(toy, tmp_path / "backbone")
    tuned = notes(backbone, epochs=1, trial=False).fit(TRAIN.head(16))
    tuned.save(tmp_path / "model")
    shutil.rmtree(backbone)
    again = load_model(tmp_path / "model")
    assert len(tuned.about_["history"]) == 2 and again.recipe == "notes" and again.about_["glossary"]
    assert np.array_equal(again.predict(TEST), tuned.predict(TEST))


def test_a_long_text_is_read_to_4096_tokens_and_then_gets_no_score(model):
    pairs = [("pain " * count, "pain") for count in (4096, 4097)]
    assert model.truncated(pairs).tolist() == [False, True]
    with pytest.warns(UserWarning, match=r"1 of 2 pairs were cut to 4096 tokens \(row 2\)"):
        assert np.isnan(model.predict(pairs)).tolist() == [False, True]


def test_the_explanation_shows_which_text_is_covered(model):
    pair = "cough, fever, rash, nausea, pain", "cough"
    measures = find(model.result_, *pair).terms.measures
    first, second = measures["first text covered"], measures["second text covered"]
    assert (
        first < 0.95 and second == pytest.approx(1) and (first + second) / 2 == pytest.approx(measures["meaning match"])
    )
    assert "first text covered" in model.explain(*pair)._repr_html_()


def test_match_gives_the_models_scores(model):
    found = match(model, list(dict.fromkeys(TEST["sentence1"]))[:6], top=2).pairs
    assert len(found) and np.allclose(found["score"], model.predict(found[["sentence1", "sentence2"]]), atol=1e-4)


def test_an_export_says_that_the_head_stays_behind(model, tmp_path):
    record = export(model, tmp_path / "out", TEST, "summaries")
    assert record["form"] == "sentence encoder" and "only the cosine remains" in record["left_behind"][0]


def test_the_untrained_baseline_is_the_model_before_fit(toy):
    with pytest.warns(UserWarning, match="untrained"):
        expected = SimilarityModel(backbone=toy).predict(TEST)
    assert expected.std() > 0 and np.allclose(Baseline("untrained", backbone=toy).fit(TRAIN).predict(TEST), expected)
