"What both models promise, for every family and recipe."

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_text import random_pairs
from sampling import cases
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
    match,
)
from eara_nb.data._work import Cache
from eara_nb.eara import alignment_loss, type_code
from eara_nb.engine import _forward, _index, _training
from eara_nb.engine._alignment import regularizer
from eara_nb.engine._backbones import load_backbone
from eara_nb.engine._embeddings import choose_device
from eara_nb.engine._few_bits import fast_type
from eara_nb.engine._forward import encode
from eara_nb.engine._networks import Reader
from eara_nb.models._evaluation import untrained_scores

PAIRS = load_dataset("sample").head(12)
NOTES = ["Aspirin for chest pain. No fever. Insulin was stopped. The left knee is swollen."]
QUICK = {"epochs": 1, "max_length": 512, "learning_rate": 1e-3}
KINDS = {
    "default": partial(SimilarityModel, NOTES),
    "paper": partial(SimilarityModel, NOTES, recipe="paper"),
    "prompt": partial(PromptModel, recipe="tuned"),
}


def fitted(kind, backbone, changes=None, pairs=PAIRS, **arguments):
    # A toy's tuning would lose its trial. Cross-fitted prompts are tested with their calibration.
    settings = QUICK | ({"trial": False} if kind == "default" else {"folds": 1}) | (changes or {})
    return KINDS[kind](backbone=backbone, settings=settings, verbose=False, **arguments).fit(pairs)


@pytest.mark.parametrize(("verdicts", "tuned"), [([True, True], True), ([True, False], False), ([False], False)])
def test_tuning_is_kept_only_while_it_wins(verdicts, tuned, toy, monkeypatch, capsys, tmp_path):
    judged = []

    def beats(after, before, labels):
        judged.append(len(labels))
        return verdicts[len(judged) - 1]

    monkeypatch.setattr("eara_nb.models._bi_encoder.beats", beats)
    SimilarityModel(NOTES, backbone=toy, settings=QUICK).fit(PAIRS).save(tmp_path)
    model, same = load_model(tmp_path), fitted("default", toy, {} if tuned else {"epochs": 0})
    assert judged == [6, 12][: len(verdicts)] and model.about_["tuned"] == tuned
    assert ("Kept the tuned encoder" if tuned else "Kept the head alone") in capsys.readouterr().err
    np.testing.assert_allclose(model.predict_interval(PAIRS, 0.5), same.predict_interval(PAIRS, 0.5), atol=1e-4)


def test_your_own_alignment_is_never_dropped_unasked(toy):
    model = SimilarityModel(NOTES, backbone=toy, settings=QUICK, alignment=alignment_loss, verbose=False)
    assert model.fit(PAIRS).about_["tuned"]
    assert not model.set_params(settings=QUICK | {"trial": True}).fit(PAIRS).about_["tuned"]


def test_one_label_unlike_the_rest_is_learned_by_the_networks_that_see_it(toy):
    pairs = [("fever", "fever", 5), *((f"pain {i}", "no", 0) for i in range(15))]
    changes = {"folds": 3, "epochs": 8, "learning_rate": 1e-2, "dropout": 0}
    with pytest.warns(UserWarning, match="one of the 3 networks learns only that value"):
        scores = fitted("paper", toy, changes, pairs, retrieval=False, alignment=False).predict(pairs)
    assert scores[0] > 1 > scores[1:].max()


@pytest.fixture(scope="module", params=list(KINDS))
def model(request, toys):
    return fitted(request.param, toys["roberta"], paraphrases=True, alignment=True)


FAMILIES = ["bert", "distilbert", "roberta"]


@pytest.mark.parametrize(("kind", "family"), cases(KINDS, FAMILIES, quick=list(zip(KINDS, FAMILIES, strict=True))))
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
    assert model.truncated([("Pain.", "Pain."), ("Pain.", "pain " * 5000)]).tolist() == [False, True]


