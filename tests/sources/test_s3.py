"""Tests `s3://` sources against a real S3 server: rclone, which serves a folder's subfolders as buckets."""

import http.client
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from batchyard.errors import LoadError
from batchyard.sources import s3
from tests.servers import eventually, free_port, is_listening, running
from tests.sources.helpers import BERT, Handler, contents, fetch, fetched_files, listening, resolve, write
from tests.stacks import PROBE, model_pool, probe, save, serving

KEY, SECRET = "AKIAOFTHETESTS", "secret-of-the-tests"
FILES = {"config.json": BERT, "parts/vocab.txt": b"a b c", "model.safetensors": bytes(range(256)) * 40}


def start_server(folder, *options):
    tools = Path(__file__).parents[2] / "build/s3/bin"
    program = shutil.which("rclone", path=f"{tools}{os.pathsep}{os.environ['PATH']}")
    if (
        not program
        or b"auth-key" not in subprocess.run([program, "serve", "s3", "-h"], capture_output=True).stdout
    ):
        pytest.skip("there is no S3 server: scripts/install-s3 installs one")
    port = free_port()
    command = [
        program,
        "serve",
        "s3",
        folder,
        "--addr",
        f"127.0.0.1:{port}",
        "--dir-cache-time",
        "0s",
        *options,
    ]
    with running([*command, "--config", os.devnull], stderr=subprocess.DEVNULL):
        eventually(lambda: is_listening(port))
        yield port


@pytest.fixture(scope="module")
def buckets(tmp_path_factory):
    return tmp_path_factory.mktemp("buckets")


@pytest.fixture(scope="module")
def port(buckets):
    yield from start_server(buckets, "--auth-key", f"{KEY},{SECRET}")


@pytest.fixture
def public_port(buckets):
    yield from start_server(buckets)


