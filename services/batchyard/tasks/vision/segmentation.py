"""`image-segmentation`: gives a mask for each class of thing in an image, or for each object."""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from batchyard.authoring import Context, Item, Request
from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.base.parameters import check_names, read_choice, read_fraction
from batchyard.tasks.base.pipeline import unpack_json
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.descriptor import IMAGE, Implementation, SampleRequest, Task
from batchyard.tasks.vision.pixel_maps import MAX_MAP_PIXELS, PixelMapModel, PixelMapProcessor

TASK = Task(
    name="image-segmentation",
    architecture="For(Semantic|Instance|Universal)?Segmentation",
    implementations=(
        Implementation(
            "vision.segmentation:SegmentationProcessor",
            "vision.segmentation:SegmentationModel",
            families=("image",),
            model_types=("detr", "rf_detr"),
        ),
    ),
    inputs=(IMAGE,),
    sample=SampleRequest(file="photo.jpg"),
    comparison="segments",
)

MAX_SCORES = 200_000_000
"""The limit on pixels times classes or candidate objects. The library holds a float32 score for each."""
MAX_MASK_PIXELS = 1_000_000_000
"""The limit on the pixels of all the masks of one answer, which bounds the time to encode them."""

_THRESHOLDS = ("threshold", "mask_threshold", "overlap_mask_area_threshold")


class SegmentationProcessor(PixelMapProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        config = read_config(context.path / "config.json")
        if config.get("model_type") == "oneformer":
            raise LoadError(
                "OneFormer's image processor downloads its classes from another repository, which is not"
                " part of the source: serve it as a custom model (spec.custom)"
            )
        scores = max(len(config.get("id2label") or ()), config.get("num_queries") or 1)
        self._max_pixels = min(MAX_MAP_PIXELS, MAX_SCORES // scores)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, ("subtask", *_THRESHOLDS))
        read_choice(request.parameters, "subtask", _possible_subtasks(self.image_processor))
        for name in _THRESHOLDS:
            read_fraction(request.parameters, name)
        return self.read_image(request, self._max_pixels)

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        segments = unpack_json(outputs)
        if len(segments) * math.prod(request.state["size"]) > MAX_MASK_PIXELS:
            raise InvalidInput(
                f"the image has {len(segments)} segments, and their masks may have {MAX_MASK_PIXELS:,} pixels"
                " in all: scale it down"
            )
        for number, segment in enumerate(segments):
            mask = Image.fromarray((outputs["segments"] == number).astype(np.uint8) * 255)
            segment["mask"] = self.png(request, mask, Image.Resampling.NEAREST)
        return segments


class SegmentationModel(PixelMapModel):
    task = "image-segmentation"

    def network_class(self, folder: Path) -> Any:
        import transformers

        config = read_config(folder / "config.json")
        architecture, own_classes = str(config.get("architectures")), config.get("auto_map") or {}
        if config.get("model_type") == "detr" or "AutoModelForImageSegmentation" in own_classes:
            return transformers.AutoModelForImageSegmentation
        if "ForInstanceSegmentation" in architecture:
            return transformers.AutoModelForInstanceSegmentation
        if "ForUniversalSegmentation" in architecture:
            return transformers.AutoModelForUniversalSegmentation
        return transformers.AutoModelForSemanticSegmentation

    def pixel_map(self, item: Item, outputs: Any) -> Tensors:
        """Return the segments, and the number of the one that each pixel is in. Masks never overlap."""
        parameters = {name: value for name, value in item.parameters.items() if value is not None}
        default = next(iter(_possible_subtasks(self.pipeline.image_processor)), None)
        segments = self.pipeline.postprocess(outputs, **{"subtask": default} | parameters)
        numbers = np.full(item["image"].shape[:2], -1, np.int16)
        for number, segment in enumerate(segments):
            numbers[np.asarray(segment.pop("mask")) > 0] = number
        return self.pack_answer(segments) | {"segments": numbers}


def _possible_subtasks(image_processor: Any) -> list[str]:
    """Return the subtasks that the pipeline can finish with this processor, the default first."""

    def takes(subtask: str, *names: str) -> bool:
        method: Any = getattr(image_processor, f"post_process_{subtask}_segmentation", None)
        try:
            inspect.signature(method).bind_partial(**dict.fromkeys(names))
        except TypeError:
            return False
        return True

    # EoMT's processor can cut an image into squares, and it joins them again only for semantic segments.
    of_objects = () if getattr(image_processor, "do_split_image", False) else ("panoptic", "instance")
    possible = [each for each in of_objects if takes(each, *_THRESHOLDS)]
    return [*possible, "semantic"] if takes("semantic") else possible
