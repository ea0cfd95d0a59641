"Intervals, probabilities, baselines and the rules behind the default recipe."

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import InputError, PromptModel, SimilarityModel, load_dataset, load_model
from eara_nb.models._held_out import error_bands, intervals
from eara_nb.words._concepts import default_concept_table
from eara_nb.words._facts import clashes, read_facts
from eara_nb.words._glossary import default_glossary
from eara_nb.words._terms import Glossed, bridges, checked_insertions

QUICK = {"settings": {"epochs": 1, "max_length": 512, "learning_rate": 1e-3}, "verbose": False}
SCORES, CLASSES = ([load_dataset(name, split) for split in ("train", "test")] for name in ("sample", "sample-nli"))
seeded = settings(derandomize=True, deadline=None, max_examples=150)
bits = (
    "no but left R mother 5 0 .5 1,000 two half mg mL /kg per every q6h BID hours % °C mm Hg SOB CP chest pain İ ( ) -"
)
texts = st.one_of(st.lists(st.sampled_from(bits.split()), max_size=12).map(" ".join), st.text(max_size=30))


@seeded
@given(texts, texts)
def test_clashes_are_symmetric_and_no_text_clashes_with_itself(first, second):
    a, b = (read_facts(text, default_concept_table()) for text in (first, second))
    assert clashes(a, b) == clashes(b, a) and not any(clashes(a, a))


@seeded
@given(texts, texts)
def test_bridges_are_valid_insertions(text, other):
    glossary = default_glossary()
    found = bridges(own := Glossed(text, glossary(text)), Glossed(other, glossary(other)))
    assert checked_insertions(lambda _: found, text) == found
    assert bridges(own, own) == []


@seeded
@given(st.lists(st.integers(0, 99), min_size=2, max_size=25), st.sampled_from([0.5, 0.8, 0.9]))
def test_interval_covers_its_level_whichever_pair_is_the_new_one(errors, level):
    errors = np.array(errors, float)
    others = [error_bands(np.zeros(len(errors) - 1), np.delete(errors, i)) for i in range(len(errors))]
    highs = [intervals(np.zeros(1), bands, level, (0, 99))[0, 1] for bands in others]
    assert (errors <= highs).mean() >= level


@pytest.mark.parametrize("kind", [SimilarityModel, PromptModel])
def test_intervals_cover_new_pairs_and_survive_saving(kind, toy, tmp_path):
    training, test = SCORES
    model = kind(backbone=toy, **QUICK).fit(training.head(60))
    low, high = bounds = model.predict_interval(test, 0.7).T
    assert 0.5 < ((low <= test["label"]) & (test["label"] <= high)).mean() < 0.9
    model.save(tmp_path)
    assert np.array_equal(load_model(tmp_path).predict_interval(test, 0.7).T, bounds)
    assert model.predict_interval([]).shape == (0, 2)


def test_a_model_that_only_memorised_is_not_sure_of_new_pairs(toy):
    training, test = CLASSES
    sureness = {}
    for folds in (1, 2):
        changes = {"folds": folds, "epochs": 25, "learning_rate": 5e-3, "dropout": 0, "max_length": 512}
        model = PromptModel(backbone=toy, recipe="tuned", paraphrases=False, settings=changes, verbose=False)
        model.fit(training.head(24))
        sureness[folds] = model.predict_proba(test).max(1).mean()
    assert sureness[2] < 0.55 and sureness[1] > 0.7  # a toy is right about one time in three
    with pytest.raises(InputError, match="no interval"):
        model.predict_interval(test)


def test_a_prompts_sentence_encoder_is_saved_and_comes_only_when_asked_for(toys, tmp_path):
    training, test = SCORES
    alone = PromptModel(backbone=toys["roberta"], **QUICK).fit(training.head(24))
    model = PromptModel(backbone=toys["roberta"], companion=toys["bert"], **QUICK).fit(training.head(24))
    assert alone.about_["companion"] is None and len(model.about_["weights"]) == 2
    model.save(tmp_path)
    scores = model.predict(test)
    assert np.array_equal(load_model(tmp_path).predict(test), scores) and model.predict([]).shape == (0,)
    assert np.allclose(model.predict(test[["sentence2", "sentence1"]].to_numpy().tolist()), scores, atol=1e-4)
    with pytest.raises(InputError, match="folds must be 2"):
        PromptModel(backbone=toys["bert"], companion=toys["bert"], recipe="paper").fit(training)


def test_evaluate_shows_baselines_and_warns_of_overlap(toy):
    training, test = SCORES[0].head(12), SCORES[1].head(12)
    model = SimilarityModel(backbone=toy, retrieval=False, **QUICK).fit(training)
    assert list(model.evaluate(test)["baselines"]) == ["embedding cosine", "spelling cosine"]
    rows = training[["sentence1", "sentence2", "label"]].to_numpy().tolist()
    leaky = [rows[0], [rows[1][1], rows[1][0], 1], [rows[2][0], "New.", 2], ["Other.", "New.", 3]]
    with pytest.warns(UserWarning, match="swapped"):
        assert model.evaluate(leaky, training=training)["overlap"] == {"duplicate": 1, "swapped": 1, "shared": 1}

    classifier = PromptModel(backbone=toy, recipe="tuned", **QUICK).fit(CLASSES[0].head(12))
    commonest = CLASSES[0].head(12)["label"].mode()[0]
    report = classifier.evaluate(CLASSES[1])
    assert report["baselines"]["majority"]["accuracy"] == pytest.approx((CLASSES[1]["label"] == commonest).mean())


@pytest.mark.slow
def test_default_recipe_holds_its_figures_on_biosses(open_data):
    from eara_nb import cross_validate

    model = SimilarityModel(settings={"epochs": 0}, verbose=False)
    assert cross_validate(model, load_dataset("biosses")).cell("", "model")["metrics"]["pearson"]["value"] > 0.9
