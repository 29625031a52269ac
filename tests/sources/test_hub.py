"""Tests `hf://` sources with the real client, against a fake hub on the loopback interface."""

import hashlib
import json
import os
import tempfile
import threading
from pathlib import Path

import pytest

from tests.checkpoints import some_weights
from tests.forks import fork_script
from tests.servers import eventually, stopped_at_exit
from tests.sources.helpers import BERT, Handler, contents, listening, write

MAIN, TAGGED, NESTED = (start + "0" * 34 for start in ("c0ffee", "decade", "facade"))
TOKEN = "hf_opensesame"
SMALL = {"config.json": BERT, "1_Pooling/config.json": b"[]", "vocab.txt": b"a"}
NEEDED = SMALL | {"model.safetensors": some_weights(11_000_000)}
COMMITS = {
    MAIN: NEEDED | {"README.md": b"# A model", "pytorch_model.bin": b"the same again"},
    TAGGED: {"config.json": b'{"architectures": ["WhisperForCausalLM"]}', "model.safetensors": b"heavy"},
}
SHARDS = {"part-a.safetensors": some_weights(1), "part.b.safetensors": some_weights(2)}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()}
COMMITS[NESTED] = {f"base/{name}": data for name, data in (SMALL | INDEX | SHARDS).items()} | {
    "base/unused.safetensors": b"not in the index",
    "base-2/config.json": b"another's",
}
REFS = {"": MAIN, "main": MAIN, "v1": TAGGED, "nested": NESTED}

# Each step runs in a new process, because the client reads its settings when it is imported.
SCRIPT = """
import logging, sys
assert "huggingface_hub" not in sys.modules
from batchyard import errors, messages
from batchyard.settings import Settings
from batchyard.tasks import loading
logging.basicConfig(format="%(message)s")
logging.getLogger("batchyard").setLevel("INFO")
step, *sources = sys.argv[1:]
for source in sources:
    code = messages.CustomCode("a:B", "a:C", {}) if step == "resolve-custom" or step == "custom" else None
    revision = messages.Revision("", "", "", source, None, "auto", "auto", 1, code)
    try:
        if step in ("resolve", "resolve-custom"):
            print(loading.resolve(revision, Settings(), None).source)
        else:
            print(loading.fetch(revision, Settings(), None, weights=step != "processor").path)
    except errors.LoadError as error:
        print(error)
assert not {"torch", "transformers", "onnxruntime", "boto3"} & set(sys.modules)
"""


def tree_entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": "0"}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}
    return entry | {"lfs": lfs} if name.endswith(".safetensors") else entry


class FakeHub(Handler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.seen.append((self.command, path))
        _, name, verb, rest = [*path.removeprefix("/api/models").split("/", 4)[1:], "", "", ""][:4]
        commit, _, file = rest.partition("/")
        may_read = name == "private" and self.headers["Authorization"] == f"Bearer {TOKEN}"
        if self.server.status:
            self.reply(self.server.status, b"")
        elif name == "gated" and verb == "resolve":  # Anyone may list a gated repository.
            self.reply(403 if self.headers["Authorization"] else 401, b"", {"X-Error-Code": "GatedRepo"})
        elif name not in ("model", "gated") and not may_read:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif verb in ("", "revision") and rest in REFS:
            self.reply(200, json.dumps({"id": f"org/{name}", "sha": REFS[rest]}).encode())
        elif verb == "tree" and rest in self.server.lists:
            files = COMMITS[REFS.get(rest, rest)].items()
            tree = [tree_entry(name, data) for name, data in files]
            self.reply(200, json.dumps(tree).encode())
        elif verb == "resolve" and file in COMMITS.get(commit, ()):
            self.send_file(commit, file)
        else:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def send_file(self, commit, file):
        data = COMMITS[commit][file]
        if self.command == "GET" and file == "model.safetensors":
            self.server.may_send_weights.wait()
        data = self.server.tampered.get(file, data)
        self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with listening(FakeHub) as server:
        server.seen, server.lists, server.may_send_weights = [], list(COMMITS), threading.Event()
        server.handle_error = lambda *_: None  # A test kills its client, which is no error of the server.
        server.status, server.tampered = None, {}
        server.may_send_weights.set()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "theirs"))
        monkeypatch.setenv("BATCHYARD_CACHE_DIR", str(tmp_path / "ours"))
        yield server
        server.may_send_weights.set()


def start_step(step, *sources, **variables):
    folder = tempfile.TemporaryDirectory()
    files = [Path(folder.name, name) for name in ("stdout", "stderr")]
    process = fork_script(SCRIPT, [step, *sources], os.environ | variables, *files)
    process.folder, process.files = folder, files
    return process


