"""Toy checkpoints under the real models' names, so that an example runs as it is written, in a second, offline."""

import shutil
from contextlib import contextmanager

import huggingface_hub.constants
import pytest
import torch
import transformers

from eara_nb.engine._embeddings import SENTENCE_MODEL
from eara_nb.models import _inference, _prompt, _similarity

FAMILY_OF = {
    **dict.fromkeys([SENTENCE_MODEL, *_similarity.BACKBONES.values()], "bert"),
    **dict.fromkeys([_prompt.MASKED_MODEL, *_prompt.BACKBONES.values()], "roberta"),
    **dict.fromkeys([_inference.INFERENCE_MODEL, _inference.SMALL_INFERENCE_MODEL], "deberta-v2"),
    _inference.MEDIUM_INFERENCE_MODEL: "deberta-v2",
    "sentence-transformers/all-mpnet-base-v2": "mpnet",
}
CLASSES_OF = {
    _prompt.BACKBONES["classes"]: ["contradiction", "entailment", "neutral"],
    _inference.INFERENCE_MODEL: ["entailment", "neutral", "contradiction"],
    _inference.MEDIUM_INFERENCE_MODEL: ["entailment", "neutral", "contradiction"],
    _inference.SMALL_INFERENCE_MODEL: ["contradiction", "entailment", "neutral"],
    _prompt.BACKBONES["scores"]: ["LABEL_0"],
}


def private_hub(folder, toys):
    "Lay `folder` out as the hub's cache, and return the environment in which a process uses nothing else."
    for name, family in FAMILY_OF.items():
        model, commit = folder / f"models--{name.replace('/', '--')}", "0" * 40
        snapshot = shutil.copytree(toys[family], model / "snapshots" / commit)
        (model / "refs").mkdir()
        (model / "refs/main").write_text(commit)
        if name in CLASSES_OF:
            config = transformers.AutoConfig.from_pretrained(snapshot, id2label=dict(enumerate(CLASSES_OF[name])))
            torch.manual_seed(0)
            transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(snapshot)
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}


@contextmanager
def standing_in(folder, toys):
    "Within the block, this process and its children get the toys, and no download begins."
    with pytest.MonkeyPatch.context() as patch:
        for name, value in private_hub(folder, toys).items():
            patch.setenv(name, value)
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.delenv("EARA_DATA", raising=False)
        patch.setattr("pooch.retrieve", lambda url, *args, **kwargs: pytest.fail(f"this would download {url}"))
        yield
