"""Workbooks, pipes and datasets; the layouts of the gated sets, with invented text; round trips; and fuzzing."""

import csv
import gzip
import io
import json
import sys
import tracemalloc
import warnings
from itertools import islice

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb.data._corpora import read_corpus
from eara_nb.data._errors import InputError
from eara_nb.data._pairs import as_pairs, pairs_hash, read_pairs, read_unlabelled
from eara_nb.data._sentences import split_sentences
from eara_nb.data._text import File, open_text
from eara_nb.words._lexicon import read_obo
from eara_nb.words._sources import read_glossary, read_wiktionary
from eara_nb.words._spans import read_spans
from eara_nb.words._tagger import read_terms

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
NAMES = ["sentence1", "sentence2", "label"]
ROWS = [['"Dizzy since Monday', "Pt reports vertigo.", 4.5], ['Has a scar of 2"', "Takes 50 µg daily.", 0.0]]
PAIRS = pd.DataFrame(ROWS, columns=NAMES)


def rows_of(*args, **options):
    return read_pairs(*args, **options)[NAMES].values.tolist()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def test_a_workbook_with_instructions_a_title_and_a_margin(saved):
    rows = [["Graded pairs"], [], *([None, *row] for row in [["Text 1", "Text 2", "Score"], *ROWS])]
    file = saved("pairs.xlsx", workbook(About=[["Scores run from 0 to 5."]], Data=rows))
    with pytest.warns(UserWarning, match="the header is on row 3"):
        assert rows_of(file) == ROWS


def test_choosing_a_sheet(saved):
    file = saved("pairs.xlsx", workbook(Train=[NAMES, *ROWS], Test=[NAMES, ROWS[1]]))
    with pytest.raises(InputError, match=r"Train, Test.*`sheet`"):
        read_pairs(file)
    assert rows_of(file, sheet="test") == rows_of(file, sheet=3) == rows_of(File(file, sheet="3")) == ROWS[1:]
    assert [len(pairs) for _, pairs in read_unlabelled(file, size=1, sheet="Train")] == [1, 1]
    for source, cause in [(file, "no sheet 'Dev'"), (saved("pairs.csv", PAIRS.to_csv()), "not a workbook")]:
        with pytest.raises(InputError, match=cause):
            read_pairs(source, sheet="Dev")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["#NAME?", "b", 1], "row 3: sentence1 is a spreadsheet's error"),
        (["a", "b", pd.Timestamp("2024-04-05").to_pydatetime()], "row 3: the label is neither"),  # 4/5, made a date
        (["a", "b", "=AVERAGE(1,2)"], "row 3: the label is empty"),  # a formula that was never worked out
    ],
)
def test_what_a_spreadsheet_did_to_a_cell_is_refused(saved, row, cause):
    with pytest.raises(InputError, match=cause):
        read_pairs(saved("pairs.xlsx", workbook(Data=[NAMES, ROWS[0], row])))


def test_word_lists_and_notes_take_the_same_formats(saved):
    book = workbook(
        Glossary=[["Ward list"], ["Term", "Meaning"], ["TATT", "tired"]],
        Terms=[["medication", "Zorbex"]],
        Notes=[["ward", "Report"], [4, "No fever. Home."]],
    )
    file = saved("ward.xlsx", book)
    assert read_glossary(file) == read_glossary(saved("ward.json", '{"TATT": "tired"}')) == {"TATT": "tired"}
    assert read_terms(File(file, sheet="Terms")) == {"zorbex": "medication"}
    assert list(read_corpus(File(file, sheet="Notes"))) == ["No fever.", "Home."]


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "gbk", "utf-16-le", "koi8-r"])
def test_other_encodings_are_refused_or_warned_of_until_named(saved, encoding):
    file = saved("pairs.csv", "sentence1,sentence2,label\nНет температуры.,No fever.,5\n".encode(encoding))
    with pytest.raises((InputError, UserWarning), match="`encoding`"), warnings.catch_warnings(action="error"):
        read_pairs(file)
    assert rows_of(file, encoding=encoding) == [["Нет температуры.", "No fever.", 5]]
    with pytest.raises(InputError, match="no encoding named"):
        read_pairs(file, encoding="klingon")


@quick
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=8))
def test_valid_utf8_is_never_taken_for_anything_else(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "any.txt").write_bytes(text.encode())
    with open_text(file) as lines:
        assert "".join(lines) == text


def test_windows_text_is_read_with_a_warning(saved):
    text = "The patient’s “naïve” café-au-lait spot – 37 °C, 5 µg ± ½, Ménière’s, Aspirin®."
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert list(read_corpus(saved("note.txt", text.encode("cp1252")))) == [text]


