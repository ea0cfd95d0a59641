"""Each family against transformers' own forward pass, and folders with the defects of old uploads."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from eara_nb import InputError, PromptModel, SimilarityModel, load_dataset, load_model
from eara_nb.encoder._backbones import FAMILIES, load_backbone, load_masked_lm_head, locate
from eara_nb.encoder._forward import collate, encode, encode_focus, half_type, padded_states
from eara_nb.encoder._tokens import pair_row
from eara_nb.encoder._toys import toy_checkpoint

# The first pair is longer than MPNet's last distance bucket.
FIRSTS = ["Take aspirin 81 mg daily, with food. " * 16 + "Stop.", "No fever.", "No rash."]
SECONDS = ["Atenolol was stopped.", "Afebrile.", "Skin is clear today."]


def both_sides(name):
    backbone, folder = load_backbone(name), locate(name)[0]
    sentences = zip(backbone.vocabulary.split(FIRSTS), backbone.vocabulary.split(SECONDS), strict=True)
    rows = [pair_row(a, b, backbone.vocabulary.frame, 512)._replace(focus=3) for a, b in sentences]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(FIRSTS, SECONDS, padding=True, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    return backbone, rows, theirs, theirs(**inputs, output_attentions=True)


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


@pytest.mark.parametrize("family", FAMILIES)
def test_states_and_attention_are_those_of_transformers(toys, family):
    check_against_transformers(toys[family])


@pytest.mark.slow
@torch.no_grad()
def test_the_real_mpnet():
    check_against_transformers("sentence-transformers/all-mpnet-base-v2")


@pytest.mark.parametrize("rate", [0, 1e-9], ids=["fused", "spelled out"])
def test_mpnet_learns_its_distances_as_in_transformers(toys, rate):
    backbone, rows, theirs, expected = both_sides(toys["mpnet"])
    encoder = backbone.encoder(dropout=rate).train()
    encode_focus(encoder, rows)[0][:, 0].sum().backward()
    expected.last_hidden_state[:, 3, 0].sum().backward()
    gradient = theirs.encoder.relative_attention_bias.weight.grad
    assert gradient.abs().max() > 0.01
    torch.testing.assert_close(encoder.distances.weight.grad, gradient, atol=1e-4, rtol=1e-3)


def trained(backbone, kind=SimilarityModel):
    options = {"retrieval": False} if kind is SimilarityModel else {"paraphrases": False}
    pairs = load_dataset("sample" if kind is SimilarityModel else "sample-nli").head(12)
    settings = {"steps": 2, "max_length": 400}
    return kind(backbone=str(backbone), alignment=True, settings=settings, verbose=False, **options).fit(pairs)


@pytest.mark.parametrize("kind", [SimilarityModel, PromptModel])
def test_mpnet_trains_saves_and_loads(toys, tmp_path, kind):
    model, pairs = trained(toys["mpnet"], kind), list(zip(FIRSTS, SECONDS, strict=True))[1:]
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
    weights = [*load_backbone(folder).weights.values(), *load_masked_lm_head(folder).values()]
    assert {weight.dtype for weight in weights} == {torch.float32}


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("vocab.txt", Path.unlink, "no tokenizer.json or vocab.txt"),
        ("vocab.txt", lambda path: path.write_text(""), "vocabulary|cannot be read"),
        ("vocab.txt", lambda path: path.write_text(path.read_text() + "extra\n"), "do not match"),
        ("pytorch_model.bin", lambda path: path.write_bytes(path.read_bytes()[:9000]), "cannot be read"),
        ("pytorch_model.bin", lambda path: torch.save({"weight": Path("any object")}, path), "more than weights"),
        ("config.json", lambda path: path.write_text("{"), "cannot be read"),
        ("config.json", lambda path: path.write_text('{"model_type": "modernbert"}'), "family modernbert"),
        ("config.json", lambda path: path.write_text('{"architectures": ["DebertaModel"]}'), "family deberta"),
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
