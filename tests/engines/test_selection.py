import logging
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from batchyard.engines.interface import Recipe
from batchyard.engines.selection import EngineOptions, Selection
from batchyard.engines.store import Slot, fingerprint
from batchyard.errors import LoadError
from tests.servers import eventually, has_ended

TOY = "tests.engines.toy"


@pytest.fixture(autouse=True)
def _builders_find_the_toy(monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    caplog.set_level(logging.INFO, "batchyard")


class Checkpoint:
    def __init__(self, folder, behaviour):
        self.recipe, self.cache = Recipe(TOY, folder / "model"), folder / "cache"
        self.recipe.path.mkdir()
        (self.recipe.path / "behaviour").write_text(behaviour)
        self.slot = Slot.of(self.recipe, self.cache)

    def start(self, engine="auto", precision="auto"):
        return Selection(self.recipe, "cpu", EngineOptions("toy", engine, precision, 2, self.cache))


def answer(selection, value=1):
    return selection.engine.run("toy", {"x": np.full((1, 4), value, np.float32)})["y"].item()


def settled(selection):
    eventually(lambda: not selection.optimizing)
    return selection.engine.name


def builders(parent):
    return [child for child in parent.children() if "batchyard.engines.builder" in child.cmdline()]


def test_auto_answers_from_torch_then_switches_and_keeps_the_build(tmp_path):
    checkpoint = Checkpoint(tmp_path, "faster")
    first, replica = checkpoint.start(), checkpoint.start()
    assert (first.engine.name, first.optimizing, first.engine.lanes, answer(first)) == ("torch", True, 1, 8)
    eager = weakref.ref(first.engine)

    assert (settled(first), settled(replica)) == ("onnx", "onnx")
    assert eager() is None
    with ThreadPoolExecutor(first.engine.lanes) as lanes:
        assert list(lanes.map(lambda n: answer(first, n), range(200))) == [8 * n for n in range(200)]

    later = checkpoint.start()
    assert (later.engine.name, later.optimizing, later.engine.lanes, answer(later)) == ("onnx", False, 2, 8)

    checkpoint.slot.graph("toy").write_bytes(b"damaged")
    mended = checkpoint.start()
    assert (mended.engine.name, answer(mended)) == ("torch", 8)
    assert settled(mended) == "onnx"

    shutil.rmtree(checkpoint.slot.graph("toy").parent)
    assert checkpoint.start("onnx").engine.run("toy", {"x": np.ones((1, 1), np.float32)})


def test_a_slower_graph_is_used_only_when_asked_for(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "slower")
    assert settled(checkpoint.start()) == "torch"
    assert "toy stays on torch: ONNX Runtime is no faster" in caplog.text
    assert not checkpoint.start().optimizing
    assert checkpoint.start("onnx").engine.name == "onnx"


def test_a_graph_that_is_wrong_on_other_shapes_is_never_used(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "size-bound")
    assert settled(checkpoint.start()) == "torch"
    assert "gives other values" in caplog.text
    assert not checkpoint.start().optimizing
    assert not checkpoint.slot.graph("toy").exists()
    with pytest.raises(LoadError, match="gives other values"):
        checkpoint.start("onnx")


def test_a_failed_export_leaves_torch_serving_or_fails_the_load(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "unexportable")
    selection = checkpoint.start()
    with pytest.raises(
        LoadError, match="export to ONNX failed: RuntimeError: this operator has no ONNX form"
    ):
        checkpoint.start("onnx")
    assert (settled(selection), answer(selection)) == ("torch", 8)
    assert "this operator has no ONNX form" in caplog.text
    assert not checkpoint.slot.draft.folder.exists()


def test_a_cache_that_cannot_be_written_leaves_torch_serving(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "faster")
    checkpoint.cache.write_text("a file, not a folder")
    assert settled(checkpoint.start()) == "torch"
    assert "NotADirectoryError" in caplog.text


def test_closing_stops_the_build(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "endless")
    selection = checkpoint.start()
    eventually(checkpoint.slot.draft.folder.exists)
    (builder,) = builders(psutil.Process())
    selection.close()
    assert not builder.is_running()
    assert not selection.optimizing
    assert "stays on torch" not in caplog.text


def test_the_builder_dies_with_its_parent(tmp_path):
    checkpoint = Checkpoint(tmp_path, "endless")
    script = f"""
from pathlib import PosixPath
from batchyard.engines.builder import Build, Recipe, Slot
Build({checkpoint.recipe!r}, {checkpoint.slot!r}, 1, background=False).wait()
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            eventually(checkpoint.slot.draft.folder.exists)
            (builder,) = builders(psutil.Process(parent.pid))
        finally:
            parent.kill()

    eventually(lambda: has_ended(builder))
    assert not checkpoint.slot.draft.folder.exists()


def test_torch_builds_nothing(tmp_path):
    checkpoint = Checkpoint(tmp_path, "faster")
    assert not checkpoint.start("torch").optimizing
    assert not checkpoint.cache.exists()


def test_onnx_refuses_half_precision(tmp_path):
    with pytest.raises(LoadError, match="float32 on a CPU"):
        Checkpoint(tmp_path, "faster").start("onnx", "float16")


def test_changed_files_are_not_served_from_an_old_build(tmp_path):
    recipe = Checkpoint(tmp_path, "faster").recipe
    before = fingerprint(recipe)
    assert fingerprint(recipe) == before
    (recipe.path / "behaviour").write_text("size-bound")
    assert fingerprint(recipe) != before
