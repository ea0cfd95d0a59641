"""Properties of insertion and of glossaries, and the readers on files as people save them."""

import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from eara_nb.data._errors import InputError
from eara_nb.words._glossary import Glossary, add_paraphrases, default_glossary
from eara_nb.words._sources import read_glossary, read_wiktionary
from eara_nb.words._spans import Span
from eara_nb.words._terms import Insertion, checked_insertions, insert, shift_spans

seeded = settings(derandomize=True, deadline=None, max_examples=300)


def joined(pieces, most):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


# Few words and many signs, so that terms, paraphrases and the author's own brackets keep colliding.
TERMS = ["a", "b", "a b", "b a b", "AB", "a-b", "a.", "b+", "b-", "called", "or", "a's"]
PIECES = [*TERMS, *[" "] * 8, " (", "(", ")", ")", "-", "\n", "’", ", or ", " called ", "2", "İ", "left"]
tables = st.dictionaries(
    st.sampled_from([term for term in TERMS if term != "a-b"]), joined(PIECES, 4).filter(str.strip), min_size=1
)
NOTE_PIECES = ["SOB", "sob", "edema", "pleural", "effusions", "b.i.d.", "shortness of breath", *PIECES[len(TERMS) :]]


@seeded
@given(tables, joined(PIECES, 25))
@example({"a": "b) (a", "b": "a (b"}, "a b (a) b")
@example({"called": "x", "a": "y"}, "a called a")
def test_a_second_pass_adds_nothing_with_any_table(table, text):
    glossary = Glossary(table, defaults=False)
    assert glossary(add_paraphrases(text, glossary)) == []


@seeded
@given(joined(NOTE_PIECES, 20) | st.text(max_size=40))
def test_the_default_only_adds_and_only_once(text):
    explained, added = insert(text, checked_insertions(default_glossary(), text))
    assert add_paraphrases(explained) == explained
    for start, end in reversed(added):
        explained = explained[:start] + explained[end:]
    assert explained == text


def test_every_default_term_is_found_and_explained_once():
    glossary = default_glossary()
    for groups in glossary.state()["terms"].values():
        for paraphrase, keys in groups.items():
            text = f"Has {keys[0]}; seen."
            assert [found.paraphrase for found in glossary(text)] == [paraphrase] * bool(paraphrase)
            assert glossary(add_paraphrases(text)) == []


@seeded
@given(st.sets(st.integers(1, 12)), st.integers(0, 11), st.integers(1, 12))
def test_shifted_spans_cover_the_same_characters(points, start, length):
    text = "ABCDEFGHIJKL"
    insertions = [Insertion(point - 1, point, "x" * point, "test") for point in points]
    span = Span(start, min(start + length, len(text)), "disease")
    explained, _ = insert(text, insertions)
    pieces = [explained[piece.start : piece.end] for piece in shift_spans([span], insertions)]
    assert all(pieces) and "".join(pieces) == text[span.start : span.end]


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("SOB, began to sob", ["SOB"]),
        ("AFEBRILE. Afebrile.", ["AFEBRILE", "Afebrile"]),
        ("two UTIs, stenoses and diverticula", ["UTIs", "stenoses", "diverticula"]),
        ("oedema and anaemia", ["oedema", "anaemia"]),
        ("myocardial\ninfarction", ["myocardial\ninfarction"]),
        ("Crohn’s disease", ["Crohn’s disease"]),
        ("1 tab p.o. b.i.d. and bid farewell", ["p.o.", "b.i.d."]),
        ("dyspnea/orthopnea", ["dyspnea", "orthopnea"]),
        ("İİ 🙂 edema", ["edema"]),
        ("MS, PE, RA, PT and CVA", []),
        ("CVA tenderness", ["CVA tenderness"]),
        ("chronic obstructive pulmonary disease (COPD)", []),
        ("two syringes for a fever", []),
        ("", []),
    ],
)
def test_what_the_default_explains(text, terms):
    assert [text[found.start : found.end] for found in default_glossary()(text)] == terms


def test_a_users_entries_win():
    glossary = Glossary({"htn": "mine", "embolus": "mine", "cold": "mine", "Mg": "mine", "edema": "-"})
    assert add_paraphrases("HTN, pulmonary emboli, colds, Mg 2 mg, pedal edema", glossary) == (
        "HTN (mine), pulmonary emboli (mine), colds (mine), Mg (mine) 2 mg, pedal edema"
    )


