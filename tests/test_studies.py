"""The runner and `eara reproduce`, on toy checkpoints and invented pairs."""

import json
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.base import clone

from eara_nb import InputError, PromptModel, SimilarityModel, cross_validate, few_shot, load_dataset
from eara_nb.data import _metrics
from eara_nb.data._work import Cache
from eara_nb.engine._toys import toy_checkpoint
from eara_nb.study import (
    Baseline,
    Draws,
    Holdout,
    OutOfFold,
    Search,
    Study,
    _protocols,
    load_result,
    run_study,
    summarise,
)
from eara_nb.study._catalogue import CATALOGUE, build_study
from eara_nb.study._options import GATED, Options
from eara_nb.study._runner import Probe, made_from, plan, run_file
from eara_nb.study._summaries import load_summary
from eara_nb.study._verdicts import verdict
from eara_nb.tools._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*pairs were cut", "ignore:The labels of")
SEEDED = settings(derandomize=True, deadline=None, max_examples=25)
COLUMNS = ["sentence1", "sentence2", "label"]
SCORES, CLASSES = (load_dataset(name)[COLUMNS] for name in ("sample", "sample-nli"))
LINE = Study("line", {"sample": OutOfFold(SCORES.head(20), 2)}, {"line": Baseline("spelling cosine", line=True)})
PROGRAM = "import sys; from eara_nb.tools._cli import main; sys.exit(main())"


def reproduce(*args):
    assert main(["reproduce", *map(str, args), "--quiet"]) == 0


def plain_model(toy, **settings):
    settings = {"folds": 1, "epochs": 1, **settings}
    switches = {"alignment": False, "retrieval": False, "paraphrases": False, "verbose": False}
    return SimilarityModel(backbone=toy, recipe="paper", settings=settings, **switches)


def stored(folder):
    return {file.name: json.loads(file.read_text())["test"] for file in folder.glob("runs/*.json")}


@SEEDED
@given(st.integers(20, 60), st.integers(2, 5), st.integers(0, 99), st.sampled_from([None, 0.25, 6]), st.booleans())
def test_no_row_has_two_roles(count, k, seed, test, validation):
    pairs = SCORES.head(count)
    folds = OutOfFold(pairs, k).splits(seed)
    assert sorted(row for split in folds for row in split.test["id"]) == list(range(count))
    others = [Draws(pairs, k, test, validation), Holdout(pairs, test or 0.2, 3 if validation else None)]
    for split in [*folds, *(protocol.splits(seed)[0] for protocol in others)]:
        assert pd.concat([split.train, split.validation, split.test])["id"].is_unique


@SEEDED
@given(st.floats(-1, 1), st.floats(0.001, 1), st.floats(0, 1), st.none() | st.floats(-1, 1))
def test_a_wider_interval_never_decides_more(middle, width, more, claimed):
    narrow, wide = (verdict({"interval": (middle - w, middle + w)}, claimed) for w in (width, width + more))
    assert narrow != "too noisy to tell" or wide == narrow


def test_a_search_chooses_on_validation_even_against_the_test(toy, tmp_path):
    validation = SCORES[20:40]
    reversed_test = validation.assign(label=5 - validation["label"])  # whatever wins on validation loses here
    search = Search(plain_model(toy), {"learning_rate": [1e-5, 1e-3, 1e-2]})
    study = Study("search", {"sample": Holdout(SCORES[:20], reversed_test, validation)}, {"searched": search})
    assert run_study(study, tmp_path, verbose=False) == 3
    on_test = {
        run.place["tried"]["learning_rate"]: _metrics.pearson(
            reversed_test["label"], json.loads(run_file(tmp_path, run).read_text())["test"]["prediction"]
        )
        for run in plan(study)
    }
    cell = summarise(study, tmp_path).cell("sample", "searched")
    assert len(set(on_test.values())) == 3 and cell["chosen"] == [{"learning_rate": min(on_test, key=on_test.get)}]
    assert cell["metrics"]["pearson"]["value"] == pytest.approx(min(on_test.values()), abs=1e-5)


