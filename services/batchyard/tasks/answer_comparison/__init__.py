"""Decides whether a candidate's answers agree with the serving revision's, as the task's descriptor says.

The rules let a checkpoint agree with itself in another engine or precision. The gateway runs them, so they
use no NumPy. `tools.reference.agreement` has the far stricter rules that compare a model with its library.

Each module holds the rules for some kinds of answer, beside their tolerances. A rule takes the serving
revision's answer as `old`, and the candidate's as `new`.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from batchyard.messages import WireTensor
from batchyard.tasks import catalog
from batchyard.tasks.answer_comparison.images import boxes_agree, decode_depth, depths_agree, segments_agree
from batchyard.tasks.answer_comparison.labels import labels_agree, predictions_agree
from batchyard.tasks.answer_comparison.scores import count_ranked, json_agrees, rankings_agree
from batchyard.tasks.answer_comparison.texts import spans_agree, transcripts_agree
from batchyard.tasks.answer_comparison.vectors import vectors_agree
from batchyard.tasks.descriptor import Comparison
from batchyard.tensors.datatypes import BYTES, FORMATS


def count_agreeing(
    task: str | None, serving: Sequence[bytes], candidate: Sequence[bytes], *, is_packed: bool
) -> int:
    """Return how many of one request's answers agree. Each list has one encoded answer for each input.

    `task` is None for a custom model. Packed answers are lists of `WireTensor`s in MessagePack, and others
    are JSON. An answer that does not have the task's shape disagrees, and nothing is raised.
    """
    if len(serving) != len(candidate):
        return 0
    descriptor = catalog.find(task)
    comparison = descriptor.comparison if descriptor else "json"
    if comparison == "ranking" and (ranked := count_ranked(serving, candidate)) is not None:
        return ranked
    decode = _decode_tensors if is_packed else decode_depth if comparison == "depth" else msgspec.json.decode
    return sum(_agree(_RULES[comparison], decode, *pair) for pair in zip(serving, candidate, strict=True))


def _agree(rule: Callable[[Any, Any], bool], decode: Callable[[bytes], Any], old: bytes, new: bytes) -> bool:
    try:
        return old == new or rule(decode(old), decode(new))
    except Exception:  # The rules take the task's shape for granted, and may fail in any way on another.
        return False


def _decode_tensors(answer: bytes) -> dict[str, Any]:
    decoded: dict[str, Any] = {}
    for each in msgspec.msgpack.decode(answer, type=list[WireTensor]):
        is_text, count = each.datatype == BYTES, math.prod(each.shape)
        values = each.data if is_text else list(struct.unpack(f"<{count}{FORMATS[each.datatype]}", each.data))
        decoded[f"{each.name} {each.shape}"] = values  # So tensors of different shapes disagree.
    return decoded


_RULES: dict[Comparison, Callable[[Any, Any], bool]] = {
    "json": json_agrees,
    "labels": labels_agree,
    "spans": spans_agree,
    "boxes": boxes_agree,
    "transcript": transcripts_agree,
    "ranking": rankings_agree,
    "vectors": vectors_agree,
    "segments": segments_agree,
    "depth": depths_agree,
    "prediction": predictions_agree,
}
