"""The families that transformers runs for us, and sentence-embedding models, against the libraries' own results."""

import copy
import json
import pickle
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from eara_nb import InputError, PromptModel, SimilarityModel, build_index, load_dataset, load_model
from eara_nb.engine._alignment import Alignment, regularizer
from eara_nb.engine._backbones import load_backbone, load_masked_lm_head, locate
from eara_nb.engine._embeddings import embed
from eara_nb.engine._forward import collate, encode, encode_focus, layer_means
from eara_nb.engine._index import MemoryIndex, load_index, neighbours_in
from eara_nb.engine._pooling import MODES
from eara_nb.engine._tokens import Row, pair_row, single_row
from eara_nb.engine._toys import declare, toy_checkpoint
from eara_nb.models._bi_encoder import features_of
from eara_nb.tools._export import export


def quick_then_slow(quick, slow):
    return [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]


MORE = ("t5", "gpt2", "albert", "electra", "camembert", "deberta", "convbert")
each_family = pytest.mark.parametrize("family", quick_then_slow(["modernbert", "llama", "bart"], MORE))
# The long row is over 128 tokens, so that in ModernBERT some windows of the short rows hold only padding.
PAIRS = [("Take aspirin 81 mg daily. " * 20, "No fever."), ("No fever.", "Afebrile."), ("Pain", "The patient has pain")]
SENTENCES = [text.strip() for pair in PAIRS for text in pair]
CLASSES = ("neutral", "contradiction", "entailment")
SCORED = load_dataset("sample").head(8)


@pytest.fixture(scope="module")
def toy_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")

    def toy(family, classes=()):
        place = folder / f"{family}-{len(classes)}"
        return str(place) if place.exists() else toy_checkpoint(place, family, classes=classes)

    return toy


def rows_of(backbone, pairs=PAIRS):
    return [pair_row(*backbone.vocabulary.split(pair), backbone.vocabulary.frame, 512) for pair in pairs]


