"""Downloads, against a server that the test runs on the loopback address."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from eara_nb.data import _datasets
from eara_nb.data._datasets import _Source, fetch, load_dataset
from eara_nb.data._errors import InputError

NAME = "mqp/mqp.csv"
CONTENT = b"1,Is a rash serious?,Should a rash worry me?,1\n1,Is a rash serious?,Can I swim?,0\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    "The only place that `fetch` knows of, with an empty cache."
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body = 0, 200, CONTENT
        source = _Source(hashlib.sha256(CONTENT).hexdigest(), f"http://127.0.0.1:{server.server_port}/{NAME}")
        monkeypatch.setattr(_datasets, "_SOURCES", {NAME: source})
        monkeypatch.setenv("EARA_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("EARA_DATA", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_set_is_downloaded_once(server):
    for _ in range(2):
        assert load_dataset("mqp")[["label", "group"]].values.tolist() == [[1.0, "0"], [0.0, "0"]]
    assert server.requests == 1


def test_a_damaged_cache_is_replaced(server):
    fetch(NAME).write_bytes(b"damaged")
    assert fetch(NAME).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [(404, CONTENT, "Could not download"), (200, CONTENT.upper(), "checksum"), (200, CONTENT[:9], "EARA_DATA")],
)
def test_a_bad_answer_leaves_nothing_behind(server, tmp_path, status, body, cause):
    server.status, server.body = status, body
    with pytest.raises(InputError, match=cause):
        fetch(NAME)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_the_local_folder_comes_first_and_is_verified(server, tmp_path, monkeypatch):
    monkeypatch.setenv("EARA_DATA", str(tmp_path / "data"))
    with pytest.raises(InputError, match="not a folder"):
        fetch(NAME)
    local = tmp_path / "data" / NAME
    local.parent.mkdir(parents=True)
    local.write_bytes(CONTENT)
    assert fetch(NAME) == local
    local.write_bytes(CONTENT[:-1])
    with pytest.raises(InputError, match="checksum"):
        fetch(NAME)
    assert server.requests == 0
    local.unlink()
    assert fetch(NAME).read_bytes() == CONTENT


def test_an_unknown_file_is_refused(server):
    with pytest.raises(InputError, match="not one of"):
        fetch("mqp/other.csv")
