"""Tables, pairs and corpora, as people and programs save them."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb.data._corpora import read_corpus
from eara_nb.data._errors import InputError
from eara_nb.data._pairs import as_pairs, read_pairs, read_unlabelled, where
from eara_nb.data._sentences import split_sentences
from eara_nb.data._tables import read_table, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # test_data_formats.py checks the warnings
quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
NAMES = ["sentence1", "sentence2", "label"]
ROWS = [
    ["Pt afebrile, eating well.", "No fever.", 4.5],
    ['Says "dizzy"; fell twice.', "None", 3.25],
    ["Take 50 µg daily.", "NA", 0.0],
]
PAIRS = pd.DataFrame(ROWS, columns=NAMES)
CSV = PAIRS.to_csv(index=False, lineterminator="\n")
RAW_TSV = "".join(f"{a}\t{b}\t{score}\n" for a, b, score in ROWS)
awkward_text = st.text(" ab1,;\t\r\n\"'=+-@é\u2028", max_size=8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def save(content, name="pairs.csv"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


FORMS = {
    "plain.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "blank-rows.csv": CSV.replace("\n", "\n\n,,\n"),
    "empty-columns.csv": CSV.replace("\n", ",,\n"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "european.csv": PAIRS.to_csv(index=False, sep=";", decimal=","),
    "european-no-header.csv": PAIRS.to_csv(index=False, header=False, sep=";", decimal=","),
    "with-index.csv": PAIRS.to_csv(),
    "numbered-header.csv": pd.DataFrame(ROWS).to_csv(index=False),
    "other-names.csv": PAIRS.set_axis(["Premise", "HYPOTHESIS", "gold_label"], axis=1).iloc[:, ::-1].to_csv(),
    "spreadsheet.txt": PAIRS.to_csv(index=False, sep="\t").encode("utf-16"),
    "all-quoted.tsv": PAIRS.to_csv(index=False, sep="\t", quoting=csv.QUOTE_NONNUMERIC),
    "unquoted.txt": RAW_TSV,
    "tabs.csv": RAW_TSV,
    "pairs.jsonl": PAIRS.to_json(orient="records", lines=True),
    **{f"{orient}.json": PAIRS.to_json(orient=orient) for orient in ("records", "columns", "split", "index", "values")},
    "schema.json": PAIRS.to_json(orient="table", indent=1),
    "lists.json": json.dumps(PAIRS.to_dict("list")),
    "windows-1252.csv": CSV.encode("cp1252"),
    "utf-32.csv": CSV.encode("utf-32"),
    "title.csv": "Ward 4 pairs,,\n,,\n" + CSV,
    "details.csv": "Exported,3 May\nBy,Ward 4\n\n" + CSV,
    "title.tsv": "Pairs, graded\n" + PAIRS.to_csv(index=False, sep="\t"),
    "title-no-header.tsv": "Pairs\n\n" + RAW_TSV,
    "group-names.csv": "Texts,,Outcome\n" + CSV,
    "sep-line.csv": "sep=;\n" + PAIRS.to_csv(index=False, sep=";"),
    "bars.txt": PAIRS.to_csv(index=False, sep="|"),
    "id-no-header.csv": PAIRS.set_axis(["p1", "p2", "p3"]).to_csv(header=False),
    "from-r.txt": PAIRS.set_axis([1, 2, 3]).to_csv(sep="\t", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "separator-after-rows.csv": CSV.replace("\n", ",\n").replace("label,", "label"),
    "full-width.csv": CSV.replace("4.5", "４．５"),
    "pairs.parquet": PAIRS.astype({"label": "float32", "sentence2": "category"}).to_parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(saved, name):
    assert read_pairs(saved(FORMS[name], name))[NAMES].values.tolist() == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        [['"Dizzy since Monday', "No falls."], ['A scar of 2"', "Healed."]],  # valid as one quoted row, too
        [['"Dizzy," she said.', "No falls."], ["Rash.", "Hives."]],
        [['"I feel fine"', "No falls."], ["Rash on arm.", "Hives."]],
    ],
)
def test_stray_quotes_in_tsv_are_text(saved, rows):
    assert read_table(saved("\n".join(map("\t".join, rows)), "a.tsv"), header=False).values.tolist() == rows


def test_a_late_quoted_cell_is_noticed(saved):
    table = pd.DataFrame({"id": "1", "text": ["No rash."] * 700 + ['Said "no".']})
    assert read_table(saved(table.to_csv(index=False, sep="\t"), "a.tsv"))["text"].iloc[-1] == 'Said "no".'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("sentence1,sentence2\n", "no pairs"),
        ("sentence1,sentence2\nSecret、b\n".encode("shift_jis"), "line 2: neither UTF-8.*`encoding`"),
        (b"PK\x03\x04", "Excel"),
        ('sentence1,sentence2\n"Secret\nnote",b\nSecret, too,b\n', "line 4 has 3"),
        ("sentence1,sentence2,label\nSecret,b,yes\nsentence1,sentence2,label\n", "line 3 repeats the header"),
        ("sentence1,sentence2,label\nSecret,b,1\nc,d,Secret\ne,f,2\n", "line 3: the label is not a number"),
        ("sentence1,sentence2,label\nSecret,b,80%\n", "line 2: the label is neither"),
        ("sentence1,sentence2,label\nSecret,b,1e999\n", "line 2: the label is empty, missing or not finite"),
        ("sentence1,sentence2,score,similarity\nSecret,b,1,2\n", "could be the label"),
        ("Secret rash,No itch\nThe chest is clear.,The lungs are clear.\n", "by number"),
        ("ward,Secret rash.,No itch.\n", "not sentence, sentence, label"),
        ('{"sentence1": "Secret", "sentence2": "b"}\n{"sentence1": "Secret\n', "line 2 is not valid JSON"),
        ('{"sentence1": "Secret", "sentence1": "b"}\n', "a key appears twice"),
        ('{"sentence1": "Secret", "sentence2": "b"}\n["Secret", "b"]\n', "line 2 is not of the same shape"),
        ('{"sentence1": ["Secret"], "sentence2": ["a", "b"]}', "not a table"),
        ('[{"sentence1": "Secret\\ud800", "sentence2": "b"}]', "record 1 has an escape"),
        ("Secret,b,1\nsentence1,sentence2,label\nc,d,2\n", "line 2 looks like the header"),
        ("sentence1,sentence2,label\nSecret,b,yes\nc,d,yes.\n", "line 3: the label differs only"),
        ("id,sentence1,sentence2,label\n1,Secret,b,4,5\n2,c,d,3,5\n", "line 2 has 5"),
        ("sentence1,sentence2,label\nSecret,b,4,5\nc,d,3,5\n", "line 2 has 4"),
        ("s1,s2,rater1,rater2\nSecret,b,1,2\nc,d,Secret,2\ne,f,1,2\n", "line 3: the score under rater1"),
        ("```csv\nsentence1,sentence2\nSecret,b\n```\n", "code fence"),
        (b"\xd0\xcf\x11\xe0Secret", "Save it as .xlsx"),
    ],
)
def test_a_refusal_names_the_cause_and_quotes_nothing(saved, content, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_pairs(saved(content))
    assert "pairs.csv" in str(caught.value) and "Secret" not in str(caught.value)


def test_columns_by_name_and_number(saved):
    named = saved("label,old,new,grade\nx,Rash.,Hives.,3\n")
    for columns in (["old", "NEW", "grade"], ["2", "3", "4"]):
        assert read_pairs(named, columns).to_dict("records") == [
            {"sentence1": "Rash.", "sentence2": "Hives.", "label": 3.0, "label_": "x"}
        ]
    assert len(read_pairs(saved("Red rash,No itch\nThe chest is clear.,The lungs are clear.\n"), ["1", "2"])) == 2


def test_scoring_ignores_labels_and_keeps_the_table(saved):
    ((table, pairs),) = read_unlabelled(saved("ID,Text1,Text2,label\n007, Rash. ,Hives.,?\n"))
    assert table.to_dict("records") == [{"ID": "007", "Text1": " Rash. ", "Text2": "Hives.", "label": "?"}]
    assert pairs.to_dict("records") == [{"sentence1": " Rash. ", "sentence2": "Hives.", "ID": "007"}]


def test_where_follows_rows_with_equal_sentences(saved):
    pairs = read_pairs(saved("sentence1,sentence2,label\n" + "Rash.,Hives.,1\n\n" * 3))
    subset = as_pairs(pairs.iloc[[2, 1]], labelled=True)
    assert [where(subset, 0), where(subset.iloc[1:], 0)] == ["pairs.csv, line 6", "pairs.csv, line 4"]
    assert where(PAIRS.iloc[2:], 0) == where(as_pairs(ROWS, labelled=True).iloc[2:], 0) == "row 3"


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (ROWS, None),
        (np.array(ROWS), None),
        (pd.DataFrame(ROWS), None),
        (PAIRS.to_dict("records"), None),
        (PAIRS.set_axis([7, 7, 7]), None),
        (PAIRS.assign(label="ignored"), PAIRS["label"].set_axis([2, 1, 0])),
        (PAIRS[NAMES[:2]].set_axis(["old", "new"], axis=1), PAIRS[["label"]]),
    ],
)
def test_pairs_from_memory(X, y):
    pd.testing.assert_frame_equal(as_pairs(X, y, labelled=True), PAIRS)
    pd.testing.assert_frame_equal(as_pairs(X, y, labelled=False), PAIRS[NAMES[:2]])
    assert not PAIRS.attrs


@quick
@given(st.lists(st.tuples(awkward_text, awkward_text), min_size=1, max_size=5))
def test_written_csv_is_inert_and_reads_back_whole(saved, texts):
    table = pd.DataFrame([("x", *pair) for pair in texts], columns=["id", "sentence1", "sentence2"])
    write_csv(table, handle := io.StringIO())
    for row in csv.reader(io.StringIO(handle.getvalue(), newline="")):
        assert not any(re.match(r"[=+@\t\r-]", cell) and not re.fullmatch(r"[+-]1+", cell) for cell in row)
    assert read_table(saved(handle.getvalue())).values.tolist() == table.values.tolist()


@quick
@given(st.lists(st.tuples(awkward_text, awkward_text), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_reads_back(saved, texts, separator):
    rows = [["x" + first, "y" + second] for first, second in texts]
    csv.writer(handle := io.StringIO(), delimiter=separator).writerows([NAMES[:2], *rows])
    assert read_table(saved(handle.getvalue())).values.tolist() == rows


@settings(quick, max_examples=300)
@given(st.binary(max_size=30) | st.text('ab1 ,;\t\n\r"{}[]:.', max_size=40))
def test_any_bytes_are_read_or_refused(saved, content):
    for reader in (read_pairs, read_corpus):
        try:
            assert len(list(reader(saved(content))))
        except InputError as error:
            assert "pairs.csv" in str(error)


@quick
@given(st.lists(st.sampled_from(["Dr.", "no", "Rash", "rash.", "b.i.d.", "2.5", "E.", "why?", "Plan:", "\n", "(x.)"])))
def test_splitting_loses_no_word(words):
    text = " ".join(words)
    assert " ".join(split_sentences(text)).split() == text.split()


def test_corpus_forms(saved):
    notes, expected = ["No fever. Eats well.", "No fever.\nHome today."], ["No fever.", "Eats well.", "Home today."]
    table = pd.DataFrame({"note_id": [1, 2], "Section Text": notes})
    for source in [
        table,
        table["Section Text"],
        saved(table.to_csv(index=False), "notes.csv"),
        saved(table.to_json(orient="records", lines=True), "notes.json"),
        saved("\r\n".join(notes).encode("utf-16"), "notes.txt"),
        saved(json.dumps({"1": {"CONTEXTS": notes[:1], "LONG_ANSWER": notes[1]}}, indent=1), "papers.json"),
    ]:
        assert list(read_corpus(source)) == expected
    assert len(list(read_corpus("sample"))) > 50


@pytest.mark.parametrize("source", ["Secret rash. No itch.", "Secret " * 999, "", [], [None], PAIRS])
def test_bad_corpora_are_refused_before_iterating(source):
    with pytest.raises(InputError) as caught:
        read_corpus(source)
    assert "Secret" not in str(caught.value)


def test_the_data_modules_import_nothing_slow():
    code = (
        "import sys; from eara_nb.data import _corpora, _datasets, _metrics, _splits;"
        "print(*{'torch', 'sklearn', 'scipy', 'pooch', 'seaborn'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
