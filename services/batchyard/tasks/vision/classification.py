"""`image-classification`: gives an image's likeliest labels, of those that the checkpoint was trained on."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Request
from batchyard.tasks.base import labels
from batchyard.tasks.base.parameters import check_names
from batchyard.tasks.descriptor import IMAGE, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_image import read_image
from batchyard.tasks.vision.model import LibraryVisionModel, VisionModel
from batchyard.tasks.vision.processor import VisionProcessor

TASK = Task(
    name="image-classification",
    architecture="ForImageClassification",
    implementations=(
        Implementation(
            "vision.classification:ImageClassificationProcessor",
            "vision.classification:ImageClassificationModel",
            families=("image",),
            model_types=("clip", "siglip", "siglip2", "metaclip_2"),
        ),
        Implementation(
            "vision.classification:LibraryImageClassificationProcessor",
            "vision.classification:LibraryImageClassificationModel",
            families=("image",),
        ),
    ),
    inputs=(IMAGE,),
    sample=SampleRequest(file="photo.jpg"),
    comparison="labels",
)


class ImageClassificationProcessor(VisionProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._labels = labels.Labels(context.path)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, labels.PARAMETERS)
        labels.check(request.parameters)
        return self.pixels(read_image(request.inputs))

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        return self._labels.rank(outputs["logits"], request.parameters, default_top_k=5)


class ImageClassificationModel(VisionModel):
    networks = "batchyard.tasks.networks.image_classifier"
    unused_weights = ("text_model.", "text_projection.")


class LibraryImageClassificationProcessor(ImageClassificationProcessor):
    on_library_path = True


class LibraryImageClassificationModel(LibraryVisionModel):
    auto_class = "AutoModelForImageClassification"