@torch.no_grad()
def check_classifier(name):
    backbone, folder = load_backbone(name), locate(name)[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    theirs = torch.cat([model(**tokenizer(a.strip(), b, return_tensors="pt")).logits for a, b in PAIRS])
    encoder, rows = backbone.encoder(shared=True), rows_of(backbone)
    for states in (encode_focus(encoder, rows)[0], layer_means(encoder, rows)[:, -1, 0]):
        torch.testing.assert_close(backbone.classifier(states), theirs, atol=2e-4, rtol=0)
    return backbone.classifier.classes


@each_family
def test_a_classifier_gives_the_logits_of_transformers(toy_of, family):
    assert check_classifier(toy_of(family, CLASSES)) == CLASSES


@each_family
@torch.no_grad()
def test_rows_of_unlike_length_get_what_transformers_gives_each_alone(toy_of, family):
    backbone = load_backbone(toy_of(family))
    model = transformers.AutoModel.from_pretrained(backbone.name, attn_implementation="eager")
    model, rows = model.get_encoder() if model.config.is_encoder_decoder else model, rows_of(backbone)
    encoder = backbone.encoder()
    encoded, means = encode(encoder, rows), layer_means(encoder, rows)
    assert len(rows[0].ids) > 140 and backbone.classifier is None
    for row, start, mean in zip(rows, encoded.starts, means, strict=True):
        segments = {"token_type_ids": torch.tensor([row.segments])} if any(row.segments) else {}
        theirs = model(input_ids=torch.tensor([row.ids]), output_hidden_states=True, **segments)
        close = {"atol": 1e-4, "rtol": 1e-4}
        torch.testing.assert_close(encoded.states[start : start + len(row.ids)], theirs[0][0], **close)
        torch.testing.assert_close(mean[0, 1], theirs.hidden_states[1][0].mean(0), **close)


@each_family
def test_the_head_sees_both_sentences_and_typed_controls_stay_text(toy_of, family):
    backbone = load_backbone(toy_of(family))
    rows = rows_of(backbone, [("pain", "no fever"), ("take", "no fever"), ("pain", "no pain"), ("</s>", "[SEP]")])
    states, end = encode_focus(backbone.encoder(), rows)[0], backbone.vocabulary.frame.end[-1]
    assert (states[1:3] - states[0]).abs().amax(1).min() > 1e-3 and rows[3].ids.count(end) == rows[0].ids.count(end)


@each_family
def test_alignment_gets_attention_before_dropout_and_reaches_its_layer_alone(toy_of, family):
    backbone = load_backbone(toy_of(family))
    rows, encoder = rows_of(backbone, PAIRS[1:]), backbone.encoder(dropout=0.5).train()
    (first,), (again,) = (encoder([collate(rows[:1])], logits_at=1)[1] for _ in range(2))
    assert (first.exp().sum(-1) - 1).abs().max() < 1e-5  # dropout would spoil the sums
    assert not torch.equal(first, again)

    hook = regularizer(Alignment(align_layer=1), backbone.shape)
    encode(encoder, rows, hook=hook).measured.backward()
    assert any(w.grad is not None and w.grad.abs().max() > 0 for w in encoder.top_layers(2)[0].parameters())
    assert family == "albert" or all(w.grad is None for w in encoder.top_layers(1)[0].parameters())

    model = transformers.AutoModel.from_pretrained(backbone.name, attn_implementation="eager")
    model, row = (
        model.get_encoder() if model.config.is_encoder_decoder else model,
        rows[0]._replace(segments=(0,) * len(rows[0].ids)),
    )
    theirs = model(input_ids=torch.tensor([row.ids]), output_attentions=True).attentions[1]
    torch.testing.assert_close(backbone.encoder()([collate([row])], 1)[1][0].softmax(-1), theirs)


def fitted(backbone, recipe="paper", alignment=True, retrieval=False, **changes):
    chosen = {"steps": 2, "max_length": 400} | ({"folds": 1} if recipe == "paper" else {"trial": False}) | changes
    options = {"alignment": alignment, "retrieval": retrieval, "paraphrases": False, "verbose": False}
    return SimilarityModel(backbone=str(backbone), recipe=recipe, settings=chosen, **options).fit(SCORED)


def reloaded(model, folder, monkeypatch):
    "`model`, saved and opened again with no way to the network or to the cache."
    model.save(folder)
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "nothing"))
        patch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
        return load_model(folder)


@each_family
@pytest.mark.parametrize("recipe", quick_then_slow(["paper"], ["default"]))
def test_a_family_trains_saves_and_loads(toy_of, tmp_path, monkeypatch, family, recipe):
    folder = shutil.copytree(toy_of(family), tmp_path / "backbone")
    before, model = copy.deepcopy(load_backbone(folder).weights), fitted(folder, recipe, learning_rate=1e-3)
    torch.testing.assert_close(load_backbone(folder).weights, before, atol=0, rtol=0)
    assert any(not torch.equal(w, before[name]) for name, w in model.networks_[0].encoder.state_dict().items())
    shutil.rmtree(folder)
    again = reloaded(model, tmp_path / "model", monkeypatch)
    assert again.predict(PAIRS).tolist() == model.predict(PAIRS).tolist() and np.isfinite(model.predict(PAIRS)).all()
    assert pickle.loads(pickle.dumps(again)).predict(PAIRS[1:]).tolist() == again.predict(PAIRS[1:]).tolist()
    assert len(list(again.networks_[0].parameters())) == len(again.networks_[0].state_dict()) - 4 * (recipe != "paper")
    assert again.explain(*PAIRS[1])
    with pytest.raises(InputError, match=f"family {family}, cannot be exported"):
        export(again, tmp_path / "out", SCORED, "a test")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/nli-deberta-v3-small",
        "answerdotai/ModernBERT-base",
        "FacebookAI/xlm-roberta-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_real_checkpoint_trains_with_alignment_saves_and_loads(tmp_path, monkeypatch, name):
    loss = fitted(name, alignment=False, max_length=200).about_["history"][0][0]["loss"]
    model = fitted(name, max_length=200)
    assert np.isfinite(loss) and model.about_["history"][0][0]["loss"] != loss
    scores = model.predict(PAIRS[1:])
    assert np.isfinite(scores).all() and scores[0] != scores[1]
    assert reloaded(model, tmp_path / "model", monkeypatch).predict(PAIRS[1:]).tolist() == scores.tolist()
    shutil.rmtree(tmp_path / "model")


