"""What a deleted model, and a `batchyard serve` that was killed, leave behind."""

import os
import shutil

import redis

from batchyard.local import folders
from batchyard.local.folders import temporary_folder
from batchyard.telemetry.prometheus import render_stage_metrics
from tests.servers import eventually, find, has_ended
from tests.stacks import model_pool, probe, save, served, serving


def test_a_folder_that_is_in_use_or_is_not_ours_stays(tmp_path):
    (older := tmp_path / "batchyard-of-0.1").mkdir()
    with temporary_folder(tmp_path) as first:
        (link := tmp_path / "batchyard-link").symlink_to(first)
        with temporary_folder(tmp_path) as second:
            assert set(tmp_path.iterdir()) == {older, link, first, second}
            assert list(first.iterdir())
    assert set(tmp_path.iterdir()) == {older, link}


def test_an_unlocked_folder_stays_if_it_is_a_copy_or_another_machines_or_users(tmp_path, monkeypatch):
    with temporary_folder(tmp_path) as left:
        copy = shutil.copytree(left, tmp_path / "batchyard-copy")
    shutil.copytree(copy, left)
    for target, name, other in ((folders, "_kernel_id", "other"), (os, "geteuid", os.geteuid() + 1)):
        with monkeypatch.context() as patches:
            patches.setattr(target, name, lambda other=other: other)
            with temporary_folder(tmp_path):
                assert left.is_dir()
    with temporary_folder(tmp_path) as own:
        assert set(tmp_path.iterdir()) == {copy, own}


def test_what_a_killed_server_left_is_freed_by_the_next_start(tmp_path):
    with serving(save(tmp_path / "models.yaml", probe())) as stack:
        stack.answer({})
        for parent in (stack.shm, stack.tmp):
            (live,) = parent.iterdir()
            with temporary_folder(parent):
                assert live.is_dir()
        processes = stack.children() + stack.workers()
        stack.process.kill()
        stack.process.wait(60)
        eventually(lambda: all(map(has_ended, processes)))
        for parent in (stack.shm, stack.tmp):
            assert list(parent.iterdir())
            with temporary_folder(parent) as own:
                assert list(parent.iterdir()) == [own]


def test_deleted_models_leave_no_metric_file_or_lasting_key(tmp_path):
    kept = model_pool(), probe("kept", pool="shared")
    file = save(tmp_path / "models.yaml", *kept, probe("gone-shared", pool="shared"), probe("gone-alone"))
    with serving(file) as stack:
        for name in ("kept", "gone-shared", "gone-alone"):
            stack.answer({}, name)
            assert f'model="{name}",pool=' in stack.get("/metrics").text
        save(file, *kept)
        (folder,) = stack.tmp.glob("*/metrics")
        eventually(lambda: b"gone-" not in render_stage_metrics(folder))
        eventually(lambda: not [*find(stack.shm, "*gone-*"), *find(stack.tmp, "*gone-*")])
        assert b'model="kept"' in render_stage_metrics(folder)
        with redis.Redis(unix_socket_path=str(folder.with_name("redis.sock"))) as client:
            lasting = [key.decode() for key in client.scan_iter() if client.ttl(key) == -1]
        revision = served(kept[1]).revision.id
        assert sorted(lasting) == ["batchyard:registry", f"batchyard:revision:{revision}"]
