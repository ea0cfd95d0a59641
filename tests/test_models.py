"What both models promise, for every family and recipe."

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_text import random_pairs
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from eara_nb import (
    Glossary,
    InputError,
    PromptModel,
    SimilarityModel,
    Tagger,
    build_index,
    cross_validate,
    load_dataset,
    load_model,
)
from eara_nb.encoder import _forward, _training
from eara_nb.encoder._alignment import regularizer
from eara_nb.encoder._forward import encode
from eara_nb.models import _recipes
from eara_nb.models import _similarity
from eara_nb.models._evaluation import untrained_scores
from eara_nb.models._inputs import Reader
from eara_nb.retrieval import _index
from eara_nb.retrieval import _index as _neighbours

PAIRS = load_dataset("sample").head(12)
NOTES = ["Aspirin for chest pain. No fever. Insulin was stopped. The left knee is swollen."]
QUICK = {"epochs": 1, "max_length": 512, "learning_rate": 1e-3}
KINDS = {
    "default": partial(SimilarityModel, NOTES),
    "paper": partial(SimilarityModel, NOTES, recipe="paper"),
    "prompt": PromptModel,
}


def fitted(kind, backbone, changes=None, pairs=PAIRS, **arguments):
    folds = {} if kind == "default" else {"folds": 1}  # prompts in halves are tested with their calibration
    return KINDS[kind](backbone=backbone, settings=QUICK | folds | (changes or {}), verbose=False, **arguments).fit(
        pairs
    )


@pytest.fixture(scope="module", params=list(KINDS))
def model(request, toys):
    return fitted(request.param, toys["roberta"], paraphrases=True, alignment=True)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
@pytest.mark.parametrize("kind", KINDS)
def test_seed_repeats_and_saving_keeps_scores(kind, family, toys, tmp_path):
    state = torch.get_rng_state()
    first, again, other = (fitted(kind, toys[family], seed=seed) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    first.save(tmp_path)
    scores = first.predict(PAIRS)
    assert np.array_equal(scores, again.predict(PAIRS)) and not np.allclose(scores, other.predict(PAIRS))
    assert np.array_equal(scores, load_model(tmp_path).predict(PAIRS))


sentences = st.lists(
    st.sampled_from(["no", "fever", "afebrile", "aspirin", "5 mg", "</s>", "<mask>", "é😀", "{0}", "."]),
    min_size=1,
    max_size=8,
).map(" ".join)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    texts=st.lists(st.tuples(sentences, sentences), min_size=1, max_size=5),
    space=st.sampled_from([" ", "\n\t", "\u00a0"]),
)
def test_score_ignores_order_outer_space_and_company(model, texts, space):
    scores = model.predict(texts)
    assert np.allclose(model.predict([(space + b, a + space) for a, b in texts]), scores, atol=1e-3)
    assert np.allclose([model.predict([pair])[0] for pair in texts], scores, atol=1e-3)
    assert scores.min() >= PAIRS["label"].min() and scores.max() <= PAIRS["label"].max()


def test_edge_inputs(model):
    assert model.predict([]).shape == (0,)
    assert np.array_equal(copy.deepcopy(model).predict([("a </s>", "b")]), model.predict([("a </s>", "b")]))
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(model))
    assert model.truncated([("Pain.", "Pain."), ("Pain.", "pain " * 600)]).tolist() == [False, True]


def test_sentence_without_tokens_gets_a_score(toy):
    assert np.isfinite(fitted("default", toy).predict([("\u200d", "No fever."), ("\u200d", "\u200d")])).all()


@pytest.mark.parametrize(("low", "high"), [(1, 5), (0, 100), (-1, 1)])
@pytest.mark.parametrize("kind", ["default", "paper"])
def test_scores_are_on_the_labels_scale(kind, low, high, toy):
    ranks = untrained_scores(PAIRS, None)["spelling cosine"].argsort().argsort()  # something that a toy can learn
    pairs = PAIRS.assign(label=np.linspace(low, high, len(PAIRS))[ranks])
    # A new head has far to go. Copies that are to be averaged must not go far.
    changes = {"epochs": 15, "dropout": 0, "learning_rate": 3e-3 if kind == "paper" else 5e-5}
    report = fitted(kind, toy, changes, pairs).evaluate(pairs)
    assert abs(report["bias"]) < 0.05 * (high - low) and report["mae"] < 0.22 * (
        high - low
    )  # the mean would miss by 0.27


