"""`image-feature-extraction`: turns an image into a vector, with DINOv2, ViT, ResNet, timm or the like."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Request
from batchyard.tasks.base import vectors
from batchyard.tasks.base.parameters import check_names
from batchyard.tasks.descriptor import IMAGE, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_image import read_image
from batchyard.tasks.vision.features import VisionProcessor
from batchyard.tasks.vision.model import VisionModel

TASK = Task(
    name="image-feature-extraction",
    implementations=(
        Implementation(
            "vision.embedding:ImageEmbeddingProcessor",
            "vision.embedding:ImageEmbeddingModel",
            families=("image",),
            embeds=("image",),
        ),
        Implementation(
            "vision.clip:ClipImageProcessor",
            "vision.clip:ClipModel",
            model_types=("clip", "siglip"),
            embeds=("image",),
        ),
    ),
    inputs=(IMAGE,),
    sample=SampleRequest(file="photo.jpg"),
)


class ImageEmbeddingProcessor(VisionProcessor):
    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, vectors.PARAMETERS)
        vectors.check(request.parameters)
        return self.pixels(read_image(request.inputs))

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        return vectors.finish(outputs["embedding"], request.parameters, normalize=False).tolist()


class ImageEmbeddingModel(VisionModel):
    networks = "batchyard.tasks.networks.image_encoder"
    unused_weights = ("classifier.", "fc.", "head.")
