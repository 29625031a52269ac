from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from batchyard.engines import precisions
from batchyard.system import hardware
from tests.engines.toy import Checkpoint

TRANSFORMER = {"patches": (8, 3, 2, 2), "query": (16, 16)}
RESNET = {"block": (16, 16, 3, 3), "classifier": (10, 16)}


@pytest.mark.parametrize(
    ("device", "precision", "has_bfloat16", "shapes", "is_exportable", "expected"),
    [
        ("cpu", "auto", True, TRANSFORMER, True, ("bfloat16", "int8")),
        ("cpu", "auto", False, TRANSFORMER, True, ("int8",)),
        ("cpu", "float32", True, RESNET, True, ("bfloat16",)),
        ("cpu", "auto", False, RESNET, True, ()),
        ("cpu", "auto", True, TRANSFORMER, False, ()),
        ("cpu", "bfloat16", True, TRANSFORMER, True, ()),
        ("cpu", "bfloat16", False, TRANSFORMER, True, ("float32", "int8")),
        ("cpu", "float16", True, RESNET, True, ("float32", "bfloat16")),
        ("cpu", "int8", True, TRANSFORMER, True, ()),
        ("cuda", "auto", True, TRANSFORMER, True, ()),
    ],
)
def test_the_faster_precisions_follow_the_hardware_and_the_network(
    tmp_path, monkeypatch, device, precision, has_bfloat16, shapes, is_exportable, expected
):
    monkeypatch.setattr(hardware, "has_x86_bfloat16", lambda: has_bfloat16)
    monkeypatch.setattr(precisions, "is_bfloat16_fast", lambda: has_bfloat16)
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = replace(Checkpoint(tmp_path, "faster").config(precision=precision), device=device)
    assert precisions.faster_precisions(config, tmp_path, is_exportable) == expected