@pytest.mark.parametrize("kind", ["default", "paper"])
def test_alignment_and_retrieval_switch_off_separately(kind, toy, monkeypatch):
    arms = [(True, True), (True, False), (False, True), (False, False)]
    scores = [
        fitted(kind, toy, {"epochs": 4}, alignment=alignment, retrieval=retrieval).predict(PAIRS)
        for alignment, retrieval in arms
    ]
    assert len({each.round(5).tobytes() for each in scores}) == 4
    monkeypatch.delattr(_similarity, "build_index")
    fitted(kind, toy, alignment=False, retrieval=False, tagger=lambda text: pytest.fail("tagged"))


@pytest.mark.parametrize("kind", KINDS)
def test_training_moves_attention_toward_the_target(kind, toy):
    # A toy spells most words out, and could not learn from so few pairs which letters are drugs. These it knows whole.
    tagger = Tagger(terms={"aspirin": "medication", "fever": "symptom", "pain": "symptom"}, defaults=False)
    texts = random_pairs(24)

    def misalignment(weight):
        changes = {"epochs": 12, "learning_rate": 1e-2, "align_weight": weight, "align_temperature": 0.25}
        training = [(*pair, label) for label, pair in enumerate(texts[:16])]
        model = fitted(kind, toy, changes, training, alignment=True, tagger=tagger)
        (network,), reader = model.networks_, Reader(model._reader.vocabulary, tagger)
        rows = [row for pair in reader.pairs(texts[16:], network.prefixes) for row in network.rows(pair)]
        return encode(network.encoder, rows, hook=regularizer(model.settings_, network.encoder.shape)).measured

    assert misalignment(20) < 0.7 * misalignment(0)


def test_paper_recipe_scores_without_a_tagger(toy, tmp_path):
    fitted("paper", toy, tagger=lambda text: [(0, 1, "disease")]).save(tmp_path)
    assert load_model(tmp_path).predict(PAIRS).std() > 0 and not (tmp_path / "tagger.json.gz").exists()


@pytest.mark.parametrize("kind", ["default", "paper"])
def test_held_out_sentences_are_never_retrieved(kind, toy, monkeypatch):
    sample, lessons = load_dataset("sample").head(24), []
    index = build_index([*sample["sentence1"], *sample["sentence2"], "One.", "Two."], toy, verbose=False)
    monkeypatch.setattr(_similarity, "Lesson", lambda *fields: lessons.append(_recipes.Lesson(*fields)) or lessons[-1])
    changes = QUICK | {"neighbours": 2} | ({"folds": 1} if kind == "paper" else {})
    model = SimilarityModel(index, backbone=toy, recipe=kind, settings=changes, verbose=False)
    model.fit(sample[:12], validation=sample[12:18], exclude=sample[18:])
    seen = [sorted(side.text for pair in found for side in pair) for found in lessons[0].retrieved]
    assert seen == [["One.", "One.", "Two.", "Two."]] * 12


def test_folds_vote_by_their_mean(toy):
    model = fitted("paper", toy, {"folds": 3, "scale": (-100, 100)})
    vote, *members = model._scores(PAIRS)
    assert len(members) == 3 and np.allclose(vote, np.mean(members, axis=0))
    expected = np.mean([np.corrcoef(PAIRS["label"], member)[0, 1] for member in members])
    assert model.evaluate(PAIRS)["average_pearson"] == pytest.approx(expected)
    with pytest.raises(InputError, match="own fold"):
        model.fit(PAIRS, validation=PAIRS)


