"""A program written against release 0.1.0 keeps working: its calls, its flags, the columns it reads, and its scores.

`stored/released-0.1.0.json` is what the four `observe_` functions gave on that release. Never remake it.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import eara_nb
from eara_nb import PromptModel, SimilarityModel, load_dataset, load_model
from eara_nb.tools._cli import build_parser, main
from eara_nb.words._concepts import ConceptTable, default_concept_table

STORED = Path(__file__).parent / "stored"
PAIR = "Lasix 40 mg eased her dyspnea.", "She is less short of breath on furosemide 80 mg."
# The manual's example of a study imports these.
STUDY_NAMES = {
    "_baselines": ["Baseline"],
    "_protocols": ["Draws", "Holdout", "OutOfFold", "Rows"],
    "_runner": ["Search", "Study", "run_study"],
    "_summaries": ["flipped_pairs", "summarise"],
}
QUICK = {"epochs": 2, "learning_rate": 1e-3}
FITS = {
    "similarity, default": (SimilarityModel, "bert", "sample", {"settings": {"learning_rate": 2e-4}}),
    "similarity, twin by name": (SimilarityModel, "mpnet", "sample", {"settings": {"network": "twin", "epochs": 0}}),
    "similarity, paper": (SimilarityModel, "bert", "sample", {"recipe": "paper", "settings": QUICK | {"folds": 2}}),
    "similarity, paper varied": (
        SimilarityModel,
        "distilbert",
        "sample",
        {
            "recipe": "paper",
            "paraphrases": True,
            "settings": QUICK
            | {"folds": 1, "head": "stock", "neighbours": 2, "align_to": "logits", "align_heads": [1, 3]}
            | {"align_layer": 1, "align_rows": "entities", "align_fewest": 2, "align_temperature": 0.5},
        },
    ),
    "prompt, default classes": (PromptModel, "roberta", "sample-nli", {"companion": "bert", "settings": QUICK}),
    "prompt, default scores": (PromptModel, "roberta", "sample", {"alignment": True, "settings": QUICK}),
    "prompt, paper": (PromptModel, "roberta", "sample-nli", {"recipe": "paper", "settings": QUICK}),
}


@pytest.fixture(scope="module")
def released():
    return json.loads((STORED / "released-0.1.0.json").read_text())


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in found]


def members(name, kind):
    "The signature of each of our public methods of a class, and None for each of its fields and properties."
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    found = dict.fromkeys(each for each in fields if not each.startswith("_"))
    for base in (base for base in reversed(kind.__mro__) if base.__module__.startswith("eara_nb")):
        found |= {
            each: parameters(getattr(kind, each)) if callable(getattr(kind, each)) else None
            for each in vars(base)
            if each == "__call__" or not each.startswith("_")
        }
    return {f"{name}.{each}": value for each, value in found.items() if not each.startswith("set_")}


def observe_calls(toy):
    things = {name: getattr(eara_nb, name) for name in eara_nb.__all__ if name != "InputError"}
    for module, names in STUDY_NAMES.items():
        things |= {name: getattr(import_module(f"eara_nb.study.{module}"), name) for name in names}
    calls = {name: parameters(thing) for name, thing in things.items()}
    model = load_model(STORED / "model-1-twin")
    given = {
        "explanation": model.explain(*PAIR),
        "matches": eara_nb.match(model, list(PAIR)),
        "index": eara_nb.build_index(list(PAIR), toy, verbose=False),
        "span": eara_nb.tag(PAIR[0])[0],
        "insertion": eara_nb.Glossary()(PAIR[0])[0],
    }
    for name, kind in (things | {name: type(value) for name, value in given.items()}).items():
        calls |= members(name, kind) if inspect.isclass(kind) else {}
    return calls


def observe_flags():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    flags = {}
    for command, parser in commands.choices.items():
        places = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            for flag in action.option_strings or [f"argument {places.index(action) + 1}"]:
                choices = action.choices and list(action.choices)
                flags[f"{command} {flag}"] = [action.nargs, action.const, action.default, action.required, choices]
    return flags


def fields_of(value, path=""):
    "The path to each value of nested dictionaries. A list counts by its first item."
    if isinstance(value, dict):
        return [found for key, item in value.items() for found in fields_of(item, f"{path}/{key}")]
    return fields_of(value[0], path) if isinstance(value, list) and value else [path]


def observe_columns(toy, folder):
    def output(*words):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
            assert main(list(map(str, words))) == 0
        return out.buffer.getvalue().decode()

    scores, classes, notes = STORED / "model-1-twin", STORED / "model-1-classes", folder / "notes.csv"
    pairs, claims = load_dataset("sample").head(24), load_dataset("sample-nli").head(24)
    pairs.to_csv(scored := folder / "pairs.csv", index=False)
    claims.to_csv(classed := folder / "claims.csv", index=False)
    pd.DataFrame({"id": range(8), "patient": "p", "text": [*pairs["sentence1"][:4]] * 2}).to_csv(notes, index=False)
    tables = {
        "predict scores": ["predict", scores, scored, "--details", "--interval"],
        "predict classes": ["predict", classes, classed, "--details"],
        "match": ["match", scores, notes],
        "match in groups": ["match", scores, notes, "--group", "patient"],
        "match clusters": ["match", scores, notes, "--threshold", "3", "--clusters"],
        "match to label": ["match", scores, notes, "--to-label", "3"],
    }
    records = {
        "check": ["check", scored],
        "evaluate scores": ["evaluate", scores, scored, "--train", scored],
        "evaluate classes": ["evaluate", classes, classed],
        "tag": ["tag", PAIR[0]],
        "paraphrase": ["paraphrase", PAIR[0]],
    }
    found = {name: output(*words).splitlines()[0].split(",") for name, words in tables.items()}
    found |= {name: fields_of(json.loads(output(*words, "--json"))) for name, words in records.items()}
    found["read_pairs"] = list(eara_nb.read_pairs(scored))
    model = SimilarityModel(backbone=toy, settings={"epochs": 0}, verbose=False)
    for name, result in {
        "cross_validate": eara_nb.cross_validate(model, pairs, folds=2),
        "few_shot": eara_nb.few_shot(model, pairs, k=8, seeds=2),
    }.items():
        found[name], found[f"{name} table"] = fields_of(dict(result.record)), list(result.table())
    return found


def observe_fit(name, toys, folder):
    kind, family, data, arguments = FITS[name]
    arguments = {key: toys[value] if key == "companion" else value for key, value in arguments.items()}
    pairs, new = load_dataset(data, "train").head(18), load_dataset(data, "test").head(8)
    model = kind(backbone=toys[family], seed=3, device="cpu", verbose=False, **arguments).fit(pairs, checkpoints=folder)
    found = {"answers": getattr(model, "predict_proba", model.predict)(new).round(6).tolist()}
    found["losses"] = [round(check["loss"], 6) for history in model.about_["history"] for check in history]
    # Work that was left unfinished resumes only if these stay as they were.
    found["files"] = sorted(file.name for file in folder.glob("network-*"))
    facts = json.loads((folder / "work.json").read_text())["facts"] if found["files"] else {}
    found["facts"] = {fact: facts.get(fact) for fact in ("data", "settings", "label words", "tags or paraphrases")}
    return found | {"about": fields_of(model.about_)}


def test_every_call_still_binds(released, toy):
    calls = observe_calls(toy)
    assert issubclass(eara_nb.InputError, ValueError)
    for name, old in released["calls"].items():
        assert name in calls
        new = calls[name] or []
        positional = [each for each in old or [] if each[1].startswith("POSITIONAL")]
        assert new[: len(positional)] == positional, name
        assert all(each in new for each in old or []), name
        assert all(default != "required" for *_, default in (each for each in new if each not in old)), name


def test_every_flag_means_what_it_meant(released):
    flags = json.loads(json.dumps(observe_flags()))
    for name, (*old, choices) in released["flags"].items():
        assert flags[name][:-1] == old, name
        assert set(choices or []) <= set(flags[name][-1] or []), name
    commands = {name.split()[0] for name in released["flags"]}  # a new command may require what it likes
    added = [name for name in flags.keys() - released["flags"].keys() if name.split()[0] in commands]
    assert not [name for name in added if flags[name][3]]


@pytest.mark.filterwarnings("ignore")
def test_every_column_stays(released, toy, tmp_path):
    columns = observe_columns(toy, tmp_path)
    for name, old in released["columns"].items():
        if old[0].startswith("/"):
            assert set(old) <= set(columns[name]), name
        else:
            assert columns[name][: len(old)] == old, name


@pytest.mark.filterwarnings("ignore:.*pairs were cut")
@pytest.mark.parametrize("name", FITS)
def test_a_seeded_fit_predicts_as_it_did(released, name, toys, tmp_path, monkeypatch):
    "Given the clashes that the release found, and its one encoder in the paper's recipe. Today's correct those."
    if name.startswith("similarity, paper"):
        *rest, arguments = FITS[name]
        settings = arguments["settings"] | {"retrieved_score": "shared"}
        monkeypatch.setitem(FITS, name, (*rest, arguments | {"settings": settings}))
    first_rules = ConceptTable(default_concept_table().state | {"version": 1})
    monkeypatch.setattr("eara_nb.models._cross_encoders.default_concept_table", lambda: first_rules)
    old, new = released["fits"][name], observe_fit(name, toys, tmp_path)
    assert np.ptp(old["answers"], axis=0).max() > 5e-3
    np.testing.assert_allclose(new["answers"], old["answers"], atol=5e-4)
    np.testing.assert_allclose(new["losses"], old["losses"], rtol=1e-3)
    assert (new["files"], new["facts"]) == (old["files"], old["facts"])
    assert set(old["about"]) <= set(new["about"])


@pytest.mark.filterwarnings("ignore")
def test_a_subclass_is_still_run_through_its_own_methods(toys):
    class Doubtful(PromptModel):
        def fit(self, X, y=None, *, validation=None, exclude=None, checkpoints=None):
            return super().fit(X, y, validation=validation, exclude=exclude, checkpoints=checkpoints)

        def predict_proba(self, X):
            return super().predict_proba(X) * (self.classes_ == "neutral")

    pairs = load_dataset("sample-nli").head(24).drop(columns="group")
    model = Doubtful(backbone=toys["roberta"], settings={"epochs": 0}, verbose=False).fit(pairs)
    neutral = pytest.approx((pairs["label"] == "neutral").mean())
    assert set(model.predict(pairs)) == {"neutral"} and model.evaluate(pairs)["accuracy"] == neutral
    assert eara_nb.cross_validate(model, pairs, folds=2).record["metrics"]["accuracy"] == neutral


def test_a_switch_may_still_be_a_number_and_is_never_a_word(toy, tmp_path):
    model = load_model(STORED / "model-1-twin")
    index = eara_nb.build_index(list(PAIR), toy, verbose=False)
    for call in (
        lambda value: eara_nb.match(model, list(PAIR), whole=value).to_label(0),
        lambda value: eara_nb.Tagger(mesh=value),
        lambda value: eara_nb.Glossary({"sob": "short of breath"}, defaults=value),
        lambda value: index.save(tmp_path / f"index-{value!r}", compress=value),
        lambda value: model.explain(*PAIR).save(tmp_path / f"{value!r}.html", overwrite=value),
    ):
        for off in (0, None, np.False_):
            call(off)
        with pytest.raises(eara_nb.InputError, match="Give True or False"):
            call("no")


def test_an_explanation_keeps_the_attributes_that_the_manual_names():
    why = load_model(STORED / "model-1-twin").explain(*PAIR)
    names = ("prediction", "interval", "probabilities", "entities", "paraphrases", "links", "clashes", "truncated")
    assert all(hasattr(why, name) for name in names)