def test_sentence_without_tokens_gets_a_score(toy):
    assert np.isfinite(fitted("default", toy).predict([("\u200d", "No fever."), ("\u200d", "\u200d")])).all()


@pytest.mark.parametrize(
    ("kind", "scale"),
    cases(["default", "paper"], [(1, 5), (0, 100), (-1, 1)], quick=[("default", (-1, 1)), ("paper", (0, 100))]),
)
def test_scores_are_on_the_labels_scale(kind, scale, toy):
    low, high = scale
    ranks = untrained_scores(PAIRS, None)["spelling cosine"].argsort().argsort()  # something that a toy can learn
    pairs = PAIRS.assign(label=np.linspace(low, high, len(PAIRS))[ranks])
    # A new head has far to go. Copies that are to be averaged must not go far.
    changes = {"epochs": 15, "dropout": 0, "learning_rate": 3e-3 if kind == "paper" else 5e-5}
    report = fitted(kind, toy, changes, pairs).evaluate(pairs)
    assert abs(report["bias"]) < 0.05 * (high - low)
    assert report["mae"] < 0.22 * (high - low)  # the mean would miss by 0.27


@pytest.mark.parametrize("kind", ["default", "paper"])
def test_alignment_and_retrieval_switch_off_separately(kind, toy, monkeypatch):
    arms = [(True, True), (True, False), (False, True), (False, False)]
    scores = [
        fitted(kind, toy, {"epochs": 4}, alignment=alignment, retrieval=retrieval).predict(PAIRS)
        for alignment, retrieval in arms
    ]
    assert len({each.round(5).tobytes() for each in scores}) == 4
    monkeypatch.delattr("eara_nb.engine._neighbours.build_index")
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
        (network,), reader = model.networks_, Reader(model.result_.reader.vocabulary, tagger)
        rows = [row for pair in reader.pairs(texts[16:], network.prefixes) for row in network.rows(pair)]
        return encode(network.encoder, rows, hook=regularizer(model.settings_, network.encoder.shape)).measured

    assert misalignment(20) < 0.7 * misalignment(0)


def test_paper_recipe_scores_without_a_tagger(toy, tmp_path):
    fitted("paper", toy, tagger=lambda text: [(0, 1, "disease")]).save(tmp_path)
    assert load_model(tmp_path).predict(PAIRS).std() > 0 and not (tmp_path / "tagger.json.gz").exists()


@pytest.mark.parametrize("kind", ["default", "paper"])
def test_held_out_sentences_are_never_retrieved(kind, toy):
    sample = load_dataset("sample").head(24)
    changes = QUICK | {"neighbours": 2} | ({"folds": 1} if kind == "paper" else {"trial": False})
    everything = build_index([*sample["sentence1"], *sample["sentence2"], "One.", "Two."], toy, verbose=False)

    def scores(corpus, exclude):
        model = SimilarityModel(corpus, backbone=toy, recipe=kind, settings=changes, alignment=False, verbose=False)
        return model.fit(sample[:12], validation=sample[12:18], exclude=exclude).predict(PAIRS)

    expected = scores(build_index(["One.", "Two."], toy, verbose=False), None)
    assert np.array_equal(scores(everything, sample[18:]), expected)
    assert not np.array_equal(scores(everything, None), expected)


def test_folds_vote_by_their_mean(toy):
    model = fitted("paper", toy, {"folds": 3, "scale": (-100, 100)})
    vote, members = model.predict(PAIRS), model.result_.predict(PAIRS).by_network
    assert len(members) == 3 and np.allclose(vote, np.mean(members, axis=0))
    expected = np.mean([np.corrcoef(PAIRS["label"], member)[0, 1] for member in members])
    assert model.evaluate(PAIRS)["average_pearson"] == pytest.approx(expected)
    with pytest.raises(InputError, match="own fold"):
        model.fit(PAIRS, validation=PAIRS)


