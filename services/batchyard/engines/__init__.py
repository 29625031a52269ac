"""Runs the networks of built-in models on torch, ONNX Runtime or OpenVINO.

This package knows nothing about tasks: a `Recipe` names the module that builds the networks. Start reading at
`selection.py`, which chooses a model's engine.

    interface                 `Engine` and `Recipe`.
    pytorch/, onnx/           The engines. OpenVINO is in `onnx`, because it runs the same export.
    comparison                Checks that a faster engine gives eager torch's outputs.
    device_choice             Chooses between the CPU and a GPU.
    device_lock               Gives one call at a time the use of a network.
    footprint, precisions     Estimate a model's size, and which precisions would make it faster.
    libraries                 Imports the large libraries without pausing the other models.

ONNX Runtime and OpenVINO report their use to their makers as soon as they are imported. That is turned off
here, because every process imports this package before it imports either of them, or a custom model's code.
"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# With None here, the import of that package fails, and OpenVINO uses a stub in its place.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
