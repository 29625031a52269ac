import gc
import logging
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from batchyard.engines.interface import Recipe
from batchyard.engines.onnx.export_store import fingerprint
from batchyard.errors import LoadError, ModelError
from batchyard.sources.store import DiskStore
from tests.engines.toy import Checkpoint
from tests.servers import eventually, has_ended


@pytest.fixture(autouse=True)
def _export_processes_find_the_toy(monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    caplog.set_level(logging.INFO, "batchyard")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def answer(selector, value=1):
    return selector.engine.run("toy", {"x": np.full((1, 4), value, np.float32)})["y"].item()


def settled(selector):
    eventually(lambda: not selector.optimizing)
    return selector.engine.name


def export_processes(parent):
    return [
        child for child in parent.children() if "batchyard.engines.onnx.export_process" in child.cmdline()
    ]


def test_auto_answers_from_torch_then_switches_and_keeps_the_build(tmp_path, no_collector):
    checkpoint = Checkpoint(tmp_path, "faster")
    first, replica = checkpoint.start(), checkpoint.start()
    assert (first.engine.name, first.optimizing, first.engine.concurrency, answer(first)) == (
        "torch",
        True,
        1,
        8,
    )
    eager = weakref.ref(first.engine)

    assert (settled(first), settled(replica)) == ("onnx", "onnx")
    assert eager() is None
    with ThreadPoolExecutor(first.engine.concurrency) as slots:
        assert list(slots.map(lambda n: answer(first, n), range(200))) == [8 * n for n in range(200)]

    later = checkpoint.start()
    assert (later.engine.name, later.optimizing, later.engine.concurrency, answer(later)) == (
        "onnx",
        False,
        2,
        8,
    )

    checkpoint.export_folder.graph("toy").write_bytes(b"damaged")
    mended = checkpoint.start()
    assert (mended.engine.name, answer(mended)) == ("torch", 8)
    assert settled(mended) == "onnx"

    shutil.rmtree(checkpoint.export_folder.graph("toy").parent)
    assert checkpoint.start("onnx").engine.run("toy", {"x": np.ones((1, 1), np.float32)})


def test_a_slower_graph_is_used_only_when_asked_for(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "slower")
    assert settled(checkpoint.start()) == "torch"
    assert "toy stays on torch: the export is no faster" in caplog.text
    assert not checkpoint.start().optimizing
    assert checkpoint.start("onnx").engine.name == "onnx"


def test_a_graph_that_is_wrong_on_other_shapes_is_never_used(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "size-bound")
    assert settled(checkpoint.start()) == "torch"
    assert "gives other values" in caplog.text
    assert not checkpoint.start().optimizing
    assert not checkpoint.export_folder.graph("toy").exists()
    with pytest.raises(LoadError, match="gives other values"):
        checkpoint.start("onnx")


def test_a_failed_export_leaves_torch_serving_or_fails_the_load(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "unexportable")
    selector = checkpoint.start()
    with pytest.raises(
        LoadError, match="export to ONNX failed: RuntimeError: this operator has no ONNX form"
    ):
        checkpoint.start("onnx")
    assert (settled(selector), answer(selector)) == ("torch", 8)
    assert "this operator has no ONNX form" in caplog.text
    assert not checkpoint.export_folder.draft.folder.exists()
    assert not checkpoint.start().optimizing


def test_the_export_process_quantizes_for_int8(tmp_path):
    checkpoint = Checkpoint(tmp_path, "matrix")
    assert answer(checkpoint.start("onnx", "int8")) == pytest.approx(8, rel=0.01)
    graph = onnx.load(checkpoint.config("onnx", "int8").export_request.export_folder.graph("toy")).graph
    assert [node.op_type for node in graph.node if "MatMul" in node.op_type] == ["MatMulIntegerToFloat"]


def test_a_cache_that_cannot_be_written_leaves_torch_serving(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "faster")
    checkpoint.store.engines.write_text("a file, not a folder")
    assert settled(checkpoint.start()) == "torch"
    assert "FileExistsError" in caplog.text


def test_a_graph_with_no_room_under_the_limit_leaves_torch_serving(tmp_path, caplog):
    assert settled(Checkpoint(tmp_path, "faster", limit=1).start()) == "torch"
    assert "the graph needs 4 B, but downloads are limited to 1 B" in caplog.text


def test_builds_run_one_at_a_time_and_only_one_that_has_begun_outlives_its_model(tmp_path, no_collector):
    running = Checkpoint(tmp_path, "gated", "running")
    dropped, queued = (Checkpoint(tmp_path, "faster", name) for name in ("dropped", "queued"))
    evicted = running.start()
    try:
        eventually(running.export_folder.draft.folder.exists)
        dropped.start().close()
        waiting = queued.start()
        weights = weakref.ref(evicted.engine)
        evicted.close()
        assert (weights(), evicted.optimizing, waiting.optimizing) == (None, False, True)
        with pytest.raises(ModelError, match="closed"):
            answer(evicted)
        running.start().close()  # A reload joins the same export.
        assert len(export_processes(psutil.Process())) == 1

        crowded, newcomer = DiskStore(running.store.root, limit=1), running.store.downloads / ("1" * 24)
        with pytest.raises(LoadError, match="in use hold"), crowded.writing(newcomer):
            crowded.reserve(newcomer, 1, "a newcomer")
    finally:
        (running.recipe.path / ".open").touch()

    assert settled(waiting) == "onnx"
    assert (bool(running.export_folder.result()), dropped.export_folder.result()) == (True, None)
    assert evicted.engine.name == "torch"


def test_the_export_process_dies_with_its_parent(tmp_path):
    checkpoint = Checkpoint(tmp_path, "gated")
    script = f"""
from pathlib import PosixPath
from batchyard.engines.onnx.export_process import DiskStore, ExportFolder, ExportRequest, Recipe, build
build({checkpoint.config().export_request!r}, background=False)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            eventually(checkpoint.export_folder.draft.folder.exists)
            (child,) = export_processes(psutil.Process(parent.pid))
        finally:
            parent.kill()

    eventually(lambda: has_ended(child))
    assert not checkpoint.export_folder.draft.folder.exists()


def test_torch_builds_nothing(tmp_path):
    checkpoint = Checkpoint(tmp_path, "faster")
    assert not checkpoint.start("torch").optimizing
    assert not checkpoint.store.engines.exists()


def test_onnx_refuses_half_precision(tmp_path):
    with pytest.raises(LoadError, match="float32 on a CPU"):
        Checkpoint(tmp_path, "faster").start("onnx", "float16")


def test_changed_files_are_not_served_from_an_old_build(tmp_path):
    recipe = Checkpoint(tmp_path, "faster").recipe
    before = fingerprint(recipe)
    assert fingerprint(recipe) == before != fingerprint(Recipe(recipe.module, recipe.path, trusted=True))
    (recipe.path / "behaviour").write_text("size-bound")
    assert fingerprint(recipe) != before
