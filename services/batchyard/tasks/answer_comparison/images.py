"""Compares answers that describe parts of an image: boxes, segments and depth maps."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from batchyard.tasks.answer_comparison.scores import MIN_SHARE

MIN_IOU, MIN_BOX_SHARE = 0.5, 0.8
"""How much two boxes must overlap to be a pair, and the share of all scores that must be in pairs."""
MAX_DEPTH_ERROR = 8
"""The mean difference of two depth maps, whose levels run from 0 to 255."""
_MAX_BOXES = 100
_GRID_SIDE = 32


def boxes_agree(old: Any, new: Any) -> bool:
    """Pair boxes by label and overlap. Each counts by its score, so one near the threshold matters least."""
    old, new = (sorted(each, key=lambda found: -found["score"])[:_MAX_BOXES] for each in (old, new))
    total, paired = sum(each["score"] for each in (*old, *new)), 0.0
    for before in old:
        alike = [
            (_iou(before["box"], each["box"]), at)
            for at, each in enumerate(new)
            if each["label"] == before["label"]
        ]
        overlap, at = max(alike, default=(0, 0))
        if overlap >= MIN_IOU:
            paired += before["score"] + new.pop(at)["score"]
    return bool(paired >= MIN_BOX_SHARE * total)


def _iou(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    """Return the intersection over the union. Both edges are counted, so that no box is empty."""
    width = min(one["xmax"], other["xmax"]) - max(one["xmin"], other["xmin"]) + 1
    height = min(one["ymax"], other["ymax"]) - max(one["ymin"], other["ymin"]) + 1
    if min(width, height) <= 0:
        return float(one == other)
    areas = sum((box["xmax"] - box["xmin"] + 1) * (box["ymax"] - box["ymin"] + 1) for box in (one, other))
    return width * height / (areas - width * height)


def segments_agree(old: Any, new: Any) -> bool:
    """Compare the labels of a grid of pixels, leaving out those that neither answer has in a segment."""
    before, after = (
        {at: segment["label"] for segment in each for at, level in enumerate(_grid(segment["mask"])) if level}
        for each in (old, new)
    )
    return len(before.items() & after.items()) >= MIN_SHARE * len(before.keys() | after.keys())


class _DepthAnswer(msgspec.Struct):
    """Leaves out `predicted_depth`, which has a number for every pixel."""

    depth: str


def decode_depth(answer: bytes) -> list[int]:
    return _grid(msgspec.json.decode(answer, type=_DepthAnswer).depth)


def depths_agree(old: Sequence[int], new: Sequence[int]) -> bool:
    errors = [abs(before - after) for before, after in zip(old, new, strict=True)]
    return sum(errors) <= MAX_DEPTH_ERROR * len(errors)


def _grid(png: str) -> list[int]:
    from PIL import Image  # A gateway that compares no pictures saves its memory.

    image = Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"])
    return list(image.resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.NEAREST).tobytes())