@pytest.fixture
def bucket(buckets, port, monkeypatch):
    """Create an empty bucket, and return the folder that holds its objects."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    folder = buckets / f"bucket-{len(list(buckets.iterdir()))}"
    folder.mkdir()
    return folder


def test_a_prefix_is_resolved_and_fetched_in_parts_without_its_neighbours(bucket, settings, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 1000)
    write(bucket / "model", FILES)
    write(bucket / "model-2", {"config.json": b"another's"})
    resolved = resolve(f"s3://{bucket.name}/model", settings, custom=None)
    assert (resolved.source.rpartition("@")[0], resolved.task) == (
        f"s3://{bucket.name}/model",
        "feature-extraction",
    )
    assert resolve(resolved.source, settings, custom=None) == resolved
    assert set(fetched_files(resolved.source, settings, custom=None, weights=False)) == {
        "config.json",
        "parts/vocab.txt",
    }
    assert fetched_files(resolved.source, settings, custom=None) == FILES


@pytest.mark.parametrize("path", ["", "/", "/v@2", "/v@" + "0" * 32, "/a b/ü+%20#?/"])
def test_any_path_and_any_file_name_survive_resolving(path, bucket, settings):
    files = {"a b+c%20&ü@?.txt": b"odd", "empty": b"", "..hidden/x..y": b"dots"}
    write(bucket / path.strip("/"), files)
    resolved = resolve(f"s3://{bucket.name}{path}", settings).source
    assert resolved.rpartition("@")[0] == f"s3://{bucket.name}{path}"
    assert fetched_files(resolved, settings) == files


def test_a_listing_is_followed_past_its_first_page(bucket, settings):
    write(bucket, {f"{number:04}.bin": b"" for number in range(1100)} | {"z.py": b"last"})
    files = fetched_files(resolve(f"s3://{bucket.name}", settings).source, settings)
    assert (len(files), files["z.py"]) == (1101, b"last")


def test_changed_objects_fail_unless_the_resolved_files_are_on_disk(bucket, settings, tmp_path, monkeypatch):
    write(bucket, FILES)
    old = resolve(f"s3://{bucket.name}", settings).source
    assert fetched_files(old, settings) == FILES
    write(bucket, {"parts/vocab.txt": b"x y z"})

    with pytest.raises(LoadError, match=r"have changed .* change spec\.revision"):
        fetch(old, settings.model_copy(update={"cache_dir": tmp_path / "another pod"}))
    new = resolve(f"s3://{bucket.name}", settings).source
    assert fetched_files(new, settings)["parts/vocab.txt"] == b"x y z"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert (resolve(old, settings).source, fetched_files(old, settings)) == (old, FILES)


@pytest.mark.parametrize("change", [lambda file: file.write_bytes(b"x y z"), Path.unlink])
def test_an_object_that_changes_after_the_listing_is_noticed(change, bucket, tmp_path):
    write(bucket, FILES)
    listed = s3.S3Source(f"s3://{bucket.name}")
    change(bucket / "parts/vocab.txt")
    with pytest.raises(LoadError, match="have changed"):
        listed.download(list(FILES), tmp_path)


@pytest.mark.parametrize(
    ("source", "variables", "message"),
    [
        ("s3://absent/model", {}, "there is no such bucket"),
        ("s3://{}/absent", {}, "holds no objects"),
        ("s3://{}/config.json", {}, "PATH must name the folder"),
        ("s3://{}", {"AWS_SECRET_ACCESS_KEY": "wrong-key"}, "the credentials were refused"),
        ("s3://{}", {"AWS_ACCESS_KEY_ID": "wrong-key"}, "the credentials were refused"),
        ("s3://{}", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials were found"),
        ("s3://{}", {"AWS_SECRET_ACCESS_KEY": ""}, "missing: AWS_SECRET_ACCESS_KEY"),
        ("s3://{}", {"AWS_ENDPOINT_URL": "http://me:wrong-key@127.0.0.1:{}"}, "check AWS_ENDPOINT_URL"),
    ],
)
def test_a_fault_is_named_in_one_line_with_no_credential(
    source, variables, message, bucket, settings, monkeypatch
):
    write(bucket, FILES)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(free_port()))
    with pytest.raises(LoadError, match=message) as raised:
        resolve(source.format(bucket.name), settings)
    assert not [each for each in (KEY, SECRET, "wrong-key", "\n") if each in str(raised.value)]


def test_a_public_bucket_needs_no_credentials(bucket, public_port, settings, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{public_port}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert fetched_files(f"s3://{write(bucket, FILES).name}", settings) == FILES


class TamperingProxy(Handler):
    """Forwards requests to the S3 server, and renames a key in its listings or truncates its downloads."""

    def do_GET(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        connection.request("GET", self.path, headers=dict(self.headers))
        answer = connection.getresponse()
        body, headers = answer.read(), {"ETag": answer.getheader("ETag", "")}
        connection.close()
        if "list-type" in self.path:
            body = body.replace(b"<Key>placeholder<", b"<Key>%s<" % self.server.key)
        elif self.path.endswith(".safetensors") and self.server.cuts:
            self.server.cuts -= 1
            body, headers["Content-Length"] = body[:100], str(len(body))
        self.reply(answer.status, body, headers)


@pytest.fixture
def proxy(bucket, port, monkeypatch):
    with listening(TamperingProxy) as server:
        server.upstream, server.cuts, server.key = port, 0, b""
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def test_a_download_that_is_cut_short_is_tried_again_and_never_taken_for_whole(bucket, proxy, settings):
    source, proxy.cuts = f"s3://{write(bucket, FILES).name}", 5
    with pytest.raises(LoadError, match=r"'model\.safetensors' was cut short"):
        fetch(source, settings)
    assert not list(settings.cache_dir.rglob("*.safetensors"))
    assert fetched_files(source, settings) == FILES
    assert proxy.cuts == 0


@pytest.mark.parametrize("key", ["../../../out", "{}/out", "a//b", "config.json/out"])
def test_a_key_that_is_no_file_name_is_refused(key, bucket, proxy, settings, tmp_path):
    write(bucket, FILES | {"placeholder": b"x"})
    proxy.key = key.format(tmp_path).encode()
    with pytest.raises(LoadError, match="rename"):
        fetch(f"s3://{bucket.name}", settings)
    assert not any(contents(tmp_path).values())


@pytest.mark.parametrize("marker", [b"parts/", b"parts", b"unused/"])
def test_folder_markers_are_not_files(marker, bucket, proxy, settings):
    write(bucket, FILES | {"placeholder": b""})
    proxy.key = marker
    assert fetched_files(f"s3://{bucket.name}", settings) == FILES


def test_a_processors_files_do_not_keep_the_weights_on_disk(bucket, settings):
    settings = settings.model_copy(update={"max_downloads": len(FILES["model.safetensors"]) + 1000})
    first, second = (f"s3://{bucket.name}/{write(bucket / name, FILES).name}" for name in "ab")
    assert fetched_files(first, settings) == FILES
    processor = fetch(first, settings, weights=False)
    assert fetched_files(second, settings) == FILES
    assert contents(processor.path)["config.json"] == BERT
    assert len(list(settings.cache_dir.rglob("*.safetensors"))) == 1
    processor.release()


def test_a_pool_serves_from_a_bucket_with_the_keys_of_a_secret_and_follows_a_new_revision(
    bucket, tmp_path, monkeypatch
):
    keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    for name in keys:
        monkeypatch.setenv(name, "wrong")
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": keys}
    others = secret, model_pool(envFrom=[{"secretRef": {"name": "keys"}}])
    code = (PROBE / "probe.py").read_bytes()
    write(bucket, {"probe.py": code})
    model = partial(probe, source=f"s3://{bucket.name}", pool="shared")
    with serving(file := save(tmp_path / "models.yaml", *others, model())) as stack:
        assert stack.answer({"size": 2})["sum"] == 1
        write(bucket, {"probe.py": code.replace(b'get("factor", 1)', b'get("factor", 70)')})
        assert stack.post("/models/probe/unload").json()["state"] == "cold"
        assert stack.answer({"size": 2})["sum"] == 1
        save(file, *others, model(revision="2"))
        eventually(lambda: stack.answer({"size": 2})["sum"] == 70)
        assert SECRET not in stack.log()
