"""Chooses the library that runs an export, and imports it only then."""

import importlib.util
from typing import TYPE_CHECKING

from batchyard.engines import libraries
from batchyard.system import hardware

if TYPE_CHECKING:
    from batchyard.engines.onnx.runtime import OnnxEngine


def is_bfloat16_fast() -> bool:
    """Return whether the CPU has the instructions that OpenVINO needs for bfloat16, and it is installed."""
    return hardware.has_x86_bfloat16() and importlib.util.find_spec("openvino") is not None


def engine_class(precision: str) -> "type[OnnxEngine]":
    libraries.read_onnxruntime()
    if precision == "bfloat16":
        from batchyard.engines.onnx.bfloat16 import OpenVinoEngine

        return OpenVinoEngine
    from batchyard.engines.onnx.runtime import OnnxEngine

    return OnnxEngine
