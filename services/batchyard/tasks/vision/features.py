"""Turns a decoded image into the tensors that a checkpoint's network takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput
from batchyard.tasks.checkpoints import timm_config
from batchyard.tasks.checkpoints.parts import load_part
from batchyard.tasks.vision import resizing
from batchyard.tasks.vision.pixel_bytes import BYTES, LEVELS, TABLE, VALUES, planes, to_values

_NARROW_ASPECT = 10
"""From this ratio of its sides upwards, resizing may leave an image with no rows."""

Extractor = Callable[[Image.Image], Tensors]


class TimmExtractor:
    """Resizes images for a timm checkpoint, whose normalisation always fits in a table."""

    def __init__(self, transform: timm_config.TimmTransform) -> None:
        self._transform = transform

    def __call__(self, image: Image.Image) -> Tensors:
        return {BYTES: planes(self._transform.fit(image)), TABLE: self._transform.table}


class ProcessorExtractor:
    """Resizes images as a transformers processor does, and leaves normalising to the network if it can.

    It gives bytes and a table if, in a trial at load, those equal the processor's own values bit for bit.
    Otherwise it gives the processor's values. The choice is the same for every image.
    """

    def __init__(self, processor: Any, masked: bool) -> None:
        self._processor, pads = processor, bool(getattr(processor, "pad_size", None))
        self._gives_mask = masked and pads
        trials = resizing.run_trials(processor)
        # Padding adds a value that is not in the table, and a checkpoint's own code may do anything at all
        # with an image that no trial resembles.
        is_predictable = not pads and type(processor).__module__.startswith("transformers.")
        self._table = _exact_table(processor, trials) if is_predictable else None
        self._direct_resize = None
        if (table := self._table) is not None:
            self._direct_resize = resizing.direct_resize_for(
                processor, trials, lambda image: _look_up(planes(image), table)
            )
        self._early_resize = None if self._direct_resize else resizing.early_resize_for(processor, trials)

    def __call__(self, image: Image.Image) -> Tensors:
        with _refusing_if_narrow(image):
            return self._extract(self._early_resize.shrink(image) if self._early_resize else image)

    def _extract(self, image: Image.Image) -> Tensors:
        if self._table is None:
            processed = self._processor(images=image)
            tensors: Tensors = {VALUES: np.asarray(processed[VALUES][0], np.float32)}
            if self._gives_mask and "pixel_mask" in processed:
                tensors["pixel_mask"] = np.asarray(processed["pixel_mask"][0], np.uint8)
            return tensors
        if self._direct_resize and not resizing.is_narrow(image):
            return {BYTES: planes(self._direct_resize(image)), TABLE: self._table}
        return {BYTES: _unnormalised(self._processor, image), TABLE: self._table}


class LibraryExtractor:
    """Leaves everything to a transformers processor, and keeps every tensor that it gives."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, image: Image.Image) -> Tensors:
        with _refusing_if_narrow(image):
            processed = self._processor(images=image)
        return {name: np.asarray(row) for name, (row,) in processed.items()}


@contextmanager
def _refusing_if_narrow(image: Image.Image) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if max(image.size) < _NARROW_ASPECT * min(image.size):
            raise
        raise InvalidInput("the image is too narrow for this model") from error


def _exact_table(processor: Any, trials: list[resizing.Trial]) -> NDArray[np.float32] | None:
    """Return the value that the processor gives each level, or None if its values are no such lookup."""
    with suppress(Exception):  # A processor may refuse these options, or give any shape.
        ramp = Image.fromarray(np.arange(LEVELS, dtype=np.uint8).reshape(16, 16)).convert("RGB")
        values = processor(images=ramp, do_resize=False, do_center_crop=False, do_pad=False)[VALUES][0]
        table = np.ascontiguousarray(values, np.float32).reshape(-1, LEVELS)
        if resizing.passes(trials, lambda image: _look_up(_unnormalised(processor, image), table)):
            return table
    return None


def _unnormalised(processor: Any, image: Image.Image) -> NDArray[np.uint8]:
    """Run only the processor's resizing and cropping. Raises TypeError if that does not give bytes."""
    pixels = processor(images=image, do_rescale=False, do_normalize=False, do_pad=False)[VALUES][0]
    return np.asarray(pixels).astype(np.uint8, casting="no", copy=False)


def _look_up(pixels: NDArray[np.uint8], table: NDArray[np.float32]) -> NDArray[np.float32]:
    return to_values({BYTES: pixels, TABLE: table})[VALUES]


def load_extractor(
    folder: Path, trusted: bool, *, masked: bool = False, on_library_path: bool = False
) -> Extractor:
    """Return a function from an image to its tensors.

    With `masked`, they include `pixel_mask` if the checkpoint pads its images to one size.
    A timm checkpoint has the same function on both paths, because timm's own needs torchvision.
    """
    if config := timm_config.read(folder):
        return TimmExtractor(timm_config.TimmTransform(config))
    # By default, transformers would resize differently when torchvision is installed.
    processor = load_part("image_processor", folder, trusted, backend="pil")
    return LibraryExtractor(processor) if on_library_path else ProcessorExtractor(processor, masked)
