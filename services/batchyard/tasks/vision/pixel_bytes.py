"""Defines the compact form in which an image crosses from the preprocess stage to the network.

A network takes `pixel_values`, which are normalised float32. Normalising maps each of a channel's 256 levels
to one number, so the same image is also its bytes and a table of those numbers, at a quarter of the size.
The network looks the bytes up in the table. That gives exactly the processor's values, whatever arithmetic
the processor used, and the infer stage needs to know nothing about the processor.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from batchyard.engines.interface import Tensors
from batchyard.errors import ModelError

VALUES = "pixel_values"
"""The name of the normalised image: float32 of shape (channels, height, width)."""
BYTES = "pixel_bytes"
"""The name of the image before it is normalised: uint8 of the same shape."""
TABLE = "pixel_table"
"""The name of the normalised value of each level: float32 of shape (channels, LEVELS)."""
LEVELS = 256


def planes(image: Image.Image) -> NDArray[np.uint8]:
    """Return an 8-bit image's bytes, channels first. Pillow separates them faster than NumPy transposes."""
    data = b"".join(image.tobytes("raw", band) for band in image.getbands())
    return np.frombuffer(data, np.uint8).reshape(-1, image.height, image.width)


def to_values(item: Mapping[str, NDArray[Any]]) -> Tensors:
    """Replace one item's bytes and table, if it has them, with its normalised values."""
    tensors = dict(item)
    if BYTES in tensors:
        channels = zip(tensors.pop(TABLE), tensors.pop(BYTES), strict=True)
        tensors[VALUES] = np.stack([table.take(plane) for table, plane in channels])
    return tensors


def from_values(values: NDArray[np.float32]) -> Tensors:
    """Return bytes and tables that give exactly the normalised values of a whole call."""
    pixels, tables = np.empty(values.shape, np.uint8), np.zeros((*values.shape[:2], LEVELS), np.float32)
    for channel in np.ndindex(values.shape[:2]):
        levels = np.unique(values[channel])
        if len(levels) > LEVELS:
            raise ModelError(f"the network takes 8-bit images, and this one has {len(levels)} levels")
        pixels[channel], tables[channel][: len(levels)] = levels.searchsorted(values[channel]), levels
    return {BYTES: pixels, TABLE: tables}
