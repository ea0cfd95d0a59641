"""Downloads, against a small model hub that runs in this process."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch
import transformers
from huggingface_hub import constants, snapshot_download

from eara_nb import InputError, Tagger
from eara_nb.engine import _hub
from eara_nb.engine._backbones import load_backbone
from eara_nb.engine._toys import declare, toy_checkpoint

NAME, COMMIT = "someone/toy", "c0" * 20


class Hub(BaseHTTPRequestHandler):
    "Serves `server.files`. While `server.trouble(path)` gives a status and headers, it answers with those."

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.asked.append(path)
        self.server.agents.add(self.headers["User-Agent"])
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if trouble := self.server.trouble(path):
            status, headers = trouble
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in files.items()
            ]
            body = json.dumps(listing).encode()
        elif NAME not in path:
            status = 404
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        else:
            body = files[path.partition(f"/{COMMIT}/")[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        if status:  # else the line goes dead
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }


@pytest.fixture
def hub(toy, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked, server.waits, server.trouble = contents(toy), [], [], lambda path: None
        server.agents = set()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_hub, "time", SimpleNamespace(sleep=server.waits.append))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_busy_hub_is_asked_again_and_a_cached_model_asks_nothing(hub, capsys):
    answers = [(503, {}), (429, {"Retry-After": "7"}), (429, {"Retry-After": "9999"})]
    hub.trouble = lambda path: NAME in path and answers and answers.pop(0)
    hub.files |= {"pytorch_model.bin": b"the same again", "own.py": b"", "onnx/config.json": b""}
    assert load_backbone(NAME).revision == COMMIT and hub.waits == [1, 7, 60] and "busy" in capsys.readouterr().err
    assert not any(path.endswith((".bin", ".py", "onnx/config.json")) for path in hub.asked)
    hub.asked.clear()
    assert load_backbone(NAME).revision == COMMIT and not hub.asked


@pytest.mark.parametrize(
    ("where", "answer", "message"),
    [
        ("/api/", (429, {}), r"busy or failing \(429\)"),
        ("/api/", (502, {}), r"busy or failing \(502\)"),
        ("/api/", (401, {"X-Error-Code": "RepoNotFound"}), "Unknown backbone.*Check the name"),
        ("/api/", (404, {"X-Error-Code": "RepoNotFound"}), "Unknown backbone.*Check the name"),
        ("/api/", (403, {}), r"refused access.*\(403\)"),
        ("/resolve/", (403, {}), r"refused access.*\(403\)"),
        ("/resolve/", (401, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ("/api/", (None, {}), "cannot be reached"),
    ],
)
def test_each_failure_has_its_own_message(hub, where, answer, message):
    hub.trouble = lambda path: NAME in path and where in path and answer
    with pytest.raises(InputError, match=message):
        load_backbone(NAME)
    assert hub.waits == ([1, 2, 4, 8] if "busy" in message else [])
    hub.trouble = lambda path: None
    assert load_backbone(NAME).family == "bert"  # nothing that the failure left is in the way


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(hub, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="could not be stored"):
        load_backbone(NAME)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ({"position_embedding_type": "alibi", "auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ({"model_type": "whisper"}, "not a model of text"),
        ({"model_type": "clip"}, "not a model of text"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"vocab_size": 9}, "do not match"),
        ("tokenizer.json", "no tokenizer.json"),
        ("model.safetensors", "no model.safetensors"),
    ],
)
def test_a_checkpoint_that_cannot_serve_is_refused_before_its_weights_come(hub, change, message):
    if isinstance(change, str):
        del hub.files[change]
    else:
        hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    with pytest.raises(InputError, match=message):
        load_backbone(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.asked)


def test_shards_are_fetched(hub, toy, tmp_path):
    transformers.AutoModelForMaskedLM.from_pretrained(toy).save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    del hub.files["model.safetensors"]
    hub.files |= contents(tmp_path / "shards")
    torch.testing.assert_close(load_backbone(NAME).weights, load_backbone(toy).weights, atol=0, rtol=0)


def test_a_sentence_model_that_was_cached_bare_is_completed_or_refused(hub, tmp_path):
    hub.files = contents(declare(toy_checkpoint(tmp_path / "declared"), ["cls"], dense=[8]))
    snapshot_download(NAME, allow_patterns=["config.json", "tokenizer*", "model.safetensors"])
    hub.trouble = lambda path: (403, {})
    with pytest.raises(InputError, match="cached without"):
        load_backbone(NAME)
    hub.trouble = lambda path: None
    assert load_backbone(f"{NAME}?prefix=").shape.vector_width == 8


@pytest.mark.parametrize("load", [load_backbone, lambda name: Tagger(model=name)])
@pytest.mark.parametrize("slip", ["smith", "models/smth", "modles/smith", "./a/smith", "a/b/smith", Path("a/smith")])
def test_a_mistyped_path_is_not_sent(hub, tmp_path, monkeypatch, load, slip):
    (tmp_path / "models/smith").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="the hub was not asked"):
        load(slip)
    assert not hub.asked


def test_a_cached_name_is_taken_even_beside_a_folder_like_its_owner(hub, tmp_path, monkeypatch):
    snapshot_download(NAME)
    (tmp_path / NAME).parent.mkdir()
    monkeypatch.chdir(tmp_path)
    assert load_backbone(NAME).revision == COMMIT


def test_no_telemetry_is_sent(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    load_backbone(NAME)
    assert hub.agents and not any("torch/" in agent or "agent/" in agent for agent in hub.agents)
    assert all(NAME in path for path in hub.asked)
