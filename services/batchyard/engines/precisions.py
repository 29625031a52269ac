"""Judges which other precisions would make a model faster on this machine, for `batchyard bench` to say."""

from pathlib import Path

from batchyard.engines import footprint
from batchyard.engines.onnx.dispatch import is_bfloat16_fast
from batchyard.engines.selection import EngineConfig
from batchyard.system import hardware


def faster_precisions(config: EngineConfig, weights: Path, is_exportable: bool) -> tuple[str, ...]:
    """Return the precisions that should be faster than the model's own, the most exact first.

    `weights` is the folder that holds the checkpoint's weights.
    """
    if config.device != "cpu" or config.dtype == "int8":
        return ()
    if config.dtype == "bfloat16" and hardware.has_x86_bfloat16():
        return ()
    pays = {
        "float32": config.dtype != "float32",
        "bfloat16": is_exportable and is_bfloat16_fast(),
        "int8": is_exportable and hardware.has_int8_dot_product() and not footprint.is_convolutional(weights),
    }
    return tuple(precision for precision in pays if pays[precision])
