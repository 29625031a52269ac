"""Hub sources are tested with the real client, against a hub of our own on the loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from batchyard.errors import LoadError
from batchyard.sources import fetch, pin, wanted

COMMIT = "c0ffee" + "0" * 34
FILES = {"config.json": b"{}", "1_Pooling/config.json": b"[]", "model.safetensors": bytes(11_000_000)}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        file = path.removeprefix(f"/org/model/resolve/{COMMIT}/")
        tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in FILES.items()]
        if "org/model" not in path:
            self.reply(403, b"")
        elif path in ("/api/models/org/model", "/api/models/org/model/revision/main"):
            self.reply(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode())
        elif path == f"/api/models/org/model/tree/{self.server.lists}":
            self.reply(200, json.dumps(tree).encode())
        elif file in FILES:
            self.reply(
                200, FILES[file], {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(FILES[file]).hexdigest()}
            )
        else:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.server.asked.append(self.path)
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.lists = [], COMMIT
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(hub, tmp_path):
    """Fetches in a new process, because the client reads its settings when it is imported."""
    script = """
import logging, sys
from batchyard import errors, sources
logging.basicConfig(format="%(message)s")
logging.getLogger("batchyard").setLevel("INFO")
try:
    print(sources.fetch(sys.argv[1], None, weights=sys.argv[2] == "True", custom=False))
except errors.LoadError as error:
    print(error)
"""

    def run(source, weights=True, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        environment |= {"no_proxy": "127.0.0.1", **variables}
        command = [sys.executable, "-c", script, source, str(weights)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return done.stdout.strip(), done.stderr

    return run


def names(folder):
    return {file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file()}


def test_weights_are_fetched_only_when_wanted_and_only_once(hub, start):
    folder, log = start("hf://org/model", weights=False)
    assert (names(folder), log) == ({"config.json", "1_Pooling/config.json"}, "")
    assert start("hf://org/model") == (folder, "downloading model.safetensors of org/model (11 MB)\n")
    assert names(folder) == set(FILES)

    hub.asked.clear()
    assert start(f"hf://org/model@{COMMIT}") == (folder, "")
    assert start("hf://org/model", HF_HUB_OFFLINE="1")[0] == folder
    assert not hub.asked


def test_a_cache_that_another_program_filled_serves_with_no_network(start):
    folder, _ = start("hf://org/model")
    shutil.rmtree(Path(folder).parents[1] / "listings")
    assert start("hf://org/model", HF_HUB_OFFLINE="1")[0] == folder


def test_a_mirror_that_lists_only_its_default_branch_serves_that_commit_alone(hub, start):
    hub.lists = "main"
    assert names(start(f"hf://org/model@{COMMIT}")[0]) == set(FILES)
    assert "no such branch, tag or commit" in start(f"hf://org/model@{'1' * 40}")[0]


@pytest.mark.parametrize(
    ("source", "variables", "message"),
    [
        ("hf://org/absent", {}, "hf://org/absent was not found or was refused (HTTP 403): check the name"),
        ("hf://org/model@absent", {}, "no such branch, tag or commit"),
        ("hf://org/model", {"HF_HUB_OFFLINE": "1"}, "hf://org/model could not be fetched"),
    ],
)
def test_a_hub_source_that_cannot_be_had_is_told_why(source, variables, message, start):
    assert message in start(source, **variables)[0]


def test_folders_are_used_in_place(tmp_path):
    folder = tmp_path / "claim" / "model"
    folder.mkdir(parents=True)
    assert pin("pvc://claim/model") == "pvc://claim/model"
    assert fetch("pvc://claim/model", tmp_path, weights=True, custom=False) == folder
    assert fetch(f"file://{folder}", None, weights=True, custom=False) == folder


def test_a_folder_that_is_not_there_is_told_why(tmp_path):
    (tmp_path / "file").touch()
    for source, message in [
        (f"file://{tmp_path}/absent", "does not exist"),
        (f"file://{tmp_path}/file", "is not a folder"),
        ("pvc://claim/model", "is not mounted"),
    ]:
        with pytest.raises(LoadError, match=message):
            fetch(source, None, weights=True, custom=False)


def test_a_built_in_model_gets_one_copy_of_each_weight():
    needed = ["config.json", "model.safetensors", "2_Dense/pytorch_model.bin"]
    files = [*needed, "pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5", "onnx/config.json"]
    assert wanted(files, weights=True, custom=False) == needed
    assert wanted(files, weights=False, custom=False) == ["config.json"]
    assert wanted(files, weights=True, custom=True) == files
