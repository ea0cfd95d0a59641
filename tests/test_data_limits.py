"""Past each stated limit comes a refusal, in a process that is allowed little memory and processor time."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from eara_nb.data._corpora import read_corpus
from eara_nb.data._pairs import read_pairs
from eara_nb.data._text import _LONGEST_DOCUMENT, LONGEST_LINE, LONGEST_SENTENCE

HEADER = b"sentence1,sentence2\n"
LAUGHS = "".join(f'<!ENTITY e{i} "{f"&e{i - 1};" * 10 if i else "ha"}">' for i in range(10))
XMI = '<xmi:XMI xmlns:xmi="http://www.omg.org/XMI">{}</xmi:XMI>'
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1536 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
from eara_nb import InputError, read_pairs
from eara_nb.data._corpora import read_corpus
from eara_nb.words._spans import read_spans
answers = []
for file in sys.argv[1:]:
    try:
        reader = {"xmi": read_spans, "txt": read_corpus}.get(file.split(".")[-1], read_pairs)
        answers.append(f"read {len(list(reader(file)))}")
    except InputError as error:
        answers.append(str(error))
print(json.dumps(answers))
"""


def workbook_with(change):
    "A small workbook whose sheet's XML has been through `change`."
    pd.DataFrame({"sentence1": ["a"], "sentence2": ["b"]}).to_excel(plain := io.BytesIO(), index=False)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(changed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name).decode()) if name.endswith("sheet1.xml") else old.read(name))
    return changed.getvalue()


def one_value_repeated(length, rows):
    column = pa.DictionaryArray.from_arrays(pa.repeat(0, rows), ["a" * length])
    table = pa.table({"sentence1": column, "sentence2": column})
    parquet.write_table(table, content := io.BytesIO(), store_schema=False, dictionary_pagesize_limit=2**30)
    return content.getvalue()


def entity_in(xml, definitions):
    return f"<!DOCTYPE x [{definitions}]>" + xml.replace("</row>", '<c t="str"><v>&e9;</v></c></row>')


CASES = {
    "sentence.csv": (lambda: HEADER + b"a" * (LONGEST_SENTENCE + 1) + b",b\n", "line 2: sentence1 has over 100,000"),
    "line.csv": (lambda: HEADER + b"a" * (LONGEST_LINE + 1), "line 2 has over"),
    "open-quote.csv": (lambda: HEADER + b'"' + (b"a" * 999 + b"\n") * 20_000, "line 2: a cell has over"),
    "digits.csv": (lambda: b"s1,s2,label\na,b,1\na,b," + b"1" * 10**6 + b"x\n", "the label is"),
    "wide.csv": (lambda: b"a," * 4_000_000, "over 1,000 columns"),
    "bomb.csv.gz": (lambda: gzip.compress(HEADER) + gzip.compress((b"a" * 999 + b",b\n") * 9999) * 400, "unpacks to"),
    "blank-bomb.txt": (lambda: gzip.compress((b" " * 99 + b"\n") * 10**5) * 400, "unpacks to"),
    "deep.json": (lambda: b"[" * 10**6, "nested over 100"),
    "deep.jsonl": (lambda: b'{"s1": "a"}\n{"s1": ' + b"[" * 200 + b"]" * 200 + b"}\n", "line 2: the JSON is nested"),
    "large.json": (lambda: b"[\n" + (b'"' + b"a" * 9996 + b'",\n') * (_LONGEST_DOCUMENT // 9999), "one record a line"),
    "keys.jsonl": (lambda: "".join(f'{{"k{i}": 1}}\n' for i in range(10**5)).encode(), "over 1,000 columns"),
    "bomb.xlsx": (lambda: workbook_with(lambda xml: xml + " " * 60_000_000), "unpacks to"),
    "far-row.xlsx": (lambda: workbook_with(lambda xml: xml.replace('row r="2"', 'row r="99999999999"')), "rows or"),
    "far-column.xlsx": (lambda: workbook_with(lambda xml: xml.replace('r="B2"', 'r="XFD2"')), "1,000 columns"),
    "laughs.xlsx": (lambda: workbook_with(lambda xml: entity_in(xml, LAUGHS)), "cannot be read"),
    "entity.xlsx": (lambda: workbook_with(lambda xml: entity_in(xml, '<!ENTITY e9 "ha">')), "cannot be read"),
    "long-values.parquet": (lambda: one_value_repeated(2_000_000, 20_000), "unpacks to"),
    "many-rows.parquet": (lambda: one_value_repeated(1, 4_000_000), "unpacks to"),
    "laughs.xmi": (lambda: f"<!DOCTYPE x [{LAUGHS}]>{XMI.format('&e9;')}".encode(), "entities"),
    "external.xmi": (lambda: f'<!DOCTYPE x [<!ENTITY e SYSTEM "line.csv">]>{XMI.format("&e;")}'.encode(), "entities"),
    "deep.xmi": (lambda: XMI.format("<a>" * 10**6).encode(), "nested over 100"),
    "element.xmi": (lambda: XMI.format(f'<a b="{"c" * 2 * LONGEST_LINE}"/>').encode(), "in one element"),
    "lists.txt": (lambda: b": 1. A" * 200_000 + b"\n" + b"[**" * 200_000 + b"\n" + b"." * 10**6, "read "),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("caps a process's memory as Linux does")
    folder = tmp_path_factory.mktemp("limits")
    for name, (content, _) in CASES.items():
        (folder / name).write_bytes(content())
    done = subprocess.run([sys.executable, "-c", CAPPED, *CASES], cwd=folder, capture_output=True, text=True)
    for name in CASES:
        (folder / name).unlink()
    assert done.returncode == 0, done.stderr[-2000:]
    return dict(zip(CASES, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit(answers, name):
    assert CASES[name][1] in answers[name] and len(answers[name]) < 300


def test_at_the_limit_a_sentence_is_read(tmp_path):
    (file := tmp_path / "pairs.csv").write_bytes(HEADER + b"a" * LONGEST_SENTENCE + b",b\n")
    assert len(read_pairs(file)["sentence1"][0]) == LONGEST_SENTENCE


def test_an_endless_sentence_in_a_corpus_comes_in_pieces():
    pieces = list(read_corpus([note := " ".join(f"w{number}" for number in range(50_000))]))
    assert "".join(pieces) == note and max(map(len, pieces)) == LONGEST_SENTENCE