def finish(process):
    with process.folder:
        process.wait()
        printed, process.log = (file.read_text() for file in process.files)
    assert process.returncode == 0, process.log
    return printed.splitlines()


def run_step(step, *sources, **variables):
    return finish(start_step(step, *sources, **variables))


def downloaded(hub):
    return sorted(path.split("/", 5)[5] for verb, path in hub.seen if verb == "GET" and "/resolve/" in path)


def test_each_step_downloads_only_what_it_needs_and_nothing_twice(hub, tmp_path):
    resolved = f"hf://org/model@{MAIN}"
    assert run_step("resolve", "hf://org/model") == [resolved]
    assert downloaded(hub) == sorted(SMALL)

    (light,) = run_step("processor", resolved)
    assert contents(light) == SMALL
    (heavy,) = finish(process := start_step("model", resolved))
    assert process.log == "downloading model.safetensors of org/model (11 MB)\n"
    assert (contents(heavy), downloaded(hub)) == (NEEDED, sorted(NEEDED))

    hub.seen.clear()
    assert run_step("model", resolved) == [heavy]
    assert run_step("resolve", "hf://org/model", resolved, HF_HUB_OFFLINE="1") == [resolved, resolved]
    assert not hub.seen
    assert not list((tmp_path / "theirs").glob("hub/models--*"))


def test_a_ref_names_its_own_commit_and_an_unsupported_checkpoint_gets_no_weights(hub):
    assert run_step("resolve-custom", "hf://org/model@v1") == [f"hf://org/model@{TAGGED}"]
    assert not downloaded(hub)
    assert (
        "WhisperForCausalLM checkpoint is not supported" in run_step("model", f"hf://org/model@{TAGGED}")[0]
    )
    assert downloaded(hub) == ["config.json"]


def test_a_private_repository_needs_the_token_and_no_error_repeats_one(hub):
    assert "set HF_TOKEN if it is private" in run_step("resolve", "hf://org/private")[0]
    (refusal,) = run_step("resolve", "hf://org/private", HF_TOKEN="hf_wrong")
    assert refusal.endswith("(HTTP 401): check the name, and that HF_TOKEN may read it")
    (refusal,) = run_step("resolve", "hf://org/private", HF_TOKEN="hf_open\vsesame")
    assert "hf://org/private" in refusal
    assert "sesame" not in refusal
    assert contents(run_step("model", "hf://org/private", HF_TOKEN=TOKEN)[0]) == NEEDED


def test_a_source_that_cannot_be_had_is_told_why(hub):
    absent, no_ref = run_step("resolve", "hf://org/absent", "hf://org/model@absent")
    assert absent.startswith("hf://org/absent was not found or was refused (HTTP 401): check the name")
    assert "no such branch, tag or commit" in no_ref
    assert (
        "hf://org/model could not be fetched" in run_step("resolve", "hf://org/model", HF_HUB_OFFLINE="1")[0]
    )


def test_a_mirror_that_lists_only_its_default_branch_serves_that_commit_alone(hub):
    hub.lists = ["main"]
    folder, refusal = run_step("processor", f"hf://org/model@{MAIN}", f"hf://org/model@{TAGGED}")
    assert contents(folder) == SMALL
    assert "no such branch, tag or commit" in refusal


def fill_hub_cache(tmp_path, files):
    home = write(tmp_path / "theirs/hub/models--org--model", {"refs/main": MAIN.encode()})
    return write(home / "snapshots" / MAIN, files)


def test_a_cache_that_another_program_filled_serves_in_place_with_no_network_and_no_room(hub, tmp_path):
    snapshot = fill_hub_cache(tmp_path, NEEDED)
    (tmp_path / "ours").write_text("a file, so that not even root can write here")
    assert run_step("model", "hf://org/model", HF_HUB_OFFLINE="1") == [str(snapshot)]


def test_a_hub_that_fails_is_not_asked_again_at_each_reload(hub, tmp_path):
    hub.lists, snapshot = [], fill_hub_cache(tmp_path, NEEDED)
    assert run_step("model", *[f"hf://org/model@{MAIN}"] * 3) == [str(snapshot)] * 3
    assert [path for _, path in hub.seen].count(f"/api/models/org/model/tree/{MAIN}") == 1


def test_what_was_taken_from_a_partial_cache_in_an_outage_is_completed_later(hub, tmp_path):
    fill_hub_cache(tmp_path, {"model.safetensors": NEEDED["model.safetensors"]})
    hub.status = 503
    run_step("custom", f"hf://org/model@{MAIN}")
    hub.status = None
    (folder,) = run_step("custom", f"hf://org/model@{MAIN}")
    assert contents(folder) == COMMITS[MAIN]
    entries = [each for each in (tmp_path / "ours/downloads").iterdir() if each.is_dir()]
    assert [(each / "config.json").exists() for each in entries] == [True, True]