def test_prompt_keeps_its_best_validation_checkpoint(toy):
    training, validation = load_dataset("sample-nli")[:12], load_dataset("sample-nli")[12:60]
    model = PromptModel(backbone=toy, settings=QUICK | {"epochs": 8, "folds": 1}, verbose=False).fit(
        training, validation=validation
    )
    scores = [check["validation"] for check in model.about_["history"][0]]
    assert model.evaluate(validation)["accuracy"] == max(scores) > min(scores)


@pytest.mark.parametrize("kind", KINDS)
def test_saved_model_carries_its_glossary(kind, toy, tmp_path):
    table = tmp_path / "glossary.csv"
    table.write_text("term,paraphrase\nzork,no fever\n")
    changes = {"scale": (-100, 100), "explain": "all"}
    fitted(kind, toy, changes, paraphrases=Glossary(table, defaults=False), alignment=False).save(tmp_path / "model")
    table.unlink()
    short, explained, other = load_model(tmp_path / "model").predict(
        [(text, "Pain") for text in ("zork", "zork (no fever)", "zork (rash)")]
    )
    assert short == pytest.approx(explained, abs=1e-4) and short != pytest.approx(other, abs=1e-4)


def test_paraphrases_are_cut_before_the_users_words(toy):
    model = fitted(
        "prompt",
        toy,
        {"epochs": 0},
        paraphrases=Glossary({"pain": "ache " * 200}, defaults=False),
        pairs=PAIRS.assign(sentence1="a", sentence2="b"),
    )
    plain = fitted("prompt", toy, {"epochs": 0}, paraphrases=False)
    with pytest.warns(UserWarning, match="1 of 1 pairs were cut"):
        assert model.predict([("pain and fever", "no fever")]) == pytest.approx(
            plain.predict([("pain and fever", "no fever")])
        )


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_mixed_precision_training_learns_as_fp32_does(kind, half, toy, monkeypatch):
    "The GPU's autocast and scaler, run on the CPU."
    expected = fitted(kind, toy, {"dropout": 0}, alignment=True).predict(PAIRS)
    monkeypatch.setattr(_training, "half_type", lambda device: half)
    scores = fitted(kind, toy, {"dropout": 0}, alignment=True).predict(PAIRS)
    assert not np.array_equal(scores, expected) and np.corrcoef(scores, expected)[0, 1] > 0.7


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_t4_gets_float16(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert _training.half_type(torch.device("cuda")) == expected


def test_out_of_memory_gives_advice(toy, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(_recipes.F, "mse_loss", exhausted)
    with pytest.raises(InputError, match="Lower batch_size"):
        fitted("default", toy)


def test_folds_share_tags_vectors_and_neighbours(toy, monkeypatch):
    tagged, embedded, embed = [], [], _index.embed

    def counting(backbone, sentences, *rest):
        embedded.extend(sentences)
        return embed(backbone, sentences, *rest)

    monkeypatch.setattr(_index, "embed", counting)
    monkeypatch.setattr(_neighbours, "embed", counting)
    model = SimilarityModel(
        NOTES, backbone=toy, tagger=lambda text: tagged.append(text) or [], settings=QUICK, verbose=False
    )
    cross_validate(model, PAIRS)
    assert len(embedded) == len(set(embedded)) == 2 * len(PAIRS) + 4
    assert len(tagged) == len(set(tagged)) > 2 * len(PAIRS)


def test_repeats_are_encoded_once(model, monkeypatch):
    rows, collate = [], _forward.collate_group
    monkeypatch.setattr(_forward, "collate_group", lambda group, device: rows.extend(group) or collate(group, device))
    scores = model.predict([("No fever.", "Pain."), ("No fever.", "Cough.")] * 3)
    assert len(rows) == len(set(rows)) and np.array_equal(scores[:2], scores[4:])


def test_fast_mode_stays_close_and_leaves_the_model_as_it_was(model):
    exact, twin = model.predict(PAIRS), copy.deepcopy(model).set_params(fast=True)
    assert np.abs(twin.predict(PAIRS) - exact).max() < 0.3
    assert np.array_equal(copy.deepcopy(twin).set_params(fast=False).predict(PAIRS), exact)
