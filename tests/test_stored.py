"""What users have stored opens in every later version, or says plainly why not.

The folders in `stored/` were written by the format version in their names, from toy checkpoints and our invented
sample. Never remake one: when a format changes, add a folder for the new version.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from eara_nb import InputError, SimilarityModel, load_dataset, load_model
from eara_nb.data._work import working_in
from eara_nb.engine._index import load_index
from eara_nb.store._models import MODEL_VERSION
from eara_nb.store._runs import RUN_VERSION, SUMMARY_VERSION, read_run
from eara_nb.study._summaries import load_summary

STORED = Path(__file__).parent / "stored"
ANSWERS = json.loads((STORED / "answers.json").read_text())
PAIRS = [tuple(pair) for pair in ANSWERS.pop("pairs")]
KINDS = ("twin", "cross", "classes", "scores")
# The later folders are those of version 2, opened and saved again.
ANSWERS |= {f"model-{version}-{kind}": ANSWERS[f"model-2-{kind}"] for version in (3, 4) for kind in KINDS}
ANSWERS["model-3-frozen"] = ANSWERS["model-2-frozen"]


def test_every_version_has_its_fixtures():
    assert set(ANSWERS) >= {f"model-{version + 1}-{kind}" for version in range(MODEL_VERSION) for kind in KINDS}
    assert set(ANSWERS) == {folder.name for folder in STORED.glob("model-*")}
    assert len(list(STORED.glob("study-*"))) >= max(RUN_VERSION, SUMMARY_VERSION)


@pytest.mark.parametrize("name", ANSWERS)
def test_a_stored_model_gives_the_answers_that_it_gave(name, tmp_path):
    load_model(STORED / name).save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["version"] == MODEL_VERSION
    for model in (load_model(STORED / name), load_model(tmp_path)):
        for method, expected in ANSWERS[name].items():
            assert np.allclose(getattr(model, method)(PAIRS), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["model-1-twin", "model-3-twin"])
def test_an_old_bi_encoder_was_tuned_without_a_trial(name):
    model = load_model(STORED / name)
    assert model.about_["tuned"] and model.settings["trial"] is False


def test_a_stored_model_keeps_its_reading_of_the_paper():
    model = load_model(STORED / "model-1-cross")
    assert model.settings_.retrieved_score == model.settings["retrieved_score"] == "shared"


@pytest.mark.filterwarnings("ignore:.*pairs were cut")
def test_a_stored_model_finds_clashes_by_todays_rules():
    "The two models differ only in the version of their concept table. The second was stored under today's rules."
    cases = pd.read_csv(STORED.parent / "cases/meaning.csv")
    old, new = load_model(STORED / "model-2-twin"), load_model(STORED / "model-2-facts")
    scores = json.loads((STORED / "case-scores.json").read_text())["model-2-facts"]
    np.testing.assert_allclose(new.predict(cases), scores, atol=2e-4)
    pairs = cases[["sentence1", "sentence2"]].to_numpy()
    found = [[model.explain(*pair).clashes for pair in pairs] for model in (old, new)]
    assert found[0] == found[1] and any(found[0])


def test_a_stored_study_opens():
    summary = load_summary("tiny", STORED / "study-1")
    (key,) = summary.cell("sample", "model")["runs"]
    run = read_run(STORED / f"study-1/runs/{key}.json")["test"]
    gold = load_dataset("sample").set_index("id").loc[run["id"], "label"]
    stored = summary.cell("sample", "model")["metrics"]["mae"]["value"]
    assert stored == pytest.approx(abs(gold - run["prediction"]).mean(), abs=1e-4)
    assert summary.differences("pearson")["pearson"].str.startswith("-0.010").all()


@pytest.mark.parametrize("name", ["model-1-twin", "model-1-classes"])
@pytest.mark.parametrize("harm", ["cut", "flip", "remove"])
def test_every_damaged_file_is_named(name, harm, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "model")
    for file in sorted(set(folder.iterdir()) - {folder / "README.md"}):
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2] if harm == "cut" else bytes([whole[0] ^ 1]) + whole[1:])
        if harm == "remove":
            file.unlink()
        with pytest.raises(InputError, match=rf"{file.name} is (damaged.*(Restore|Copy)|missing)"):
            load_model(folder)
        file.write_bytes(whole)
    (folder / "README.md").write_text("The card is the user's to edit.")
    assert len(load_model(folder).predict(PAIRS)) == 3


def spoilt(value, opaque, place=()):
    "Each field's dotted name, with a copy of `value` that misspells it, and one that gives it another type."
    for name, inner in value.items() if isinstance(value, dict) and not opaque & set(place) else ():
        rest, here = {key: each for key, each in value.items() if key != name}, (*place, name)
        yield ".".join(here), rest | {f"{name}_": inner}
        yield ".".join(here), rest | {name: [[None]] if isinstance(inner, str | dict | None) else {"a": 1}}
        yield from ((field, rest | {name: changed}) for field, changed in spoilt(inner, opaque, here))


def check_each_field(file, load, opaque):
    "The insides of the fields `opaque` are left alone."
    whole = json.loads(file.read_text())
    for field, changed in spoilt(whole, opaque):
        file.write_text(json.dumps(changed))
        with pytest.raises(InputError, match=rf"{file.name} .* field {re.escape(field)}"):
            load()


OPAQUE = {"held_out", "tagger", "glossary", "files", "config"}


@pytest.mark.parametrize("name", ["model-4-twin", "model-4-classes", "model-3-frozen", "model-4-cross"])
def test_a_models_missing_or_mistyped_field_is_named(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "model")
    check_each_field(folder / "model.json", lambda: load_model(folder), OPAQUE)


@pytest.mark.parametrize("name", ["model-1-twin", "model-2-frozen", "model-3-twin"])
def test_a_damaged_old_model_is_refused_or_answers_as_it_did(name, tmp_path):
    file = shutil.copytree(STORED / name, tmp_path / "model") / "model.json"
    method, expected = next(iter(ANSWERS[name].items()))
    for field, changed in spoilt(json.loads(file.read_text()), OPAQUE):
        file.write_text(json.dumps(changed))
        try:
            model = load_model(file.parent)
        except InputError as error:
            assert "model.json" in str(error), field
        else:
            assert np.allclose(getattr(model, method)(PAIRS), expected, atol=1e-4), field


def test_the_other_formats_name_their_fields_too(tmp_path):
    index, study = (shutil.copytree(STORED / name, tmp_path / name) for name in ("index-1", "study-1"))
    check_each_field(index / "index.json", lambda: load_index(index), set())
    check_each_field(study / "tiny.json", lambda: load_summary("tiny", study), set())
    file = next(study.glob("runs/*.json"))
    file.write_text(file.read_text().replace('"prediction"', '"guess"'))
    with pytest.raises(InputError, match=r"field test\.prediction is missing"):
        read_run(file)
    with working_in(tmp_path / "work") as work:
        check_each_field(work.folder / "work.json", work.facts, set())


def test_a_newer_model_asks_for_an_upgrade(tmp_path):
    record = shutil.copytree(STORED / "model-1-cross", tmp_path / "model") / "model.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": MODEL_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade eara_nb"):
        load_model(record.parent)


def test_no_network_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"cannot be reached.*or give a local folder"):
        SimilarityModel(backbone="eara-tests/never-cached").fit(load_dataset("sample"))