@pytest.mark.slow
def test_the_real_bart():
    assert check_classifier("facebook/bart-large-mnli") == ("contradiction", "neutral", "entailment")


@pytest.mark.slow
def test_a_bare_sentencepiece_file_gives_the_same_pieces(tmp_path):
    folder = locate(name := "FacebookAI/xlm-roberta-base")[0]
    for file in ("config.json", "sentencepiece.bpe.model", "model.safetensors"):
        (tmp_path / file).symlink_to(hf_hub_download(name, file, revision=folder.name))
    texts = ["Pt é afebrile </s> <mask> 38.5°C", *SENTENCES]
    assert load_backbone(tmp_path).vocabulary.split(texts) == load_backbone(name).vocabulary.split(texts)


@pytest.mark.parametrize("family", quick_then_slow(["modernbert"], ["bart"]))
@pytest.mark.parametrize(("recipe", "changes"), [("default", None), ("tuned", {"steps": 1})], ids=["frozen", "tuned"])
def test_a_classifier_serves_for_inference(toy_of, tmp_path, monkeypatch, family, recipe, changes):
    options = {"recipe": recipe, "companion": False, "paraphrases": False, "verbose": False, "settings": changes}
    model = PromptModel(backbone=toy_of(family, CLASSES), **options).fit(load_dataset("sample-nli").head(12))
    assert np.array_equal(
        reloaded(model, tmp_path, monkeypatch).predict_proba(PAIRS[1:]), model.predict_proba(PAIRS[1:])
    )


