"""Splits and metrics, against brute force, SciPy and scikit-learn."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from eara_nb.data._errors import InputError
from eara_nb.data._metrics import (
    ConstantError,
    accuracy,
    class_measures,
    class_report,
    interval_of,
    macro_f1,
    mae,
    pearson,
    resampled,
    score_measures,
    score_report,
    spearman,
)
from eara_nb.data._splits import _sentence_groups, draw, folds, holdout

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
seeds = st.integers(0, 99)
letters = st.sampled_from("abcdefghijkl")
wards = st.lists(letters, min_size=3, max_size=40).filter(lambda names: len(set(names)) >= 3)


@quick
@given(st.lists(st.tuples(letters, letters), min_size=1, max_size=10))
def test_sentence_groups_match_brute_force(rows):
    shares = np.array([[bool(set(a) & set(b)) for a in rows] for b in rows])
    groups = _sentence_groups(pd.DataFrame(rows, columns=["sentence1", "sentence2"]))
    assert ((groups[:, None] == groups) == np.linalg.matrix_power(shares, len(rows))).all()


@quick
@given(wards, st.none() | seeds)
def test_folds_keep_groups_whole_and_sizes_close(names, seed):
    pairs = pd.DataFrame({"ward": names})
    fold = folds(pairs, 3, "ward", seed)
    assert (pairs.assign(fold=fold).groupby("ward")["fold"].nunique() == 1).all()
    assert set(fold) == {0, 1, 2} and np.ptp(np.bincount(fold)) <= pairs["ward"].value_counts().max()


@quick
@given(wards, st.floats(0.01, 0.99), seeds)
def test_holdout_is_a_partition_of_whole_groups(names, share, seed):
    pairs = pd.DataFrame({"ward": names})
    train, test = holdout(pairs, share, "ward", seed)
    assert len(train) and len(test) and sorted([*train, *test]) == list(range(len(pairs)))
    assert not set(pairs["ward"][train]) & set(pairs["ward"][test])
    assert abs(len(holdout(pairs, share, seed=seed)[1]) - share * len(pairs)) <= 1


@quick
@given(st.integers(3, 20), seeds)
def test_a_draw_holds_even_a_class_of_one(k, seed):
    pairs = pd.DataFrame({"label": ["yes"] * 30 + ["no"] * 9 + ["maybe"]}, index=range(40, 0, -1))
    train, validation = draw(pairs, k, seed)
    assert len(train) == len(validation) == k and len({*train, *validation}) == 2 * k
    assert pairs["label"].iloc[train].nunique() == 3


def test_a_missing_group_is_refused():
    pairs = pd.DataFrame({"sentence1": list("abc"), "sentence2": list("def"), "ward": ["1", " ", "2"]})
    with pytest.raises(InputError, match="row 2: the group column"):
        folds(pairs, 2, "ward")
    with pytest.raises(InputError, match="no column 'patient'"):
        holdout(pairs, group="patient")


@quick
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=30))
def test_metrics_match_the_libraries(rows):
    gold, predicted = np.array(rows).T
    words = [[f"class {value}" for value in side] for side in (gold, predicted)]
    assert mae(gold, predicted) == pytest.approx(metrics.mean_absolute_error(gold, predicted))
    assert accuracy(*words) == pytest.approx(metrics.accuracy_score(*words))
    assert macro_f1(*words) == pytest.approx(metrics.f1_score(*words, average="macro", zero_division=0))
    if np.ptp(gold) and np.ptp(predicted):
        assert pearson(gold, predicted * 1e-200) == pytest.approx(stats.pearsonr(gold, predicted).statistic)
        assert spearman(gold, predicted) == pytest.approx(stats.spearmanr(gold, predicted).statistic)
    else:
        with pytest.raises(ConstantError, match="labels" if np.ptp(predicted) else "predictions"):
            pearson(gold, predicted)


@quick
@given(st.integers(0, 999))
def test_each_resample_measures_as_the_libraries_do(seed):
    rng = np.random.default_rng(seed)
    (gold, guess), draws = rng.integers(4, size=(2, 30)), rng.integers(30, size=(3, 30))
    theirs = {
        "pearson": lambda a, b: stats.pearsonr(a, b).statistic,
        "spearman": lambda a, b: stats.spearmanr(a, b).statistic,
        "mae": metrics.mean_absolute_error,
        "bias": lambda a, b: b.mean() - a.mean(),
        "accuracy": metrics.accuracy_score,
        "macro_f1": lambda a, b: metrics.f1_score(a, b, average="macro", zero_division=0),
    }
    for name, measure in (score_measures(gold * 1.0, guess * 1.0) | class_measures(gold, guess)).items():
        assert np.allclose(measure(draws), [theirs[name](gold[rows], guess[rows]) for rows in draws])


def test_intervals_match_scipys_bootstrap():
    rng = np.random.default_rng(0)
    gold = rng.normal(size=200)
    a, b = gold + rng.normal(size=200) / 2, gold + rng.normal(size=200)

    def by_scipy(values):
        return tuple(stats.bootstrap([values], np.mean, method="percentile", rng=rng).confidence_interval)

    assert score_report(gold, a)["intervals"]["mae"] == pytest.approx(by_scipy(abs(a - gold)), abs=0.006)
    hits = class_report(gold > 0, a > 0)["intervals"]["accuracy"]
    assert hits == pytest.approx(by_scipy((gold > 0) == (a > 0)), abs=0.011)
    errors_a, errors_b = (resampled(score_measures(gold, guess)["mae"], 200) for guess in (a, b))
    gain = interval_of(errors_a - errors_b)
    assert gain == pytest.approx(by_scipy(abs(a - gold) - abs(b - gold)), abs=0.015)


@pytest.mark.parametrize(("gold", "predicted"), [([1], [2]), ([1, 2], [2, 1]), ([0, 0, 0, 1], [0, 1, 2, 3])])
def test_tiny_reports_are_plain_json(gold, predicted):
    for report in (score_report(gold, predicted), class_report(gold, predicted)):
        assert json.loads(json.dumps(report, allow_nan=False)) == report
        assert all(low <= report[name] <= high for name, (low, high) in report["intervals"].items())


@pytest.mark.parametrize("predicted", [[1, float("nan")], [1], [[1], [2]], ["a", "b"], [1, None]])
def test_bad_predictions_are_refused(predicted):
    for report in (score_report, class_report):
        with pytest.raises(InputError):
            report([1, 2], predicted)
