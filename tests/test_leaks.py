"""Leaks between training and test, against brute force."""

import warnings

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb.data._pairs import SENTENCES, read_pairs
from eara_nb.data._splits import _find_leaks, warn_of_leaks

# Each row spells one sentence in several ways, so brute force compares row numbers and needs no folding of its own.
SPELLINGS = [
    ["No fever.", "no  FEVER.", " No\tfever.\n"],
    ["Nofever.", "NOFEVER.", "nofever. "],
    ["Give 1.5 mg", "give 1.5\u00a0mg", "GIVE 1.5 MG"],
    ["Give 15 mg", "give 15 mg", "Give\n15 mg"],
    ["Fuß pain", "FUSS PAIN", "fuss pain"],
    ["Wheeze", "wheeze", "WHEEZE"],
]
sentence = st.tuples(st.integers(0, len(SPELLINGS) - 1), st.integers(0, 2))
rows = st.lists(st.tuples(sentence, sentence), max_size=8)
quick = settings(derandomize=True, deadline=None, max_examples=150)


def table(drawn):
    texts = [[SPELLINGS[which][how] for which, how in row] for row in drawn]
    return pd.DataFrame(texts, columns=SENTENCES, index=range(len(texts), 0, -1))


def brute_force(training, test):
    leaks = {"duplicate": [], "swapped": [], "shared": []}
    for position, ((a, _), (b, _)) in enumerate(test):
        matches = [(a == c and b == d, a == d and b == c, a in (c, d) or b in (c, d)) for (c, _), (d, _) in training]
        kinds = [kind for rank, kind in enumerate(leaks) if any(match[rank] for match in matches)]
        if kinds:
            leaks[kinds[0]].append(position)
    return leaks


@quick
@given(rows, rows)
def test_positions_match_brute_force(training, test):
    assert _find_leaks(table(training), table(test)) == brute_force(training, test)


@quick
@given(rows, rows)
def test_one_warning_exactly_when_rows_leak_and_it_quotes_nothing(training, test):
    expected = {kind: len(positions) for kind, positions in brute_force(training, test).items()}
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert warn_of_leaks(table(training), table(test)) == expected
    assert len(caught) == any(expected.values())
    for warning in caught:
        message = str(warning.message).lower()
        assert f"{sum(expected.values())} of {len(test)} test pairs" in message
        assert not any(word in message for word in ("fever", "mg", "pain", "wheeze"))


def test_warning_names_the_first_lines_of_the_file_even_after_filtering(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("sentence1,sentence2\n" + "".join(f"No fever.,Day {day}.\n" for day in range(7)))
    pairs = read_pairs(path)
    with pytest.warns(UserWarning, match="5 of 5") as caught:
        warn_of_leaks(pairs.iloc[:2], pairs.iloc[2:])
    assert "5 (pairs.csv, line 4; pairs.csv, line 5; pairs.csv, line 6; and 2 more)" in str(caught[0].message)
