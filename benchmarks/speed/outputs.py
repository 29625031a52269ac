"""Fetches a frozen contestant's answers to its whole workload, to see what a lower precision changes."""

import base64
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks import corpus
from benchmarks.speed import comparison
from benchmarks.speed.contestants import Contestant

LABELS = 1000


def text_vectors(contestant: Contestant) -> NDArray[np.float64]:
    return np.array(_post(contestant, inputs=corpus.texts()))


def photo_logits(contestant: Contestant) -> NDArray[np.float64]:
    """Return each photo's logits, in the order of the labels' names."""
    photos = [base64.b64encode(each.body).decode() for each in contestant.workload.requests]
    answers = _post(contestant, inputs=photos, parameters={"top_k": LABELS, "function_to_apply": "none"})
    ordered = (sorted((each["label"], each["score"]) for each in answer) for answer in answers)
    return np.array([[logit for _, logit in answer] for answer in ordered])


def cosines(these: NDArray[np.floating], those: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the cosine of each pair of rows."""
    return (these * those).sum(1) / np.linalg.norm(these, axis=1) / np.linalg.norm(those, axis=1)


def _post(contestant: Contestant, **body: object) -> Any:
    url = f"http://127.0.0.1:{contestant.port}/models/{contestant.workload.name}"
    with comparison.thawed(contestant):
        return httpx.post(url, json=body, timeout=120, trust_env=False).raise_for_status().json()
