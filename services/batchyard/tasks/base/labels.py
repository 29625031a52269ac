"""Turns a classifier's logits into labels with scores."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.tasks.base.parameters import read_choice, read_count
from batchyard.tasks.checkpoints import timm_config
from batchyard.tasks.checkpoints.config import read_config

PARAMETERS = ("top_k", "function_to_apply")


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)))


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


FUNCTIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "none": lambda logits: logits,
}


def check(parameters: Mapping[str, Any]) -> None:
    """Raise InvalidInput if one of `PARAMETERS` has a bad value."""
    read_count(parameters, "top_k")
    read_choice(parameters, "function_to_apply", FUNCTIONS)


class Labels:
    """The names of a checkpoint's classes, by number."""

    def __init__(self, folder: Path) -> None:
        config = read_config(folder / "config.json")
        names = config.get("id2label") or (timm_config.labels(config) if timm_config.is_timm(config) else {})
        self._names: dict[str, str] = names
        self._count: int = len(names) or config.get("num_labels") or 2  # That is transformers' default.
        self._problem: str | None = config.get("problem_type")

    def __getitem__(self, number: int) -> str:
        return self._names.get(str(number), f"LABEL_{number}")

    def names(self) -> list[str]:
        return [self[number] for number in range(self._count)]

    def rank(
        self, logits: NDArray[Any], parameters: Mapping[str, Any], default_top_k: int | None
    ) -> list[dict[str, Any]]:
        """Return the labels with their scores, best first."""
        return self.rank_rows(logits[None], parameters, default_top_k)[0]

    def rank_rows(
        self, logits: NDArray[Any], parameters: Mapping[str, Any], default_top_k: int | None
    ) -> list[list[dict[str, Any]]]:
        """Do the same for each row of a matrix of logits."""
        function = parameters.get("function_to_apply") or self._default_function(logits.shape[1])
        best = np.argsort(-logits, kind="stable")[:, : read_count(parameters, "top_k") or default_top_k]
        scores = np.take_along_axis(FUNCTIONS[function](logits.astype(np.float64)), best, axis=1)
        return [
            [{"label": self[at], "score": score} for at, score in zip(*row, strict=True)]
            for row in zip(best.tolist(), scores.tolist(), strict=True)
        ]

    def _default_function(self, labels: int) -> str:
        if self._problem == "regression":
            return "none"
        return "sigmoid" if self._problem == "multi_label_classification" or labels == 1 else "softmax"