def test_prompt_keeps_its_best_validation_checkpoint(toy):
    training, validation = load_dataset("sample-nli")[:12], load_dataset("sample-nli")[12:60]
    model = KINDS["prompt"](backbone=toy, settings=QUICK | {"epochs": 8, "folds": 1}, verbose=False)
    model.fit(training, validation=validation)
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
    pairs = [("pain and fever", "no fever")]
    assert model.predict(pairs) == pytest.approx(plain.predict(pairs)) and not model.truncated(pairs).any()


HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    ("kind", "half"), cases(KINDS, HALVES, quick=list(zip(KINDS, [*HALVES, torch.float16], strict=True)))
)
def test_mixed_precision_training_learns_as_fp32_does(kind, half, toy, monkeypatch):
    "The GPU's autocast and scaler, run on the CPU."
    expected = fitted(kind, toy, {"dropout": 0}, alignment=True).predict(PAIRS)
    monkeypatch.setattr(_training, "training_type", lambda encoder: half)
    scales, update = set(), torch.amp.GradScaler.update
    monkeypatch.setattr(torch.amp.GradScaler, "update", lambda scaler: update(scaler) or scales.add(scaler.get_scale()))
    scores = fitted(kind, toy, {"dropout": 0}, alignment=True).predict(PAIRS)
    assert not np.array_equal(scores, expected) and np.corrcoef(scores, expected)[0, 1] > 0.7
    assert scales == {_training._FIRST_SCALE if half == torch.float16 else 1}  # a skipped step would have halved it


def test_the_schedule_waits_for_steps_that_overflow(toy, monkeypatch):
    monkeypatch.setattr(_training, "training_type", lambda encoder: torch.float16)
    rates, step = [], torch.amp.GradScaler.step

    def recording(scaler, optimizer):
        rates.append(float(optimizer.param_groups[0]["lr"]))
        return step(scaler, optimizer)

    monkeypatch.setattr(torch.amp.GradScaler, "step", recording)
    encoder = load_backbone(toy).encoder(0.0)
    network, factors = torch.nn.ModuleDict({"encoder": encoder}), iter([torch.inf, 1, 1, torch.inf, 1, 1])
    task = _training.Task(1, lambda batch: encoder.norm.bias.sum() * next(factors), [0])
    _training.train(network, task, _training.Schedule(steps=6, learning_rate=0.3, warmup=0.5, validate_every=6))
    assert rates == pytest.approx([0.1, 0.1, 0.2, 0.3, 0.3, 0.3])  # unbroken, it would end 0.3, 0.2, 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_whose_driver_is_too_old_is_left_alone(kind, toy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("get_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: pytest.fail("CUDA was touched"))
    assert np.ptp(fitted(kind, toy).predict(PAIRS)) > 0
    with pytest.raises(InputError, match="no device 'cuda'"):
        choose_device("cuda")


def test_apples_gpu_is_used_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device("mps").type == "mps" != choose_device().type
    assert fast_type(choose_device("mps")) == torch.float32


