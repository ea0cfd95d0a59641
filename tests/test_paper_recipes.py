"""Each `paper` recipe, from text to prediction, against the paper's equations in plain transformers and torch.

The two sides share a new head's first weights, the order of the batches and the tagger. Dropout is off.
"""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from sampling import cases
from torch import nn
from torch.nn import functional as F

from eara_nb import PromptModel, SimilarityModel, load_dataset, load_model, tag
from eara_nb.eara._matrix import PAPER_TYPES
from eara_nb.engine import _jobs

RATE, EPOCHS, BATCH = 1e-3, 2, 5
SETTINGS = {"folds": 1, "epochs": EPOCHS, "learning_rate": RATE, "batch_size": BATCH, "dropout": 0, "symmetric": False}
PLAIN = {"recipe": "paper", "paraphrases": False, "verbose": False, "device": "cpu", "settings": SETTINGS}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def short_pairs(name):
    "Shuffled pairs that a toy, which spells most words out, need not cut."
    pairs = load_dataset(name).sample(frac=1, random_state=0)
    pairs = pairs[pairs["sentence1"].str.len() + pairs["sentence2"].str.len() < 150].head(32)
    return list(zip(pairs["sentence1"], pairs["sentence2"], strict=True)), pairs["label"].to_numpy()


def textbook_loop(network, count, loss_of, words, rate=RATE, epochs=EPOCHS):
    "AdamW with a tenth of the steps as warm-up, linear decay and clipping. Only matrices decay, and `words` do not."
    decays = {weight: weight.ndim > 1 and weight not in words for weight in network.parameters()}
    groups = [{"params": [w for w in decays if decays[w] == yes], "weight_decay": 0.01 * yes} for yes in (True, False)]
    optimizer, order = torch.optim.AdamW(groups, rate), torch.Generator().manual_seed(0)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(count, generator=order).split(BATCH)]
    rising = math.ceil(len(batches) / 10)
    shares = [*np.linspace(0, 1, rising + 1)[1:], *np.linspace(1, 0, len(batches) - rising + 1)[:-1]]
    network.train()
    for batch, share in zip(batches, shares, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate * share
        loss_of(batch.tolist()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    network.eval()


def target_of(encoding, pair):
    "V, one cell at a time."

    def type_of(side, start, end):
        spans = tag(pair[side]) if side is not None else []
        return next((s.type for s in spans if s.type in PAPER_TYPES and s.start < end and start < s.end), None)

    pieces = zip(encoding.sequence_ids(), encoding["offset_mapping"][0].tolist(), strict=True)
    types = ["[CLS]", *[type_of(side, *offsets) for side, offsets in pieces][1:]]
    linked = [[bool(a and b) and (a == b or "[CLS]" in (a, b)) for b in types] for a in types]
    return torch.tensor(linked).float().softmax(-1)


def textbook_eara(toy, head, texts, labels, corpus, alignment, reading="shared"):
    "Train, and return the function from a pair to s_p."
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy)
    encoder = transformers.AutoModel.from_pretrained(toy, attn_implementation="eager", **NO_DROPOUT)

    @torch.no_grad()
    def nearest(text):
        vectors = [encoder(**tokenizer(each, return_tensors="pt"))[0][0, 0] for each in (text, *corpus)]
        return corpus[(torch.stack(vectors[1:]) @ vectors[0]).argmax()]

    second = copy.deepcopy(encoder) if reading == "second" else encoder

    def read(pair, encoder=encoder):
        encoding = tokenizer(*pair, return_offsets_mapping=True, return_tensors="pt")
        out = encoder(encoding["input_ids"], token_type_ids=encoding["token_type_ids"], output_attentions=True)
        return head(out[0][0, 0])[0], (out.attentions[-1] - target_of(encoding, pair)).square().sum(-1).mean()

    rows = [[pair, *([tuple(map(nearest, pair))] if corpus else [])] for pair in texts]

    def loss_of(batch):
        both = [[torch.stack(read(*each)) for each in zip(rows[i], (encoder, second), strict=False)] for i in batch]
        outputs = torch.stack(list(map(torch.stack, both)))
        if reading == "constant":
            error = F.mse_loss(outputs[:, 0, 0] + outputs[:, 1, 0].detach(), torch.tensor(labels[batch]).float())
            return error + 0.5 * alignment * outputs[:, 0, 1].mean()
        error = F.mse_loss(outputs[..., 0].sum(1), torch.tensor(labels[batch]).float())
        return error + 0.5 * alignment * outputs[..., 1].mean()

    tables = {each.get_input_embeddings().weight for each in (encoder, second)}
    textbook_loop(nn.ModuleList([encoder, second, head]), len(texts), loss_of, tables)
    return lambda pair: read(pair)[0].item()


@pytest.mark.parametrize(
    ("alignment", "retrieval", "head", "reading"),
    [
        *cases([False, True], [False, True], ["relu"], ["shared"], quick=[(False, False, "relu", "shared")]),
        (True, True, "authors", "shared"),
        (True, True, "relu", "constant"),
        (True, True, "relu", "second"),
    ],
)
def test_eara_trains_as_its_equations_say(toy, monkeypatch, alignment, retrieval, head, reading):
    (texts, labels), heads, train = short_pairs("sample"), [], _jobs.train

    def keep_head(scorer, *rest):
        steps = [nn.Tanh(), scorer.score, nn.ReLU()] if head == "authors" else [nn.ReLU(), scorer.score]
        heads.append(copy.deepcopy(nn.Sequential(scorer.dense, *steps)))
        return train(scorer, *rest)

    monkeypatch.setattr(_jobs, "train", keep_head)
    texts, new, labels = texts[:13], texts[13:], labels[:13]
    corpus = sorted({text for text, _ in new} - {text for pair in texts for text in pair})[:8]
    ours = SimilarityModel(corpus, backbone=toy, alignment=alignment, retrieval=retrieval, **PLAIN)
    ours.set_params(settings=SETTINGS | {"head": head, "retrieved_score": reading}).fit(texts, labels)

    score = textbook_eara(toy, heads[0], texts, labels, corpus if retrieval else None, alignment, reading)
    line = np.polyfit(list(map(score, texts)), labels, 1)
    expected = np.polyval(line, list(map(score, new))).clip(labels.min(), labels.max())
    assert line[0] > 0 and np.ptp(expected) > 0.5
    np.testing.assert_allclose(ours.predict(new), expected, atol=1e-3)


@pytest.mark.parametrize("epochs", [0, 2])
@pytest.mark.parametrize("kind", [SimilarityModel, PromptModel])
def test_keeping_the_frozen_layers_changes_nothing(toy, monkeypatch, kind, epochs):
    texts, labels = short_pairs("sample")
    model = kind(**PLAIN | {"backbone": toy, "settings": SETTINGS | {"tuned_layers": 1, "epochs": epochs}})
    if kind is SimilarityModel:
        model.set_params(corpus=[text for text, _ in texts[20:]])
    kept = model.fit(texts[:13], labels[:13]).predict(texts)
    assert model.networks_[0].frozen
    for module in ("_cross_encoders", "_tuned"):
        monkeypatch.setattr(f"eara_nb.models.{module}.frozen_layers", lambda job: None)
    np.testing.assert_allclose(model.fit(texts[:13], labels[:13]).predict(texts), kept, atol=1e-3)
    assert not model.networks_[0].frozen


def test_a_reading_is_saved_without_its_second_encoder(toy, tmp_path):
    texts, labels = short_pairs("sample")
    reading = {"head": "authors", "retrieved_score": "second", "neighbours_by": "chance"}
    model = SimilarityModel(
        [text for text, _ in texts[20:]], **PLAIN | {"backbone": toy, "settings": SETTINGS | reading}
    )
    model.fit(texts[:13], labels[:13] - 3).save(tmp_path / "model")  # a score with a floor must learn labels below zero
    loaded = load_model(tmp_path / "model")
    assert loaded.about_["settings"].items() >= reading.items() and loaded.predict(texts).min() < 0
    np.testing.assert_allclose(loaded.predict(texts), model.predict(texts), atol=1e-5)
    assert "both orders" not in (card := (tmp_path / "model/README.md").read_text()) and "cTAKES" in card


@pytest.mark.parametrize("name", ["sample-nli", "sample"])
def test_prompts_train_as_a_masked_language_model_does(toys, name):
    (texts, labels), toy = short_pairs(name), toys["roberta"]
    texts, new, labels = texts[:13], texts[13:], labels[:13]
    ours = PromptModel(**PLAIN | {"backbone": toy, "settings": SETTINGS | {"steps": None}}).fit(texts, labels)

    if name == "sample-nli":
        words, targets = ["No", "Yes", "maybe"], labels[:, None] == ["contradiction", "entailment", "neutral"]
    else:
        share = (labels - labels.min()) / np.ptp(labels)
        words, targets = ["No", "Yes"], np.column_stack([1 - share, share])
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy)
    model = transformers.AutoModelForMaskedLM.from_pretrained(toy, **NO_DROPOUT)
    table, ids = model.get_input_embeddings().weight, tokenizer.convert_tokens_to_ids([f"Ġ{word}" for word in words])
    model.lm_head.decoder.weight = nn.Parameter(table.detach().clone())  # ours is untied too

    def logits_of(pairs):
        prompts = [f"{first.rstrip('.')}.<mask>. {second}" for first, second in pairs]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        return model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][:, ids]

    def loss_of(batch):
        return F.cross_entropy(logits_of([texts[i] for i in batch]), torch.tensor(targets[batch]).float())

    before = logits_of(new).softmax(-1).detach()
    textbook_loop(model, len(texts), loss_of, {table})
    expected = logits_of(new).softmax(-1).detach()
    assert (expected - before).abs().max() > 0.05
    np.testing.assert_allclose(ours.predict_proba(new), expected, atol=1e-4)