@pytest.mark.parametrize(
    "content",
    [PAIRS.to_csv().encode(), gzip.compress(PAIRS.to_json().encode()), PAIRS.to_parquet(), workbook(A=[NAMES, *ROWS])],
    ids=["csv", "json.gz", "parquet", "xlsx"],
)
def test_standard_input_can_be_read_twice(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert rows_of("-") == ROWS and read_pairs("-").attrs["source"] == "standard input"
    assert [len(pairs) for _, pairs in read_unlabelled("-")] == [2]


@pytest.mark.parametrize("content", [b"No fever.\nHome, at last.\n", b'id,text\n1,"No fever. Home, at last."\n'])
def test_a_corpus_on_standard_input(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert list(read_corpus("-")) == ["No fever.", "Home, at last."]


def test_hugging_face_datasets_keep_their_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"premise": ["a", "c", "e"], "hypothesis": ["b", "d", "f"], "label": [0, 1, -1]})
    data = data.cast_column("label", datasets.ClassLabel(names=["entailment", "neutral"]))
    data.select([1, 0]).to_parquet(tmp_path / "train.parquet")
    data.to_parquet(tmp_path / "test.parquet")
    for source in (data.select([1, 0]), tmp_path / "train.parquet"):
        assert rows_of(source) == [["c", "d", "neutral"], ["a", "b", "entailment"]]
    for source in (data, tmp_path / "test.parquet"):
        with pytest.raises(InputError, match="row 3: the label is empty"):
            read_pairs(source)
    with pytest.raises(InputError, match="Choose one of: train"):
        as_pairs(datasets.DatasetDict(train=data), labelled=True)
    assert len(as_pairs(data.to_iterable_dataset(), labelled=False)) == 3
    assert (
        list(read_corpus(data, "hypothesis")) == list(read_corpus(data.to_iterable_dataset(), "hypothesis")) == [*"bdf"]
    )
    scores = datasets.Dataset.from_pandas(PAIRS.assign(label=[4.2, 0.1]).astype({"label": "float32"}))
    assert pairs_hash(as_pairs(scores, labelled=True)) == pairs_hash(PAIRS.assign(label=[4.2, 0.1]))


def test_raters_are_averaged(saved):
    table = PAIRS[NAMES[:2]].assign(Ann=[4, 0], Ben=[5, None], label="x")
    for source in (table, saved("raters.csv", table.to_csv(sep=";", decimal=","))):
        pairs = read_pairs(source, [*NAMES[:2], "ann", "ben"])
        assert pairs[NAMES].values.tolist() == ROWS and {"Ann", "Ben", "label_"} <= set(pairs)
    usual = table.drop(columns="label").rename(columns={"Ann": "Rater 1", "Ben": "Rater 2"})
    with pytest.warns(UserWarning, match="the label is the mean"):
        assert rows_of(saved("usual.csv", usual.to_csv())) == ROWS
    assert "label" not in read_pairs(usual.assign(**{"Rater 1": "Ann", "Rater 2": "Ben"}))


def test_two_stray_quotes_that_swallow_a_row_are_refused(saved):
    with pytest.raises(InputError, match="line 1: a sentence seems to hold other rows"):
        read_pairs(saved("typed.csv", "".join(f"{a},{b},{score}\n" for a, b, score in ROWS)))


@pytest.mark.parametrize("name", ["clinicalSTS", "clinicalSTS2019"])
def test_clinical_sts(saved, name):
    assert rows_of(saved(f"{name}.train.txt", "".join(f"{a}\t{b}\t{score}\n" for a, b, score in ROWS))) == ROWS
    test = saved(f"{name}.test.txt", "".join(f"{a}\t{b}\n" for a, b, _ in ROWS))
    assert "label" not in read_pairs(test)
    assert rows_of(test, labels=saved("gold.txt", "score\r\n4,5\r\n0\r\n")) == ROWS
    saved(f"{name}.test.gs.sim.txt", "4.5\n0\n")
    with pytest.warns(UserWarning, match="labels of .* are taken from"):
        assert rows_of(test) == ROWS
    for content, cause in [("4.5\n", "1 label"), ("4.5\nO\n", "gold.txt, line 2"), ("a\t1\nb\t2\n", "several cells")]:
        with pytest.raises(InputError, match=cause):
            read_pairs(test, labels=saved("gold.txt", content))


