"""Compares embeddings by their cosine similarity."""

import math
from collections.abc import Sequence
from typing import Any

from batchyard.tasks.answer_comparison.labels import labels_agree
from batchyard.tasks.answer_comparison.scores import rankings_agree

MIN_COSINE = 0.95
"""This is the least that `batchyard check --reference` accepts of a model in int8."""
_MIN_DIMENSIONS = 16


def vectors_agree(old: Any, new: Any) -> bool:
    """Compare dense, sparse or per-token vectors, or the labels or similarities that an embedder can give."""
    if not (old and new):
        return bool(old == new)
    if isinstance(old[0], list):
        cosines = [_cosine(*pair) for pair in zip(old, new, strict=True)]
        return sum(cosines) >= MIN_COSINE * len(cosines)
    if not isinstance(old[0], dict):
        # So short a list is probably of similarities, whose cosine is high whatever their order.
        return rankings_agree(old, new) if len(old) < _MIN_DIMENSIONS else _cosine(old, new) >= MIN_COSINE
    if "label" in old[0]:
        return labels_agree(old, new)
    before, after = ({entry["index"]: entry["value"] for entry in each} for each in (old, new))
    indices = before.keys() | after.keys()
    return _cosine(*([each.get(index, 0) for index in indices] for each in (before, after))) >= MIN_COSINE


def _cosine(one: Sequence[float], other: Sequence[float]) -> float:
    """Use the law of cosines, because `math` computes lengths far faster than Python can a dot product."""
    first, second, between = math.hypot(*one), math.hypot(*other), math.dist(one, other)
    return (
        (first**2 + second**2 - between**2) / (2 * first * second) if first and second else float(not between)
    )
