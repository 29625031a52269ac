"""Made-up inputs, on which a network is traced, checked and timed."""

from pathlib import Path

import numpy as np
from PIL import Image

from batchyard.engines.interface import Tensors
from batchyard.tasks.base.batching import collate
from batchyard.tasks.vision.features import load_extractor

# The first sample is padded, so that a trace includes the masking. The last one is longer than any short
# attention window.
_TEXT_LENGTHS = ((12, 7), (3,), (40,), (30, 28, 21), (300,))
_IMAGE_SIZES = ((2, 300, 400), (1, 500, 260), (3, 256, 256))


def text_samples(vocabulary: int, limit: int, *, fixed: bool = False) -> list[Tensors]:
    random = np.random.default_rng(0)

    def text(length: int) -> Tensors:
        return {"input_ids": random.integers(vocabulary, size=limit if fixed else min(length, limit))}

    return [collate([text(length) for length in lengths]) for lengths in _TEXT_LENGTHS]


def image_samples(folder: Path, trusted: bool, *, masked: bool = False) -> list[Tensors]:
    """Pass noise through the checkpoint's processor, which alone knows the tensors' form and sizes."""
    random, pixels = np.random.default_rng(0), load_extractor(folder, trusted, masked=masked)

    def image(width: int, height: int) -> Tensors:
        noise = Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8))
        return pixels(noise.resize((width, height)))

    return [collate([image(width, height) for _ in range(count)]) for count, width, height in _IMAGE_SIZES]