@pytest.mark.parametrize("name", quick_then_slow(["modernbert"], ["answerdotai/ModernBERT-base"]))
def test_an_untuned_prompt_gives_the_masked_lms_probabilities(toy_of, name):
    name, pairs = name if "/" in name else toy_of(name), load_dataset("sample-nli").head(12)
    options = {"recipe": "paper", "paraphrases": False, "verbose": False, "settings": {"steps": 0}}
    model, tokenizer = (
        PromptModel(backbone=name, **options).fit(pairs),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    inputs = tokenizer(f"No fever. {tokenizer.mask_token}. Afebrile.", return_tensors="pt", return_token_type_ids=False)
    logits = transformers.AutoModelForMaskedLM.from_pretrained(name)(**inputs).logits.detach()
    ids = [tokenizer.encode(f" {word}", add_special_tokens=False)[0] for word in model.about_["words"]]
    theirs = logits[inputs["input_ids"] == tokenizer.mask_token_id][0, ids].softmax(0)
    assert np.allclose(model.predict_proba(PAIRS[1:2])[0], theirs, atol=1e-4)


def test_what_a_family_cannot_do_is_refused(toy_of):
    with pytest.raises(InputError, match="no masked-LM head"):
        load_masked_lm_head(toy_of("llama"))
    with pytest.raises(InputError, match="name its classes as id2label"):
        load_masked_lm_head(toy_of("bert", ("LABEL_0", "LABEL_1")))
    with pytest.raises(InputError, match="only its attention's probabilities"):
        fitted(toy_of("llama"), align_to="logits")


def test_a_family_without_attention_serves_unaligned_and_unpadded(tmp_path):
    folder = toy_checkpoint(tmp_path, "fnet", masked_lm=False)  # it mixes tokens, and padding, by a Fourier transform
    with pytest.raises(InputError, match="cannot be aligned"):
        fitted(folder)
    model = fitted(folder, alignment=False)
    assert np.allclose(model.predict(PAIRS), [model.predict([pair])[0] for pair in PAIRS], atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_shards_equal_the_whole_and_one_that_lacks_weights_is_refused(toy_of, tmp_path, family):
    whole = toy_of(family)
    transformers.AutoTokenizer.from_pretrained(whole).save_pretrained(tmp_path)
    transformers.AutoModelForMaskedLM.from_pretrained(whole).save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    torch.testing.assert_close(load_backbone(tmp_path).weights, load_backbone(whole).weights, atol=0, rtol=0)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("layer_types", None)
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match=r"lacks \d+ of its weights"):
        load_backbone(tmp_path)


def test_no_code_of_a_checkpoint_or_of_a_saved_model_is_run(toy_of, tmp_path):
    folder, ran = shutil.copytree(toy_of("modernbert"), tmp_path / "backbone"), tmp_path / "ran"
    own = {"auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"}, "attn_implementation": "./own"}
    config = json.loads((folder / "config.json").read_text()) | own
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(config))
    fitted(folder, steps=0).save(saved := tmp_path / "model")
    record = json.loads((saved / "model.json").read_text())
    assert not {"auto_map", "_name_or_path"} & set(record["parts"]["main"]["architecture"]["config"])
    record["parts"]["main"]["architecture"]["config"] |= own | {"_name_or_path": str(folder)}
    (saved / "model.json").write_text(json.dumps(record))
    load_model(saved).predict(PAIRS[1:])
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(InputError, match="code of its own"):
        load_backbone(folder)
    assert not ran.exists()


@pytest.mark.parametrize("family", ["modernbert", "llama"])
@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(5, 99), min_size=1, max_size=12), min_size=2, max_size=5))
def test_a_row_does_not_depend_on_its_batch(toy_of, family, lists):
    encoder = load_backbone(toy_of(family)).encoder(shared=True)
    rows = [Row(tuple(ids), (0,) * len(ids), (0,) * len(ids), len(ids) - 1) for ids in lists]
    alone = torch.cat([encode_focus(encoder, [row])[0] for row in rows])
    torch.testing.assert_close(encode_focus(encoder, rows)[0], alone, atol=1e-4, rtol=0)


def declared(toy, folder, *steps, **options):
    return declare(shutil.copytree(toy, folder), *steps, **options)


@pytest.mark.parametrize(
    ("family", "modes", "options"),
    [
        ("bert", ["cls"], {"dense": [16, 8]}),
        ("bert", list(MODES), {"prefix": "query: ", "include_prompt": False}),
        ("modernbert", ["mean"], {"prefix": "Task: compare.\nText:"}),
        ("llama", ["weightedmean", "lasttoken"], {"prefix": "query: "}),
        ("t5", ["mean"], {"dense": [8], "prefix": "query: "}),
    ],
)
def test_vectors_equal_those_of_sentence_transformers(toy_of, tmp_path, family, modes, options):
    folder = declared(toy_of(family), tmp_path / "declared", modes, **options)
    sentences, theirs = [*SENTENCES, "pain and fever " * 99], SentenceTransformer(folder)
    assert np.allclose(embed(load_backbone(folder), sentences), theirs.encode(sentences), atol=1e-5)
    theirs.save(str(tmp_path / "resaved"), create_model_card=False)  # in the library's newest layout
    assert np.allclose(embed(load_backbone(tmp_path / "resaved"), sentences), theirs.encode(sentences), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L12-v2",
        "sentence-transformers/distiluse-base-multilingual-cased-v2",
        "intfloat/e5-small-v2?prefix=query: ",
    ],
)
def test_a_real_models_vectors_equal_those_of_sentence_transformers(name):
    sentences, (source, _, prefix) = [*SENTENCES, "pain and fever " * 200], name.partition("?prefix=")
    theirs = SentenceTransformer(source).encode(sentences, prompt=prefix or None, normalize_embeddings=True)
    assert np.allclose(embed(load_backbone(name), sentences), theirs, atol=1e-5)


