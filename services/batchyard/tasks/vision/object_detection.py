"""`object-detection`: finds labelled boxes in an image, with DETR or one of its successors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Item, Request
from batchyard.tasks.base.forward_model import to_torch
from batchyard.tasks.base.labels import Labels, sigmoid, softmax
from batchyard.tasks.base.parameters import check_names, read_fraction
from batchyard.tasks.base.pipeline import PipelineModel, unpack_json
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.known_keys import model_types_for
from batchyard.tasks.descriptor import IMAGE, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_image import read_sized_image
from batchyard.tasks.vision.model import VisionModel
from batchyard.tasks.vision.processor import VisionProcessor, image_processor_class

_IMAGE_PROCESSORS = {
    "detr": "DetrImageProcessor",
    "table-transformer": "DetrImageProcessor",
    "yolos": "YolosImageProcessor",
    "conditional_detr": "ConditionalDetrImageProcessor",
    "deformable_detr": "DeformableDetrImageProcessor",
    "rt_detr": "RTDetrImageProcessor",
    "rt_detr_v2": "RTDetrImageProcessor",
    "d_fine": "RTDetrImageProcessor",
}
"""The model types of the fast path, each with its usual image processor, which chooses among the boxes."""
_MODEL_TYPES = model_types_for("OBJECT_DETECTION")

TASK = Task(
    name="object-detection",
    architecture="ForObjectDetection",
    implementations=(
        Implementation(
            "vision.object_detection:ObjectDetectionProcessor",
            "vision.object_detection:ObjectDetectionModel",
            model_types=_MODEL_TYPES,
        ),
        Implementation(
            "vision.object_detection:LibraryObjectDetectionProcessor",
            "vision.object_detection:LibraryObjectDetectionModel",
            model_types=_MODEL_TYPES,
        ),
    ),
    inputs=(IMAGE,),
    sample=SampleRequest(file="photo.jpg"),
    comparison="boxes",
)

_ONE_LABEL_PER_BOX = ("DetrImageProcessor", "YolosImageProcessor")
"""These processors give each box one label, and their last class means that there is no object.

The others score each label of each box on its own, and keep the best candidates.
"""
_MAX_CANDIDATES = {"ConditionalDetrImageProcessor": 100, "DeformableDetrImageProcessor": 100}
"""How many candidates these processors keep. The others keep as many as they have boxes."""
_DEFAULT_THRESHOLD = 0.5


class ObjectDetectionProcessor(VisionProcessor):
    masked = True

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._labels = Labels(context.path)
        model_type = read_config(context.path / "config.json")["model_type"]
        self._image_processor = image_processor_class(context.path) or _IMAGE_PROCESSORS.get(model_type, "")

    @classmethod
    def objection(cls, path: Path, trusted: bool) -> str | None:
        return super().objection(path, trusted) or _boxes_objection(path)

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, ("threshold",))
        read_fraction(request.parameters, "threshold")
        image, request.state["size"] = read_sized_image(request.inputs)
        return self.pixels(image)

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        threshold = _threshold(request.parameters)
        centres, sizes = np.hsplit(outputs["boxes"], 2)
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) * np.tile(request.state["size"], 2)
        return [
            {
                "label": self._labels[label],
                "score": float(score),
                "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, corners[box]), strict=True)),
            }
            for box, label, score in zip(*self._candidates(outputs["logits"].astype(np.float64)), strict=True)
            if score > threshold
        ]

    def _candidates(self, logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return the candidates as three arrays: their box numbers, their labels and their scores."""
        if self._image_processor in _ONE_LABEL_PER_BOX:
            scores = softmax(logits)[:, :-1]
            return np.arange(len(scores)), scores.argmax(1), scores.max(1)
        best = np.argsort(-logits, axis=None, kind="stable")[
            : _MAX_CANDIDATES.get(self._image_processor, len(logits))
        ]
        boxes, labels = np.unravel_index(best, logits.shape)
        return boxes, labels, sigmoid(logits[boxes, labels])


class ObjectDetectionModel(VisionModel):
    networks = "batchyard.tasks.networks.object_detector"


class LibraryObjectDetectionProcessor(ObjectDetectionProcessor):
    on_library_path = True

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        tensors = super().preprocess(request)
        width, height = request.state["size"]
        return {**tensors, "target_size": np.array([height, width])}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        return [{key: each[key] for key in ("label", "score", "box")} for each in unpack_json(outputs)]


class LibraryObjectDetectionModel(PipelineModel):
    """Leaves the choice of boxes to the checkpoint's image processor."""

    task = "object-detection"
    auto_class = "AutoModelForObjectDetection"
    parts = ("image_processor",)

    def answer(self, item: Item) -> Any:
        inputs = to_torch({name: each[None] for name, each in item.items()}, self)
        outputs = self.pipeline.forward(inputs)
        scores = outputs["logits" if "logits" in outputs else "last_hidden_state"]  # PP-OCR gives a heat map.
        self.checked([{"scores": scores.float().numpy()}])  # A NaN would pass for no object.
        return self.pipeline.postprocess(outputs, threshold=_threshold(item.parameters))


def _threshold(parameters: Mapping[str, Any]) -> float:
    requested = parameters.get("threshold")
    return _DEFAULT_THRESHOLD if requested is None else float(requested)


def _boxes_objection(path: Path) -> str | None:
    model_type = read_config(path / "config.json")["model_type"]
    if model_type not in _IMAGE_PROCESSORS:
        return f"the fast path does not know the model type {model_type}"
    if (name := image_processor_class(path)) not in (None, *_IMAGE_PROCESSORS.values()):
        return f"the fast path does not know how {name} chooses among the boxes"
    return None