def test_mednli(saved):
    record = {"sentence1": "No fever. ", "pairID": "23eb94b8", "sentence1_parse": "(ROOT (NP (DT No)))"}
    record |= {"sentence2": " Afebrile", "sentence2_binary_parse": "Afebrile", "gold_label": "entailment"}
    for count in (1, 3):
        pairs = read_pairs(saved("mli_dev_v1.jsonl", (json.dumps(record) + "\n") * count))
        assert (
            pairs[[*NAMES, "pairID"]].values.tolist() == [["No fever. ", " Afebrile", "entailment", "23eb94b8"]] * count
        )


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "index|genre|filename|year|old_index|source1|source2|sentence1|sentence2|score",
            "0|a|b|1997|1|none|none|{}|{}|{}",
        ),
        ("id|qid1|qid2|question1|question2|is_duplicate", "0|1|2|{}|{}|{}"),
        ("index|question|sentence|label", "0|{}|{}|{}"),
        ("\ufeffQuality|#1 ID|#2 ID|#1 String|#2 String", "{2}|7|8|{0}|{1}"),
        ("index|pairID|sentence1_parse|sentence1|sentence2|label1|label2|gold_label", "0|7e|(ROOT)|{}|{}|1|2|{}"),
    ],
)
def test_blue_and_glue(saved, header, row):
    lines = [header, *(row.format(*cells) for cells in ROWS)]
    assert rows_of(saved("dev.tsv", "\n".join(lines).replace("|", "\t"))) == ROWS


DISCHARGE = """Admission Date:  [**2101-3-4**]       Discharge Date:  [**2101-3-9**]

History of Present Illness:
Mr. [**Known lastname 123**] is a 70 year old man who came from [**Hospital1
18**] with two days of "heavy" chest pain that was not eased by
rest. In the emergency room he was given aspirin and was started on
Heparin, and the first set of blood tests there showed a potassium of
5. He was seen by Dr. [**Last Name (STitle) 52**].

Discharge Medications:
1. Aspirin 81 mg Tablet, Chewable Sig: One (1) Tablet, Chewable PO
DAILY (Daily).
2. Metoprolol Tartrate 25 mg Tablet, Extended Release Sig: Take Two
(2) Tablets PO BID.
3. Senna
"""
DISCHARGE_SENTENCES = [
    "Admission Date: 2101-3-4 Discharge Date: 2101-3-9",
    'Mr. ___ is a 70 year old man who came from ___ with two days of "heavy" chest pain that was not eased by rest.',
    "In the emergency room he was given aspirin and was started on Heparin, and the first set of blood tests there "
    "showed a potassium of 5.",
    "He was seen by Dr. ___.",
    "Aspirin 81 mg Tablet, Chewable Sig: One (1) Tablet, Chewable PO DAILY (Daily).",
    "Metoprolol Tartrate 25 mg Tablet, Extended Release Sig: Take Two (2) Tablets PO BID.",
    "Senna",
]


def test_mimic_iii(saved):
    names = [
        "ROW_ID",
        "SUBJECT_ID",
        "HADM_ID",
        "CHARTDATE",
        "CHARTTIME",
        "STORETIME",
        "CATEGORY",
        "DESCRIPTION",
        "CGID",
        "ISERROR",
        "TEXT",
    ]
    notes = [
        (7, "Discharge summary", "", DISCHARGE),
        (8, "Discharge summary", "", DISCHARGE.replace("123", "456")),
        (8, "Physician ", 1, "Left leg amputated."),
        (9, "Physician ", "", "Stable overnight."),
    ]
    rows = [[1, who, 100, "2101-03-09", "", "", kind, "Report", "", error, text] for who, kind, error, text in notes]
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows([names, *rows])
    file = saved("NOTEEVENTS.csv.gz", gzip.compress(text.getvalue().encode()))
    with pytest.warns(UserWarning, match="1 row.* ISERROR"):
        assert list(read_corpus(file)) == [*DISCHARGE_SENTENCES, "Stable overnight."]
    assert list(read_corpus(file, only={"CATEGORY": "physician"})) == ["Stable overnight."]
    assert list(read_corpus(file, only={"subject_id": {7, 8}})) == DISCHARGE_SENTENCES
    assert list(read_corpus(saved("note.txt", DISCHARGE.replace("\n", "\r\n")))) == DISCHARGE_SENTENCES


def test_mimic_iv(saved):
    note = (
        " \nName:  ___\n \nHPI:\nMs. ___ is a ___ year old woman with a long history of asthma \nwho was sent in by "
        "her family doctor, and was seen at ___ \nClinic for a cough. She has no fever.\n \n___\n"
    )
    table = pd.DataFrame({"note_id": ["1-DS-2"], "subject_id": 1, "note_type": "DS", "note_seq": 2, "text": note})
    assert list(read_corpus(saved("discharge.csv.gz", gzip.compress(table.to_csv(index=False).encode())))) == [
        "Name: ___",
        "Ms. ___ is a ___ year old woman with a long history of asthma who was sent in by her family doctor, and was "
        "seen at ___ Clinic for a cough.",
        "She has no fever.",
    ]


