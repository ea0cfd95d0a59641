"Indexing and studies on a real Dask scheduler and two worker processes, all on 127.0.0.1."

import asyncio
import json
import os
import signal
import socket
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from mishaps import needs_fork, start

from eara_nb import InputError, load_dataset
from eara_nb.data._versioned import hash_files
from eara_nb.engine import _cluster, _index
from eara_nb.study._runner import Run
from eara_nb.tools import _reproduce
from eara_nb.tools._cli import main

dask, distributed, psutil = map(pytest.importorskip, ("dask", "distributed", "psutil"))
pytestmark = needs_fork
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def die(*args):
    os.kill(os.getpid(), signal.SIGKILL)


def serve(kind, folder, doomed=False):
    "Be the scheduler, or a worker. A doomed worker is killed in the midst of its first shard or run."
    if doomed:
        _index.embed = Run.perform = die

    async def node():
        options = {"scheduler_file": str(folder / "scheduler.json"), **LOOPBACK}
        async with getattr(distributed, kind)(**options, **({"nthreads": 1} if kind == "Worker" else {})) as server:
            await server.finished()

    os.chdir(folder)  # not the command's working folder
    with dask.config.set({"temporary-directory": str(folder), "distributed.scheduler.allowed-failures": 1}):
        asyncio.run(node())


@contextmanager
def cluster(folder, doomed):
    "The address of a scheduler with a worker for each of `doomed`, and the processes, the scheduler's first."
    folder.mkdir()
    nodes = [start(serve, "Scheduler", folder), *(start(serve, "Worker", folder, fate) for fate in doomed)]
    try:
        with distributed.Client(scheduler_file=folder / "scheduler.json", timeout=120, set_as_default=False) as client:
            client.wait_for_workers(len(doomed), timeout=120)
            address = client.scheduler.address
        sockets = [each for node in nodes for each in psutil.Process(node.pid).net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        yield address, nodes
    finally:
        for node in nodes:
            node.kill()
            node.join()


def fates(nodes):
    return [node.exitcode for node in nodes]


@pytest.fixture
def index(toy, tmp_path, monkeypatch):
    "Runs `eara index` on invented notes, from a folder where the toy has a relative name."
    monkeypatch.chdir(tmp_path)
    Path("toy").symlink_to(toy)
    Path("notes.txt").write_text("".join(f"Take {dose} mg of aspirin daily.\n\n" for dose in range(200)))
    return lambda *more: main(["index", "notes.txt", "--backbone", "toy", "--shard-size", "10", "--quiet", *more])


@pytest.fixture(autouse=True)
def one_thread():
    "As the workers have: another number of threads may round otherwise."
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_an_index_outlives_a_worker(index, tmp_path):
    with cluster(tmp_path / "dask", [True, False]) as (address, nodes):
        assert index("--out", "spread", "--scheduler", address) == 0
        assert fates(nodes) == [None, -signal.SIGKILL, None]
    assert index("--out", "alone") == 0 and hash_files(Path("spread")) == hash_files(Path("alone"))


@pytest.mark.slow
def test_a_study_outlives_a_worker(index, tmp_path, monkeypatch):
    monkeypatch.setattr(_reproduce, "_report", lambda *args, **more: None)
    load_dataset("sample").head(20).to_csv("own.csv", index=False)
    assert index("--out", "index") == 0
    study = ["reproduce", "eara-biosses", "--data", "own.csv", "--backbone", "toy", "--corpus", "index", "--quiet"]
    study += ["--only", "arm=EARA", "--only", "arm=without alignment", "--only", "backbone=toy"]
    with cluster(tmp_path / "dask", [True, False]) as (address, nodes):
        assert main([*study, "--out", "spread", "--scheduler", address]) == 0
        assert fates(nodes) == [None, -signal.SIGKILL, None]
    assert main([*study, "--out", "alone"]) == 0
    spread, alone = (
        {file.name: json.loads(file.read_text())["test"] for file in Path(out).glob("runs/*.json")}
        for out in ("spread", "alone")
    )
    assert spread == alone and len(alone) >= 2


@pytest.mark.slow
def test_a_shard_that_kills_every_worker_is_reported(index, tmp_path, capsys):
    with cluster(tmp_path / "dask", [True, True]) as (address, _):
        assert index("--out", "index", "--shard-size", "200", "--scheduler", address) == 1
    assert "Several workers died on one task" in capsys.readouterr().err


@pytest.mark.slow
def test_a_lost_scheduler_costs_no_finished_shard(index, tmp_path, monkeypatch, capsys):
    def losing(tasks, client):
        for number, result in enumerate(_cluster.results(tasks, client)):
            if number == 5:
                nodes[0].kill()
            yield result

    with cluster(tmp_path / "dask", [False]) as (address, nodes), monkeypatch.context() as patch:
        patch.setattr("eara_nb.engine._shards.results", losing)
        with dask.config.set({"distributed.comm.timeouts.connect": "3s"}):
            assert index("--out", "index", "--scheduler", address) == 1
    assert "The scheduler was lost" in capsys.readouterr().err and len(list(Path().glob("index.unfinished/*/sh*"))) > 5
    assert index("--out", "index") == index("--out", "alone") == 0
    assert hash_files(Path("index")) == hash_files(Path("alone"))


@pytest.mark.slow
def test_another_release_or_backbone_on_the_cluster_is_refused(index, tmp_path, monkeypatch, capsys):
    with cluster(tmp_path / "dask", [False]) as (address, _):
        load = _index.load_backbone  # the workers keep the real one
        monkeypatch.setattr(_index, "load_backbone", lambda name: replace(load(name), revision="newer"))
        assert index("--out", "index", "--scheduler", address) == 1
        assert "another revision on a worker" in capsys.readouterr().err
        here = os.getpid()
        monkeypatch.setattr(_cluster, "version", lambda name: "2.0" if os.getpid() == here else "1.0")
        with pytest.raises(InputError, match=r"need eara_nb 2\.0"), _cluster.connected(address):
            pass


def test_no_answer_and_no_dask(index, monkeypatch, capsys):
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        for wrong in (address, address.replace("tcp", "nonsense")):
            assert index("--out", "index", "--scheduler", wrong) == 1
            assert f"No Dask scheduler answers at {wrong}" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert index("--out", "index", "--scheduler", address) == 1
    assert "pip install 'dask[distributed]'" in capsys.readouterr().err and not list(Path().glob("index*"))
