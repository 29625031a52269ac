"""What the tasks share whose answer has a value for each pixel: segmentation and depth estimation."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from PIL import Image

from batchyard.authoring import Item, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput
from batchyard.tasks.base.pipeline import pack_image, unpack_image
from batchyard.tasks.base.pipeline_steps import Finished, SteppedPipelineModel
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.config import as_load_error
from batchyard.tasks.checkpoints.parts import load_part
from batchyard.tasks.media.decode_image import WORKING_PIXELS, read_sized_image

MAX_MAP_PIXELS = 1920 * 1080
"""A larger image is shrunk to this before the pipeline sees it, which bounds the infer process's memory."""
MAX_SIDE_RATIO = 8
"""Some processors scale the shorter side to a fixed length, so a network's input grows with this ratio."""


def refuse_narrow(size: tuple[int, int]) -> None:
    if max(size) > MAX_SIDE_RATIO * min(size):
        raise InvalidInput(f"the image is too narrow: one side may be {MAX_SIDE_RATIO} times the other")


class PixelMapProcessor(BuiltinProcessor):
    """Sends the decoded image to the model, and scales the images of the answer to the size that was sent."""

    parts = ("image_processor",)

    def warm(self) -> None:
        _ = self.image_processor

    @cached_property
    def image_processor(self) -> Any:
        return load_part("image_processor", self.context.path, self.trusted)

    def read_image(self, request: Request, max_pixels: int = MAX_MAP_PIXELS, min_side: int = 1) -> Tensors:
        """Return the request's image as a tensor, with at most that many pixels. Raises InvalidInput."""
        image, size = read_sized_image(request.inputs)
        if math.prod(size) > WORKING_PIXELS:
            raise InvalidInput(f"this task takes images of up to {WORKING_PIXELS:,} pixels: scale it down")
        refuse_narrow(size)
        if min(size) < min_side:
            raise InvalidInput(f"the image is too small: each side needs at least {min_side} pixels")
        request.state["size"] = size
        if (scale := math.sqrt(max_pixels / math.prod(size))) < 1:
            image = image.resize((int(size[0] * scale), int(size[1] * scale)), Image.Resampling.BICUBIC)
        return pack_image(image)

    def png(self, request: Request, image: Image.Image, resample: Image.Resampling) -> str:
        """Return an image of the answer as a PNG in base64, at the size of the request's image."""
        file = io.BytesIO()
        image.resize(tuple(request.state["size"]), resample).save(file, "PNG", compress_level=3)
        return base64.b64encode(file.getvalue()).decode()


class PixelMapModel(SteppedPipelineModel):
    """Runs one image at each step. The library's resizing of the outputs costs as much as the network."""

    parts = ("image_processor",)
    # DPT's first fusion layer has no residual input, so this block never runs.
    optional_weights = ("neck.fusion_stage.layers.0.residual_layer1.",)

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        """Load the model and try it once. The library also builds pipelines that cannot answer."""
        super().__init__(engine_config, fixed_size)
        with as_load_error("pipeline"):
            self.run([Item(pack_image(Image.radial_gradient("L").convert("RGB").resize((256, 192))))])

    def pixel_map(self, item: Item, outputs: Any) -> Tensors:
        """Turn the outputs of the pipeline's `forward` into the item's tensors."""
        raise NotImplementedError

    def calls(self, batch: Sequence[Item]) -> Iterator[Finished]:
        for index, item in enumerate(batch):
            if not item.ended:
                yield {index: self.pixel_map(item, self._forward_image(unpack_image(item)))}

    def _forward_image(self, image: Image.Image) -> Any:
        import torch

        outputs = self.pipeline.forward(self.pipeline.preprocess(image))
        for name, value in list(outputs.items()):
            if torch.is_tensor(value) and value.is_floating_point():
                outputs[name] = self.finite(value)
        return outputs
