"Training and scoring on a device, with random weights, no network and no FAISS. The CPU cases keep this file honest."

import warnings

import numpy as np
import pytest
import torch
from random_text import first_word, random_pairs

from eara_nb import PromptModel, SimilarityModel, load_model
from eara_nb.engine._embeddings import choose_device

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
KINDS = ["default", "paper", "prompt"]
LABELS = np.linspace(0, 5, 16)
# In order of their shared words: the default recipe learns what carries over to new pairs, and does not memorise.
TEXTS = sorted(
    random_pairs(16),
    key=lambda pair: len(set(pair[0].split()) & set(pair[1].split())) / len(set(" ".join(pair).split())),
)


def untrained(kind, backbone, device, **settings):
    settings = {"epochs": 20, "learning_rate": 3e-3, "dropout": 0, "batch_size": 8, **settings}
    common = {"backbone": backbone, "device": device, "alignment": True, "tagger": first_word, "verbose": False}
    one_network = {"folds": 1, "symmetric": False}
    if kind == "prompt":
        return PromptModel(recipe="tuned", paraphrases=False, settings=settings | one_network, **common)
    own = one_network if kind == "paper" else {"learning_rate": 1e-4, "trial": False}  # its copies are averaged
    return SimilarityModel(
        ["No fever."], recipe=kind, retrieval=False, paraphrases=False, settings=settings | own, **common
    )


@pytest.mark.parametrize(
    ("kind", "device"),
    [("default", "cpu")]
    + [pytest.param(kind, "cpu", marks=pytest.mark.slow) for kind in KINDS[1:]]
    + [pytest.param(kind, "cuda", marks=on_gpu) for kind in KINDS],
)
def test_learns_and_scores_alike_on_the_cpu_and_in_fewer_bits(kind, device, toy, tmp_path):
    model = untrained(kind, toy, device).fit(TEXTS, LABELS)
    scores = model.predict(TEXTS)
    assert np.corrcoef(scores, LABELS)[0, 1] > 0.8
    assert {(weight.device.type, weight.dtype) for weight in model.networks_[0].parameters()} == {
        (device, torch.float32)
    }
    model.save(tmp_path)
    assert np.allclose(load_model(tmp_path, "cpu", tagger=first_word).predict(TEXTS), scores, atol=1e-2)
    assert np.corrcoef(load_model(tmp_path, device, fast=True, tagger=first_word).predict(TEXTS), scores)[0, 1] > 0.99


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_do_not_wait_for_the_gpu(kind, device, toy):
    def waits(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                untrained(kind, toy, device, steps=steps, validate_every=100).fit(TEXTS, LABELS)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    assert choose_device().type == "cuda"
    assert waits(4) >= waits(24) > 0
