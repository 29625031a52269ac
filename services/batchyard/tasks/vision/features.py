"""Turns a decoded image into the pixel values that a checkpoint expects."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import timm_config
from batchyard.tasks.checkpoints.remote_code import pretrained_options
from batchyard.tasks.checkpoints.timm_config import TimmTransform
from batchyard.tasks.vision import resizing

_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_NARROW_ASPECT = 10
"""From this ratio of its sides upwards, resizing may leave an image with no rows."""


class PixelExtractor:
    """Applies the checkpoint's own resizing and normalisation."""

    def __init__(self, folder: Path, trusted: bool) -> None:
        self._timm = TimmTransform(config) if (config := timm_config.read(folder)) else None
        if self._timm:
            return
        if not any((folder / name).exists() for name in _CONFIGS):
            raise LoadError(f"the checkpoint has no preprocessor_config.json in {folder}")
        with pretrained_options("image processor", folder, trusted) as options:
            from transformers import AutoImageProcessor

            # By default, transformers would resize differently when torchvision is installed.
            self._processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
        self._early_resize = resizing.early_resize_for(self._processor)

    def __call__(self, image: Image.Image) -> NDArray[np.float32]:
        return self.with_mask(image)["pixel_values"]

    def with_mask(self, image: Image.Image) -> dict[str, NDArray[Any]]:
        """Return `pixel_values`, and also `pixel_mask` if the checkpoint pads its images to one size."""
        if self._timm:
            return {"pixel_values": self._timm(image)}
        try:
            processed = self._processor(images=self._early_resize(image))
        except ValueError as error:
            if max(image.size) < _NARROW_ASPECT * min(image.size):
                raise
            raise InvalidInput("the image is too narrow for this model") from error
        tensors: dict[str, NDArray[Any]] = {
            "pixel_values": np.asarray(processed["pixel_values"][0], np.float32)
        }
        if "pixel_mask" in processed and getattr(self._processor, "pad_size", None):
            tensors["pixel_mask"] = np.asarray(processed["pixel_mask"][0], np.uint8)
        return tensors


class VisionProcessor(BuiltinProcessor):
    """The base class of the processors that take an image."""

    def warm(self) -> None:
        _ = self.pixels

    @cached_property
    def pixels(self) -> PixelExtractor:
        return PixelExtractor(self.context.path, self.trusted)
