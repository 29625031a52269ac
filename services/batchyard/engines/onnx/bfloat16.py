"""Runs exported graphs in bfloat16 with OpenVINO, since ONNX Runtime has no CPU kernels for that type.

The graph stays in float32, and OpenVINO chooses the operations that it runs in bfloat16. The threads are
shared out as they are for ONNX Runtime.
"""

import shutil
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import openvino
from numpy.typing import NDArray

from batchyard.engines.interface import Tensors
from batchyard.engines.onnx.runtime import OnnxEngine
from batchyard.sources.local_files import folder_size

CACHED_KERNELS = 64
"""The number of kernels of each kind that a stream keeps for the shapes that it has seen.

With OpenVINO's default of 5,000, a stream grows by half a gigabyte over its first thousand shapes of text.
"""


def convert(graph: Path, names: Collection[str]) -> None:
    """Replace an ONNX graph by OpenVINO's own format. Its folder is rewritten, and must hold nothing else.

    OpenVINO maps the weights of that format from the disk, so that all sessions and processes share them.
    `names` holds the names of the inputs and the outputs, which lose any alias that the graph gave them.
    """
    model = _core().read_model(graph)
    for port in (*model.inputs, *model.outputs):
        port.get_tensor().set_names(port.get_names() & set(names))
    shutil.rmtree(graph.parent)
    graph.parent.mkdir()
    openvino.save_model(model, _converted(graph), compress_to_fp16=False)


class OpenVinoEngine(OnnxEngine):
    """Runs graphs that `convert` has rewritten. Each session adds a bfloat16 copy to the mapped weights."""

    name = "openvino"
    copy_share = 0.5

    def __init__(self, graphs: Mapping[str, Path], threads: int, max_memory: int | None = None) -> None:
        super().__init__(graphs, threads, max_memory, partial(_Session, cores=threads))
        self.memory_bytes += sum(folder_size(graph.parent) for graph in graphs.values())


class _Port(NamedTuple):
    name: str


class _Session:
    """Gives a compiled model the methods of ONNX Runtime's session. Any number of threads may call `run`.

    A call runs on a stream, which is a group of `threads` threads, and waits if every stream is busy. A call
    that fails leaves its stream with that call's shapes, which later calls would fail on too. So the model is
    compiled again for the next call.
    """

    def __init__(self, graph: Path, threads: int, *, cores: int) -> None:
        options = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": cores,
            "NUM_STREAMS": cores // threads,
            "ENABLE_HYPER_THREADING": True,  # `cores` counts hyperthreads.
            "ENABLE_CPU_PINNING": False,  # Every model and replica would be pinned to the same cores.
            "CPU_RUNTIME_CACHE_CAPACITY": CACHED_KERNELS,
        }
        model = _core().read_model(_converted(graph))
        # The names are read first, because compiling adds those of the operations that it removes.
        self._inputs = [_Port(each.get_any_name()) for each in model.inputs]
        self._outputs = [_Port(each.get_any_name()) for each in model.outputs]
        self._compile = partial(_core().compile_model, model, "CPU", options)
        self._lock = threading.Lock()
        self._model: openvino.CompiledModel | None = self._compile()
        self._idle_requests: list[openvino.InferRequest] = []
        """Requests are reused, because creating one waits for a stream that may be busy with a call."""

    def get_inputs(self) -> list[_Port]:
        return self._inputs

    def get_outputs(self) -> list[_Port]:
        return self._outputs

    def run(self, outputs: Sequence[str], inputs: Tensors) -> list[NDArray[Any]]:
        idle = self._idle_requests
        try:
            with self._lock:
                if self._model is None:
                    self._model = self._compile()
                idle = self._idle_requests
                request = idle.pop() if idle else self._model.create_infer_request()
            # `infer` would tie each calling thread to one stream, even while another stream is idle.
            request.start_async(inputs)
            request.wait()
        except RuntimeError as error:
            with self._lock:
                if idle is self._idle_requests:  # Otherwise another failure has replaced the model already.
                    self._model, self._idle_requests = None, []
            if "Failed to allocate" in str(error):
                raise MemoryError("OpenVINO ran out of memory") from error
            raise
        results = [request.get_tensor(name).data.copy() for name in outputs]
        idle.append(request)
        return results


def _converted(graph: Path) -> Path:
    return graph.with_suffix(".xml")


@cache
def _core() -> openvino.Core:
    return openvino.Core()
