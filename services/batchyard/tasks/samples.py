"""Makes the sample requests on which a new revision of a built-in task is tried."""

import io
import math
import struct
import wave
from functools import cache
from typing import Any

from batchyard.messages import TABULAR, Signature
from batchyard.tasks.descriptor import SampleRequest, Task

_FREE_SIZE = 8
"""The size that a sample gives to a dimension that may vary."""
_MAX_VALUES = 200_000
_VALUES = {"BYTES": "a", "BOOL": True, "FP16": 1.0, "FP32": 1.0, "FP64": 1.0}


def samples_for(task: Task, signature: Signature | None) -> list[SampleRequest]:
    """Return the requests to try, in order. A model file's `signature` gives its sample the right shape."""
    if signature and (inputs := _fitting_input(task, signature)) is not None:
        return [SampleRequest([inputs] if task.name == TABULAR else inputs)]
    return [task.sample, *task.other_samples]


def inputs_of(sample: SampleRequest) -> Any:
    """Return a sample's inputs. If it names a file, they are the bytes of a small one of that kind."""
    if sample.file is None:
        return sample.inputs
    return _recording() if sample.file.endswith(".wav") else _picture()


def _fitting_input(task: Task, signature: Signature) -> Any:
    """Return one input of the declared shapes, or None if that would be large."""
    shapes = [
        [
            size if size >= 0 else 1 if signature.is_whole and at == 0 else _FREE_SIZE
            for at, size in enumerate(each.shape)
        ]
        for each in signature.inputs
    ]
    if not shapes or sum(map(math.prod, shapes)) > _MAX_VALUES:
        return None
    tensors = {}
    for declared, shape in zip(signature.inputs, shapes, strict=True):
        value: Any = _VALUES.get(declared.datatype, 1)
        for size in reversed(shape):
            value = [value] * size
        tensors[declared.name] = value
    has_unnamed_columns = task.name == TABULAR and shapes[0]
    return tensors.popitem()[1] if has_unnamed_columns else tensors


@cache
def _picture() -> bytes:
    from PIL import Image  # A gateway that tests no image model saves its memory.

    Image.radial_gradient("L").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@cache
def _recording() -> bytes:
    """Return half a second of a rising tone."""
    rate = 16_000
    times = [at / rate for at in range(rate // 2)]
    levels = [round(10_000 * math.sin(math.tau * (200 + 300 * time) * time)) for time in times]
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, len(levels), "NONE", ""))
        writer.writeframes(struct.pack(f"{len(levels)}h", *levels))
    return file.getvalue()
