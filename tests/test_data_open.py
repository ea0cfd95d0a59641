"""The published files in EARA_DATA, against a second reading by pandas."""

import csv
import textwrap
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from eara_nb.data import _datasets
from eara_nb.data._corpora import read_corpus
from eara_nb.data._datasets import load_dataset
from eara_nb.data._pairs import read_pairs
from eara_nb.data._sentences import split_sentences
from eara_nb.data._splits import _sentence_groups, folds
from eara_nb.data._versioned import value_hash

NAMES = ["sentence1", "sentence2", "label"]
TABS = {"sep": "\t", "quoting": csv.QUOTE_NONE}


@pytest.fixture(autouse=True)
def no_downloads(open_data, monkeypatch):
    monkeypatch.setattr(_datasets, "_download", lambda name, source: pytest.skip(f"EARA_DATA lacks {name}"))


def by_pandas(files, **options):
    return pd.concat(pd.read_csv(file, keep_default_na=False, **options) for file in files)


def test_every_checksum(open_data):
    present = [name for name in _datasets._SOURCES if (open_data / name).is_file()]
    assert present and all(_datasets.fetch(name) == open_data / name for name in present)


def test_biosses(open_data):
    pairs, raw = load_dataset("biosses"), by_pandas(open_data.glob("biosses/*.tsv"), sep="\t")
    assert pairs["id"].tolist() == [str(number) for number in range(1, 101)]
    assert pairs[NAMES[:2]].values.tolist() == raw[["sentence_1", "sentence_2"]].values.tolist()
    assert pairs["label"].tolist() == pytest.approx(raw.iloc[:, 3:].sum(axis=1) / 5)


@pytest.mark.parametrize(
    ("name", "split", "files", "options", "columns", "size"),
    [
        ("ebmsass", None, "*.txt", {"header": None, **TABS}, [1, 2, 3], 1000),
        ("mqp", None, "*.csv", {"header": None}, [1, 2, 3], 3048),
        ("stsb", "train", "*train.csv", {"header": None}, [0, 1, 2], 5749),
        ("stsb", "dev", "*dev.csv", {"header": None}, [0, 1, 2], 1500),
        ("stsb", "test", "*test.csv", {"header": None}, [0, 1, 2], 1379),
        ("healthver", "dev", "*dev.csv", {}, ["evidence", "claim", "label"], 1917),
        ("healthver", "test", "*test.csv", {}, ["evidence", "claim", "label"], 1823),
    ],
)
def test_rows_order_and_labels(open_data, name, split, files, options, columns, size):
    pairs, raw = load_dataset(name, split), by_pandas(sorted((open_data / name).glob(files)), **options)
    assert pairs[NAMES].values.tolist() == raw[columns].values.tolist()
    assert len(pairs) == size and load_dataset(name)["id"].is_unique and pairs.attrs["source"] == name


def test_pairs_of_terms(open_data):
    raw = by_pandas(open_data.glob("ehr-rel/*.tsv"), sep="\t")[["snomed_label_1", "snomed_label_2", "mean_rating"]]
    second = pd.read_json(open_data / "umnsrs/sim.part.json")[["term1", "term2", "value"]]
    for name, table, size in (("ehr-rel", raw, 3630), ("umnsrs", second, 566)):
        pairs = load_dataset(name)
        assert pairs[NAMES[:2]].values.tolist() == table.iloc[:, :2].map(str.strip).values.tolist()
        assert pairs["label"].tolist() == pytest.approx(table.iloc[:, 2].tolist()) and pairs["id"].nunique() == size


def test_medec(open_data):
    pairs, raw = _datasets.medec_pairs(), by_pandas(open_data.glob("medec/*.csv")).query("`Error Flag` == 1")
    assert pairs.values.tolist() == raw[["Text ID", "Error Sentence", "Corrected Sentence"]].values.tolist()
    assert len(pairs) == 319 and pairs["id"].is_unique


