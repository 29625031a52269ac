"""Resizes a photo before its checkpoint's processor does, where that is seen to give the very same pixels.

The processor would copy the full-size picture into an array and back first, which takes as long as resizing.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

MAX_ASPECT = 3
"""Pictures that are narrower, or that would grow, are left to the processor, which may treat them apart."""
_TRIAL_SHAPES = (1.37, 1.02), (1.09, 1.73), (MAX_ASPECT * 1.1, 1.1)


@dataclass(frozen=True)
class EarlyResize:
    width: int
    height: int
    keeps_aspect: bool
    """If so, the two are equal, and are what the shorter side becomes."""
    resample: int

    def __call__(self, picture: Image.Image) -> Image.Image:
        short, long = sorted(picture.size)
        if short <= max(self.width, self.height) or long > MAX_ASPECT * short:
            return picture
        size = self.width, self.height
        if self.keeps_aspect:
            longer = int(self.width * long / short)
            size = (self.width, longer) if picture.width == short else (longer, self.height)
        return picture.resize(size, self.resample)


def early_resize_for(processor: Any) -> Callable[[Image.Image], Image.Image]:
    """What may be done to a picture before the processor gets it. With most kinds that is to resize it."""
    with suppress(Exception):  # a processor may have any settings, or none
        if (guess := _guess(processor)) and _changes_nothing(guess, processor):
            return guess
    return lambda picture: picture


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
