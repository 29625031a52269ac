"""`image-feature-extraction`: turns an image into a vector, with DINOv2, ViT, ResNet, timm or the like."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Request
from batchyard.engines.selection import EngineConfig
from batchyard.tasks.base import vectors
from batchyard.tasks.base.parameters import check_names
from batchyard.tasks.descriptor import IMAGE, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_image import read_image
from batchyard.tasks.vision import zero_shot
from batchyard.tasks.vision.model import LibraryVisionModel, VisionModel
from batchyard.tasks.vision.processor import VisionProcessor

TASK = Task(
    name="image-feature-extraction",
    implementations=(
        *zero_shot.clip_implementations("ClipImageProcessor", embeds=("image",)),
        Implementation(
            "vision.embedding:ImageEmbeddingProcessor",
            "vision.embedding:ImageEmbeddingModel",
            families=("image",),
            embeds=("image",),
        ),
        Implementation(
            "vision.embedding:LibraryImageEmbeddingProcessor",
            "vision.embedding:LibraryImageEmbeddingModel",
            families=("image",),
            embeds=("image",),
        ),
    ),
    inputs=(IMAGE,),
    sample=SampleRequest(file="photo.jpg"),
    comparison="vectors",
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


class LibraryImageEmbeddingProcessor(ImageEmbeddingProcessor):
    on_library_path = True


class LibraryImageEmbeddingModel(LibraryVisionModel):
    def load_network(self, engine_config: EngineConfig, precision: str) -> Any:
        from batchyard.tasks.networks.image_encoder import load_encoder

        return load_encoder(engine_config.recipe.path, engine_config.recipe.trusted, precision)

    def forward(self, inputs: dict[str, Any]) -> Mapping[str, Any]:
        from batchyard.tasks.networks.image_encoder import pool

        return {"embedding": pool(self.network(**inputs))}
