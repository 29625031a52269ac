"""Runs an ONNX file with ONNX Runtime, on a CPU."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.engines import libraries
from batchyard.engines.interface import Tensors
from batchyard.errors import LoadError
from batchyard.tasks.files.graph import Graph, GraphTensor

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}
_UNSUPPORTED = ("bfloat16", "float8", "float4", "int4", "uint4", "int2", "uint2", "complex")


class OnnxGraph(Graph):
    engine = "onnx"

    def __init__(self, file: Path, name: str, threads: int) -> None:
        libraries.read_onnxruntime()
        from batchyard.engines.onnx.runtime import new_session

        file, self.memory_bytes, unranked = locate(file, name)
        self._session = new_session(file, threads, spin=True)
        self.inputs = [_port(name, each, each.name not in unranked) for each in self._session.get_inputs()]
        self.outputs = [
            GraphTensor(each.name, "float32", (-1, -1))
            if _is_zip_map(each)
            else _port(name, each, bool(each.shape))
            for each in self._session.get_outputs()
        ]

    def run(self, inputs: Tensors) -> Tensors:
        results = self._session.run(None, inputs)
        return {port.name: _as_array(each) for port, each in zip(self.outputs, results, strict=True)}


def locate(file: Path, name: str) -> tuple[Path, int, set[str]]:
    """Check that a graph and its external data are whole. Raises LoadError.

    Return the path to open, the bytes of all its files, and the inputs that may have any number of
    dimensions. A source that names one local file is a link to it, and its data lies beside the original.
    """
    import onnx
    from google.protobuf.message import DecodeError

    model = onnx.ModelProto()
    try:
        model.ParseFromString(file.read_bytes())
    except DecodeError:
        model.Clear()
    if not (model.HasField("graph") and model.opset_import):
        raise LoadError(f"{name} is cut short or damaged: it is not a whole ONNX model")
    ends: dict[str, int] = {}
    for tensor in _tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = {each.key: each.value for each in tensor.external_data}
            end = int(entry.get("offset", 0)) + int(entry.get("length", 0))
            ends[entry["location"]] = max(end, ends.get(entry["location"], 0))
    if not all((file.parent / location).exists() for location in ends):
        file = file.resolve()
    size = file.stat().st_size + sum(_data_size(file, name, *each) for each in ends.items())
    return (
        file,
        size,
        {each.name for each in model.graph.input if not each.type.tensor_type.HasField("shape")},
    )


def _data_size(file: Path, name: str, location: str, end: int) -> int:
    if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
        raise LoadError(f"{name} keeps weights in {location!r}, which is outside its folder")
    if not (data := file.parent / location).is_file():
        raise LoadError(f"{name} keeps weights in {location}: make the source a folder that holds both")
    if (size := data.stat().st_size) < end:
        raise LoadError(f"{location} is cut short: it has {size} bytes, and {name} needs {end}")
    return size


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)


def _port(name: str, value: Any, has_rank: bool) -> GraphTensor:
    element = value.type.removeprefix("tensor(").removesuffix(")")
    if "(" in element or element.startswith(_UNSUPPORTED):
        raise LoadError(
            f"{name} has {value.name!r} as {value.type}, which cannot be sent: write a custom model"
        )
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in value.shape)
    return GraphTensor(value.name, _DTYPES.get(element, element), shape if has_rank else None)


def _is_zip_map(value: Any) -> bool:
    """Return whether an output is a mapping from class to score for each row, as skl2onnx's are."""
    return value.type in ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")


def _as_array(result: Any) -> NDArray[Any]:
    if isinstance(result, np.ndarray):
        return result
    return np.array([[row[label] for label in sorted(row)] for row in result], np.float32)
