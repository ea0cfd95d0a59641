import pytest
import torch
from transformers import BertConfig, BertForTokenClassification, BertTokenizer

from eara_nb.data._errors import InputError
from eara_nb.words._tagger import Tagger

LABELS = ["O", "B-Drug", "B-DX", "B-AGE"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "on", "zor", "##bex", "wobbles", "forty"]
LABEL_OF = {"zor": "B-Drug", "wobbles": "B-DX", "forty": "B-AGE"}


@pytest.fixture(scope="module")
def parts():
    "A checkpoint with its weights set, not trained: each token's embedding is its label, and the layer adds nothing."
    size = len(LABELS)
    config = BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=size,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=size,
        max_position_embeddings=24,
        id2label=dict(enumerate(LABELS)),
    )
    model = BertForTokenClassification(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(name.endswith("LayerNorm.weight"))
        labels = [LABELS.index(LABEL_OF.get(token, "O")) for token in VOCABULARY]
        model.bert.embeddings.word_embeddings.weight.copy_(torch.eye(size)[labels])
        model.classifier.weight.copy_(torch.eye(size))
    return model, BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def test_labels_are_mapped_and_spans_cover_whole_words(parts, tmp_path):
    usual = Tagger(model=saved(tmp_path, *parts), defaults=False)
    mapped = Tagger(model=tmp_path, labels={"DX": "disease"}, defaults=False)
    assert usual("Forty, on Zorbex, wobbles") == [(10, 16, "medication")]
    assert mapped("Forty, on Zorbex, wobbles") == [(10, 16, "medication"), (18, 25, "disease")]
    own = Tagger(model=tmp_path, labels={"DX": "gait"}, types=["age", "gait"], defaults=False)
    assert [span.type for span in own("Forty, on Zorbex, wobbles")] == ["age", "medication", "gait"]
    assert usual("") == usual(" ") == []
    assert usual.state() is None
    assert usual.resources["model"] != mapped.resources["model"]


def test_a_text_longer_than_the_model_is_read_to_its_end(parts, tmp_path):
    text = "on on zorbex " * 40
    spans = Tagger(model=saved(tmp_path, *parts), defaults=False)(text)
    assert [text[start:end] for start, end, _ in spans] == ["zorbex"] * 40


def test_terms_beat_the_model_and_the_lexicon_fills_in(parts, tmp_path):
    tagger = Tagger(model=saved(tmp_path, *parts), terms={"zorbex": "chemical"})
    assert [span.type for span in tagger("zorbex, zor, fever")] == ["chemical", "medication", "symptom"]


def test_unusable_models_are_refused(parts, tmp_path):
    model, tokenizer = parts
    with pytest.raises(InputError, match="labels must map"):
        Tagger(model=saved(tmp_path / "whole", *parts), labels={"Dx": "disease"})
    with pytest.raises(InputError, match="DX: the type is unknown"):
        Tagger(model=tmp_path / "whole", labels={"DX": "diseases"})
    with pytest.raises(InputError, match="weights are missing"):
        Tagger(model=saved(tmp_path / "headless", model.bert, tokenizer))
    with pytest.raises(InputError, match="no tokenizer files"):
        Tagger(model=saved(tmp_path / "wordless", model))
    with pytest.raises(InputError, match="Cannot load"):
        Tagger(model=tmp_path)
