"The command line, end to end, on toy backbones."

import csv
import gzip
import io
import json
import os
import re
import shlex
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from eara_nb import load_dataset, load_model, read_pairs
from eara_nb.data import _pairs
from eara_nb.study import load_result
from eara_nb.tools._cli import app, main

EARA = str(Path(sys.executable).with_name("eara"))
QUICK = ["--set", "epochs=1", "--set", "max_length=512", "--quiet"]
NOTES = ["Zyxomab was stopped for a rash.", "The left knee is swollen.", "No fever overnight."]


def eara(capsys, *args):
    status = main([str(arg) for arg in args])
    return status, *capsys.readouterr()


@pytest.fixture(scope="module")
def home(tmp_path_factory, toy):
    "A folder of data files, with a model of each method trained on them."
    home = tmp_path_factory.mktemp("home")
    load_dataset("sample").head(20).to_csv(home / "scores.csv", index=False)
    load_dataset("sample-nli").head(20).to_csv(home / "classes.csv", index=False)
    (home / "notes.txt").write_text("\n\n".join(NOTES))
    (home / "glossary.csv").write_text("term,paraphrase\ndaily,each day\n")
    for name, flags in (
        ("scores", ["--corpus", home / "notes.txt"]),
        ("classes", ["--recipe", "tuned", "--glossary", home / "glossary.csv"]),
    ):
        args = ["train", home / f"{name}.csv", "--out", home / name, "--backbone", toy, "--cv", *flags, *QUICK]
        assert main(list(map(str, args))) == 0
    return home


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", EARA, "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "paraphrase" in done.stdout and "cyclopts" in imported
    assert not {"torch", "numpy", "pandas", "sklearn", "faiss"} & imported


def test_looking_at_files_and_text_needs_no_torch():
    lines = [["check", "sample"], ["tag", "Take aspirin."], ["paraphrase", "Pt is afebrile."]]
    code = f"import sys; from eara_nb.tools._cli import main; print(*map(main, {lines}), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "0 0 0 False"


def test_scoring_with_a_saved_model_imports_neither_transformers_nor_the_compiler(tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text("sentence1,sentence2\nNo fever.,Afebrile.\n")
    line = ["predict", str(Path(__file__).parent / "stored/model-1-twin"), str(pairs)]
    heavy = "{'transformers', 'torch._dynamo'} & set(sys.modules)"
    code = f"import sys; from eara_nb.tools._cli import main; print(main({line}), {heavy})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "0 set()"


def parsed(line):
    "The values that a line gives to its command, with each group of flags laid flat."
    values = dict(app.parse_args(shlex.split(line))[1].arguments)
    for group in list(values.values()):
        values |= getattr(group, "__dict__", {})
    return values


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("predict m - --interval", {"data": "-", "interval": True}),
        ("predict m d --interval --fast", {"interval": True, "fast": True}),
        ("predict --interval 0.5 m --out=a.csv d", {"interval": 0.5, "model": "m", "data": "d", "out": "a.csv"}),
        ("match m a b --threshold -0.5", {"file2": "b", "threshold": -0.5}),
        ("match m a --labelled x y --to-label 5 --labelled z", {"labelled": ["x", "y", "z"], "to_label": 5}),
        ("match m a --labelled [1] --column none --sheet 2", {"labelled": ["[1]"], "column": "none", "sheet": "2"}),
        ("train a b --out m c", {"data": "a", "more": ("b", "c"), "out": "m"}),
        ("train a --out m --alignment --no-paraphrases", {"alignment": True, "paraphrases": False}),
        ("train a --out m --no-alignment --no-companion", {"alignment": False, "companion": False}),
        ("train a --out m --companion bert --out n", {"companion": "bert", "out": "n"}),
        (
            "train a --out m --set a=[1] --set b=2 --label-word=-1=no",
            {"set": ["a=[1]", "b=2"], "label_word": ["-1=no"]},
        ),
        ("train a --out m --template '- {mask}' --columns A,B,3", {"template": "- {mask}", "columns": ["A", "B", "3"]}),
        ("changes n --group '' --month-first --template 0", {"group": "", "day_first": False, "template": 0}),
        ("explain m '- No fever.' '-he is well'", {"sentence1": "- No fever.", "sentence2": "-he is well"}),
        ("tag '--- Na=140' --json", {"text": "--- Na=140", "as_json": True}),
        ("reproduce a b --backbone x --backbone y", {"names": ("a", "b"), "backbone": ("x", "y")}),
    ],
)
def test_the_forms_of_a_flag(line, expected):
    values = parsed(line)
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Secret", "no such command"),
        ("check", "DATA"),
        ("train a", "--out"),
        ("tag Secret pain", "in quotes"),
        ("tag pain Secret", "in quotes"),
        ("tag --jsno", "misspelt flag"),
        ("check a '- Secret pain'", "begins with a dash"),
        ("check a --jsno=Secret", "Did you mean --json?"),
        ("predict m a --over", "Unknown option: --over"),
        ("predict m a --no-fast", "Unknown option: --no-fast"),
        ("predict m a --out '- Secret pain'", "--out requires"),
        ("train a --out m --method Secret", "eara, prompt"),
        ("train a --out m --set Secret", "NAME=VALUE"),
        ("match m a --top 1.5", "whole number"),
        ("match m a --top 0", ">= 1"),
        ("match m a --labelled", "--labelled requires"),
        ("match m a --clusters --to-label 3", "--clusters, --to-label"),
        ("changes n --day-first --month-first", "--month-first"),
        ("reproduce all --workers 2 --scheduler s", "--workers, --scheduler"),
        ("reproduce all --only seed=Secret", "seed=N"),
    ],
)
def test_a_mistake_in_the_flags_is_one_line_that_quotes_no_value(capsys, line, cause):
    status, out, err = eara(capsys, *shlex.split(line))
    assert (status, out) == (2, "") and cause in err and err.count("\n") == 1 and "Secret" not in err


