"""Results arrive in the format that their name promises, cost no input, and say when they mean nothing."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eara_nb import SimilarityModel, load_dataset, load_model, match
from eara_nb.data._output import table_output
from eara_nb.data._tables import read_table
from eara_nb.tools._cli import main

MODEL = str(Path(__file__).parent / "stored/model-1-twin")
PAIRS = "id,sentence1,sentence2\n007,=1+1,No fever.\n008,NA,Dry cough.\n"
THAI = "ผู้ป่วยมีไข้", "เข่าบวม"
pieces = st.sampled_from([*"=+-@'\",;\t\r\n \x0b\x01é発", "_x0041_", "_x005F_", "007", "#N/A", "NA", "rash", "1e5"])
cells = st.lists(pieces, max_size=5).map("".join).filter(str.strip)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pairs.csv").write_text(PAIRS)
    Path("notes.csv").write_text("id,text\n1,No fever.\n2,Dry cough.\n")


@pytest.mark.parametrize("kind", ["csv", "tsv", "tsv.gz", "json", "jsonl", "xlsx", "parquet"])
def test_any_text_comes_back_whole(kind):
    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4))
    def check(rows):
        table = pd.DataFrame(rows, columns=["id", "text"])
        with table_output(f"out.{kind}", overwrite=True) as write:
            write(table.head(1))
            write(table.iloc[1:])
        assert read_table(f"out.{kind}").to_numpy().tolist() == list(map(list, rows))

    check()


def test_other_programs_read_each_format():
    for name in ("a.csv.gz", "a.TSV", "a.json", "a.xlsx", "a.parquet"):
        assert main(["predict", MODEL, "pairs.csv", "--out", name]) == 0
    row = json.loads(Path("a.json").read_text())[0]
    assert list(row.values()) == ["007", "=1+1", "No fever.", pytest.approx(row["prediction"] + 0.0)]
    assert pd.read_parquet("a.parquet").iloc[0].to_dict() == row
    sheet = openpyxl.load_workbook("a.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet[2]] == list(zip(row.values(), "sssn", strict=True))
    guarded = ["007", "'=1+1", "No fever.", str(row["prediction"])]
    assert Path("a.TSV").read_text().splitlines()[1].split("\t") == guarded
    assert list(csv.reader(gzip.decompress(Path("a.csv.gz").read_bytes()).decode().splitlines()))[1] == guarded


def test_an_input_is_replaced_only_if_all_of_it_survives(capsys, monkeypatch):
    Path("titled.csv").write_text("Ward 4\n\n" + PAIRS)
    pd.read_csv("pairs.csv").to_excel("book.xlsx")
    Path("link.csv").hardlink_to("notes.csv")
    shutil.copytree(MODEL, "model")
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}
    with Path("notes.csv").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        for line in [
            "match model notes.csv --out ./notes.csv",
            "match model pairs.csv notes.csv --out link.csv",
            "match model - --out notes.csv",
            "predict model titled.csv --out titled.csv",
            "predict model book.xlsx --out book.xlsx",
            "predict model pairs.csv --out model/model.json",
            "evaluate model pairs.csv --report pairs.csv",
            "explain model a b --out model/model.json",
        ]:
            assert main([*line.split(), "--overwrite"]) == 1 and "also an input" in capsys.readouterr().err, line
    assert {file: file.read_bytes() for file in Path().rglob("*.*")} == before
    rows = read_table("pairs.csv")
    assert main(["predict", "model", "pairs.csv", "--out", "pairs.csv", "--overwrite"]) == 0
    assert read_table("pairs.csv").drop(columns="prediction").equals(rows)


@pytest.mark.filterwarnings("always")
def test_unreadable_rows_are_counted_once_and_flagged(capsys):
    rows = [THAI, *[("No fever.", "Dry cough.")] * 1030, ("患者发热", "Fever.")]
    pd.DataFrame(rows, columns=["sentence1", "sentence2"]).to_csv("thai.csv", index=False)
    assert main(["predict", MODEL, "thai.csv", "--out", "a.parquet"]) == 0
    said = capsys.readouterr().err
    assert said.count("unreadable") == 1 and "2 of 1032 pairs" in said and "line 1033" in said and THAI[0] not in said
    assert pd.read_parquet("a.parquet").query("unreadable").index.tolist() == [0, 1031]
    model = load_model(MODEL)
    assert model.unreadable(rows[:2]).tolist() == [True, False]
    with pytest.warns(UserWarning, match="1 of 2 pairs are unreadable"):
        model.predict(rows[:2])
    with pytest.warns(UserWarning, match="1 of 1 pairs are unreadable"):
        model.explain(*THAI)
    with pytest.warns(UserWarning, match="unreadable"):
        found = match(model, THAI, threshold=0.1)
    assert found.pairs["incomplete"].tolist() == [True, True] and found.clusters.empty


def test_coded_classes_are_not_taken_for_a_scale_in_silence(toy):
    pairs = load_dataset("sample").head(12).assign(label=[0, 1, 2, -1] * 3)
    model = SimilarityModel(backbone=toy, alignment=False, paraphrases=False, settings={"epochs": 0}, verbose=False)
    with pytest.warns(UserWarning, match="taken as scores.*label_words.*-1 means no label"):
        model.fit(pairs)