def test_without_validation_pairs_a_search_chooses_on_the_models_own_folds(toy, tmp_path):
    model, lengths = SimilarityModel(backbone=toy, retrieval=False, settings={"epochs": 0}, verbose=False), [16, 400]
    protocol = Holdout(SCORES[:30], SCORES[30:40])
    study = Study("search", {"sample": protocol}, {"searched": Search(model, {"max_length": lengths})})
    run_study(study, tmp_path, verbose=False)
    fits = {n: clone(model).set_params(settings={"epochs": 0, "max_length": n}).fit(SCORES[:30]) for n in lengths}
    figures = {n: fit.about_["held_out"]["pearson"] for n, fit in fits.items()}
    for order in (lengths, lengths[::-1]):
        searched = replace(study, arms={"searched": Search(model, {"max_length": order})})
        assert summarise(searched, tmp_path).cells[0]["chosen"] == [{"max_length": max(figures, key=figures.get)}]


def test_cross_validating_two_models_equals_a_study_of_them(toy, tmp_path):
    models, pairs = {"mine": plain_model(toy, learning_rate=1e-3), "plain": plain_model(toy)}, SCORES[:24]
    pairs = pairs[pairs["sentence1"].str.len() + pairs["sentence2"].str.len() < 190]  # the toy reads these whole
    found = cross_validate(models, pairs, folds=2)
    study = Study("same", {"sample": OutOfFold(pairs, 2)}, models, comparisons={"mine minus plain": ("mine", "plain")})
    run_study(study, tmp_path, verbose=False)
    columns = ["name", "pearson", "spearman", "mae"]
    assert found.differences()[columns].equals(summarise(study, tmp_path).differences()[columns])
    r = {
        name: stats.pearsonr(pairs["label"], each).statistic
        for name, each in found.record["predictions"]["arms"].items()
    }
    assert found.differences()["pearson"].item().startswith(f"{r['mine'] - r['plain']:+.3f} [")
    found.save(tmp_path / "cv.json")
    assert load_result(tmp_path / "cv.json") == found


def test_a_pair_that_one_model_cannot_answer_is_left_out_for_both(toy):
    pairs = SCORES[:20].copy()
    pairs.loc[3, "sentence1"] = "No fever. " * 110
    models = {"long": plain_model(toy, max_length=500, epochs=0), "short": plain_model(toy, max_length=300, epochs=0)}
    found = cross_validate(models, pairs, folds=2)
    answers = pd.DataFrame(found.record["predictions"]["arms"])
    assert answers["long"].notna().all() and answers["short"].isna().tolist() == [row == 3 for row in range(20)]
    error = (answers["long"] - pairs["label"]).drop(3).abs().mean()
    assert found.cells[0]["metrics"]["mae"]["value"] == pytest.approx(error, abs=1e-4)
    assert {cell["n"] for cell in found.cells} == {19} and "1 pairs got no answer" in found.verdict()


@pytest.mark.parametrize(("models", "message"), [({}, "no model"), ({"majority": SimilarityModel()}, "a baseline")])
def test_models_that_cannot_be_compared_are_refused(models, message, no_training):
    with pytest.raises(InputError, match=message):
        cross_validate(models, SCORES[:40])


def test_few_shot_takes_the_frozen_recipe(tmp_path):
    judge = toy_checkpoint(tmp_path / "judge", "deberta-v2", classes=("entailment", "neutral", "contradiction"))
    model, test = PromptModel(backbone=judge, settings={"max_length": 400}, verbose=False), CLASSES[40:52]
    found = few_shot(model, CLASSES[:40], test, k=9, seeds=2)
    each = [(test["label"] == draw["arms"]["with paraphrases"]).mean() for draw in found.record["predictions"]]
    assert found.cell("", "with paraphrases")["metrics"]["accuracy"]["seeds"] == pytest.approx(each, abs=1e-5)
    found.save(tmp_path / "few.json")
    assert load_result(tmp_path / "few.json") == found