def test_check_covid(open_data):
    folder, pairs = open_data / "check-covid", load_dataset("check-covid").set_index("id")
    abstracts = pd.read_json(folder / "corpus.json", lines=True, dtype=False).set_index("cord_id")["abstract"]
    assert pairs["split"].value_counts().to_dict() == {"train": 1068, "test": 229, "dev": 207}
    for file in folder.glob("covidCheck*"):
        for row in pd.read_json(file, lines=True, dtype=False).itertuples():
            evidence = " ".join(abstracts[row.cord_id][part["sent_index"]] for part in row.evidence_set)
            wanted = [evidence, row.claim, row.label, row.cord_id, file.name.split("_")[1]]
            assert pairs.loc[row.id, [*NAMES, "group", "split"]].tolist() == wanted


def test_mts_dialog_scores(open_data):
    texts, scores = (by_pandas([file]) for file in sorted(open_data.glob("mts-dialog-scores/*.csv")))
    pairs = load_dataset("mts-dialog-scores")
    assert pairs[NAMES[:2]].values.tolist() == texts.iloc[:, 2:].values.tolist()
    assert pairs["label"].tolist() == pytest.approx(scores["FactualF1"].tolist())
    assert pairs["id"].is_unique and pairs.groupby("sentence1")["group"].nunique().max() == 1


@pytest.mark.filterwarnings("ignore:.*the mean of")
@pytest.mark.parametrize("name", ["biosses", "ebmsass", "healthver", "mqp", "stsb"])
def test_published_pairs_read_as_a_users_own_with_no_options(open_data, name):
    files = [file for file in (open_data / name).iterdir() if file.suffix in (".tsv", ".txt", ".csv")]
    rows = [row for file in files for row in read_pairs(file)[NAMES].values.tolist()]
    assert sorted(rows) == sorted(load_dataset(name)[NAMES].values.tolist())


@pytest.mark.parametrize("name", ["pubmedqa", "mts-dialog", "aci-bench"])
def test_published_text_reads_as_a_users_own(open_data, name):
    files = [file for file in (open_data / name).iterdir() if file.suffix in (".csv", ".json")]
    assert {sentence for file in files for sentence in read_corpus(file)} >= set(read_corpus(name))


def test_the_corpus_of_the_stored_runs_is_unchanged():
    assert value_hash(list(read_corpus("pubmedqa"))).startswith("3159defef91fa277")


@pytest.mark.parametrize("case", [str, str.upper, str.lower])
def test_wrapped_notes_give_the_sentences_of_unwrapped_ones(open_data, case):
    found, wanted = 0, 0
    for note in map(case, by_pandas(open_data / "aci-bench" / name for name in ("train.csv", "valid.csv"))["note"]):
        lines = [textwrap.fill(line, 65, break_long_words=False, break_on_hyphens=False) for line in note.splitlines()]
        whole = Counter(split_sentences(note))
        found += (whole & Counter(split_sentences("\n".join(lines)))).total()
        wanted += whole.total()
    print(f"{case.__name__}: {found / wanted:.3f} of {wanted} sentences")
    assert found / wanted > 0.99


def test_ebmsass_has_five_equal_folds_that_share_no_sentence():
    pairs = load_dataset("ebmsass")
    sizes, fold = np.bincount(_sentence_groups(pairs)), folds(pairs, group="sentence")
    assert (len(sizes), sizes.max()) == (356, 199) and np.bincount(fold).tolist() == [200] * 5
    assert pairs.assign(fold=fold).melt("fold", NAMES[:2]).groupby("value")["fold"].nunique().max() == 1


@pytest.mark.parametrize(("name", "least"), [("pubmedqa", 10_000), ("mts-dialog", 3_500), ("aci-bench", 4_000)])
def test_corpora_come_apart_into_sentences(name, least):
    lengths = [len(sentence.split()) for sentence in read_corpus(name)]
    assert len(lengths) > least and np.median(lengths) > 5 and np.quantile(lengths, 0.99) < 80
