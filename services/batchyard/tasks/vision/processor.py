"""The base class of the processors that take an image."""

from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from batchyard.engines.interface import Tensors
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import timm_config
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.known_keys import known
from batchyard.tasks.checkpoints.objections import own_code_objection
from batchyard.tasks.checkpoints.parts import PREPROCESSOR_FILES, Part
from batchyard.tasks.checkpoints.shared_parts import shared_part
from batchyard.tasks.vision.features import Extractor, load_extractor
from batchyard.tasks.vision.pixel_bytes import to_values

_MORE_THAN_PIXELS = ("imagegpt", "perceiver", "siglip2")
"""The networks of these model types do not take plain `pixel_values`, whichever processor is named."""


class VisionProcessor(BuiltinProcessor):
    """Turns an image into tensors with `pixels`, which processors of the same settings share."""

    parts: ClassVar[tuple[Part, ...]] = ("image_processor",)
    masked = False
    """Whether the network takes a `pixel_mask`."""
    on_library_path: ClassVar[bool] = False

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        return (
            super().objection(path, trusted) or own_code_objection(path, trusted) or _pixels_objection(path)
        )

    def warm(self) -> None:
        _ = self.pixels

    @cached_property
    def pixels(self) -> Extractor:
        folder = self.context.path
        options = {"masked": self.masked, "on_library_path": self.on_library_path}
        load = partial(load_extractor, folder, self.trusted, **options)
        if self.trusted or timm_config.read(folder):  # These may read other files.
            return load()
        files = [folder / name for name in PREPROCESSOR_FILES if (folder / name).exists()]
        model_type = str(read_config(folder / "config.json").get("model_type"))
        return shared_part(files, ("image_processor", model_type, *options.values()), load)

    def for_older_stages(self, tensors: Tensors) -> Tensors:
        return to_values(tensors)


def _pixels_objection(folder: Path) -> str | None:
    config = read_config(folder / "config.json")
    if (model_type := config.get("model_type")) in _MORE_THAN_PIXELS:
        return f"the fast path does not know the inputs of the model type {model_type}"
    name = None if timm_config.is_timm(config) else image_processor_class(folder)
    if name and name not in known("processors_of_pixels"):
        return f"the fast path does not know the outputs of the image processor {name[:80]}"
    return None


def image_processor_class(folder: Path) -> str | None:
    """Return the name of the image processor that a checkpoint states, without the suffix of its backend."""
    plain, combined = (read_config(folder / name, required=False) for name in PREPROCESSOR_FILES)
    config = combined.get("image_processor") or plain
    if not (name := config.get("image_processor_type") or config.get("feature_extractor_type")):
        return None
    return str(name).replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")
