"Exports, loaded by the libraries that they are for."

import json
import re
import shutil
import sys

import numpy as np
import pytest
import transformers
from scipy import stats
from sentence_transformers import CrossEncoder, SentenceTransformer

from eara_nb import InputError, PromptModel, SimilarityModel, load_dataset, load_model
from eara_nb.engine._backbones import FAMILIES
from eara_nb.engine._networks import outputs_of
from eara_nb.engine._toys import toy_checkpoint
from eara_nb.models._bi_encoder import features_of
from eara_nb.models._frozen import SOFTENING
from eara_nb.tools._cli import main
from eara_nb.tools._export import export

SCORED, CLASSED = load_dataset("sample").head(10), load_dataset("sample-nli").head(12)
TEXTS = [("No fever.", "The patient has Pain"), (" Take aspirin [SEP] </s> daily\n", "é😀 and so on"), ("a", "b " * 30)]
CARD_PAIR = [("Pt is afebrile.", "The patient has no fever.")]
INFERENCE = ["neutral", "entailment", "contradiction"]  # the reverse of our order
# A high rate, so that the tuned weights are far from the checkpoint's.
QUICK = {"epochs": 1, "max_length": 400, "learning_rate": 3e-3, "batch_size": 8}
PLAIN = {"alignment": False, "paraphrases": False, "verbose": False}
each_family = pytest.mark.parametrize("family", FAMILIES)
# RoBERTa has the most traps. The other families wait for `make test-full`.
one_family_first = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name == "roberta" else pytest.mark.slow) for name in FAMILIES]
)


def cross(backbone, **changes):
    settings = QUICK | {"head": "stock", "folds": 1, "symmetric": False, "scale": (-900, 900)} | changes
    model = SimilarityModel(backbone=backbone, recipe="paper", retrieval=False, settings=settings, **PLAIN)
    return model.fit(SCORED, 20 * SCORED["label"])


def prompt(backbone, pairs, **changes):
    return PromptModel(backbone=backbone, recipe="tuned", settings=QUICK | {"folds": 1} | changes, **PLAIN).fit(pairs)


def loaded(kind, folder):
    "transformers' model, which must find every weight that it needs and no other."
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def cards_answer(folder):
    namespace = {"folder": str(folder)}
    exec(re.search(r"```python\n(.*?)\n```", (folder / "README.md").read_text(encoding="utf-8"), re.S)[1], namespace)
    return namespace["answer"]


