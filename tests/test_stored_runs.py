"""Stored runs are found again, sum up to the stored figures, and come out the same when they are made again."""

import json
import shutil
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
from notebook_cells import code_cells, run_cells

from eara_nb import PromptModel, SimilarityModel, build_index, load_dataset
from eara_nb.data._work import Cache
from eara_nb.engine import _index, _training
from eara_nb.engine._toys import toy_checkpoint
from eara_nb.study import Baseline, Holdout, Study, _runner, load_result, summarise
from eara_nb.study._baselines import check_up
from eara_nb.study._catalogue import CATALOGUE, build_study
from eara_nb.study._options import Options
from eara_nb.study._runner import METHOD_VERSIONS, Probe, Run, plan, run_file
from eara_nb.study._summaries import load_summary

ROOT = Path(__file__).parents[1]
RESULTS, TINY, SAVED = ROOT / "data/results", ROOT / "tests/stored/study-1", ROOT / "tests/stored/results-1"
SAMPLE = Holdout(load_dataset("sample").head(24))
(SPLIT,), (CLAIMS,) = SAMPLE.splits(0), Holdout(load_dataset("sample-nli").head(24)).splits(0)
PROBE = Probe(observe=None, measures=None)
OLD = {"learning_rate": 5e-5, "tuned_layers": 6, "trial": False}  # the default recipe, as it was released
# Each run, by the key that release 0.1.0 gave it. There the default recipe stood for the tuned one too.
RELEASED = {
    "b40f6fe97a0a38f8": ("eara default", SimilarityModel(backbone="toy", settings=OLD | {"max_length": 400}), SPLIT),
    "02a2d891323fee77": ("eara notes", SimilarityModel(backbone="toy", recipe="notes"), SPLIT),
    "5f1ba01a99aea4d9": ("eara paper", SimilarityModel(backbone="toy", recipe="paper"), SPLIT, {"entities": PROBE}),
    "274e968d6f845dd3": ("prompt default", PromptModel(backbone="judge"), CLAIMS),
    "fcfc01dcf528a3a3": ("prompt tuned", PromptModel(backbone="toy"), SPLIT),
    "3e82903a6d4e1f4f": ("prompt tuned", PromptModel(backbone="judge", recipe="tuned", settings={"epochs": 2}), CLAIMS),
    "9e0da9dcf78de6f6": ("prompt paper", PromptModel(backbone="toy", recipe="paper"), CLAIMS),
    "1548a08d7cc7ac48": ("baseline", Baseline(backbone="toy"), SPLIT),
    "c14d09e04eb9808a": ("baseline", Baseline("untrained", backbone="toy"), SPLIT),
}
CUT = "f4ec925b1436933a"  # the default recipe at a max_length of 8


@pytest.fixture(scope="module")
def old_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    toy_checkpoint(folder / "toy")
    toy_checkpoint(folder / "judge", "deberta-v2", classes=("entailment", "neutral", "contradiction"))
    for key in [*RELEASED, CUT]:
        (folder / f"{key}.json").touch()
    return folder


@pytest.fixture
def released(old_folder, monkeypatch):
    "A folder with a file for each released key. A checkpoint's name stands for its revision, as when they were made."
    monkeypatch.chdir(old_folder)
    monkeypatch.setattr(_runner, "locate", lambda name: (name, name))
    return old_folder


@pytest.fixture(scope="module")
def cache():
    return Cache()


def runs(cache):
    return {key: Run(*run, cache=cache) for key, (_, *run) in RELEASED.items()}


def test_the_released_runs_are_found(released, cache):
    assert [run.file_in(released).stem for run in runs(cache).values()] == list(RELEASED)


def test_a_released_run_does_not_stand_for_todays_default(released, cache):
    run = Run(SimilarityModel(backbone="toy", settings={"max_length": 400}), SPLIT, cache=cache)
    assert not run.file_in(released).exists()


def test_a_released_run_on_texts_that_were_cut_is_made_again(released, cache, monkeypatch):
    run = Run(SimilarityModel(backbone="toy", settings=OLD | {"max_length": 8}), SPLIT, cache=cache)
    assert not run.file_in(released).exists()
    monkeypatch.setattr("eara_nb.store._runs._was_cut", lambda *arguments: False)
    assert run.file_in(released).stem == CUT  # so nothing else stood in its way


@pytest.mark.parametrize("method", ["eara default", "eara paper", "prompt tuned", "baseline"])
def test_a_new_version_discards_only_that_recipes_runs(released, cache, monkeypatch, method):
    before = {old: run.key for old, run in runs(cache).items()}
    monkeypatch.setitem(METHOD_VERSIONS, method, 2)
    expected = [old for old, (name, *_) in RELEASED.items() if name == method]
    expected += ["c14d09e04eb9808a"] * (method == "eara default")  # the untrained baseline is that recipe
    assert [old for old, run in runs(cache).items() if run.key != before[old]] == expected
    assert [old for old, run in runs(cache).items() if not run.file_in(released).exists()] == expected


def test_a_new_version_of_a_probe_discards_its_runs(released, cache):
    model = SimilarityModel(backbone="toy", recipe="paper")
    old, new = (Run(model, SPLIT, {"entities": PROBE._replace(version=n)}, cache=cache) for n in (1, 2))
    assert old.key != new.key and old.file_in(released).exists() and not new.file_in(released).exists()


