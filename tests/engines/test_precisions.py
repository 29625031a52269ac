from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from batchyard.engines import precisions
from batchyard.system import hardware
from tests.engines.toy import Checkpoint

TRANSFORMER = {"patches": (8, 3, 2, 2), "query": (16, 16)}
RESNET = {"block": (16, 16, 3, 3), "classifier": (10, 16)}
BOTH = {"bfloat16", "int8"}


@pytest.mark.parametrize(
    ("device", "precision", "instructions", "shapes", "is_exportable", "expected"),
    [
        ("cpu", "auto", BOTH, TRANSFORMER, True, ("bfloat16", "int8")),
        ("cpu", "auto", {"int8"}, TRANSFORMER, True, ("int8",)),
        ("cpu", "auto", set(), TRANSFORMER, True, ()),
        ("cpu", "float32", BOTH, RESNET, True, ("bfloat16",)),
        ("cpu", "auto", {"int8"}, RESNET, True, ()),
        ("cpu", "auto", BOTH, TRANSFORMER, False, ()),
        ("cpu", "bfloat16", BOTH, TRANSFORMER, True, ()),
        ("cpu", "bfloat16", {"int8"}, TRANSFORMER, True, ("float32", "int8")),
        ("cpu", "bfloat16", set(), TRANSFORMER, True, ("float32",)),
        ("cpu", "float16", BOTH, RESNET, True, ("float32", "bfloat16")),
        ("cpu", "int8", BOTH, TRANSFORMER, True, ()),
        ("cuda", "auto", BOTH, TRANSFORMER, True, ()),
    ],
)
def test_the_faster_precisions_follow_the_hardware_and_the_network(
    tmp_path, monkeypatch, device, precision, instructions, shapes, is_exportable, expected
):
    monkeypatch.setattr(hardware, "has_x86_bfloat16", lambda: "bfloat16" in instructions)
    monkeypatch.setattr(precisions, "is_bfloat16_fast", lambda: "bfloat16" in instructions)
    monkeypatch.setattr(hardware, "has_int8_dot_product", lambda: "int8" in instructions)
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = replace(Checkpoint(tmp_path, "faster").config(precision=precision), device=device)
    assert precisions.faster_precisions(config, tmp_path, is_exportable) == expected
