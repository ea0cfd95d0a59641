"The models in scikit-learn's own tools, and before any training."

import numpy as np
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score

from eara_nb import Glossary, InputError, PromptModel, SimilarityModel, Tagger, cross_validate, load_dataset

SCORES, CLASSES = load_dataset("sample").head(18), load_dataset("sample-nli").head(18)
QUICK = {"epochs": 1, "max_length": 512, "learning_rate": 1e-3}
NOTES = ["Aspirin for chest pain. No fever. Insulin was stopped. The left knee is swollen."]


@pytest.fixture(params=["similarity", "prompt"])
def case(request, toy):
    shared = {
        "backbone": toy,
        "settings": QUICK,
        "verbose": False,
        "paraphrases": Glossary({"daily": "each day"}, defaults=False),
    }
    if request.param == "prompt":
        return PromptModel(recipe="tuned", **shared), CLASSES, accuracy_score
    return SimilarityModel(NOTES, tagger=Tagger(terms={"pain": "symptom"}, defaults=False), **shared), SCORES, r2_score


def test_cross_val_predict_equals_a_loop_of_clones(case):
    model, pairs, _ = case
    texts, labels = pairs[["sentence1", "sentence2"]].to_numpy(), pairs["label"].to_numpy()
    by_hand = [clone(model).fit(pairs.iloc[train]).predict(pairs.iloc[test]) for train, test in KFold(2).split(pairs)]
    assert np.array_equal(cross_val_predict(model, texts, labels, cv=2), np.concatenate(by_hand))
    assert not hasattr(model, "about_")


def test_grid_search_refits_its_best_settings(case):
    model, pairs, measure = case
    grid = [QUICK | {"epochs": epochs} for epochs in (0, 1)]
    search = GridSearchCV(model, {"settings": grid}, cv=2, error_score="raise").fit(pairs)  # with no y
    best = search.best_estimator_
    assert best.settings_.epochs == np.argmax(search.cv_results_["mean_test_score"])
    assert best.score(pairs) == pytest.approx(measure(pairs["label"], search.predict(pairs)))
    assert (is_classifier(best), is_regressor(best)) == (pairs is CLASSES, pairs is SCORES)


def test_scorers_that_need_probabilities(toy):
    model = PromptModel(backbone=toy, recipe="tuned", settings=QUICK | {"epochs": 0}, paraphrases=False, verbose=False)
    losses = cross_val_score(model, CLASSES, CLASSES["label"], cv=2, scoring="neg_log_loss", error_score="raise")
    assert ((losses < -0.5) & (losses > -3)).all()


def test_only_the_default_model_scores_untrained(toy, tmp_path):
    model, pairs = SimilarityModel(backbone=toy), [("No fever.", "No fever."), ("No fever.", "Take aspirin.")]
    with pytest.warns(UserWarning, match="uncalibrated"):
        same, other = model.predict(pairs)
    assert same == pytest.approx(1, abs=1e-3) and 0 <= other < 0.8
    assert model.predict_interval(pairs).tolist() == [[0, 1]] * 2
    assert {"pearson", "mae"} & model.evaluate([*pairs, ("Rash.", "Pain.")], [5, 1, 0]).keys() == {"pearson"}
    with pytest.warns(UserWarning, match="uncalibrated"):
        assert model.set_params(settings={"clashes": False}).predict(pairs)[1] > other
    with pytest.raises(NotFittedError):
        model.save(tmp_path)
    with pytest.raises(InputError, match="too few"):
        failed = SimilarityModel(["One sentence."], backbone=toy, settings=QUICK, verbose=False)
        failed.fit(SCORES)
    prompts = PromptModel(recipe="paper"), PromptModel(recipe="tuned"), PromptModel(backbone=toy)
    for untrained in (failed, SimilarityModel(recipe="paper"), *prompts):
        with pytest.raises(NotFittedError):
            untrained.predict(pairs)


@pytest.mark.filterwarnings("ignore")
def test_a_subclass_is_run_through_its_own_methods(toy):
    class Doubtful(PromptModel):
        def fit(self, X, y=None, *, validation=None, exclude=None, checkpoints=None):
            return super().fit(X, y, validation=validation, exclude=exclude, checkpoints=checkpoints)

        def predict_proba(self, X):
            return super().predict_proba(X) * (self.classes_ == "neutral")

    pairs = load_dataset("sample-nli").head(24).drop(columns="group")
    model = Doubtful(backbone=toy, recipe="tuned", settings=QUICK | {"epochs": 0}, verbose=False).fit(pairs)
    neutral = pytest.approx((pairs["label"] == "neutral").mean(), abs=5e-5)  # a record keeps 4 places
    assert set(model.predict(pairs)) == {"neutral"} and model.evaluate(pairs)["accuracy"] == neutral
    assert cross_validate(model, pairs, folds=2).cell("", "model")["metrics"]["accuracy"]["value"] == neutral
