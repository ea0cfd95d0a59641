"""Each family against transformers' own forward pass, and folders with the defects of old uploads."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from sampling import cases
from tokenizers import Tokenizer

from eara_nb import InputError, PromptModel, SimilarityModel, load_dataset, load_model
from eara_nb.engine._backbones import FAMILIES, load_backbone, load_masked_lm_head, locate
from eara_nb.engine._few_bits import half_type, sped_up
from eara_nb.engine._forward import collate, encode, encode_focus, layer_means, padded_states
from eara_nb.engine._tokens import pair_row
from eara_nb.engine._toys import toy_checkpoint

# The first pair is longer than MPNet's last distance bucket.
FIRSTS = ["Take aspirin 81 mg daily, with food. " * 16 + "Stop.", "No fever.", "No rash."]
SECONDS = ["Atenolol was stopped.", "Afebrile.", "Skin is clear today."]


def both_sides(name):
    backbone, folder = load_backbone(name), locate(name)[0]
    sentences = zip(backbone.vocabulary.split(FIRSTS), backbone.vocabulary.split(SECONDS), strict=True)
    rows = [pair_row(a, b, backbone.vocabulary.frame, 512)._replace(focus=3) for a, b in sentences]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(FIRSTS, SECONDS, padding=True, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    return backbone, rows, theirs, theirs(**inputs, output_attentions=True, output_hidden_states=True)


def check_against_transformers(name):
    backbone, rows, _, expected = both_sides(name)
    encoder, batch, close = backbone.encoder(), collate(rows), {"atol": 1e-4, "rtol": 1e-4}
    real, states = batch.real, expected.last_hidden_state
    assert real.shape[1] > 128
    padded, (logits,) = encoder([batch], logits_at=1)  # one padded batch, as on a GPU
    attention = (logits + batch.bias).softmax(-1)
    torch.testing.assert_close(padded, states[real], **close)
    torch.testing.assert_close(attention.transpose(1, 2)[real], expected.attentions[1].transpose(1, 2)[real], **close)
    torch.testing.assert_close(encoder([batch], focus_only=True)[0], states[:, 3], **close)
    torch.testing.assert_close(padded_states(encode(encoder, rows), rows, range(3))[0][real], states[real], **close)
    torch.testing.assert_close(encode_focus(encoder, rows)[0], states[:, 3], **close)
    layers = torch.stack(expected.hidden_states[1:], 1)
    means = (layers * real[:, None, :, None]).sum(2) / real.sum(1)[:, None, None]
    with torch.no_grad():
        torch.testing.assert_close(layer_means(encoder, rows), torch.stack([layers[:, :, 3], means], 2), **close)
        rough = layer_means(sped_up(encoder, torch.bfloat16), rows[1:], -1)
    assert torch.cosine_similarity(rough[:, 0, 1], means[1:, -1]).min() > 0.99


@pytest.mark.parametrize("family", FAMILIES)
def test_states_and_attention_are_those_of_transformers(toys, family):
    check_against_transformers(toys[family])


@pytest.mark.slow
@torch.no_grad()
def test_the_real_mpnet():
    check_against_transformers("sentence-transformers/all-mpnet-base-v2")


@pytest.mark.parametrize("rate", [0, 1e-9], ids=["fused", "spelled out"])
@pytest.mark.parametrize(
    ("family", "our_name", "their_name"),
    [("mpnet", "distances", "relative_attention_bias"), ("deberta-v2", "distance_vectors", "rel_embeddings")],
)
def test_distances_are_learned_as_in_transformers(toys, rate, family, our_name, their_name):
    backbone, rows, theirs, expected = both_sides(toys[family])
    encoder = backbone.encoder(dropout=rate).train()
    encode_focus(encoder, rows)[0][:, 0].sum().backward()
    expected.last_hidden_state[:, 3, 0].sum().backward()
    gradient = getattr(theirs.encoder, their_name).weight.grad
    assert gradient.abs().max() > 0.01
    torch.testing.assert_close(getattr(encoder, our_name).weight.grad, gradient, atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_deberta_projects_its_distances_again_when_the_weights_change(toys):
    backbone, rows, _, _ = both_sides(toys["deberta-v2"])
    used, fresh = backbone.encoder(), backbone.encoder()
    before = encode_focus(used, rows)[0]
    for encoder in (used, fresh):
        encoder.distance_vectors.weight.neg_()
    assert torch.equal(encode_focus(used, rows)[0], encode_focus(fresh, rows)[0])
    assert not torch.allclose(encode_focus(used, rows)[0], before, atol=1e-3)


def check_classifier(name):
    backbone, folder = load_backbone(name), locate(name)[0]
    sentences = zip(backbone.vocabulary.split(FIRSTS), backbone.vocabulary.split(SECONDS), strict=True)
    rows = [pair_row(a, b, backbone.vocabulary.frame, 512) for a, b in sentences]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(FIRSTS, SECONDS, padding=True, return_tensors="pt")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        ours = backbone.classifier(encode_focus(backbone.encoder(shared=True), rows)[0])
        torch.testing.assert_close(ours, theirs(**inputs).logits, atol=1e-4, rtol=0)
    return backbone.classifier.classes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_gives_the_logits_of_transformers(toys, tmp_path, family):
    classes = ("neutral", "contradiction", "entailment")
    assert check_classifier(toy_checkpoint(tmp_path, family, classes=classes)) == classes
    assert load_backbone(toys[family]).classifier is None


@pytest.mark.slow
def test_the_real_deberta():
    assert check_classifier("MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli") == (
        "entailment",
        "neutral",
        "contradiction",
    )


def trained(backbone, kind=SimilarityModel):
    options = {"retrieval": False} if kind is SimilarityModel else {"paraphrases": False, "recipe": "tuned"}
    pairs = load_dataset("sample" if kind is SimilarityModel else "sample-nli").head(12)
    settings = {"steps": 2, "max_length": 400}
    return kind(backbone=str(backbone), alignment=True, settings=settings, verbose=False, **options).fit(pairs)


@pytest.mark.parametrize(
    ("kind", "family"),
    cases(
        [SimilarityModel, PromptModel],
        ["mpnet", "deberta-v2"],
        quick=[(SimilarityModel, "mpnet"), (PromptModel, "deberta-v2")],
    ),
)
def test_a_family_trains_saves_and_loads(toys, tmp_path, kind, family):
    model, pairs = trained(toys[family], kind), list(zip(FIRSTS, SECONDS, strict=True))[1:]
    model.save(tmp_path / "model")
    score = "predict" if kind is SimilarityModel else "predict_proba"
    exact = getattr(model, score)(pairs)
    assert getattr(load_model(tmp_path / "model"), score)(pairs).tolist() == exact.tolist()


def old_upload(toy, folder, config_name="config.json", cased=False, dtype=torch.float32):
    "Three files: sizes with no model type, a list of pieces, and weights under old names in torch's old format."
    folder.mkdir()
    config = json.loads((Path(toy) / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key.endswith(("_size", "_layers", "_heads", "_embeddings"))}
    (folder / config_name).write_text(json.dumps(kept))
    ids = transformers.AutoTokenizer.from_pretrained(toy).get_vocab()
    capitals = {"fever": "Fever", "pain": "Pain", "take": "Take"} if cased else {}
    (folder / "vocab.txt").write_text("".join(capitals.get(piece, piece) + "\n" for piece in sorted(ids, key=ids.get)))
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): w.to(dtype)
        for name, w in transformers.AutoModelForMaskedLM.from_pretrained(toy).state_dict().items()
    }
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    return folder


@pytest.mark.parametrize("config_name", ["config.json", "bert_config.json"])
def test_an_old_upload_equals_the_modern_one(toy, tmp_path, config_name):
    folder = old_upload(toy, tmp_path / "old", config_name)
    old, new = load_backbone(folder), load_backbone(toy)
    assert (old.shape, old.vocabulary.frame) == (new.shape, new.vocabulary.frame)
    assert old.vocabulary.split(FIRSTS) == new.vocabulary.split(FIRSTS)
    torch.testing.assert_close(old.weights, new.weights, atol=0, rtol=0)
    torch.testing.assert_close(load_masked_lm_head(folder), load_masked_lm_head(toy), atol=0, rtol=0)


def test_a_cased_vocabulary_keeps_its_capitals_and_the_model_remembers(toy, tmp_path):
    folder = old_upload(toy, tmp_path / "old", cased=True)
    vocabulary = load_backbone(folder).vocabulary
    assert vocabulary.tokens(vocabulary.split(["Fever"])[0].ids) == ["Fever"]
    trained(folder).save(tmp_path / "model")
    assert Tokenizer.from_file(str(tmp_path / "model" / "tokenizer.json")).encode("Fever").tokens[1] == "Fever"


def test_half_precision_weights_load_as_full(toy, tmp_path):
    folder = old_upload(toy, tmp_path / "old", dtype=torch.float16)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "torch_dtype": "float16"}))
    backbone = load_backbone(folder)
    own, shared = backbone.encoder(), backbone.encoder(shared=True)
    assert {weight.dtype for weight in [*own.parameters(), *load_masked_lm_head(folder).values()]} == {torch.float32}
    # An encoder that only scores keeps its table of words as small as it came, and gives the very same states.
    rows = [pair_row(*backbone.vocabulary.split(SECONDS[:2]), backbone.vocabulary.frame, 64)]
    with torch.no_grad():
        assert torch.equal(encode(shared, rows).states, encode(own, rows).states)
    assert shared.words.weight.dtype == torch.float16
    assert load_backbone(toy).encoder(shared=True).words.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("vocab.txt", Path.unlink, "no tokenizer.json or vocab.txt"),
        ("vocab.txt", lambda path: path.write_text(""), "vocabulary|cannot be read"),
        ("vocab.txt", lambda path: path.write_text(path.read_text() + "extra\n"), "do not match"),
        ("pytorch_model.bin", lambda path: path.write_bytes(path.read_bytes()[:9000]), "cannot be read"),
        ("pytorch_model.bin", lambda path: torch.save({"weight": Path("any object")}, path), "more than weights"),
        ("config.json", lambda path: path.write_text("{"), "cannot be read"),
        ("config.json", lambda path: path.write_text('{"model_type": "newer"}'), "family newer"),
        ("config.json", lambda path: path.write_text('{"position_embedding_type": "relative_key"}'), "positions"),
    ],
)
def test_broken_folders_are_refused(toy, tmp_path, file, damage, cause):
    folder = old_upload(toy, tmp_path / "old")
    damage(folder / file)
    with pytest.raises(InputError, match=cause):
        load_backbone(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_refuse_a_checkpoint_without_its_head(tmp_path, family):
    with pytest.raises(InputError, match="no masked-LM head"):
        load_masked_lm_head(toy_checkpoint(tmp_path, family, masked_lm=False))


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_t4_gets_float16_whatever_it_claims(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert half_type(torch.device("cuda")) == expected
