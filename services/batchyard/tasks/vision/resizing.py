"""Resizes a photo with Pillow in place of the checkpoint's processor, if a trial gives the same pixels.

The processor would first copy the full-size image into an array and back, which takes as long as resizing.
`direct_resize_for` replaces all of the processor's resizing and cropping. Where that gives other pixels,
`early_resize_for` may still shrink the photo before the processor sees it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_ASPECT = 3
"""Narrower images are left to the processor, which may treat them specially."""
_TRIAL_SHAPES = (1.37, 1.02), (1.09, 1.73), (MAX_ASPECT * 1.1, 1.11), (0.43, 0.71), (0.83, 0.59)
"""The widths and heights of the trial images, as multiples of the size that the processor resizes to."""
_USUAL_SIDE, _LARGEST_SIDE = 224, 1536
"""A larger side is not tried. It may not be a side at all, as some processors state an area there."""


class Trial(NamedTuple):
    """An image of noise, and the `pixel_values` that the processor gives for it."""

    image: Image.Image
    values: NDArray[Any]


@dataclass(frozen=True)
class Resizing:
    """Resizes an image, and then crops its centre, by the rules that most processors follow."""

    width: int
    height: int
    keeps_aspect: bool
    """If this is true, `width` and `height` are equal, and are the new length of the shorter side."""
    resample: int
    longest: int | None = None
    """A limit on the longer side, which overrides the length of the shorter one."""
    crop: tuple[int, int] | None = None

    def __call__(self, image: Image.Image) -> Image.Image:
        image = image.resize(self._size(*image.size), self.resample)
        if self.crop is None:
            return image
        left, top = ((side - kept) // 2 for side, kept in zip(image.size, self.crop, strict=True))
        return image.crop((left, top, left + self.crop[0], top + self.crop[1]))

    def shrink(self, image: Image.Image) -> Image.Image:
        """Resize the image, unless it is narrow or would grow."""
        return image if is_narrow(image) or min(image.size) <= max(self.width, self.height) else self(image)

    def _size(self, width: int, height: int) -> tuple[int, int]:
        if not self.keeps_aspect:
            return self.width, self.height
        if self.longest:
            from transformers.image_transforms import get_size_with_aspect_ratio

            height, width = get_size_with_aspect_ratio((height, width), self.width, self.longest)
            return width, height
        short, long = sorted((width, height))
        longer = int(self.width * long / short)
        return (self.width, longer) if width == short else (longer, self.height)


def is_narrow(image: Image.Image) -> bool:
    return max(image.size) > MAX_ASPECT * min(image.size)


def run_trials(processor: Any) -> list[Trial]:
    """Run the processor on wide, tall, large and small images. Return nothing if it fails on one."""
    random, trials = np.random.default_rng(0), []
    side = max((max(each.width, each.height) for each in _guesses(processor)), default=_USUAL_SIDE)
    with suppress(Exception):
        for across, down in _TRIAL_SHAPES:
            shape = int(side * down) + 1, int(side * across) + 1, 3
            noise = Image.fromarray(random.integers(256, size=shape, dtype=np.uint8))
            trials.append(Trial(noise, processor(images=noise)["pixel_values"][0]))
        return trials
    return []


def passes(trials: Sequence[Trial], values_of: Callable[[Image.Image], NDArray[Any]]) -> bool:
    """Return whether a function gives exactly the processor's values in every trial, without raising."""
    with suppress(Exception):
        return bool(trials) and all(np.array_equal(values_of(image), values) for image, values in trials)
    return False


def direct_resize_for(
    processor: Any, trials: Sequence[Trial], normalise: Callable[[Image.Image], NDArray[Any]]
) -> Resizing | None:
    """Return a resizing that leaves only `normalise` to do, or None. It is not for narrow images."""
    sizes = {(values.shape[-1], values.shape[-2]) for _, values in trials}
    crop = sizes.pop() if len(sizes) == 1 else None

    def is_exact(guess: Resizing) -> bool:
        return passes(trials, lambda image: normalise(guess(image)))

    return next(filter(is_exact, (replace(guess, crop=crop) for guess in _guesses(processor))), None)


def early_resize_for(processor: Any, trials: Sequence[Trial]) -> Resizing | None:
    """Return a resizing whose `shrink` can be applied before the processor, or None."""

    def is_exact(guess: Resizing) -> bool:
        return passes(trials, lambda image: processor(images=guess.shrink(image))["pixel_values"][0])

    # With a limit on the longer side, the processor may round an image that is already resized once more.
    return next(filter(is_exact, (guess for guess in _guesses(processor) if not guess.longest)), None)


def _guesses(processor: Any) -> list[Resizing]:
    """Return the ways of resizing that the processor's settings could mean."""
    with suppress(Exception):  # A processor may have any settings, or none.
        size, resample = processor.size, int(processor.resample)
        if max(size.height or 0, size.width or 0, size.shortest_edge or 0) > _LARGEST_SIDE:
            return []
        if size.height and size.width:
            return [Resizing(size.width, size.height, False, resample)]
        edge = size.shortest_edge
        side = int(edge / (getattr(processor, "crop_pct", None) or 1))
        return [
            Resizing(side, side, True, resample, size.longest_edge),
            Resizing(edge, edge, False, resample),
        ]
    return []
