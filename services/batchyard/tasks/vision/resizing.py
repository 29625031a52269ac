"""Resizes a photo before the checkpoint's processor sees it, if a trial shows that the pixels are the same.

The processor would first copy the full-size image into an array and back, which takes as long as resizing.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

MAX_ASPECT = 3
"""Narrower images are left to the processor, which may treat them specially. So are those that would grow."""
_TRIAL_SHAPES = (1.37, 1.02), (1.09, 1.73), (MAX_ASPECT * 1.1, 1.1)


@dataclass(frozen=True)
class EarlyResize:
    width: int
    height: int
    keeps_aspect: bool
    """If this is true, `width` and `height` are equal, and are the new length of the shorter side."""
    resample: int

    def __call__(self, image: Image.Image) -> Image.Image:
        short, long = sorted(image.size)
        if short <= max(self.width, self.height) or long > MAX_ASPECT * short:
            return image
        size = self.width, self.height
        if self.keeps_aspect:
            longer = int(self.width * long / short)
            size = (self.width, longer) if image.width == short else (longer, self.height)
        return image.resize(size, self.resample)


def early_resize_for(processor: Any) -> Callable[[Image.Image], Image.Image]:
    """Return a function to apply to an image before the processor: a resize if that is safe, or nothing."""
    with suppress(Exception):  # A processor may have any settings, or none.
        if (guess := _guess(processor)) and _changes_nothing(guess, processor):
            return guess
    return lambda image: image


def _guess(processor: Any) -> EarlyResize | None:
    size, resample = processor.size, int(processor.resample)
    if size.height and size.width:
        return EarlyResize(size.width, size.height, False, resample)
    if size.longest_edge:
        return None
    side = int(size.shortest_edge / (getattr(processor, "crop_pct", None) or 1))
    return EarlyResize(side, side, True, resample)


def _changes_nothing(resizing: EarlyResize, processor: Any) -> bool:
    random, side = np.random.default_rng(0), max(resizing.width, resizing.height)
    for across, down in _TRIAL_SHAPES:
        shape = int(side * down) + 1, int(side * across), 3
        noise = Image.fromarray(random.integers(256, size=shape, dtype=np.uint8))
        plain, short = (processor(images=each)["pixel_values"][0] for each in (noise, resizing(noise)))
        if not np.array_equal(plain, short):
            return False
    return True