def test_a_released_cross_validation_says_what_it_said():
    found = load_result(SAVED / "cv.json")
    verdict = "Worse than no training: Pearson's r differs by -0.261 [-0.515, -0.062] from the same model, untrained."
    assert found.verdict() == verdict
    assert found.table().set_index("arm").loc["model", "mae"] == "1.220 [0.921, 1.532]"
    error = (load_dataset("sample").head(24)["label"] - found.record["predictions"]["arms"]["model"]).abs().mean()
    assert error == pytest.approx(1.220, abs=1e-3)


def test_released_few_shot_draws_say_what_they_said(tmp_path):
    found = load_result(SAVED / "few-shot.json")
    assert found.differences()["pearson"].item().startswith("+0.067 [-0.179, +0.313]")
    assert found.table().set_index("arm").loc["with paraphrases", "spearman"].startswith("0.779")
    found.save(tmp_path / "again.json")
    assert load_result(tmp_path / "again.json") == found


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
    ours, stored = (leaves(each.record) for each in (summarise(study, copy), load_summary(study.name, folder)))
    assert ours.keys() == stored.keys(), study.name
    for path, leaf in stored.items():
        # Six digits are stored. Where two arms tie in a resample, the CPU's rounding moves the p-value.
        slack = 0.02 if path.endswith("/p") else 1e-9
        assert ours[path] == (pytest.approx(leaf, rel=2e-5, abs=slack) if isinstance(leaf, float) else leaf), path


def test_a_released_study_is_found_and_sums_up_as_it_did(monkeypatch, tmp_path):
    stored = load_summary("tiny", TINY)
    about, (comparison,) = stored.cell("sample", "model")["model"], stored.comparisons
    monkeypatch.setattr(_runner, "locate", lambda name: (name, about["backbone"]["revision"]))
    settings = {"epochs": 1, "folds": 1, "learning_rate": 1e-3, "max_length": 256}
    model = SimilarityModel(backbone="toy", recipe="paper", alignment=False, retrieval=False, settings=settings)
    arms = {"model": model, "spelling": Baseline("spelling cosine")}
    study = Study("tiny", {"sample": SAMPLE}, arms, comparisons={comparison["name"]: comparison["arms"]})
    assert {run_file(TINY, run) for run in plan(study)} == set(TINY.glob("runs/*"))
    assert_sums_up_as_stored(study, TINY, shutil.copytree(TINY, tmp_path / "copy"))


@pytest.fixture(scope="module")
def studies(open_data):
    "Every study that has runs in data/results: the papers', and those of the notebooks on our recipes."
    (notebook,) = ROOT.glob("nbs/reference/study/*_recipe_studies.ipynb")
    names = run_cells(takewhile(lambda source: "EARA_RERUN" not in source, code_cells(notebook)))
    with pytest.MonkeyPatch.context() as patch:  # the vectors are no part of a key, and take minutes
        patch.setattr(_index, "embed", lambda backbone, sentences, *rest: np.ones((len(sentences), 1), np.float32))
        variants = names["variants"](build_index("pubmedqa"))
    stored = [name for name in CATALOGUE if load_summary(name, RESULTS).cells]
    papers = [build_study(name, Options("cpu", verbose=False)) for name in stored]
    inference = names["inference_studies"](names["unrelated"])
    return {study.name: study for study in [*names["studies"], variants, *inference, *papers]}


@pytest.mark.slow
def test_our_results_are_the_planned_runs_and_sum_up_as_stored(studies, tmp_path):
    planned = {name: {run.key for run in plan(study)} for name, study in studies.items()}
    stored = {file.stem for file in RESULTS.glob("runs/*")}
    assert stored <= set().union(*planned.values())
    shutil.copytree(RESULTS / "runs", tmp_path / "runs")
    for name in studies:
        assert planned[name] <= stored, name
        assert_sums_up_as_stored(studies[name], RESULTS, tmp_path)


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
def test_a_stored_run_comes_out_the_same(studies, study, set, arm, monkeypatch):
    "If it does not, and the change was meant, raise the recipe's number in `METHOD_VERSIONS` and make its runs again."
    monkeypatch.setattr(_training, "training_type", lambda encoder: None)  # these were trained in 32 bits
    (run,) = plan(studies[study], {"set": [set], "arm": [arm], "seed": [0]})
    stored = json.loads(run_file(RESULTS, run).read_text())["test"]["prediction"]
    assert np.std(stored) > 0.02
    np.testing.assert_allclose(run.perform()["test"]["prediction"], stored, atol=1e-3)


@pytest.mark.slow
def test_tuning_wins_its_trial_on_the_sample_and_gives_the_stored_check_up():
    train, test = (load_dataset("sample", split) for split in ("train", "test"))
    model = SimilarityModel(verbose=False).fit(train, exclude=test)
    stored = json.loads((RESULTS / "checkup.json").read_text())["reports"]["model"]
    assert model.about_["tuned"] and abs(check_up(model.predict)["right"] - stored["right"]) <= 2  # CPUs round apart