def test_out_of_memory_gives_advice(toy, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", exhausted)
    with pytest.raises(InputError, match="Lower batch_size"):
        fitted("default", toy)


def test_folds_share_tags_vectors_and_neighbours(toy, monkeypatch):
    tagged, embedded, embed = [], [], _index.embed

    def counting(backbone, sentences, *rest):
        embedded.extend(sentences)
        return embed(backbone, sentences, *rest)

    monkeypatch.setattr(_index, "embed", counting)
    model = SimilarityModel(
        NOTES, backbone=toy, tagger=lambda text: tagged.append(text) or [], settings=QUICK, verbose=False
    )
    cross_validate(model, PAIRS)
    assert len(embedded) == len(set(embedded)) == 2 * len(PAIRS) + 4
    assert len(tagged) == len(set(tagged)) > 2 * len(PAIRS)


def test_repeats_are_encoded_once(model, monkeypatch):
    rows, collate = [], _forward.collate_group
    monkeypatch.setattr(_forward, "collate_group", lambda group, *rest: rows.extend(group) or collate(group, *rest))
    scores = model.predict([("No fever.", "Pain."), ("No fever.", "Cough.")] * 3)
    assert len(rows) == len(set(rows)) and np.array_equal(scores[:2], scores[4:])


def test_fast_mode_stays_close_and_leaves_the_model_as_it_was(model):
    exact, fast = model.predict(PAIRS), copy.deepcopy(model).set_params(fast=True)
    assert np.abs(fast.predict(PAIRS) - exact).max() < 0.3
    assert np.array_equal(copy.deepcopy(fast).set_params(fast=False).predict(PAIRS), exact)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fitted_model_keeps_no_sentence(kind, toy):
    model = KINDS[kind](backbone=toy, settings=QUICK | {"folds": 2}, alignment=True, verbose=False)
    model.fit(PAIRS, cache=Cache()).set_params(fast=True).predict([("A zebra bit him.", "Pain.")])
    stored = pickle.dumps(model.result_)
    assert not [
        text for text in [*PAIRS["sentence1"], "A zebra bit him.", "Insulin was stopped."] if text.encode() in stored
    ]


def test_a_failed_fit_leaves_the_last_result(model):
    again = copy.copy(model).set_params(seed=1, tagger=lambda text: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        again.fit(PAIRS)
    assert again.about_ == model.about_ and np.array_equal(again.predict(PAIRS), model.predict(PAIRS))


def test_wrapping_alignment_loss_equals_the_papers_recipe(toy):
    changes = {"epochs": 2, "align_weight": 5, "align_layer": 1, "align_heads": [1, 3], "align_to": "logits"}
    ours, wrapped, halved = (
        fitted("paper", toy, changes, alignment=alignment).predict(PAIRS)
        for alignment in (True, lambda *batch: alignment_loss(*batch), lambda *batch: alignment_loss(*batch) / 50)
    )
    assert np.array_equal(ours, wrapped) and not np.allclose(ours, halved, atol=1e-3)


def to_the_start(attention, types, mask):
    return -(attention[..., 0] * mask[:, None]).mean()


@pytest.mark.parametrize("kind", KINDS)
def test_own_alignment_function_trains_and_is_recorded(kind, toy, tmp_path):
    ours = fitted(kind, toy, {"align_weight": 20}, alignment=True)
    model = clone(clone(ours).set_params(alignment=to_the_start)).fit(PAIRS)
    assert not np.allclose(model.predict(PAIRS), ours.predict(PAIRS), atol=1e-3) and ours.about_["alignment"] is None
    model.save(tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.about_["alignment"] == "to_the_start" and "to_the_start" in (tmp_path / "README.md").read_text()
    assert np.array_equal(loaded.predict(PAIRS), model.predict(PAIRS))
    if kind == "prompt":
        with pytest.raises(InputError, match="own alignment function, which is not saved"):
            loaded.fit(PAIRS)


def test_cross_validation_tells_alignment_functions_apart(toy, tmp_path):
    def predictions(alignment, folder):
        changes = QUICK | {"folds": 1, "align_weight": 20}
        model = PromptModel(backbone=toy, alignment=alignment, settings=changes, verbose=False)
        found = cross_validate(model, load_dataset("sample").head(16), folds=2, checkpoints=folder)
        return found.record["predictions"]["arms"]["model"]

    assert (
        predictions(alignment_loss, tmp_path) != predictions(to_the_start, tmp_path) == predictions(to_the_start, None)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_own_entity_types_are_aligned_and_saved(kind, toy, tmp_path):
    seen = set()

    def noting(attention, types, mask):
        seen.update(types.flatten().tolist())
        return alignment_loss(attention, types, mask)

    def tagger(text):
        return [(0, 1, "device"), (len(text) - 1, len(text), "gene")]

    model = fitted(kind, toy, {"align_types": "paper"}, alignment=noting, tagger=tagger)
    assert type_code("device") in seen and type_code("gene") not in seen
    model.save(tmp_path)
    assert np.array_equal(load_model(tmp_path, tagger=tagger).predict(PAIRS), model.predict(PAIRS))
    assert "device" in model.explain("Pump failed", "Pain")._repr_html_()


def test_a_tagger_with_types_of_its_own_is_saved_in_the_model(toy, tmp_path):
    tagger = Tagger(terms={"pump": "device", "stent": "device"}, types=["device"], defaults=False)
    model, pair = (
        fitted("default", toy, {"scale": (-100, 100)}, tagger=tagger),
        [("The pump failed", "The pump is new")],
    )
    model.save(tmp_path)
    assert (
        load_model(tmp_path).predict(pair)
        == model.predict(pair)
        != load_model(tmp_path, tagger=lambda text: []).predict(pair)
    )


WRONG = {
    "corpus": [3, True, len],
    "backbone": [3, True, ["bert"]],
    "recipe": [None, ["paper"]],
    "alignment": ["no", 0, None, 0.5, [], lambda attention: attention.sum(), Tagger],
    "retrieval": ["no", len, 1, None],
    "paraphrases": ["no", 0, {"sob": "short of breath"}, Glossary],
    "tagger": ["x", True, False, Tagger],
    "settings": [[("epochs", 2)], "epochs=2"],
    "seed": ["0", 1.5, None, -1],
    "device": [0, True],
    "fast": ["false", 0, len],
    "verbose": ["no", None],
    "template": [3, ["{mask}"]],
    "label_words": [["Yes", "No"], {"same": 1}],
    "head_from": [True, 3],
    "companion": [3, len],
}


@pytest.mark.parametrize("kind", [SimilarityModel, PromptModel])
def test_an_argument_of_the_wrong_kind_is_refused_before_any_work(kind, monkeypatch):
    monkeypatch.setattr("eara_nb.engine._jobs.load_backbone", lambda name: pytest.fail("work began"))
    for name in kind().get_params():
        for value in WRONG[name]:
            with pytest.raises(InputError, match=f"^{name} is .* Give "):
                kind(**{"alignment": True, name: value}).fit(PAIRS)


def test_a_word_is_no_switch_anywhere(toy, tmp_path):
    pair = "No fever.", "Afebrile."
    model, index = fitted("default", toy, {"epochs": 0}), build_index(list(pair), toy, verbose=False)
    for call in (
        lambda value: match(model, list(pair), whole=value),
        lambda value: Tagger(mesh=value),
        lambda value: Glossary({"sob": "short of breath"}, defaults=value),
        lambda value: index.save(tmp_path / "index", compress=value),
        lambda value: model.explain(*pair).save(tmp_path / "page.html", overwrite=value),
    ):
        with pytest.raises(InputError, match="Give True or False"):
            call("no")


def test_scoring_refuses_a_wrong_argument_too(model):
    with pytest.raises(InputError, match=r"^fast is"):
        copy.copy(model).set_params(fast="false").predict(PAIRS)
    with pytest.raises(InputError, match=r"^alignment is"):
        SimilarityModel(alignment="no").predict(PAIRS)
    with pytest.raises(InputError, match=r"^glossary is"):
        load_model("anywhere", glossary="ward.csv")


def test_numpy_booleans_and_numbers_are_taken_as_pythons(toy):
    plain = fitted("paper", toy, alignment=True, retrieval=False, paraphrases=False)
    other = fitted("paper", toy, alignment=np.True_, retrieval=np.False_, paraphrases=np.False_, seed=np.int64(0))
    assert np.array_equal(plain.predict(PAIRS), other.predict(PAIRS)) and plain.about_ == other.about_


@pytest.mark.parametrize("kind", KINDS)
def test_validation_labels_of_another_kind_are_refused_before_any_work(kind, toy, no_training):
    model = KINDS[kind](backbone=toy, settings=QUICK | {"folds": 1 if kind == "paper" else 2}, verbose=False)
    with pytest.raises(InputError, match="label"):
        model.fit(PAIRS, validation=load_dataset("sample-nli").head(4))
