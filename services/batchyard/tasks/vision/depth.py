"""`depth-estimation`: estimates how far away each pixel of an image is."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from batchyard.authoring import Item, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.tasks.base.parameters import check_names, read_flag
from batchyard.tasks.checkpoints.config import missing_package_error, read_config
from batchyard.tasks.descriptor import IMAGE, Implementation, SampleRequest, Task
from batchyard.tasks.vision.pixel_maps import PixelMapModel, PixelMapProcessor

TASK = Task(
    name="depth-estimation",
    architecture="ForDepthEstimation",
    implementations=(
        Implementation("vision.depth:DepthProcessor", "vision.depth:DepthModel", families=("image",)),
    ),
    inputs=(IMAGE,),
    sample=SampleRequest(file="photo.jpg", parameters={"return_predicted_depth": False}),
    comparison="depth",
)

_MIN_SIDE = 32
"""GLPN rounds each side down to a multiple of this."""


class DepthProcessor(PixelMapProcessor):
    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, ("return_predicted_depth",))
        read_flag(request.parameters, "return_predicted_depth")
        return self.read_image(request, min_side=_MIN_SIDE)

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        depth = outputs["depth"]
        levels = ((depth - depth.min()) / (np.ptp(depth) or 1) * 255).astype(np.uint8)
        answer = {"depth": self.png(request, Image.fromarray(levels), Image.Resampling.BILINEAR)}
        if request.parameters.get("return_predicted_depth") is False:
            return answer
        return answer | {"predicted_depth": depth}


class DepthModel(PixelMapModel):
    task = "depth-estimation"
    auto_class = "AutoModelForDepthEstimation"

    def load(self, engine_config: EngineConfig, dtype: Any) -> Any:
        config = read_config(engine_config.recipe.path / "config.json")
        # ZoeDepth's processor loads without torchvision, but uses it to resize the depth.
        if config.get("model_type") == "zoedepth" and not find_spec("torchvision"):
            raise missing_package_error("torchvision")
        return super().load(engine_config, dtype)

    def pixel_map(self, item: Item, outputs: Any) -> Tensors:
        resize = self.pipeline.image_processor.post_process_depth_estimation
        return {"depth": self.finite(resize(outputs, [outputs["target_size"]])[0]["predicted_depth"]).numpy()}