def test_classes_keep_their_probabilities_and_no_text_or_label(toy, tmp_path):
    model = PromptModel(backbone=toy, recipe="paper", paraphrases=False, settings={"epochs": 1}, verbose=False)
    study = Study("classes", {"sample": Draws(CLASSES, 8, test=12)}, {"prompt": model}, seeds=[0, 1])
    run_study(study, tmp_path, only={"seed": [1]}, verbose=False)
    cell = summarise(study, tmp_path).cell("sample", "prompt")
    (test,) = stored(tmp_path).values()
    assert cell["seeds"] == [1] and set(test) == {"id", "prediction", "probabilities"}
    gold = pd.get_dummies(CLASSES["label"]).to_numpy()[test["id"]]
    assert cell["metrics"]["log_loss"]["value"] == pytest.approx(-np.log(test["probabilities"])[gold].mean(), abs=1e-4)
    text = "".join(file.read_text() for file in tmp_path.rglob("*.json"))
    assert not any(sentence in text for sentence in [*CLASSES["sentence1"], *CLASSES["sentence2"]])


def test_a_failed_run_costs_no_other(toy, tmp_path):
    def refuse_seed_zero(model, split):
        return {"inverse": [1 / model.seed] * len(split.test)}

    probes = {"fragile": Probe(refuse_seed_zero, lambda columns, trial: {})}
    study = Study("fails", {"sample": Holdout(SCORES[:12])}, {"plain": plain_model(toy)}, seeds=range(3), probes=probes)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        run_study(study, tmp_path, executor=pool, verbose=False)
    assert summarise(study, tmp_path).cell("sample", "plain")["seeds"] == [1, 2]


def test_a_bad_arm_is_refused_before_any_run(toy, tmp_path):
    study = replace(LINE, arms={**LINE.arms, "bad": plain_model(toy, scale=(0, 1))})
    with pytest.raises(InputError, match="outside the scale"):
        run_study(study, tmp_path)
    assert not stored(tmp_path)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *((cross_validate, {"folds": value}) for value in (True, 2.5, "5")),
        *((cross_validate, {name: True}) for name in ("group", "checkpoints", "cache")),
        *((few_shot, {"seeds": value}) for value in (True, 2.5, "10", None, [0, 1.5], [True])),
        *((few_shot, {name: True}) for name in ("k", "baseline", "checkpoints")),
        *((few_shot, {"per_class": value}) for value in ("no", 8, len, 1, None)),
        *((each, {"model": value}) for each in (cross_validate, few_shot) for value in (SimilarityModel, "model")),
        (cross_validate, {"model": {"mine": "model"}}),
    ],
)
def test_an_argument_of_the_wrong_kind_is_refused(function, arguments, no_training):
    (name,), arguments = arguments, {"model": SimilarityModel(), **arguments}
    with pytest.raises(InputError, match=f"{name} is .* Give"):
        function(arguments.pop("model"), SCORES[:40], **arguments)


def test_changed_labels_are_not_resumed_over(tmp_path):
    run_study(LINE, tmp_path, verbose=False)
    corrected = replace(LINE, sets={"sample": OutOfFold(SCORES.head(20).replace({"label": {0.0: 0.5}}), 2)})
    with pytest.raises(InputError, match="no finished run"):
        summarise(corrected, tmp_path)
    assert run_study(corrected, tmp_path, verbose=False) == 2


@pytest.mark.parametrize(("old", "new", "message"), [("}\n", "", "damaged"), ('"version":1', '"version":9', "Upgrade")])
def test_an_unreadable_run_is_named(tmp_path, old, new, message):
    run_study(LINE, tmp_path, verbose=False)
    file = run_file(tmp_path, plan(LINE)[0])
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"{file.name}.*{message}"):
        summarise(LINE, tmp_path)


def test_the_arguments_import_nothing_heavy():
    check = "import sys, eara_nb.tools._reproduce; assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.fixture