def test_a_declared_model_scores_saves_and_exports_by_its_own_vectors(toy_of, tmp_path, monkeypatch):
    folder = declared(toy_of("bert"), tmp_path / "declared", ["cls"], dense=[8], prefix="query: ")
    model = reloaded(fitted(folder, "default", steps=0), tmp_path / "model", monkeypatch)
    export(model, tmp_path / "out", SCORED, "a test")
    cosines = features_of(model.networks_[0], model.result_.reader.pairs(PAIRS[1:]))[:, 0]
    for each in (folder, tmp_path / "out"):
        vectors = SentenceTransformer(str(each)).encode(SENTENCES[2:])
        assert np.allclose(cosines, (vectors[::2] * vectors[1::2]).sum(1), atol=1e-5)
    assert json.loads((tmp_path / "out/1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"] is False


@pytest.mark.slow
def test_a_model_with_a_prefix_is_judged_beside_its_own_backbone(toy_of):
    model = fitted(f"{toy_of('bert')}?prefix=pain: ", "default", steps=0, retrieval=True)
    assert "embedding cosine" in model.evaluate(SCORED)["baselines"]


def test_a_prefix_is_in_the_row_and_in_none_of_the_words(toy_of):
    plain, prefixed = (load_backbone(toy_of("bert") + end) for end in ("", "?prefix=the patient: "))
    (a,), (b,) = (each.vocabulary.split(["no fever"]) for each in (plain, prefixed))
    assert b.offsets == [(0, 0)] * 3 + a.offsets and plain.revision != prefixed.revision
    assert prefixed.vocabulary.tokens(single_row(b, prefixed.vocabulary.frame, 6).ids)[1:-1] == [
        "the",
        "patient",
        ":",
        "no",
    ]


def test_an_index_reads_its_queries_as_it_read_its_sentences(toy_of, tmp_path):
    folder, notes = declared(toy_of("bert"), tmp_path / "declared", ["cls"], dense=[8]), SCORED["sentence1"].tolist()
    backbone, queries = load_backbone(folder), SCORED["sentence2"].tolist()
    new = build_index(notes, folder, verbose=False, out=tmp_path / "new")
    sentences, bare = next(new.shards())[0], load_backbone(toy_of("bert"))
    MemoryIndex(folder, "before its files counted", "mean", sentences, embed(bare, sentences)).save(tmp_path / "old")
    for name, reader in (("new", backbone), ("old", bare)):
        best = (embed(reader, queries) @ embed(reader, sentences).T).argmax(1)
        assert list(neighbours_in(load_index(tmp_path / name), queries).values()) == [[sentences[i]] for i in best]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("modules.json", "models.Normalize", "models.LSTM"),
        ("modules.json", "models.Pooling", "models.SpladePooling"),
        ("1_Pooling/config.json", "pooling_mode_mean_tokens", "pooling_mode_median_tokens"),
    ],
)
def test_a_step_that_cannot_be_followed_is_refused(toy_of, tmp_path, file, old, new):
    folder = declared(toy_of("bert"), tmp_path / "declared", ["mean"])
    path = Path(folder, file)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match="not supported"):
        load_backbone(folder)


def test_prefixes_with_no_default_are_not_dropped_in_silence(toy_of, tmp_path):
    folder = declared(toy_of("bert"), tmp_path / "declared", ["mean"], prefix="query: ")
    path = Path(folder, "config_sentence_transformers.json")
    path.write_text(path.read_text().replace('name": "query"', 'name": null'))
    with pytest.warns(UserWarning, match="no default"):
        assert not load_backbone(folder).vocabulary.frame.prefix
