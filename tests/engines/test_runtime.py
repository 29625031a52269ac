from contextlib import nullcontext

import numpy as np
import onnx
import pytest

from batchyard.engines.onnx import runtime
from tests.servers import eventually

MIB = 2**20


def test_a_call_overlaps_only_if_another_is_running_as_it_begins():
    traffic = runtime.CallOverlap()
    with traffic.call() as first, traffic.call() as second:
        assert (first, second) == (False, True)
    with traffic.call() as next_one:
        assert not next_one


def test_a_second_copy_is_kept_only_of_a_small_network_in_a_large_cache():
    sizes = {"text": 100 * MIB, "image": 300 * MIB}
    assert runtime.count_copies(sizes, 2, None) == {"text": 2, "image": 1}
    assert runtime.count_copies(sizes, 2, 3200 * MIB) == {"text": 2, "image": 1}
    assert runtime.count_copies(sizes, 2, 3199 * MIB) == {"text": 1, "image": 1}
    assert runtime.count_copies(sizes, 1, None) == {"text": 1, "image": 1}


@pytest.mark.parametrize(("overlapping", "threads"), [(False, [2, 1]), (True, [1, 2])])
def test_the_session_that_suits_is_opened_first_and_the_other_once_when_it_is_wanted(
    tmp_path, monkeypatch, overlapping, threads
):
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), graph := tmp_path / "graph.onnx")
    opened, session = [], runtime.new_session

    def counted(graph, threads):
        opened.append(threads)
        return session(graph, threads)

    def run_some():
        for number in range(100):
            assert engine.run("g", {"x": np.full(100_000, number, np.float32)})["y"][0] == -number
        return opened

    monkeypatch.setattr(runtime, "new_session", counted)
    monkeypatch.setattr(runtime, "CALL_OVERLAP", runtime.CallOverlap())
    another_models_call = runtime.CALL_OVERLAP.call
    with another_models_call() if overlapping else nullcontext():
        engine = runtime.OnnxEngine({"g": graph}, threads=2)
        assert (run_some(), engine.memory_bytes) == (threads[:1], 2 * graph.stat().st_size)
    with nullcontext() if overlapping else another_models_call():
        eventually(lambda: len(run_some()) == 2)
        assert run_some() == threads