def invented_data(tmp_path, monkeypatch):
    "Our samples in the gated sets' formats under EARA_DATA, and in place of the open sets and corpora."
    for name, (train, test) in GATED.items():
        train, test = tmp_path / train, tmp_path / test
        train.parent.mkdir()
        if name == "mednli":
            table = CLASSES.rename(columns={"label": "gold_label"}).assign(pairID=CLASSES.index.astype(str))
            table[:40].to_json(train, orient="records", lines=True)
            table[40:60].to_json(test, orient="records", lines=True)
        else:
            train.write_text("".join(f"{a}\t{b}\t{score}\n" for a, b, score in SCORES[:40].to_numpy()))
            test.write_text("".join(f"{a}\t{b}\n" for a, b, _ in SCORES[40:60].to_numpy()))
            test.with_suffix(".gs.sim.txt").write_text("".join(f"{score}\n" for score in SCORES["label"][40:60]))
    sets = {
        ("biosses", None): SCORES[60:100],
        ("ebmsass", None): SCORES[100:150],
        ("ehr-rel", None): SCORES.sample(3100, replace=True, random_state=0)
        .assign(
            sentence1=[f"dyspnea {i % 700}" for i in range(3100)], sentence2=[f"pain {i % 301}" for i in range(3100)]
        )
        .reset_index(drop=True),
        ("umnsrs", None): SCORES[:100],
        ("mts-dialog-scores", None): SCORES[:40].assign(label=SCORES["label"][:40] / 5),
        ("healthver", "dev"): CLASSES[60:130],
        ("healthver", "test"): CLASSES[130:150],
    }
    monkeypatch.setattr(_protocols, "load_dataset", lambda name, split: sets[name, split])
    monkeypatch.setenv("EARA_DATA", str(tmp_path))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("size", ["cpu", "full"])
def test_every_study_can_be_planned_and_sent_to_a_worker(invented_data, toy, size):
    for name in CATALOGUE:
        runs = plan(build_study(name, Options(size, [toy], corpus="sample")))
        for run in {run.place["arm"]: run for run in runs}.values():
            made_from(run.model, run.split.train, run.cache)  # which checks the model
        assert pickle.loads(pickle.dumps(replace(runs[-1], cache=Cache()))).key == runs[-1].key


@pytest.mark.slow
def test_every_study_runs_and_every_claim_gets_a_finding(invented_data, toy):
    out = invented_data / "results"
    reproduce("all", "--backbone", toy, "--out", out)
    assert all(load_summary(name, out).cells for name in CATALOGUE) and not list(out.glob("report/*verdicts*"))
    reproduce("--redraw", "--size", "cpu", "--out", out)
    endings = pd.Series([file.suffix for file in (out / "report").iterdir()]).value_counts().to_dict()
    assert endings == {".md": 14, ".csv": 14, ".tex": 14, ".png": 7, ".pdf": 7}
    table = pd.read_csv(out / "report/both-verdicts.csv")
    assert "direct" not in set(table["evidence"])  # a toy is none of the papers' backbones
    unjudged = set(table["claim"]) - set(table.query("evidence == 'stand-in'")["claim"])
    assert {claim.partition(" (")[0] for claim in unjudged} == {
        "EARA beats the best earlier result",  # it has no stand-in
        "They lower the spread over draws",  # too few seeds
        "The paper's own glossary helps",  # no dump
    }
    text = "".join(file.read_text() for file in out.rglob("*.*") if file.suffix not in (".png", ".pdf"))
    assert not any(sentence in text for pairs in (SCORES, CLASSES) for sentence in pairs["sentence1"])


@pytest.mark.slow
def test_killed_and_shared_equals_unbroken_on_workers(toy, tmp_path):
    SCORES[:60].to_csv(tmp_path / "own.csv", index=False)
    study = ["eara-masking", "--data", str(tmp_path / "own.csv"), "--backbone", toy]
    reproduce(*study, "--out", tmp_path / "whole", "--workers", 2)

    command = [sys.executable, "-c", PROGRAM, "reproduce", *study, "--quiet", "--out", str(tmp_path / "broken")]
    with subprocess.Popen(command) as victim:
        while victim.poll() is None and not list(tmp_path.glob("broken/runs/*.json")):
            time.sleep(0.02)
        victim.kill()
    survivors = {file: file.stat().st_mtime_ns for file in tmp_path.glob("broken/runs/*.json")}
    assert 0 < len(survivors) < len(stored(tmp_path / "whole"))
    with subprocess.Popen([*command, "--only", "arm=80%", "--only", "arm=100%"]) as helper:
        reproduce(*study, "--out", tmp_path / "broken")
    assert helper.returncode == 0 and all(file.stat().st_mtime_ns == when for file, when in survivors.items())
    whole, broken = stored(tmp_path / "whole"), stored(tmp_path / "broken")
    assert whole.keys() == broken.keys()
    assert all(np.allclose(whole[key]["prediction"], broken[key]["prediction"], atol=1e-3) for key in whole)
