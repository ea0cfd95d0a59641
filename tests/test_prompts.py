"""The public pieces of the prompt paper: what they refuse, and that the estimator calls these very functions."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from eara_nb import InputError, PromptModel
from eara_nb.prompts import Template, expected_score, insert_paraphrases, prompt_loss, rare_words, score_targets


@pytest.mark.parametrize(
    "text",
    ["{sentence1} {sentence2}", "{sentence1} {mask} {mask} {sentence2}", "{sentence1} [MASK] {sentence2}", "{mask"],
)
def test_a_template_needs_each_slot_once(text):
    with pytest.raises(InputError, match=r"exactly one|unmatched"):
        Template(text)


def test_a_label_word_must_be_one_known_token_of_its_own():
    uncased = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for words, cause in [
        (["afebrile"], "splits into"),
        (["not so"], "splits into"),
        ([""], "not one token"),
        (["☃"], "unknown"),
        (["Yes", "yes"], "same token"),
    ]:
        with pytest.raises(InputError, match=cause):
            Template().label_ids(uncased, words)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (Template().fill, ("secret <mask>", "b", "<mask>"), "two masks"),
        (rare_words, (["secret"], {}), "one text"),
        (rare_words, ("secret", "wordfreq"), "function or a dict"),
        (insert_paraphrases, (None, {}), "one text"),
        (insert_paraphrases, ("secret", True), "a glossary"),
        (insert_paraphrases, ("secret", lambda text: [(0, 4, "x"), (3, 6, "y")]), "overlaps"),
        (insert_paraphrases, ("secret", lambda text: [(0, 7, "x")]), "leaves the text"),
        (prompt_loss, (torch.zeros(2, 2), torch.tensor([0.5, 1.0])), "whole class indices"),  # it would broadcast
        (prompt_loss, (torch.zeros(2, 3), torch.tensor([0])), "whole class indices"),
        (prompt_loss, (torch.zeros(2, 5, 3), torch.tensor([0, 1])), "logits of"),
    ],
)
def test_a_wrong_argument_is_refused_and_no_text_is_quoted(function, arguments, cause):
    with pytest.raises(InputError, match=cause) as error:
        function(*arguments)
    assert "secret" not in str(error.value)


def test_a_dicts_terms_are_text_and_not_patterns():
    glossary = {"s/p": "after", "b.i.d.": r"twice \1", "CD4+": "a cell", "": "nothing"}
    assert insert_paraphrases("S/P x; b.i.d., bxixdx, CD4+ CD44", glossary) == (
        r"S/P (after) x; b.i.d. (twice \1), bxixdx, CD4+ (a cell) CD44"
    )


def test_scores_may_be_arrays():
    targets = score_targets(np.array([10, 40, 50]), 10, 50)
    assert targets.tolist() == [[1, 0], [0.25, 0.75], [0, 1]]
    assert expected_score(targets, 10, 50).tolist() == [10, 40, 50]


def test_the_pieces_import_no_deep_learning_library():
    script = "import sys, eara_nb.prompts; assert not {'torch', 'transformers'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("piece", [insert_paraphrases, prompt_loss, score_targets, expected_score])
def test_the_estimator_runs_the_public_piece(piece, toys, monkeypatch):
    def broken(*arguments, **keywords):
        raise NotImplementedError("reached")

    monkeypatch.setattr(piece, "__code__", broken.__code__)  # however it was imported
    pairs = [("afebrile", "no fever", score) for score in range(5)] * 2
    model = PromptModel(backbone=toys["roberta"], verbose=False, settings={"epochs": 1, "folds": 1})
    with pytest.raises(NotImplementedError, match="reached"):
        model.fit(pairs).predict(pairs)
