"""The bundled samples are balanced, leak no test sentence, and do not give their labels away."""

import re
from itertools import combinations

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

from eara_nb.data._files import bundled

SIMILARITY, INFERENCE, NOTES = (
    pd.read_csv(bundled(f"sample/{name}.csv")) for name in ("similarity", "inference", "notes")
)
GRADED = pd.concat([SIMILARITY.sentence1, SIMILARITY.sentence2])
NOTE_SENTENCES = NOTES.text.str.split(r"(?<=\.) ").explode()


def words(text):
    "So that a change of case or punctuation cannot hide a copy."
    return tuple(re.findall(r"\w+", text.lower()))


def accuracy_from(text):
    "Out-of-fold accuracy of a classifier that sees only `text`, a word at a time. A stronger one might find more."
    model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    guesses = cross_val_predict(model, text, INFERENCE.label, groups=INFERENCE.group, cv=GroupKFold(5))
    return (guesses == INFERENCE.label).mean()


def test_every_grade_has_as_many_pairs_of_every_kind():
    assert list(SIMILARITY) == ["id", "sentence1", "sentence2", "label", "kind", "split"]
    assert sorted(set(SIMILARITY.label)) == [step / 2 for step in range(11)]
    assert set(SIMILARITY.kind) == {"medication", "finding", "plan", "literature"}
    assert (pd.crosstab(SIMILARITY.label, SIMILARITY.kind) == 7).all(axis=None)
    assert SIMILARITY.split.value_counts().to_dict() == {"train": 246, "test": 62}
    test = SIMILARITY[SIMILARITY.split == "test"]
    assert pd.crosstab(test.label, test.kind).reindex(sorted(set(SIMILARITY.label))).isin([1, 2]).all(axis=None)
    assert GRADED.str.split().map(len).between(5, 30).all()


def test_each_hypothesis_has_a_premise_for_each_label():
    assert list(INFERENCE) == ["id", "sentence1", "sentence2", "label", "kind", "split", "group"]
    assert set(INFERENCE.label) == {"entailment", "contradiction", "neutral"}
    assert INFERENCE.split.value_counts().to_dict() == {"train": 240, "test": 60}
    assert (pd.crosstab(INFERENCE.group, INFERENCE.label) == 1).all(axis=None)
    assert (INFERENCE.groupby("group")[["sentence2", "split"]].nunique() == 1).all(axis=None)


def test_one_sentence_does_not_give_the_label_away():
    chance = 1 / 3
    margin = 1.96 * (chance * (1 - chance) / len(INFERENCE)) ** 0.5  # 95% of blind guessers land this near to chance
    assert accuracy_from(INFERENCE.sentence2) <= chance + 1e-9
    assert accuracy_from(INFERENCE.sentence1) < chance + margin
    # The control: a cue that is planted in half of the contradictions is found.
    cued = INFERENCE[INFERENCE.label == "contradiction"].sample(frac=0.5, random_state=0).index
    planted = INFERENCE.sentence2.mask(INFERENCE.index.isin(cued), "Actually, " + INFERENCE.sentence2)
    assert accuracy_from(planted) > chance + margin
    negated = INFERENCE.sentence1.str.contains(r"\b(?:no|not|never|without|denies|negative|cannot|none)\b", case=False)
    assert negated.groupby(INFERENCE.label).mean().between(1 / 3, 2 / 3).all()


def test_some_notes_repeat_others():
    assert list(NOTES) == ["id", "text"] and len(NOTES) == 60
    assert NOTE_SENTENCES.groupby(level=0).size().between(6, 9).all() and NOTE_SENTENCES.duplicated().any()


def test_no_sentence_is_in_two_parts():
    parts = {"notes": set(NOTE_SENTENCES.map(words))}
    for name, pairs in {"similarity": SIMILARITY, "inference": INFERENCE}.items():
        for split, rows in pairs.groupby("split"):
            parts[f"{name} {split}"] = set(map(words, [*rows.sentence1, *rows.sentence2]))
    for first, second in combinations(parts, 2):
        assert parts[first].isdisjoint(parts[second]), (first, second)
    assert GRADED.map(words).is_unique and INFERENCE.sentence1.map(words).is_unique
    assert all(table.id.is_unique and table.notna().all(axis=None) for table in (SIMILARITY, INFERENCE, NOTES))
