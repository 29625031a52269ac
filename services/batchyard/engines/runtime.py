"""ONNX Runtime on a CPU.

Calls that overlap get one thread each, because no core then waits for another. A lone call gets every core.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnxruntime

from batchyard.engines.interface import Tensors

CROWDED_SECONDS = 0.5
"""How long after calls have overlapped we expect them to do so again."""
SECOND_COPY_BYTES = 256 * 2**20
"""A session holds its own copy of the weights. Above this size, all calls share one session's threads."""


class OnnxEngine:
    name = "onnx"

    def __init__(self, graphs: Mapping[str, Path], threads: int) -> None:
        self.lanes = threads
        self._networks = {name: _Network(graph, threads) for name, graph in graphs.items()}
        self.memory_bytes = sum(network.memory_bytes for network in self._networks.values())
        self._traffic = Traffic()

    def run(self, network: str, inputs: Tensors) -> Tensors:
        with self._traffic.call() as crowded:
            return self._networks[network].run(inputs, crowded)


class Traffic:
    """Knows whether calls have overlapped lately."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._crowded_until = 0.0

    @contextmanager
    def call(self) -> Iterator[bool]:
        with self._lock:
            self._running += 1
            crowded = self._running > 1 or time.monotonic() < self._crowded_until
        try:
            yield crowded
        finally:
            with self._lock:
                self._running -= 1
                if self._running:
                    self._crowded_until = time.monotonic() + CROWDED_SECONDS


class _Network:
    def __init__(self, graph: Path, threads: int) -> None:
        size = sum(file.stat().st_size for file in graph.parent.iterdir())  # large weights lie beside it
        paired = threads > 1 and size <= SECOND_COPY_BYTES
        self.memory_bytes = size * (2 if paired else 1)
        self._wide = _session(graph, threads, spin=paired)
        self._narrow = _session(graph, 1, spin=False) if paired else self._wide
        self._inputs = [each.name for each in self._wide.get_inputs()]  # the export drops unused ones
        self._outputs = [each.name for each in self._wide.get_outputs()]

    def run(self, inputs: Tensors, crowded: bool) -> Tensors:
        session = self._narrow if crowded else self._wide
        outputs = session.run(self._outputs, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))


def _session(graph: Path, threads: int, spin: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised as well as logged
    options.enable_mem_pattern = False  # it keeps a plan for each shape, and texts have thousands
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    # Threads that spin on after a call take the cores from the other stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