def test_a_saved_listing_and_cached_files_serve_without_asking_the_hub(hub, tmp_path):
    snapshot = fill_hub_cache(tmp_path, NEEDED)
    listing = {name: len(data) for name, data in COMMITS[MAIN].items()}
    write(tmp_path / "ours/hub/models--org--model", {f"listings/{MAIN}.json": json.dumps(listing).encode()})
    assert run_step("model", f"hf://org/model@{MAIN}", BATCHYARD_MAX_DOWNLOADS="1") == [str(snapshot)]
    assert not hub.seen


def test_part_of_a_model_in_the_shared_cache_is_used_and_left_as_it_was(hub, tmp_path):
    fill_hub_cache(tmp_path, {"model.safetensors": NEEDED["model.safetensors"]})
    before = contents(tmp_path / "theirs/hub")
    assert contents(run_step("model", "hf://org/model")[0]) == NEEDED
    assert (downloaded(hub), contents(tmp_path / "theirs/hub")) == (sorted(SMALL), before)


def test_a_killed_download_is_done_again_once_by_those_that_wait_for_it(hub, tmp_path):
    hub.may_send_weights.clear()
    killed = start_step("model", "hf://org/model")
    with killed.folder, stopped_at_exit(killed):
        eventually(lambda: "model.safetensors" in downloaded(hub))
        waiting = [start_step("model", "hf://org/model") for _ in range(2)]
        # A processor does not wait for the weights.
        assert contents(run_step("processor", "hf://org/model")[0]) == SMALL
        killed.kill()
    hub.may_send_weights.set()
    (first,), (second,) = map(finish, waiting)
    assert (first, contents(first)) == (second, NEEDED)
    assert downloaded(hub).count("model.safetensors") == 2
    assert not list(Path(first).parent.glob("*.draft"))


def test_a_subfolder_is_the_model_and_its_index_names_the_shards(hub):
    assert run_step("resolve", "hf://org/model/base@nested") == [f"hf://org/model/base@{NESTED}"]
    folder, refusal = run_step("model", f"hf://org/model/base@{NESTED}", "hf://org/model/bas@nested")
    assert contents(folder) == SMALL | INDEX | SHARDS
    assert "has no folder or file 'bas'" in refusal


def test_one_file_arrives_alone_even_from_a_cache_that_has_others(hub, tmp_path):
    (folder,) = run_step("custom", "hf://org/model/base/part-a.safetensors@nested")
    assert contents(folder) == {"part-a.safetensors": SHARDS["part-a.safetensors"]}
    fill_hub_cache(tmp_path, NEEDED)
    (folder,) = run_step("custom", "hf://org/model/vocab.txt", HF_HUB_OFFLINE="1")
    assert contents(folder) == {"vocab.txt": b"a"}


def test_a_gated_repository_says_to_ask_for_access(hub):
    (refusal,) = run_step("resolve", "hf://org/gated")
    assert "is gated: ask for access on its page on the hub, and set HF_TOKEN" in refusal
    assert "ask for access" in run_step("model", "hf://org/gated", HF_TOKEN=TOKEN)[0]


@pytest.mark.parametrize("status", [429, 503])
def test_a_model_on_disk_outlasts_a_hub_that_is_busy(status, hub):
    folder = run_step("model", "hf://org/model")
    hub.status = status
    assert run_step("model", "hf://org/model") == folder
    known, unknown = run_step("resolve", "hf://org/model", "hf://org/model@v1")
    assert (known, unknown.endswith(f"the hub answered HTTP {status}")) == (f"hf://org/model@{MAIN}", True)


@pytest.mark.parametrize(
    ("file", "data", "message"), [("part-a.safetensors", b"FIRST", "SHA-256"), ("vocab.txt", b"abc", "size")]
)
def test_a_file_that_differs_from_the_listing_is_refused(file, data, message, hub):
    hub.tampered = {f"base/{file}": data}
    assert f"did not arrive with the {message}" in run_step("model", "hf://org/model/base@nested")[0]


def test_lost_files_are_fetched_again_for_an_entry_of_the_last_release(hub, tmp_path):
    (folder,) = map(Path, run_step("model", "hf://org/model/base@nested"))
    for file in (*folder.parent.glob("*.sizes"), folder / "part-a.safetensors"):
        file.unlink()
    os.truncate(folder / "config.json", 3)
    assert run_step("model", "hf://org/model/base@nested") == [str(folder)]
    assert contents(folder) == SMALL | INDEX | SHARDS


def test_a_truncated_file_in_another_programs_cache_is_not_used(hub, tmp_path):
    fill_hub_cache(tmp_path, NEEDED | {"model.safetensors": b"half"})
    assert contents(run_step("model", "hf://org/model")[0]) == NEEDED
