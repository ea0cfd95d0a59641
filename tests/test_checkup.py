"""The clinical check-up is balanced and frozen, and borrows nothing from the samples that models train on."""

import re
from difflib import SequenceMatcher

import pandas as pd

from eara_nb import load_dataset, tag
from eara_nb.data._corpora import read_corpus
from eara_nb.data._files import bundled
from eara_nb.data._versioned import value_hash
from eara_nb.study._baselines import checkup_items

ITEMS = checkup_items()
TEXTS = [*ITEMS.sentence, *ITEMS.paraphrase, *ITEMS.lookalike]
SLOT = r"\b(?:left|right|\d\w*|one|two|three|four|five|six|seven|eight|nine|ten)\b"


def words(text):
    return re.findall(r"\w+", text.lower())


def test_the_items_are_balanced_and_frozen():
    assert ITEMS.id.is_unique and ITEMS.kind.nunique() == 7 and len(set(TEXTS)) == 3 * 140
    assert pd.crosstab(ITEMS.kind, ITEMS.edit_of).eq(10).all(axis=None)
    assert value_hash(ITEMS.to_numpy().tolist()).startswith("266f5ff93280a143")


def test_a_lookalike_is_an_edit_of_a_few_words():
    for item in ITEMS.itertuples():
        before, after = words(getattr(item, item.edit_of)), words(item.lookalike)
        kept = sum(block.size for block in SequenceMatcher(None, before, after).get_matching_blocks())
        assert 1 <= max(len(before), len(after)) - kept <= 6, item.id
        if item.edit_of == "sentence":
            assert len({*before} & {*after}) > len({*before} & {*words(item.paraphrase)}), item.id


def masked(text):
    "The words of a text, with each stretch of entities, numbers and sides as one `_`."
    for span in reversed(tag(text)):
        text = f"{text[: span.start]} _ {text[span.end :]}"
    return re.sub(r"_(?: _)+", "_", re.sub(SLOT, "_", " ".join(words(text))))


def traces(sentences):
    "Three things that would give away a borrowed sentence."
    split = [words(sentence) for sentence in sentences]
    return {
        "sentence": {" ".join(row) for row in split},
        "masked": {masked(sentence) for sentence in sentences},
        "four words": {" ".join(row[i : i + 4]) for row in split for i in range(len(row) - 3)},
    }


def test_nothing_is_borrowed_from_the_samples():
    "A model that trained on 'Put timolol in the left eye' knows the answer to 'Put atropine in the right eye'."
    samples = list(read_corpus(bundled("sample/notes.csv")))
    for name in ("sample", "sample-nli"):
        samples += load_dataset(name)[["sentence1", "sentence2"]].to_numpy().ravel().tolist()
    seen, ours = traces(samples), traces(TEXTS)
    borrowed = {  # controls, which each trace must catch
        "sentence": "wear the sling for three days",
        "masked": "Naproxen 250 mg each morning for ten days.",
        "four words": "He should keep it raised on a pillow overnight.",
    }
    for trace, control in borrowed.items():
        assert traces([control])[trace] & seen[trace]
        assert not ours[trace] & seen[trace]
