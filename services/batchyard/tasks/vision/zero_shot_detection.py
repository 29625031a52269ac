"""`zero-shot-object-detection`: finds boxes in an image for labels that the caller chooses."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from batchyard.authoring import Context, Item, Request
from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput
from batchyard.tasks.base.batching import LENGTHS, Rows, collate, join_rows, split_rows
from batchyard.tasks.base.candidate_labels import read_labels
from batchyard.tasks.base.parameters import check_names, read_count, read_fraction
from batchyard.tasks.base.pipeline_steps import Finished, SteppedPipelineModel
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.parts import load_part
from batchyard.tasks.descriptor import IMAGE_WITH_LABELS, Implementation, SampleRequest, Task
from batchyard.tasks.media.decode_image import read_sized_image
from batchyard.tasks.text.tokenizer import TRUNCATION_PARAMETERS, Tokenizer
from batchyard.tasks.vision import padded_square
from batchyard.tasks.vision.pixel_maps import refuse_narrow
from batchyard.tasks.vision.processor import image_processor_class

TASK = Task(
    name="zero-shot-object-detection",
    architecture="ForObjectDetection",
    implementations=(
        Implementation(
            "vision.zero_shot_detection:ZeroShotDetectionProcessor",
            "vision.zero_shot_detection:ZeroShotDetectionModel",
            model_types=("owlvit", "owlv2", "grounding-dino", "mm-grounding-dino"),
        ),
    ),
    inputs=(IMAGE_WITH_LABELS,),
    sample=SampleRequest(file="photo.jpg", parameters={"candidate_labels": ["cat", "dog"]}),
    comparison="boxes",
)

MAX_BOXES = 10_000
MAX_SIDE = 5000
"""A longer image is shrunk first, to bound the time and the memory that resizing it takes."""

_DEFAULT_THRESHOLD = 0.1
_OWLS = ("owlvit", "owlv2")
"""The model types that score each label on its own, so that labels can share a forward pass.

Grounding DINO is not among them, because it mixes the labels of a pass.
"""
_OWL_LABELS_PER_CALL = 128
_OWL_TOKENS, _DINO_TOKENS = 16, 256
"""The tokens that a label may have, where the configuration leaves that to transformers' default."""


class ZeroShotDetectionProcessor(BuiltinProcessor):
    parts = ("image_processor", "tokenizer")

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        self._config = read_config(context.path / "config.json")
        self._pads_to_square = image_processor_class(context.path) == "Owlv2ImageProcessor"

    def warm(self) -> None:
        _ = self._tokenizer, self._image_processor

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, ("candidate_labels", "threshold", "top_k", *TRUNCATION_PARAMETERS))
        read_fraction(request.parameters, "threshold")
        if (read_count(request.parameters, "top_k") or 0) > MAX_BOXES:
            raise InvalidInput(f"top_k may be at most {MAX_BOXES:,}")
        labels = read_labels(request.parameters)
        texts = join_rows("input_ids", self._tokenizer.ids_for_each([request] * len(labels), labels))
        image, (width, height) = read_sized_image(request.inputs)
        if self._config["model_type"] not in _OWLS:  # Too few patches would be left to propose its boxes.
            refuse_narrow(image.size)
        image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.BICUBIC)
        if self._pads_to_square:
            pixels = padded_square.extract(self._image_processor, image)
        else:
            pixels = self._image_processor(image, return_tensors="np")
        return texts | {name: each[0] for name, each in pixels.items()} | {"size": np.array([height, width])}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        if len(outputs["scores"]) > MAX_BOXES:
            raise InvalidInput(f"over {MAX_BOXES:,} boxes were found: raise threshold, or set top_k")
        return [
            {
                "label": request.parameters["candidate_labels"][label],
                "score": float(score),
                "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, box), strict=True)),
            }
            for label, score, box in zip(outputs["labels"], outputs["scores"], outputs["boxes"], strict=True)
        ]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        config = self._config
        if config["model_type"] in _OWLS:
            limit = (config.get("text_config") or {}).get("max_position_embeddings", _OWL_TOKENS)
        else:
            limit = config.get("max_text_len", _DINO_TOKENS)
        return Tokenizer(self.context.path, limit, self.trusted)

    @cached_property
    def _image_processor(self) -> Any:
        backend = {"backend": "pil"} if self._pads_to_square else {}
        return load_part("image_processor", self.context.path, self.trusted, **backend)


class ZeroShotDetectionModel(SteppedPipelineModel):
    task = "zero-shot-object-detection"
    auto_class = "AutoModelForZeroShotObjectDetection"
    parts = ("tokenizer", "image_processor")

    def calls(self, batch: Sequence[Item]) -> Iterator[Finished]:
        """Run one image at a time, and first the one with the fewest labels."""
        step = _OWL_LABELS_PER_CALL if self.network.config.model_type in _OWLS else 1
        for index in sorted(range(len(batch)), key=lambda index: len(batch[index][LENGTHS])):
            item, best = batch[index], list[Tensors]()
            image, *labels = split_rows(item)
            for start in range(0, len(labels), step):
                if item.ended:
                    break
                found = self._detect(item, image, labels[start : start + step], start)
                # One box over the limit is kept, so that postprocess can tell that there were too many.
                best = [_best([*best, *found], read_count(item.parameters, "top_k") or MAX_BOXES + 1)]
                yield {index: best[0]} if start + step >= len(labels) else {}

    def _detect(self, item: Item, image: Tensors, labels: Rows, first: int) -> list[Tensors]:
        """Make one forward pass, and return each label's boxes. `first` is the number of the first label."""
        outputs = self.forward(collate(labels) | collate([image]))
        logits = outputs.logits
        if self.network.config.model_type not in _OWLS:  # Its logits are for the tokens of one label.
            logits = logits.amax(dim=-1, keepdim=True)
        logits, boxes = self.finite(logits), self.finite(outputs.pred_boxes)
        threshold, found = item.parameters.get("threshold"), []
        for at in range(len(labels)):
            (kept,) = self.pipeline.image_processor.post_process_object_detection(
                SimpleNamespace(logits=logits[..., at : at + 1], pred_boxes=boxes),
                threshold=_DEFAULT_THRESHOLD if threshold is None else threshold,
                target_sizes=[tuple(item["size"].tolist())],
            )
            numbers = np.full(len(kept["scores"]), first + at)
            found.append(
                {"labels": numbers, "scores": kept["scores"].numpy(), "boxes": kept["boxes"].numpy()}
            )
        return found


def _best(found: Sequence[Tensors], count: int) -> Tensors:
    """Join lists of boxes, and keep that many of them, best first."""
    joined = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
    order = np.argsort(-joined["scores"], kind="stable")[:count]
    return {name: tensor[order] for name, tensor in joined.items()}
