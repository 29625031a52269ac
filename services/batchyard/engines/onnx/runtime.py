"""Runs exported graphs with ONNX Runtime on a CPU.

Calls that overlap get one thread each, because no core then waits for another. A lone call gets every core.
Its threads do not spin while they wait for each other, since another call may begin at any moment.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import onnxruntime

from batchyard.engines.interface import Tensors
from batchyard.sources.local_files import folder_size

SECOND_COPY_BYTES = 256 * 2**20
"""The largest network that gets a second session, which holds its own copy of the weights."""
SECOND_COPY_SHARE = 0.25
"""The largest share of the model cache that both copies together may take."""

OpenSession = Callable[[Path, int], onnxruntime.InferenceSession]
"""Opens a graph, given the number of threads for each call."""


class OnnxEngine:
    name = "onnx"
    is_warming = False
    copy_share = 1.0
    """The memory that one session takes, as a share of the size of the graph's files."""

    def __init__(
        self,
        graphs: Mapping[str, Path],
        threads: int,
        max_memory: int | None = None,
        open_session: OpenSession | None = None,
    ) -> None:
        self.concurrency = threads
        # The whole folder counts, because large weights are stored beside the graph.
        sizes = {name: int(folder_size(graph.parent) * self.copy_share) for name, graph in graphs.items()}
        copies = count_copies(sizes, threads, max_memory)
        self.memory_bytes = sum(sizes[name] * copies[name] for name in graphs)
        self._networks = {
            name: _Network(graph, threads, copies[name] > 1, open_session or new_session)
            for name, graph in graphs.items()
        }

    def run(self, network: str, inputs: Tensors) -> Tensors:
        with CALL_OVERLAP.call() as overlapping:
            return self._networks[network].run(inputs, overlapping)


def count_copies(sizes: Mapping[str, int], threads: int, max_memory: int | None) -> dict[str, int]:
    """Return the number of sessions that each network gets."""
    has_room = max_memory is None or 2 * sum(sizes.values()) <= max_memory * SECOND_COPY_SHARE
    return {
        name: 2 if threads > 1 and has_room and size <= SECOND_COPY_BYTES else 1
        for name, size in sizes.items()
    }


class CallOverlap:
    """Tells each call whether another is running as it begins. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0

    @contextmanager
    def call(self) -> Iterator[bool]:
        with self._lock:
            self._running += 1
            overlapping = self._running > 1
        try:
            yield overlapping
        finally:
            with self._lock:
                self._running -= 1


CALL_OVERLAP = CallOverlap()
"""One tracker serves all models, since they share the cores. Opening a session counts as a call."""


class _Network:
    """Runs one graph. With `two_sessions`, overlapping calls and lone calls each have their own session.

    Only the session that suits the current load is opened at first. The other is opened in the background,
    once the calls that wanted it have taken as long as opening does. So a load does not wait for it, and a
    model that is soon evicted never pays for it.
    """

    def __init__(self, graph: Path, threads: int, two_sessions: bool, open_session: OpenSession) -> None:
        started = time.perf_counter()
        self._graph, self._threads, self._open_session = graph, threads, open_session
        with CALL_OVERLAP.call() as overlapping:
            self._first = self._open(overlapping) if two_sessions else open_session(graph, threads)
        self._sessions = (
            {overlapping: self._first} if two_sessions else dict.fromkeys((False, True), self._first)
        )
        self._inputs = [each.name for each in self._first.get_inputs()]  # The export drops unused inputs.
        self._outputs = [each.name for each in self._first.get_outputs()]
        self._seconds_until_second = time.perf_counter() - started
        self._opening_second = threading.Lock()  # This lock is taken once, and never released.

    def run(self, inputs: Tensors, overlapping: bool) -> Tensors:
        session, started = self._sessions.get(overlapping, self._first), time.perf_counter()
        outputs = session.run(self._outputs, {name: inputs[name] for name in self._inputs})
        if overlapping not in self._sessions:
            self._seconds_until_second -= time.perf_counter() - started
            if self._seconds_until_second <= 0 and self._opening_second.acquire(blocking=False):
                # A daemon thread that is ended inside ONNX Runtime would abort the process.
                threading.Thread(
                    target=self._open_second, args=(overlapping,), name="second session", daemon=False
                ).start()
        return dict(zip(self._outputs, outputs, strict=True))

    def _open(self, overlapping: bool) -> onnxruntime.InferenceSession:
        return self._open_session(self._graph, 1 if overlapping else self._threads)

    def _open_second(self, overlapping: bool) -> None:
        # If the graph has been deleted, the first session keeps serving every call.
        with suppress(Exception), CALL_OVERLAP.call():
            self._sessions[overlapping] = self._open(overlapping)


def new_session(graph: Path, threads: int, *, spin: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors are raised, so they need not be logged too.
    # The pattern keeps a plan for each shape, and texts have thousands of shapes.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    # Threads that keep spinning after a call would take the cores from the other stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
