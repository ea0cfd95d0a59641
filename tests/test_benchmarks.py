"""The benchmarks live in notebooks. These tests run their cells without Jupyter: at a toy's size, and on a GPU."""

import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from notebook_cells import code_cells
from random_text import first_word, random_pairs
from stand_ins import standing_in

from eara_nb import load_dataset, read_corpus
from eara_nb.engine._networks import texts_of
from eara_nb.engine._toys import toy_checkpoint

ROOT = Path(__file__).parents[1]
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
    table = notebook("speed_benchmark").device_benchmark("cuda", random_pairs(1024), first_word)
    with capsys.disabled():
        print(f"\n{table.to_string()}")
    assert len(table) == 4


@pytest.mark.slow
def test_the_same_race_on_the_cpu(notebook):
    table = notebook("speed_benchmark").device_benchmark("cpu", random_pairs(16), first_word, sizes={}, rounds=1)
    assert len(table) == 4 and table.iloc[:, 0].str.contains("×").all()


def test_the_manuals_table_is_the_stored_one(notebook):
    record, page = json.loads((ROOT / "data/results/speed.json").read_text()), (ROOT / "docs/speed.md").read_text()
    bench = notebook("speed_benchmark")
    assert bench.table(record) in page and bench.page_with(record, page) == page
    record["races"]["fit"]["times"]["peer"]["seconds"] = [77 * record["races"]["fit"]["times"]["ours"]["seconds"][0]]
    assert "| 77.0× |" in bench.page_with(record, page)


@pytest.mark.slow
def test_speed_is_measured_as_it_is_stored(notebook, toys, tmp_path):
    pairs = load_dataset("sample").query("sentence1.str.len() + sentence2.str.len() < 150").head(30)
    sentences = list(read_corpus("sample"))[:60]
    with standing_in(tmp_path / "hub", toys):
        record = notebook("speed_benchmark").measure(tmp_path, pairs, pairs, texts_of(pairs), sentences, asked=5)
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
