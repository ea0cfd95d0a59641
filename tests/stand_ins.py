"""Toy checkpoints under the real models' names, so that an example runs as it is written, in a second, offline."""

import hashlib
import shutil
from contextlib import contextmanager

import huggingface_hub.constants
import pytest
import torch
import transformers

# Each name's family, and the classes of its classifier if it has one.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", []),
    "sentence-transformers/all-MiniLM-L12-v2": ("bert", []),
    "sentence-transformers/all-mpnet-base-v2": ("mpnet", []),
    "google-bert/bert-base-uncased": ("bert", []),
    "distilbert/distilroberta-base": ("roberta", []),
    "cross-encoder/stsb-distilroberta-base": ("roberta", ["LABEL_0"]),
    "cross-encoder/nli-MiniLM2-L6-H768": ("roberta", ["contradiction", "entailment", "neutral"]),
    "cross-encoder/nli-deberta-v3-xsmall": ("deberta-v2", ["contradiction", "entailment", "neutral"]),
    "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli": ("deberta-v2", ["entailment", "neutral", "contradiction"]),
    "MoritzLaurer/DeBERTa-v3-large-mnli-fever-anli-ling-wanli": (
        "deberta-v2",
        ["entailment", "neutral", "contradiction"],
    ),
}


def private_hub(folder, toys):
    "Lay `folder` out as the hub's cache, and return the environment in which a process uses nothing else."
    for name, (family, classes) in MODELS.items():
        model = folder / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(name.encode()).hexdigest()  # the package tells checkpoints apart by it
        snapshot = shutil.copytree(toys[family], model / "snapshots" / commit)
        (model / "refs").mkdir()
        (model / "refs/main").write_text(commit)
        if classes:
            config = transformers.AutoConfig.from_pretrained(snapshot, id2label=dict(enumerate(classes)))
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
