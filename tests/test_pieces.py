"The papers' public pieces: against brute force, on bad input, and broken on purpose to see their notebooks notice."

import math
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from notebook_cells import code_cells, run_cells

from eara_nb import InputError
from eara_nb.eara import alignment_loss, eara_loss, find_neighbours, token_types, type_code

BOOK = Path(__file__).parents[1] / "nbs"
NAMES = st.lists(st.sampled_from(["O", "[SEP]", "medication", "symptom", "device", "allergen"]), max_size=6)


def row_by_row(attention, names, temperature):
    "Equations 1 to 3 for one pair, one cell at a time."
    total = 0
    for i, a in enumerate(names):
        linked = [not {a, b} & {"O", "[SEP]"} and (a == b or "[CLS]" in (a, b)) for b in names]
        weights = [math.exp(link / temperature) for link in linked]
        total += sum((head[i][j] - w / sum(weights)) ** 2 for head in attention for j, w in enumerate(weights))
    return total / len(attention) / len(names)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(NAMES, min_size=1, max_size=3), st.sampled_from([0.25, 1]))
def test_alignment_equals_brute_force(rows, temperature):
    rows = [["[CLS]", *row] for row in rows]
    types = torch.tensor([[*map(type_code, row), *[0] * (8 - len(row))] for row in rows])
    mask = torch.tensor([[1] * len(row) + [0] * (8 - len(row)) for row in rows])
    logits = torch.randn(len(rows), 2, 8, 8, generator=torch.Generator().manual_seed(0))
    attention = logits.masked_fill(mask[:, None, None] == 0, -math.inf).softmax(-1)
    expected = np.mean([row_by_row(a.tolist(), row, temperature) for a, row in zip(attention, rows, strict=True)])
    assert alignment_loss(attention, types, mask, temperature=temperature).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_types_follow_padding_and_truncation(family, side, toys):
    def tagger(text):
        return [(*hit.span(), "own") for hit in re.finditer("aspirin", text)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(toys[family], padding_side=side)
    pairs = [("no aspirin", "no"), ("no fever", "no aspirin" + " daily" * 20), ("no", "")]
    tokens = tokenizer(pairs, padding=True, truncation=True, max_length=16, return_tensors="pt")
    special = {tokenizer.cls_token: "[CLS]", tokenizer.sep_token: "[SEP]", "aspirin": "own", "Ġaspirin": "own"}
    expected = [[type_code(special.get(token, "O")) for token in tokens.tokens(row)] for row in range(3)]
    assert token_types(tokens, pairs, tagger).tolist() == expected


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: find_neighbours([[1, 0]], np.eye(2), 2, exclude=[1]), "too few for 2"),
        (lambda: find_neighbours([[np.nan, 0]], np.eye(2)), "not finite"),
        (lambda: find_neighbours([1, 0], np.eye(2)), "two matrices"),
        (lambda: find_neighbours([[1, 0, 0]], np.eye(2)), "one width"),
        (lambda: find_neighbours([[1, 0]], np.eye(2), 0), "1 or more"),
        (lambda: eara_loss(torch.zeros(3, 1), torch.zeros(3)), r"both be \(batch,\)"),
        (lambda: eara_loss(torch.zeros(3), torch.zeros(3), torch.zeros(6)), "for each pair"),
        (lambda: alignment_loss(torch.zeros(2, 3, 3), torch.zeros(2, 3), torch.ones(2, 3)), "heads"),
    ],
)
def test_what_would_be_a_silent_mistake_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


BREAKS = {
    "1_eara/02_entity_matrix": [
        ("types[:, :, None] == types[:, None, :]", "types[:, :, None] != types[:, None, :]"),
        (" & entity[:, :, None]", ""),
        ("same_type | from_start | from_start.mT", "same_type | from_start"),
        ("(entity | start)[:, None, :]", "entity[:, None, :]"),
        ("matrix / temperature", "matrix / -temperature"),
        ("matrix / temperature", "matrix * float(temperature)"),
        ("mask[:, None, :] == 0", "mask[:, None, :] < 0"),
        ("-math.inf).softmax(-1)", "-math.inf).softmax(-2)"),
        ("offsets[i][1] > start", "offsets[i][1] >= start"),
    ],
    "1_eara/03_regularizer": [
        ("attention - target[:, None]", "attention + target[:, None]"),
        (".square().sum(-1)", ".abs().sum(-1)"),
        (".sum(-1).mean(1)", ".sum(-1).sum(1)"),
        ("mask if rows is None", "mask * 0 + 1 if rows is None"),
        ("else mask * rows", "else mask"),
        ("entity_matrix(types), mask, temperature)", "entity_matrix(types), mask)"),
        (".clamp(min=1)).mean()", ".clamp(min=1)).sum()"),
    ],
    "1_eara/04_retriever": [
        ("faiss.IndexFlatIP(", "faiss.IndexFlatL2("),
        ("parameters if exclude else None", "None"),
    ],
    "1_eara/05_objective": [
        ("scores + retrieved", "scores - retrieved"),
        ("scores + retrieved", "scores + retrieved.detach()"),
        ("-1).mean(1)", "-1).sum(1)"),
        ("+ weight * alignment", "- weight * alignment"),
        ("+ weight * alignment", "+ alignment"),
        (" + weight * alignment", ""),
        (".square().mean()", ".abs().mean()"),
    ],
    "2_prompts/01_templates": [
        ('"{sentence1}. {mask}. {sentence2}"', '"{sentence2}. {mask}. {sentence1}"'),
        ('after.removeprefix(".")', "after"),
        ("return list(found)", "return list(found)[::-1]"),
        ("-(targets * log_p)", "(targets * log_p)"),
        ("-log_p.gather", "log_p.gather"),
        (".log_softmax(-1)", ".log_softmax(0)"),
        ("probabilities[:, 1]", "probabilities[:, 0]"),
        ("low + (high - low) *", "(high - low) *"),
        ("targets[:, 0] = 1 - t", "targets[:, 1] = 1 - t"),
    ],
    "2_prompts/02_rare_words": [
        ("0)) < threshold", "0)) > threshold"),
        ("0)) < threshold", "0)) <= threshold"),
        ("|pharma", ""),
    ],
    "2_prompts/03_paraphrases": [
        ('f" ({paraphrase})"', 'f" {paraphrase}"'),
        ("text[done:end], bracketed", "text[done:start], bracketed"),
        ("len(senses[word]) == 1", "len(senses[word]) >= 1"),
        ("if not rare_words(senses[word][0]", "if rare_words(senses[word][0]"),
        ("in rare if senses[word]]", "in senses if senses[word]]"),
    ],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BREAKS)
def test_a_notebook_fails_when_its_equation_is_broken(name):
    cells, unnoticed = code_cells(BOOK / f"{name}.ipynb"), []
    run_cells(cells)
    for right, wrong in BREAKS[name]:
        broken = [cell.replace(right, wrong) if cell.startswith("#| export") else cell for cell in cells]
        assert broken != cells, right
        try:
            run_cells(broken)
        except AssertionError:
            continue
        finally:
            plt.close("all")
        unnoticed.append(wrong)
    assert not unnoticed
