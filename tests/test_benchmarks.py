"""The benchmarks live in notebooks. These tests run their cells without Jupyter: at a toy's size, and on a GPU."""

import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from notebook_cells import code_cells
from stand_ins import standing_in

from eara_nb import load_dataset, read_corpus
from eara_nb.engine._networks import texts_of
from eara_nb.engine._toys import toy_checkpoint

ROOT = Path(__file__).parents[1]
TOY_SIZES = {"vocab_size": 3000}  # room for the words that the tokenizer learns
pytestmark = pytest.mark.filterwarnings("ignore")  # of toys that cut their pairs short, and from the peers


@pytest.fixture
def notebook(monkeypatch):
    "Run a notebook's cells as a module, measuring nothing."
    monkeypatch.delenv("EARA_BENCH", raising=False)

    def run(name):
        (file,), module = ROOT.glob(f"nbs/reference/study/*_{name}.ipynb"), ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)  # for its child processes to find its functions
        for number, source in enumerate(code_cells(file), 1):
            exec(compile(source, f"{name}, code cell {number}", "exec"), vars(module))
        return module

    return run


def shape_of(value):
    "A record's nested keys, less their digits, which depend on its size."
    if not isinstance(value, dict):
        return None
    return {
        "".join(filter(str.isalpha, key)): shape_of(each)
        for key, each in value.items()
        if key not in ("format", "version")
    }


def stored(name, folder=ROOT / "data/results"):
    return shape_of(json.loads((folder / f"{name}.json").read_text()))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_race_on_a_gpu(notebook, capsys):
    table = notebook("speed_benchmark").device_benchmark("cuda")
    with capsys.disabled():
        print(f"\n{table.to_string()}\nThe target is 2.")
    assert len(table) == 5


@pytest.mark.slow
def test_the_same_race_on_the_cpu(notebook):
    bench = notebook("speed_benchmark")
    table = bench.device_benchmark("cpu", 16, dict.fromkeys(bench.SIZES, TOY_SIZES), rounds=1)
    assert len(table) == 5 and table.iloc[:, 0].str.contains("×").all()


@pytest.mark.slow
def test_the_peer_really_trains_and_reads_whole_words(notebook, tmp_path):
    from sentence_transformers import SentenceTransformer

    bench = notebook("speed_benchmark")
    model, pairs = SentenceTransformer(bench.random_network(tmp_path, TOY_SIZES), device="cpu"), bench.shuffled_pairs(8)
    sentences = bench.both(pairs)
    assert len(set(sentences)) == 16
    assert sum(len(model.tokenizer.tokenize(each)) for each in sentences) < 2 * len(" ".join(sentences).split())

    def cosine():
        return model.similarity_pairwise(model.encode(sentences[::2]), model.encode(sentences[1::2])).mean()

    before = cosine()
    bench.tune(model, pairs, np.zeros(8, np.float32), epochs=20)
    assert cosine() < before - 0.001


def test_the_manuals_table_is_the_stored_one(notebook):
    record, page = json.loads((ROOT / "data/results/speed.json").read_text()), (ROOT / "docs/speed.md").read_text()
    bench = notebook("speed_benchmark")
    assert bench.table(record) in page and bench.page_with(record, page) == page
    record["races"]["fit"]["seconds"] = {"peer": [77], "ours": [1]}
    assert "| 77.0× |" in bench.page_with(record, page)


@pytest.mark.slow
def test_speed_is_measured_as_it_is_stored(notebook, toys, tmp_path):
    pairs = load_dataset("sample").query("sentence1.str.len() + sentence2.str.len() < 150").head(30)
    sentences = list(read_corpus("sample"))[:60]
    note = pd.DataFrame({"claim": sentences[:6], "label": ["supported", "unsupported"] * 3, "source": sentences[0]})
    with standing_in(tmp_path / "hub", toys):
        bench = notebook("speed_benchmark")
        record = bench.measure(tmp_path, pairs, pairs, texts_of(pairs), sentences, [note], asked=5)
    assert shape_of(record) == stored("speed") and record["races"]["match"]["recall"][0] > 0.5


@pytest.mark.slow
def test_scale_is_measured_as_it_is_stored(notebook, open_data, toys, tmp_path):
    wide = toys | {"bert": toy_checkpoint(tmp_path / "wide", sizes={"hidden_size": 64})}  # for 64 codes a vector
    with standing_in(tmp_path / "hub", wide), pytest.MonkeyPatch.context() as patch:  # undone before the outer one
        patch.setenv("EARA_DATA", str(open_data))
        bench = notebook("scale_benchmark")
        bench.SMALL, bench.LARGE, bench.QUERIES = 300, 400, 10
        assert shape_of(bench.measure_memory(tmp_path, load_dataset("sample").head(200))) == stored("memory")
        assert shape_of(bench.measure_index(tmp_path)) == stored("scale")