@pytest.mark.parametrize("line", ["train a --out m", "predict m a", "match m a", "changes n", "index a --out i"])
def test_no_flag_echoes_a_sentence(capsys, line):
    flags = set(re.findall(r"--[a-z][a-z-]+", eara(capsys, line.split()[0], "--help")[1]))
    assert "--sheet" in flags
    for flag in flags:  # the last flag is unknown, so that nothing is run
        status, _, err = eara(capsys, *line.split(), f"{flag}=Secret pain", "--unknown")
        assert status == 2 and "Secret" not in err, flag


def test_no_command_is_a_mistake_and_the_version_is_not(capsys):
    status, out, err = eara(capsys)
    assert (status, out) == (2, "") and "paraphrase" in err
    assert eara(capsys, "--version") == (0, f"eara_nb {version('eara_nb')}\n", "")


def test_a_closed_pipe_and_ctrl_c_end_quietly(capsys, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run([EARA, "check", "sample"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
    monkeypatch.setattr("eara_nb.read_pairs", interrupt)
    assert eara(capsys, "check", "a.csv") == (130, "", "eara: stopped.\n")


def test_check(capsys, tmp_path):
    (tmp_path / "a.tsv").write_text("NA\tNo fever.\t1\nRash.\tHives.\t4.5\n")
    answer = json.loads(eara(capsys, "check", tmp_path / "a.tsv", "--json")[1])
    assert (answer["rows"], answer["first"], answer["last"]) == (2, ["NA", "No fever.", 1], ["Rash.", "Hives.", 4.5])
    (tmp_path / "b.csv").write_text("sentence1,sentence2\nRash.,Hives.\n")
    assert json.loads(eara(capsys, "check", tmp_path / "b.csv", "--json")[1])["last"] == ["Rash.", "Hives.", None]


def test_labels_choose_the_method(home):
    assert [load_model(home / name).about_["method"] for name in ("scores", "classes")] == ["eara", "prompt"]


def test_cv_record_matches_its_predictions(home):
    record, pairs = json.loads((home / "scores/cv.json").read_text()), read_pairs(home / "scores.csv")
    assert record["predictions"]["id"] == pairs["id"].tolist() and record["predictions"]["fold"] == [0, 1, 2, 3, 4] * 4
    expected = stats.pearsonr(pairs["label"], record["predictions"]["arms"]["model"]).statistic
    assert record["cells"][0]["metrics"]["pearson"]["value"] == pytest.approx(expected, abs=1e-3)

    record, pairs = json.loads((home / "classes/cv.json").read_text()), read_pairs(home / "classes.csv")
    right = np.mean(pairs["label"] == record["predictions"]["arms"]["model"])
    assert record["cells"][0]["metrics"]["accuracy"]["value"] == pytest.approx(right, abs=1e-4)
    assert pairs.assign(fold=record["predictions"]["fold"]).groupby("group")["fold"].nunique().max() == 1


@pytest.mark.parametrize("name", ["scores", "classes"])
def test_the_card_ends_with_the_verdict_of_its_cv(home, name):
    verdict = load_result(home / name / "cv.json").verdict()
    assert re.search("better|worse|too few", verdict.lower())
    assert (home / name / "README.md").read_text().endswith(f"\n{verdict}\n```\n")


@pytest.mark.parametrize("name", ["scores", pytest.param("classes", marks=pytest.mark.slow)])
def test_fresh_offline_process_gives_the_same_rows_and_scores(home, name, tmp_path):
    empty = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "EARA_CACHE": str(tmp_path / "cache")}
    command = [EARA, "predict", home / name, home / f"{name}.csv"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, env=os.environ | empty)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    predicted, expected = (
        [row.pop("prediction") for row in rows],
        load_model(home / name).predict(read_pairs(home / f"{name}.csv")),
    )
    assert rows == list(csv.DictReader(io.StringIO((home / f"{name}.csv").read_text("utf-8"))))
    assert (
        predicted == expected.tolist()
        if name == "classes"
        else np.allclose(np.array(predicted, float), expected, atol=1e-5)
    )
    assert not list(tmp_path.iterdir())  # neither the hub's cache nor a compiled word list was needed


@pytest.mark.parametrize("name", ["scores", "classes"])
def test_saved_model_holds_no_sentence_and_no_pickle(home, name):
    pairs, files = read_pairs(home / f"{name}.csv"), list((home / name).iterdir())
    assert {file.suffix for file in files} == {".json", ".gz", ".safetensors", ".md"}
    stored = b"".join(gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files).lower()
    for sentence in [*pairs["sentence1"], *pairs["sentence2"], *NOTES, "zyxomab"]:
        assert sentence.lower().encode() not in stored


def test_evaluate(capsys, home):
    report = json.loads(eara(capsys, "evaluate", home / "scores", home / "scores.csv", "--json")[1])
    pairs = read_pairs(home / "scores.csv")
    assert report["n"] == 20 and {"pearson", "spearman", "bias"} < set(report)
    assert report["mae"] == pytest.approx(np.abs(load_model(home / "scores").predict(pairs) - pairs["label"]).mean())
    pairs = read_pairs(home / "classes.csv")
    recalls = (load_model(home / "classes").predict(pairs) == pairs["label"]).groupby(pairs["label"]).mean()
    report = json.loads(eara(capsys, "evaluate", home / "classes", home / "classes.csv", "--json")[1])
    assert {name: each["recall"] for name, each in report["by_class"].items()} == pytest.approx(recalls.to_dict())
    status, out, err = eara(capsys, "evaluate", home / "classes", "sample-nli")
    assert "precision" in out and "\nneutral " in out
    assert status == 0 and "macro_f1" in out and "60 pairs" in out and "model-labelled" in out and "test split" in err


def test_evaluate_shows_baselines_overlap_and_the_checkup(capsys, home):
    command = ["evaluate", home / "scores", home / "scores.csv"]
    status, out, err = eara(capsys, *command, "--train", home / "scores.csv", "--checkup")
    assert status == 0 and "no training: spelling cosine" in out and "family history" in out and "20" in err
    report = json.loads(eara(capsys, *command, "--train", "sample", "--checkup", "--json")[1])
    in_training = (read_pairs(home / "scores.csv")["split"] == "train").sum()
    assert report["overlap"] == {"duplicate": in_training, "swapped": 0, "shared": 0}
    assert report["checkup"]["model"]["n"] == report["checkup"]["no training: embedding cosine"]["n"] == 140
    assert "no training: majority" in eara(capsys, "evaluate", home / "classes", home / "classes.csv")[1]
    assert "predicts classes" in eara(capsys, "evaluate", home / "classes", "sample-nli", "--checkup")[2]


def test_predict_gives_intervals(capsys, home):
    rows = csv.DictReader(io.StringIO(eara(capsys, "predict", home / "scores", home / "scores.csv", "--interval")[1]))
    bounds = np.array([[row["prediction_low"], row["prediction_high"]] for row in rows], float)
    assert np.allclose(bounds, load_model(home / "scores").predict_interval(read_pairs(home / "scores.csv")), atol=1e-5)
    for name, level, cause in (("scores", 90, "between 0 and 1"), ("classes", 0.9, "no interval")):
        status, out, err = eara(capsys, "predict", home / name, home / f"{name}.csv", "--interval", level)
        assert (status, out) == (1, "") and cause in err


def test_predict_checks_every_chunk_before_it_writes_any(capsys, home, tmp_path, monkeypatch):
    monkeypatch.setattr(_pairs, "read_unlabelled", partial(_pairs.read_unlabelled, size=2))
    pairs, file = read_pairs(home / "classes.csv").head(5)[["sentence1", "sentence2"]], tmp_path / "new.csv"
    pairs.to_csv(file, index=False)
    scored = pd.read_csv(io.StringIO(eara(capsys, "predict", home / "classes", file, "--details")[1]))
    assert np.allclose(scored.filter(like="probability"), load_model(home / "classes").predict_proba(pairs), atol=1e-5)
    file.write_text("premise,hypothesis\n" + "Pain.,No pain.\n" * 5 + "Pain.,\n")
    status, out, err = eara(capsys, "predict", home / "classes", file)
    assert (status, out) == (1, "") and "line 7" in err


def test_sheet_encoding_and_standard_input(capsys, home, tmp_path):
    read_pairs(home / "scores.csv").to_excel(tmp_path / "book.xlsx", sheet_name="graded", index=False)
    assert json.loads(eara(capsys, "check", tmp_path / "book.xlsx", "--sheet", "graded", "--json")[1])["rows"] == 20
    text = "sentence1,sentence2\nЖар.,Боль.\n".encode("cp1251")
    done = subprocess.run(
        [EARA, "check", "-", "--encoding", "cp1251", "--json"], input=text, capture_output=True, check=True
    )
    assert json.loads(done.stdout)["first"] == ["Жар.", "Боль.", None]


def test_reproduce_lists_the_studies(capsys):
    status, out, _ = eara(capsys, "reproduce")
    assert status == 0 and "eara-biosses" in out


def test_predict_overwrites_only_when_asked(capsys, home, tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("mine")
    command = ["predict", home / "scores", home / "scores.csv", "--out", out]
    assert eara(capsys, *command)[0] == 1 and out.read_text() == "mine"
    assert eara(capsys, *command, "--overwrite")[0] == 0 and len(read_pairs(out)["prediction"]) == 20
    status, _, err = eara(capsys, "predict", home / "scores", out)
    assert status == 1 and "already has a column named prediction" in err


def test_cut_rows_are_counted_and_flagged(capsys, home, tmp_path):
    (tmp_path / "long.csv").write_text(f"sentence1,sentence2\nPain.,No pain.\n{'secret ' * 600},No pain.\n")
    _, out, err = eara(capsys, "predict", home / "classes", tmp_path / "long.csv", "--details")
    assert [row["truncated"] for row in csv.DictReader(io.StringIO(out))] == ["False", "True"]
    assert "1 of 2 pairs were cut" in err and "line 3" in err and "secret" not in err


def test_cut_rows_of_many_chunks_get_one_warning(capsys, home, tmp_path, monkeypatch):
    monkeypatch.setattr(_pairs, "read_unlabelled", partial(_pairs.read_unlabelled, size=2))
    (tmp_path / "long.csv").write_text("sentence1,sentence2\n" + f"Pain.,No pain.\n{'pain ' * 5000},No pain.\n" * 4)
    err = eara(capsys, "predict", home / "scores", tmp_path / "long.csv")[2]
    assert err.count("were cut") == 1 and "4 of 8 pairs" in err and "line 7; ...)" in err


def test_saved_index_trains_the_same_model_without_embedding_again(capsys, home, toy, tmp_path, monkeypatch):
    assert eara(capsys, "index", home / "notes.txt", "--out", tmp_path / "index", "--backbone", toy)[0] == 0
    monkeypatch.delattr("eara_nb.engine._neighbours.build_index")
    flags = ["--out", tmp_path / "model", "--backbone", toy, "--corpus", tmp_path / "index", *QUICK]
    assert eara(capsys, "train", home / "scores.csv", *flags)[0] == 0
    pairs = read_pairs(home / "scores.csv")
    assert np.array_equal(load_model(tmp_path / "model").predict(pairs), load_model(home / "scores").predict(pairs))


def test_paraphrase_lists_its_insertions(capsys, home):
    answer = json.loads(eara(capsys, "paraphrase", "Take daily.", "--glossary", home / "glossary.csv", "--json")[1])
    assert answer["text"] == "Take daily (each day)." and (
        answer["insertions"][0]["start"],
        answer["insertions"][0]["end"],
    ) == (5, 10)


def test_umls_reaches_the_tagger(capsys, home, toy, tmp_path):
    train = ["train", home / "scores.csv", "--out", tmp_path / "model", "--backbone", toy, *QUICK]
    for command in (["tag", "Zorbex"], train):
        assert "has no MRCONSO.RRF" in eara(capsys, *command, "--umls", home)[2]


def table(*labels, header="sentence1,sentence2,label"):
    return "\n".join([header, *(f"Secret pain {i}.,No pain.,{label}" for i, label in enumerate(labels))])


SCORES, CLASSES = table(*range(10)), table(*["entailment", "neutral"] * 5)
TUNED = ["--recipe", "tuned"]
MISTAKES = [
    (table(*range(10), header="sentence1,other,label"), [], "sentence2"),
    (table(*range(10), header="sentence1,sentence2,ward"), [], "no labels"),
    (SCORES + "\nSecret., ,1", [], "line 12: sentence2 is empty"),
    (table(*range(10), "high"), [], "line 12: the label is not a number"),
    (CLASSES, ["--method", "eara"], "line 2: the label is not a number"),
    (table(*[3] * 10), [], "constant"),
    (table(1, 2, 3), [], "too few rows"),
    (table(*range(9)), ["--cv"], "too few rows"),
    (SCORES, ["--backbone", "./no/such/model"], "Unknown backbone"),
    (SCORES, ["--out", "."], "already in use"),
    (SCORES, ["--set", "epoch=1"], "no setting"),
    (SCORES, ["--recipe", "fifth"], "no recipe 'fifth'. Choose from: default"),
    (CLASSES, ["--set", "epochs=1"], 'use recipe="tuned"'),
    (SCORES, ["--set", "align_layer=9"], "layers 1 to 2"),
    (SCORES, ["--set", "scale=[0,5]"], "line 8: the label is outside"),
    (SCORES, ["--cv", "--group", "patient"], "patient"),
    (SCORES, ["--seed", "-1"], "seed"),
    (SCORES, ["--device", "cuda:99"], "no device"),
    (SCORES, ["--template", "{mask}"], "does not apply"),
    (CLASSES, ["--corpus", "sample"], "does not apply"),
    (CLASSES + "\nSecret.,No.,nuetral", TUNED, "line 12: unknown label"),
    (CLASSES, [*TUNED, *(f"--label-word={w}" for w in ("entailment=yes", "neutral=maybe", "other=no"))], "no example"),
    (CLASSES, [*TUNED, "--label-word", "entailment=yes", "--label-word", "neutral=perhaps"], "splits into"),
    (CLASSES, [*TUNED, "--template", "{sentence1} {sentence2}"], "exactly one {mask}"),
]


@pytest.mark.parametrize(("content", "flags", "cause"), MISTAKES, ids=[cause for _, _, cause in MISTAKES])
def test_mistakes_are_refused_before_training(capsys, toy, tmp_path, monkeypatch, no_training, content, flags, cause):
    monkeypatch.chdir(tmp_path)
    Path("pairs.csv").write_text(content)
    status, out, err = eara(capsys, "train", "pairs.csv", "--out", "model", "--backbone", toy, *flags)
    assert (status, out) == (1, "") and cause in err and err.count("\n") == 1 and "Secret" not in err
    assert [file.name for file in tmp_path.iterdir()] == ["pairs.csv"]


@pytest.mark.slow
def test_demo(capsys, tmp_path):
    status, out, _ = eara(capsys, "demo", "--out", tmp_path / "model")
    rows = [line for line in out.splitlines() if line.startswith(("model  ", "no training"))]
    eara_r, cosine_r, _, prompt_accuracy, zero_shot, majority = (float(row.split("[")[0].split()[-1]) for row in rows)
    assert status == 0 and eara_r > cosine_r and min(prompt_accuracy, zero_shot) > majority
    assert "check-up" in out and load_model(tmp_path / "model").about_["corpus"]
