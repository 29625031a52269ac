"""Tests bfloat16 on OpenVINO. On a CPU without the instructions, the same code computes in float32."""

import ctypes
import gc
import importlib.util
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from batchyard.engines.onnx import export
from batchyard.engines.pytorch.devices import Cpu
from batchyard.engines.selection import EngineSelector
from batchyard.sources.local_files import folder_size
from batchyard.system import hardware
from tests.engines.toy import Checkpoint
from tests.servers import eventually

bfloat16 = pytest.importorskip("batchyard.engines.onnx.bfloat16", exc_type=ModuleNotFoundError)

HAS_INSTRUCTIONS = hardware.has_x86_bfloat16()
MIB = 2**20


@pytest.fixture(autouse=True)
def _on_a_cpu_with_bfloat16(monkeypatch, caplog):
    monkeypatch.setattr(hardware, "has_x86_bfloat16", lambda: True)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    caplog.set_level(logging.INFO, "batchyard")


def answer(selector):
    return selector.engine.run("toy", {"x": np.ones((1, 4), np.float32)})["y"].item()


def settled(selector):
    eventually(lambda: not selector.optimizing)
    return selector.engine.name


def converted(folder, text, names, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    (graph := folder / "g/graph.onnx").parent.mkdir()
    onnx.save(model, graph)
    bfloat16.convert(graph, names)
    return {"g": graph}


def product(folder, matrix):
    text = f"(float[N, {len(matrix)}] x) => (float[N, M] y) {{ y = MatMul(x, w) }}"
    return converted(folder, text, ["x", "y"], w=matrix.astype(np.float32))


def memory_in_use():
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def test_auto_moves_bfloat16_to_openvino_and_keeps_the_build(tmp_path, caplog):
    checkpoint = Checkpoint(tmp_path, "faster")
    config = checkpoint.config(precision="bfloat16")
    first = EngineSelector(config)
    assert (first.engine.name, first.optimizing, answer(first)) == ("torch", True, 8)
    assert (settled(first), first.precision, answer(first)) == ("openvino", "bfloat16", 8)
    assert "toy now runs on OpenVINO" in caplog.text

    later = EngineSelector(config)
    assert (later.engine.name, later.optimizing, later.engine.concurrency) == ("openvino", False, 2)
    assert checkpoint.config().usable_export() is None  # `precision: auto` stays in float32.
    assert checkpoint.start("torch", "bfloat16").engine.name == "torch"
    assert EngineSelector(replace(config, max_memory=15)).engine.name == "torch"

    first.close()
    later.close()
    config.export_request.export_folder.graph("toy").with_suffix(".bin").write_bytes(b"")
    mended = EngineSelector(config)
    assert (mended.engine.name, answer(mended), settled(mended)) == ("torch", 8, "openvino")


@pytest.mark.parametrize("suffix", [".xml", ".bin"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_that_was_cut_short_raises(tmp_path, suffix, share):
    graphs = product(tmp_path, np.eye(64))
    file = graphs["g"].with_suffix(suffix)
    os.truncate(file, int(file.stat().st_size * share))
    with pytest.raises(RuntimeError):
        bfloat16.OpenVinoEngine(graphs, threads=1)


def test_a_graph_that_gives_other_answers_is_refused(tmp_path):
    checkpoint = Checkpoint(tmp_path, "size-bound")
    result = export.build(checkpoint.recipe, checkpoint.export_folder, 1, "bfloat16", lambda size: None)
    assert "gives other values" in result.fault


def test_without_the_instructions_it_stays_on_torch_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "has_x86_bfloat16", lambda: False)
    monkeypatch.setattr(Cpu, "has_bfloat16", False)
    selector = Checkpoint(tmp_path, "faster").start(precision="bfloat16")
    assert (selector.engine.name, selector.optimizing, answer(selector)) == ("torch", False, 8)
    assert caplog.messages == ["this CPU has no bfloat16 instructions, so that precision will be slow"]


def test_without_the_extra_it_stays_on_torch_and_names_the_extra(tmp_path, monkeypatch, caplog):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "openvino" else find(name))
    selector = Checkpoint(tmp_path, "faster").start(precision="bfloat16")
    assert (selector.engine.name, selector.optimizing, answer(selector)) == ("torch", False, 8)
    assert "install batchyard[openvino]" in caplog.text


def test_with_little_memory_it_stays_on_torch(tmp_path, caplog):
    config = Checkpoint(tmp_path, "faster").config(precision="bfloat16")
    selector = EngineSelector(replace(config, max_memory=15))  # The toy takes 4 bytes in float32.
    assert (selector.engine.name, selector.optimizing, answer(selector)) == ("torch", False, 8)
    assert "too little memory for OpenVINO" in caplog.text


@pytest.mark.skipif(not HAS_INSTRUCTIONS, reason="this CPU has no bfloat16 instructions")
def test_products_are_computed_in_bfloat16(tmp_path):
    engine = bfloat16.OpenVinoEngine(product(tmp_path, np.eye(64)), threads=1)
    assert (engine.run("g", {"x": np.full((2, 64), 1.001, np.float32)})["y"] == 1).all()


def test_overlapping_calls_each_get_their_own_answer(tmp_path):
    # OpenVINO drops the Sum, so that `y` is also called `b`.
    text = """(uint8[N, L] x) => (float[N, L] y, float[N, L] z) {
        a = Cast<to=1>(x)  b = Neg(a)  y = Sum(b)  z = Abs(a)
    }"""
    engine = bfloat16.OpenVinoEngine(converted(tmp_path, text, ["x", "y", "z"]), threads=2)
    sent = [np.broadcast_to(np.uint8(n % 256), (1 + n % 5, 1 + n)) for n in range(500)]
    with ThreadPoolExecutor(4) as slots:
        answers = list(slots.map(lambda x: engine.run("g", {"x": x, "unused": x}), sent))
    for x, outputs in zip(sent, answers, strict=True):
        assert np.array_equal(-outputs["y"], x) and np.array_equal(outputs["z"], x)


@pytest.mark.parametrize(
    ("shape", "error"), [((2**24, 1), MemoryError), ((3, 1), RuntimeError)], ids=["too large", "malformed"]
)
def test_a_failed_call_leaves_the_engine_working(tmp_path, shape, error):
    # A square of 2**24 rows is more than a process can address, so no memory is taken. Three rows cannot
    # be paired. A MatMul of mismatched shapes would not do, since OpenVINO accepts one on some CPUs.
    text = """(float[N, K] x) => (float[M, 2] y) {
        row = Transpose(x)  square = MatMul(x, row)  turned = Transpose(square)  sums = MatMul(turned, x)
        y = Reshape(sums, pairs)
    }"""
    engine = bfloat16.OpenVinoEngine(converted(tmp_path, text, ["x", "y"], pairs=np.array([-1, 2])), 1)
    small = {"x": np.ones((4, 1), np.float32)}
    engine.run("g", small)
    with pytest.raises(error):
        engine.run("g", {"x": np.ones(shape, np.float32)})
    assert engine.run("g", small)["y"].tolist() == [[4, 4]] * 2


@pytest.mark.parametrize(("cores", "threads", "streams"), [(1, 1, 1), (2, 1, 2), (2, 2, 1)])
def test_a_session_keeps_to_its_cores(tmp_path, cores, threads, streams):
    if len(os.sched_getaffinity(0)) < cores:
        pytest.skip("there are too few cores")
    model = bfloat16._Session(product(tmp_path, np.eye(4))["g"], threads, cores=cores)._model
    names = "INFERENCE_NUM_THREADS", "NUM_STREAMS", "ENABLE_CPU_PINNING"
    assert [model.get_property(name) for name in names] == [cores, streams, False]


def test_memory_is_counted_and_is_returned_without_the_collector(tmp_path):
    graphs, x = product(tmp_path, np.random.default_rng(0).random((4096, 4096))), np.ones((1, 4096), "f")
    size = folder_size(graphs["g"].parent)
    assert bfloat16.OpenVinoEngine(graphs, threads=2).memory_bytes == pytest.approx(2 * size, abs=2)
    gc.collect()
    gc.disable()
    try:
        before = memory_in_use()
        engine = bfloat16.OpenVinoEngine(graphs, threads=1)
        engine.run("g", {"x": x})
        assert engine.memory_bytes == pytest.approx(1.5 * size, abs=1)
        assert memory_in_use() - before > size
        del engine
        eventually(lambda: memory_in_use() - before < size / 4, 30)
    finally:
        gc.enable()


@pytest.mark.skipif(not HAS_INSTRUCTIONS, reason="the kernels for bfloat16 are the ones that take the memory")
def test_memory_stops_growing_with_the_number_of_shapes(tmp_path):
    engine = bfloat16.OpenVinoEngine(product(tmp_path, np.ones((384, 384))), threads=1)

    def memory_after(sizes):
        for size in sizes:
            engine.run("g", {"x": np.ones((size, 384), np.float32)})
        return memory_in_use()

    full = memory_after(
        range(2200, 1000, -1)
    )  # This fills the cache that all models share, of 1,024 kernels.
    assert memory_after(range(1000, 0, -1)) - full < 20 * MIB