@pytest.mark.parametrize(
    ("name", "header", "note"),
    [("a.txt", "", "{}\n"), ("a.csv", "id,text\n", '1,"{}"\n'), ("a.jsonl", "", '{{"text": "{}"}}\n')],
)
def test_a_corpus_is_streamed(saved, name, header, note):
    file = saved(name, header + "".join(note.format(f"Day {day} was {'very ' * 50}calm.") for day in range(30_000)))
    tracemalloc.start()
    first = list(islice(read_corpus(file), 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(first) == 10 and peak < file.stat().st_size / 5


WRITERS = {
    "csv": lambda table: table.to_csv(index=False, lineterminator="\r\n"),
    "semicolons": lambda table: table.to_csv(sep=";", decimal=",", lineterminator="\r\n"),
    "tabs": lambda table: table.to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "quoted": lambda table: table.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "json": lambda table: table.to_json(orient="records", indent=1, force_ascii=False),
    "jsonl": lambda table: table.to_json(orient="records", lines=True, force_ascii=False),
    "parquet": lambda table: table.to_parquet(),
    "xlsx": lambda table: workbook(Data=[NAMES, *table.values.tolist()]),
}
words = st.sampled_from(["NA", "null", "007", "µg", "é", "text", "1,5", '"', '""', "'", ",", ";", "|", "\t", "\n", " "])
sentences = st.tuples(st.sampled_from(["No", "None", '"x', "7", "{a", "#b"]), *[words] * 3).map("".join)
scores = st.integers(-20, 20).map(lambda quarters: quarters / 4)
tables = st.lists(st.tuples(sentences, sentences, scores), min_size=1, max_size=4)


@quick
@given(
    tables, st.sampled_from(list(WRITERS)), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), st.booleans()
)
def test_pairs_come_back_from_every_format(tmp_path_factory, rows, writer, encoding, packed):
    content = WRITERS[writer](pd.DataFrame(rows, columns=NAMES))
    if isinstance(content, str):
        content = content.encode(encoding)
        content = gzip.compress(content) if packed else content
    (file := tmp_path_factory.getbasetemp() / "round-trip").write_bytes(content)
    assert rows_of(file) == [list(row) for row in rows]


SEEDS = [
    *(c if isinstance(c, bytes) else c.encode() for c in (write(PAIRS) for write in WRITERS.values())),
    gzip.compress(PAIRS.to_csv().encode()),
    PAIRS.to_csv().encode("utf-16"),
    b"Ward list\n\nterm,type,paraphrase\nZorbex,medication,a pill\n",
    b'[Term]\nid: X:1\nname: rash\nsynonym: "spots" EXACT []\n',
    b'{"text": "No rash", "spans": [[3, 7, "symptom"]]}\n{"text": "Ok", "spans": []}\n',
    b'{"word": "emesis", "senses": [{"glosses": ["Being sick."], "topics": ["medicine"]}]}\n',
    b'<X xmlns:xmi="http://www.omg.org/XMI" xmlns:t="http:///textsem.ecore"><t:Predicate sofa="1" begin="0" end="3"/>'
    b'<Sofa xmi:id="1" sofaString="Has a rash."/></X>',
]
READERS = [read_pairs, read_corpus, read_glossary, read_terms, read_obo, read_spans, read_wiktionary]
signs = st.sampled_from([b"", b"\n", b"\r", b"\t", b'"', b",", b"[", b"{", b"}", b"null", b"[]", b"{}", b"9", b"\0"])
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), signs | st.binary(max_size=2)), max_size=3)


def read_or_refuse(file):
    for reader in READERS:
        try:
            list(reader(file))
        except InputError as error:
            assert "\n" not in str(error) and "vertigo" not in str(error)


@quick
@given(st.sampled_from(SEEDS), edits, st.sampled_from(["a.csv", "a.txt", "a.json"]))
def test_damaged_files_are_read_or_refused(tmp_path_factory, content, changes, name):
    for share, length, new in changes:
        at = int(share * len(content))
        content = content[:at] + new + content[at + length :]
    (file := tmp_path_factory.getbasetemp() / name).write_bytes(content)
    read_or_refuse(file)


keys = st.sampled_from(["sentence1", "sentence2", "label", "text", "spans", "term", "data", "columns", "1", "2", ""])
leaves = st.none() | st.booleans() | st.floats() | st.integers() | keys


@quick
@given(st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)))
def test_any_json_is_read_or_refused(tmp_path_factory, value):
    for count in (1, 2):
        (file := tmp_path_factory.getbasetemp() / "any.json").write_text((json.dumps(value) + "\n") * count)
        read_or_refuse(file)


@quick
@given(st.lists(st.sampled_from(["Lasix", "was given to", "5", "mg.", "NO", "(2)", "1.", "-", "\n", "x" * 30, "[**"])))
def test_unwrapping_loses_only_list_markers(words):
    text, markers = " ".join(words), ("(2)", "1.", "-")
    kept = " ".join(split_sentences(text)).split()
    assert [word for word in kept if word not in markers] == [word for word in text.split() if word not in markers]
