"""Quantizes a graph's matrix products to int8. Convolutions stay in float32, which is faster for them.

Each token gets its own scale. ONNX Runtime's quantizer uses one scale for a whole call, and an answer would
then depend on the other callers' texts.
"""

import shutil
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from batchyard.engines.interface import Tensors

WEIGHT_LEVELS = 63
"""The number of weight levels on each side of zero. With 127, sums overflow on x86 without VNNI."""
_CONSTANTS: Tensors = {
    "int8/step": np.array(1 / 127, np.float32),
    "int8/zero": np.array(128, np.uint8),
    "int8/least": np.array(1e-20, np.float32),
    "int8/last_axis": np.array([-1]),
}


def quantize(file: Path) -> None:
    """Quantize a graph in place. Its folder is rewritten, and must hold nothing else."""
    model = onnx.load(file)
    graph = model.graph
    matrices = {
        each.name: each
        for each in graph.initializer
        if len(each.dims) == 2 and each.data_type == TensorProto.FLOAT
    }
    nodes, tensors, rounded = list[NodeProto](), dict(_CONSTANTS), set[str]()
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in matrices:
            nodes.append(node)
            continue
        values, weights = node.input
        if values not in rounded:
            nodes += _rounding(values)
            rounded.add(values)
        tensors |= _rounded_weights(weights, numpy_helper.to_array(matrices[weights]))
        nodes += _product(values, weights, node.output[0])
    replaced = {name for name in matrices if f"{name}/int8" in tensors}
    replaced -= {name for node in nodes for name in node.input}
    initializers = [each for each in graph.initializer if each.name not in replaced]
    initializers += [numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    shutil.rmtree(file.parent)
    file.parent.mkdir()
    data = file.with_suffix(".int8-weights")
    onnx.save(model, file, save_as_external_data=True, location=data.name)
    if data.exists():  # onnx makes this file readable by its owner alone.
        shutil.copymode(file, data)


def _rounded_weights(name: str, matrix: NDArray[np.float32]) -> Tensors:
    steps = np.maximum(np.abs(matrix).max(0), _CONSTANTS["int8/least"]) / WEIGHT_LEVELS
    return {f"{name}/int8": np.rint(matrix / steps).astype(np.int8), f"{name}/steps": steps}


def _rounding(name: str) -> list[NodeProto]:
    return [
        helper.make_node("Abs", [name], [f"{name}/abs"]),
        helper.make_node("ReduceMax", [f"{name}/abs", "int8/last_axis"], [f"{name}/max"]),
        helper.make_node("Add", [f"{name}/max", "int8/least"], [f"{name}/scale"]),
        helper.make_node("Div", [name, f"{name}/scale"], [f"{name}/unit"]),
        helper.make_node("QuantizeLinear", [f"{name}/unit", "int8/step", "int8/zero"], [f"{name}/uint8"]),
    ]


def _product(values: str, weights: str, result: str) -> list[NodeProto]:
    factors = [f"{values}/uint8", f"{weights}/int8", "int8/step", f"{weights}/steps", "int8/zero"]
    return [
        helper.make_node("MatMulIntegerToFloat", factors, [f"{result}/unscaled"], domain="com.microsoft"),
        helper.make_node("Mul", [f"{result}/unscaled", f"{values}/scale"], [result]),
    ]