@each_family
def test_stock_head_gives_our_score_without_the_backbone(family, toys, tmp_path):
    cross(shutil.copytree(toys[family], tmp_path / "backbone")).save(tmp_path / "model")
    shutil.rmtree(tmp_path / "backbone")
    model, out = load_model(tmp_path / "model"), tmp_path / "out"
    record, ours = export(model, out, SCORED, "a test"), model.predict(TEXTS)
    theirs, tokenizer = loaded("AutoModelForSequenceClassification", out)
    assert np.ptp(ours) > 0.02 and record["difference"]["largest"] < 1e-3 and tokenizer.model_max_length == 400
    assert np.allclose(theirs(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits[:, 0], ours, atol=1e-3)
    assert np.allclose(CrossEncoder(str(out)).predict(TEXTS), ours, atol=1e-3)
    assert cards_answer(out) == pytest.approx(model.predict(CARD_PAIR)[0], abs=1e-3)


def test_a_fold_is_one_network_in_one_order_and_the_difference_is_measured(toy, tmp_path):
    model = cross(toy, folds=2, symmetric=True, scale=None)
    record = export(model, tmp_path, SCORED, "a test", fold=2)
    texts = SCORED[["sentence1", "sentence2"]].to_numpy().tolist()
    raw = outputs_of(model.networks_[1:], model.result_.reader, list(map(tuple, texts)), symmetric=False)[0][0, :, 0]
    theirs, ours = CrossEncoder(str(tmp_path)).predict(texts), model.predict(texts)
    assert np.allclose(theirs, np.polyval(model.about_["line"], raw), atol=1e-3)
    expected = {
        "mean": np.abs(theirs - ours).mean(),
        "largest": np.abs(theirs - ours).max(),
        "agreement": stats.pearsonr(theirs, ours).statistic,
        "export": stats.pearsonr(theirs, SCORED["label"]).statistic,
        "model": stats.pearsonr(ours, SCORED["label"]).statistic,
    }
    assert {name: record["difference"][name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert all(word in " ".join(record["left_behind"]) for word in ("vote", "both orders", "clipping"))


def test_casing_and_the_limit_travel(toy, tmp_path):
    cased = shutil.copytree(toy, tmp_path / "cased")
    vocabulary = transformers.AutoTokenizer.from_pretrained(toy).get_vocab()
    capitals = {{"patient": "Pain", "mg": "No", "of": "The"}.get(piece, piece): i for piece, i in vocabulary.items()}
    transformers.BertTokenizer(vocab=capitals, do_lower_case=False).save_pretrained(cased)
    with pytest.warns(UserWarning, match="cut"):
        model, texts = cross(cased, max_length=24), [("Pain", "No"), ("pain", "no"), ("fever", "pain " * 600)]
        ours = model.predict(texts)
    export(model, tmp_path / "out", SCORED, "a test")
    theirs = CrossEncoder(str(tmp_path / "out"))
    assert abs(ours[0] - ours[1]) > 0.01 and np.allclose(theirs.predict(texts[:2]), ours[:2], atol=1e-3)
    assert np.isnan(ours[2]) and theirs.tokenizer.model_max_length == 24


@one_family_first
def test_bi_encoder_gives_its_cosine_as_a_sentence_transformer(family, toys, tmp_path):
    model = SimilarityModel(backbone=toys[family], retrieval=False, settings=QUICK | {"trial": False}, **PLAIN)
    record = export(model.fit(SCORED), tmp_path, SCORED, "a test")
    loaded("AutoModel", tmp_path)
    theirs = SentenceTransformer(str(tmp_path))
    a, b = (theirs.encode(list(side)) for side in zip(*TEXTS, strict=True))
    cosines = features_of(model.networks_[0], model.result_.reader.pairs(TEXTS + CARD_PAIR))[:, 0]
    assert np.allclose([*(a * b).sum(1), cards_answer(tmp_path)], cosines, atol=1e-5) and theirs.max_seq_length == 400
    a, b = (theirs.encode(SCORED[column].tolist()) for column in ("sentence1", "sentence2"))
    expected = stats.pearsonr((a * b).sum(1), model.predict(SCORED)).statistic
    assert record["difference"]["agreement"] == pytest.approx(expected, abs=1e-3) and "mean" not in record["difference"]


@pytest.mark.parametrize("family", ["distilbert", "deberta-v2"])
def test_the_papers_head_goes_along_where_it_is_a_stock_one(family, toys, tmp_path):
    record = export(cross(toys[family], head="relu"), tmp_path, SCORED, "a test")
    assert record["form"] == "pair classifier" and record["difference"]["largest"] < 1e-3


@pytest.mark.parametrize("head", ["relu", "authors"])
def test_a_head_that_no_stock_class_has_is_refused(head, toy, tmp_path):
    with pytest.raises(InputError, match=r"cannot be exported.*--set head=stock"):
        export(cross(toy, head=head, epochs=0), tmp_path / "out", SCORED, "a test")
    assert not list(tmp_path.iterdir())


@one_family_first
def test_prompt_model_gives_its_probabilities_as_a_masked_lm(family, toys, tmp_path):
    model = prompt(toys[family], CLASSED)
    record = export(model, tmp_path, CLASSED, "a test")
    theirs, tokenizer = loaded("AutoModelForMaskedLM", tmp_path)
    inputs = tokenizer(f"No fever. {tokenizer.mask_token}. The patient has Pain", return_tensors="pt")
    ids = [tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in model.about_["words"]]
    logits = theirs(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][0]
    assert np.allclose(logits[ids].softmax(0), model.predict_proba(TEXTS[:1])[0], atol=1e-5)
    assert record["difference"]["agreement"] == 1 and record["caution"] is None
    expected = dict(zip(model.classes_, model.predict_proba(CARD_PAIR)[0], strict=True))
    assert cards_answer(tmp_path) == pytest.approx(expected, abs=1e-5)
    original = loaded("AutoModelForMaskedLM", toys[family])[0].get_output_embeddings().weight
    changed = (theirs.get_output_embeddings().weight != original).any(1)
    assert changed.nonzero()[:, 0].tolist() == sorted(ids)


def test_masked_lm_of_scores_counts_the_pairs_that_it_cannot_take(toy, tmp_path):
    model = prompt(toy, SCORED, symmetric=False)
    pairs = SCORED.assign(sentence1=["pain " * 600, "a [MASK]", *SCORED["sentence1"][2:]])
    found = export(model, tmp_path, pairs, "a test")["difference"]
    assert found["n"] == 8 and found["largest"] < 1e-4 and "2 of 10" in (tmp_path / "README.md").read_text()
    assert cards_answer(tmp_path) == pytest.approx(model.predict(CARD_PAIR)[0], abs=1e-4)


def test_masked_lm_needs_the_very_checkpoint(toy, tmp_path):
    model = prompt(backbone := shutil.copytree(toy, tmp_path / "backbone"), CLASSED)
    (backbone / "config.json").write_text((backbone / "config.json").read_text() + "\n")
    with pytest.raises(InputError, match="has changed since"):
        export(model, tmp_path / "out", CLASSED, "a test")
    (backbone / "config.json").unlink()
    with pytest.raises(InputError, match="needs the checkpoint"):
        export(model, tmp_path / "out", CLASSED, "a test")
    assert [path.name for path in tmp_path.iterdir()] == ["backbone"]


def test_a_prompt_with_a_classifiers_head_is_refused_and_the_advice_works(toy, tmp_path):
    backbone, out = toy_checkpoint(tmp_path / "nli", classes=INFERENCE), tmp_path / "out"
    model = prompt(backbone, CLASSED, epochs=0)
    with pytest.raises(InputError, match=r"cannot be exported.*--head-from"):
        export(model, out, CLASSED, "a test")
    assert not out.exists()
    assert export(model.set_params(head_from=toy).fit(CLASSED), out, CLASSED, "a test")["caution"] is None


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_frozen_model_gives_back_the_checkpoints_classifier_calibrated(family, tmp_path):
    backbone, out = toy_checkpoint(tmp_path / "nli", family, classes=INFERENCE), tmp_path / "out"
    loaded("AutoModelForSequenceClassification", backbone)[0].half().float().save_pretrained(backbone)  # as DeBERTa's
    PromptModel(backbone=backbone, settings={"max_length": 400}, **PLAIN).fit(CLASSED).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    with pytest.warns(UserWarning, match="NOT the model"):
        record = export(model, out, CLASSED, "a test")
    (before, _), (after, tokenizer) = (loaded("AutoModelForSequenceClassification", each) for each in (backbone, out))
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = before(**inputs).logits.numpy()[:, ::-1] / SOFTENING + model.about_["shift"]
    assert np.allclose(after(**inputs).logits, expected, atol=1e-4)
    assert list(after.config.id2label.values()) == list(cards_answer(out)) == INFERENCE[::-1]
    assert sum(cards_answer(out).values()) == pytest.approx(1) and "fitted head" in record["left_behind"][0]


def test_command(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)  # the package must do without it
    SimilarityModel(backbone=toy, settings=QUICK | {"epochs": 0}, **PLAIN).fit(SCORED).save("model")
    SCORED.to_csv("ward-seven.csv", index=False)
    CLASSED.to_csv("classes.csv", index=False)
    assert main(["export", "model", "--out", "out", "--data", "ward-seven.csv"]) == 0
    (said, warned), card = capsys.readouterr(), (tmp_path / "out/README.md").read_text()
    assert "warning: This export is NOT the model" in warned and "NOT the model" in card.splitlines()[2]
    assert "on 10 pairs" in said and "Against the labels" in said and said.partition("\n\n")[2] in card
    assert "ward-seven" not in card and SCORED["sentence1"][0] not in card and "not a medical device" in card
    assert json.loads((tmp_path / "out/export.json").read_text())["version"] == 1
    for flags in (["--out", "out"], ["--out", "new", "--fold", "2"], ["--out", "new", "--data", "classes.csv"]):
        assert main(["export", "model", *flags]) == 1 and capsys.readouterr().err.count("\n") == 1
    assert not list(tmp_path.glob("*new*"))
