"Properties of rows, spans and search, against brute force."

import sys

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb.eara import find_neighbours
from eara_nb.eara._matrix import mark_tokens
from eara_nb.engine._backbones import load_backbone
from eara_nb.engine._templates import TokenTemplate
from eara_nb.engine._tokens import pair_row
from eara_nb.prompts import Template

quick = settings(derandomize=True, deadline=None, max_examples=60)
words = st.sampled_from(["[SEP]", "[MASK]", "[CLS]", "</s>", "<mask>", "<s>", "fever", "é", "😀", "."])
texts = st.lists(words, min_size=1, max_size=30).map(" ".join)


@quick
@given(family=st.sampled_from(["bert", "roberta"]), first=texts, second=texts, limit=st.integers(10, 80))
def test_rows_fit_and_keep_their_frame_and_both_sentences(toys, family, first, second, limit):
    vocabulary = load_backbone(toys[family]).vocabulary
    frame, (a, b) = vocabulary.frame, vocabulary.split([first, second])
    a, b = a._replace(types=[7] * len(a.ids)), b._replace(types=[8] * len(b.ids))
    pair, prompt = pair_row(a, b, frame, limit), TokenTemplate(Template(), vocabulary).row(a, b, limit)
    for row, controls in ((pair, list(frame.between)), (prompt, [frame.mask])):
        assert len(row.ids) == len(row.types) == len(row.segments) <= limit
        assert [i for i in row.ids if i in (*frame.start, *frame.end, frame.mask)] == [
            *frame.start,
            *controls,
            *frame.end,
        ]
        assert 7 in row.types and 8 in row.types
        assert row.cut == (row.types.count(7) + row.types.count(8) < len(a.ids) + len(b.ids))
    assert prompt.ids[prompt.focus] == frame.mask


edges = st.sets(st.integers(0, 40)).map(sorted).map(lambda cuts: list(zip(cuts[::2], cuts[1::2], strict=False)))


@quick
@given(offsets=edges, spans=edges)
def test_a_piece_takes_the_first_span_that_it_overlaps(offsets, spans):
    ranges = [(start, end, mark) for mark, (start, end) in enumerate(spans, 1)]
    expected = [next((mark for start, end, mark in ranges if start < b and a < end), 0) for a, b in offsets]
    assert mark_tokens(offsets, ranges) == expected


@quick
@given(seed=st.integers(0, 999), k=st.integers(1, 10), banned=st.sets(st.integers(0, 29), max_size=20))
def test_search_equals_brute_force(seed, k, banned):
    vectors, queries = np.split(np.random.default_rng(seed).normal(size=(33, 4)).astype(np.float32), [30])
    expected = [[i for i in np.argsort(-row) if i not in banned][:k] for row in queries @ vectors.T]
    assert find_neighbours(queries, vectors, k, sorted(banned)).tolist() == expected


def test_search_on_macos_keeps_faiss_out_of_this_process(monkeypatch):
    monkeypatch.setattr("eara_nb.data._apart.sys", type("Mac", (), {"platform": "darwin"}))
    monkeypatch.setitem(sys.modules, "faiss", None)  # importing it here would now fail
    assert find_neighbours([[0, 2, 1]], np.eye(3), 2).tolist() == [[1, 2]]