def test_a_corpus_sets_rarity_and_leaves_no_word_in_the_state():
    notes = [f"Zebediah has edema on day {day}." for day in range(5_000)]
    glossary = Glossary(rates=notes)
    assert add_paraphrases("edema, emesis", glossary) == "edema, emesis (vomiting)"
    assert "zebediah" not in json.dumps(glossary.state()).lower()


def test_a_state_loads_without_word_counts_or_a_deep_learning_library(tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(default_glossary().state()))
    script = (
        "import json, sys; from eara_nb.words._glossary import Glossary, add_paraphrases;"
        "print(add_paraphrases('afebrile', Glossary.from_state(json.load(open(sys.argv[1])))));"
        "assert not {'wordfreq', 'torch', 'transformers'} & set(sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path / "state.json"], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "afebrile (having no fever)\n")


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    build = default_glossary.__wrapped__
    monkeypatch.setenv("EARA_CACHE", str(tmp_path))
    state = build().state()
    (file,) = tmp_path.iterdir()
    assert build().state() == state
    file.write_text(file.read_text()[:1000])
    assert build().state() == state
    assert json.loads(file.read_text())["terms"] == state["terms"]
    monkeypatch.setenv("EARA_CACHE", str(file / "under a file"))
    assert build().state() == state


@pytest.mark.parametrize(
    "content",
    [
        b"TATT\ttired, always\nNA\tnot asked\n",
        b'\xef\xbb\xbfTerm,Definition\r\nTATT,"tired, always"\r\n\r\nNA,not asked\r\n',
        b"id;Plain meaning;Medical term\n1;tired, always;TATT\n2;not asked;NA\n",
        b'{"term": "TATT", "paraphrase": "tired, always"}\n{"paraphrase": "not asked", "term": "NA"}\n',
        "word\tparaphrase\n TATT \ttired,  always\nNA\tnot asked".encode("utf-16"),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    (tmp_path / "terms.txt").write_bytes(content)
    assert read_glossary(tmp_path / "terms.txt") == {"TATT": "tired, always", "NA": "not asked"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"table": {"heart attack (MI)": "x"}}, "entry 1: a term must"),
        ({"table": {"a": "x", "b": None}}, "entry 2: give a term and a paraphrase"),
        ({"table": {"Edema": "x", "edema": "y"}}, "another paraphrase"),
        ({"table": ["edema"]}, "file or a dict"),
        ({"table": "no-such-table.csv"}, "does not exist"),
        ({"wiktionary": "no-such-dump.jsonl", "defaults": False}, "does not exist"),
        ({"defaults": False}, "needs a table"),
        ({"rates": "wordfrq"}, "'wordfreq', 'trials'"),
        ({"threshold": float("nan")}, "above 0"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Glossary(**settings)


def test_the_papers_glossary_is_one_call(tmp_path):
    def entry(word, gloss, language="en"):
        return {"word": word, "lang_code": language, "senses": [{"glosses": [gloss], "topics": ["medicine"]}]}

    entries = [
        entry("stent", "A tube."),
        entry("emesis", "Being sick."),
        entry("emesis", "A word in another language.", "la"),
        {"title": "Emesis", "redirect": "emesis"},
        entry("stent", "To put in a tube."),
    ]
    dump = tmp_path / "dump.jsonl.gz"
    dump.write_bytes(gzip.compress("\n".join(map(json.dumps, entries)).encode()))
    glossary = Glossary(wiktionary=dump, defaults=False)
    assert (
        add_paraphrases("Afebrile; emesis after a stent.", glossary) == "Afebrile; emesis (being sick) after a stent."
    )


def test_real_wiktextract_lines_are_read(open_data, tmp_path):
    medical = {"word": "emesis", "senses": [{"glosses": ["Being sick."], "topics": ["medicine"]}]}
    real = (open_data / "wiktionary/en-en-extract.jsonl").read_text(encoding="utf-8")
    (tmp_path / "dump.jsonl").write_text(f"{real}\n{json.dumps(medical)}", encoding="utf-8")
    words = read_wiktionary(tmp_path / "dump.jsonl")
    assert set(words) == {json.loads(line)["word"] for line in real.splitlines()} | {"emesis"}


def test_the_public_lists_add_abbreviations_and_guess_at_none(open_data):
    glossary = Glossary(abbreviations=True)
    assert len(glossary.state()["terms"]["public abbreviations"]) > 500
    assert glossary("MS, PE, CVA, PCP. ALL WAS WELL, and she began to sob.") == []
