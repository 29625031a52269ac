"""`image-classification`."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Context, Request
from batchyard.tasks.builtin import BuiltinProcessor, check_names, choice, count
from batchyard.tasks.checkpoint import read_config
from batchyard.tasks.images import ImageProcessor, read_image
from batchyard.tasks.network_model import NetworkModel

_FUNCTIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": lambda logits: logits,
}


class ImageClassificationProcessor(BuiltinProcessor):
    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context, trusted)
        config = read_config(context.path / "config.json")
        self._labels: dict[str, str] = config.get("id2label") or {}
        self._problem: str | None = config.get("problem_type")

    def warm(self) -> None:
        _ = self._pixels

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        check_names(request.parameters, ("top_k", "function_to_apply"))
        count(request.parameters, "top_k")
        choice(request.parameters, "function_to_apply", _FUNCTIONS)
        return {"pixel_values": self._pixels(read_image(request.inputs))}

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        logits = outputs["logits"].astype(np.float64)
        function = request.parameters.get("function_to_apply") or self._usual_function(len(logits))
        scores = _FUNCTIONS[function](logits)
        best = np.argsort(-logits, kind="stable")[: request.parameters.get("top_k") or 5]
        return [
            {"label": self._labels.get(str(at), f"LABEL_{at}"), "score": float(scores[at])} for at in best
        ]

    def _usual_function(self, labels: int) -> str:
        if self._problem == "regression":
            return "none"
        return "sigmoid" if self._problem == "multi_label_classification" or labels == 1 else "softmax"

    @cached_property
    def _pixels(self) -> ImageProcessor:
        return ImageProcessor(self.context.path, self.trusted)


class ImageClassificationModel(NetworkModel):
    networks = "batchyard.tasks.networks.classifier"
    unused = ("text_model.", "text_projection.")
