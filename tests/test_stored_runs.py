"""Stored runs keep their keys, sum up to the stored figures, and come out the same when they are made again."""

import json
import shutil
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
from notebook_cells import code_cells, run_cells

from eara_nb import PromptModel, SimilarityModel, build_index, load_dataset
from eara_nb.data._files import Cache
from eara_nb.retrieval import _index
from eara_nb.study import _runner
from eara_nb.study._baselines import Baseline
from eara_nb.study._catalogue import CATALOGUE, Options, build_study
from eara_nb.study._protocols import Holdout
from eara_nb.study._runner import METHOD_VERSIONS, Probe, Run, Study, plan, run_file
from eara_nb.study._summaries import load_summary, summarise

ROOT = Path(__file__).parents[1]
RESULTS, TINY = ROOT / "data/results", ROOT / "tests/stored/study-1"
SAMPLE = Holdout(load_dataset("sample").head(24))
(SPLIT,) = SAMPLE.splits(0)
PROBE = Probe(observe=None, measures=None)
# What release 0.1.0 gave for `keys()`.
RELEASED = {
    "bi-encoder": "d9bf0c662e982a03",
    "cross-encoder": "d835bc1a1cead64e",
    "prompt": "ab76aca78aa82340",
    "baseline": "5c70d42839d12dc4",
}


@pytest.fixture
def version_1(monkeypatch):
    "Every method at version 1, and each checkpoint's name for its revision, so that none is opened."
    for method in METHOD_VERSIONS:
        monkeypatch.setitem(METHOD_VERSIONS, method, 1)
    monkeypatch.setattr(_runner, "locate", lambda name: (name, name))


@pytest.fixture(scope="module")
def cache():
    return Cache()


def keys(cache, probe=PROBE):
    runs = {
        "bi-encoder": Run(SimilarityModel(), SPLIT, cache=cache),
        "cross-encoder": Run(
            SimilarityModel(recipe="paper", settings={"retrieved_score": "shared"}),
            SPLIT,
            {"entities": probe},
            cache=cache,
        ),
        "prompt": Run(PromptModel(), SPLIT, cache=cache),
        "baseline": Run(Baseline(), SPLIT, cache=cache),
    }
    return {method: run.key for method, run in runs.items()}


def changed(keys):
    return [method for method, key in keys.items() if key != RELEASED[method]]


def test_version_1_gives_the_released_keys(version_1, cache):
    assert keys(cache) == RELEASED


@pytest.mark.parametrize("method", METHOD_VERSIONS)
def test_a_new_version_changes_only_that_methods_keys(version_1, cache, monkeypatch, method):
    monkeypatch.setitem(METHOD_VERSIONS, method, 2)
    second = keys(cache)
    monkeypatch.setitem(METHOD_VERSIONS, method, 3)
    assert changed(second) == [method] and keys(cache)[method] != second[method]


def test_a_new_version_of_a_probe_changes_only_the_keys_of_its_runs(version_1, cache):
    assert changed(keys(cache, PROBE._replace(version=2))) == ["cross-encoder"]


@pytest.mark.parametrize("kind", [SimilarityModel, PromptModel])
def test_your_own_alignment_losses_are_told_apart(toy, cache, kind):
    def loss(power, **attributes):
        def function(attention, types, mask):
            return (attention**power).mean()

        vars(function).update(attributes)
        return function

    choices = [loss(2), loss(2), loss(3), loss(2, resources={"version": "2"}), True, False]
    found = [Run(kind(backbone=toy, alignment=each), SPLIT, cache=cache).key for each in choices]
    assert found[0] == found[1] and len(set(found)) == 5


def leaves(value, path=""):
    "Each number and text in nested lists and dictionaries, by its path."
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for name, item in items for place, leaf in leaves(item, f"{path}/{name}").items()}


def assert_sums_up_as_stored(study, folder, copy):
    ours, stored = (leaves(vars(each)) for each in (summarise(study, copy), load_summary(study.name, folder)))
    assert list(ours) == list(stored), study.name
    for path, leaf in stored.items():
        # Six digits are stored. Where two arms tie in a resample, the CPU's rounding moves the p-value.
        slack = 0.02 if path.endswith("/p") else 1e-9
        assert ours[path] == (pytest.approx(leaf, rel=2e-5, abs=slack) if isinstance(leaf, float) else leaf), path


def test_a_released_study_is_found_and_sums_up_as_it_did(version_1, monkeypatch, tmp_path):
    stored = load_summary("tiny", TINY)
    about, (comparison,) = stored.cell("sample", "model")["model"], stored.comparisons
    monkeypatch.setattr(_runner, "locate", lambda name: (name, about["backbone"]["revision"]))
    model = SimilarityModel(
        backbone="toy", recipe="paper", alignment=False, retrieval=False, settings=about["settings"]
    )
    arms = {"model": model, "spelling": Baseline("spelling cosine")}
    study = Study("tiny", {"sample": SAMPLE}, arms, comparisons={comparison["name"]: comparison["arms"]})
    assert {run_file(TINY, run) for run in plan(study)} == set(TINY.glob("runs/*"))
    assert_sums_up_as_stored(study, TINY, shutil.copytree(TINY, tmp_path / "copy"))


@pytest.fixture(scope="module")
def studies(open_data):
    "Every study that has a summary in data/results: the papers', and those of the notebooks on our recipes."
    (notebook,) = ROOT.glob("nbs/reference/study/*_recipe_studies.ipynb")
    names = run_cells(takewhile(lambda source: "EARA_RERUN" not in source, code_cells(notebook)))
    with pytest.MonkeyPatch.context() as patch:  # the vectors are no part of a key, and take minutes
        patch.setattr(_index, "embed", lambda backbone, sentences, *rest: np.ones((len(sentences), 1), np.float32))
        variants = names["variants"](build_index("pubmedqa"))
    (notebook,) = ROOT.glob("nbs/reference/study/*_inference_studies.ipynb")
    more = run_cells(takewhile(lambda source: "EARA_RERUN" not in source, code_cells(notebook)))
    papers = [
        build_study(name, Options("cpu", verbose=False)) for name in CATALOGUE if load_summary(name, RESULTS).cells
    ]
    return {study.name: study for study in [*names["studies"], variants, *more["studies"](more["unrelated"]), *papers]}


@pytest.mark.slow
def test_our_results_are_the_planned_runs_and_sum_up_as_stored(studies, tmp_path):
    planned = {run_file(RESULTS, run) for study in studies.values() for run in plan(study)}
    assert planned == set(RESULTS.glob("runs/*"))
    shutil.copytree(RESULTS / "runs", tmp_path / "runs")
    for study in studies.values():
        assert_sums_up_as_stored(study, RESULTS, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pairs were cut")
@pytest.mark.parametrize(
    ("study", "set", "arm"),
    [
        ("recipe-16", "BIOSSES", "line"),
        ("recipe-16", "BIOSSES", "default"),
        ("prompt-16", "BIOSSES", "default"),
        ("prompts-ebmsass", "ebmsass 16", "plain fine-tuning"),
        ("prompts-ebmsass", "ebmsass 16", "with paraphrases"),
    ],
)
def test_a_stored_run_comes_out_the_same(studies, study, set, arm):
    "If it does not, and the change was meant, raise the method's number in `METHOD_VERSIONS` and make its runs again."
    (run,) = plan(studies[study], {"set": [set], "arm": [arm], "seed": [0]})
    stored = json.loads(run_file(RESULTS, run).read_text())["test"]["prediction"]
    assert np.std(stored) > 0.02
    np.testing.assert_allclose(run.perform()["test"]["prediction"], stored, atol=1e-3)
