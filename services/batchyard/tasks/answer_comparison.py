"""Decides whether a candidate's answers agree with the serving revision's, as the task's descriptor says.

The rules let a checkpoint agree with itself in another engine or precision. The gateway runs them, so they
use no NumPy. `tools.reference.agreement` has the far stricter rules that compare a model with its library.
"""

import base64
import difflib
import io
import math
import re
import struct
import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import msgspec

from batchyard.messages import WireTensor
from batchyard.tasks import catalog
from batchyard.tasks.descriptor import Comparison
from batchyard.tasks.json_difference import find_difference, within
from batchyard.tensors.datatypes import BYTES, FORMATS

ROUNDING = 0.01
"""How much a number may change and still count as the same. It is relative for numbers above 1."""
NEAR_TIE = 0.02
"""Two labels whose scores are this close may change places."""
LONE_SCORE = 0.1
"""How much a score may change when there is no other to rank it against."""
LONE_PROBABILITY = 0.25
"""How much the probability of an answer's only label may change, unless both are over a half."""
RANK_TIE = 0.05
"""Two ranked inputs may change places if their scores differ by this share of the list's range."""
REGRESSION = 0.05
MIN_COSINE = 0.95
"""This is the least that `batchyard check --reference` accepts of a model in int8."""
MIN_SHARE = 0.9
"""The share of an answer's entities, words, ranks or pixels that must match."""
MIN_IOU, MIN_BOX_SHARE = 0.5, 0.8
MAX_DEPTH_ERROR = 8
"""The mean difference of two depth maps, whose levels run from 0 to 255."""

_MAX_BOXES, _MAX_WORDS = 100, 1000
_MIN_DIMENSIONS = 16
_GRID_SIDE = 32
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese are written without spaces, so each character counts as a word."""
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")

_is_same_number, _is_similar_score = within(ROUNDING), within(LONE_SCORE)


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
    if comparison == "ranking" and (ranked := _count_ranked(serving, candidate)) is not None:
        return ranked
    decode = _decode_tensors if is_packed else _decode_depth if comparison == "depth" else msgspec.json.decode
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


def _json_agrees(old: Any, new: Any) -> bool:
    return find_difference(old, new, _is_same_number) is None


def _labels_agree(old: Any, new: Any) -> bool:
    """Compare the top labels, or the labels that apply if there are several."""
    if isinstance(old[0], list):  # A text with several masks has a list for each.
        return all(_labels_agree(*pair) for pair in zip(old, new, strict=True))
    if "token_str" in old[0]:
        return _best_agree(*(_scores(each, lambda entry: entry["token_str"].strip()) for each in (old, new)))
    ours, theirs = (_scores(each, lambda entry: entry["label"]) for each in (old, new))
    if len(ours) == len(theirs) == 1:
        # A regressor, or a classifier with one output, always gives the same label. Its score is the answer.
        return ours.keys() == theirs.keys() and _lone_labels_agree(*ours.values(), *theirs.values())
    applying = [{label for label, score in each.items() if score > 0.5} for each in (ours, theirs)]
    if max(map(len, applying)) > 1 and all(0 <= score <= 1 for score in (*ours.values(), *theirs.values())):
        changed = applying[0] ^ applying[1]
        if any(abs(ours.get(each, 0.5) - theirs.get(each, 0.5)) > NEAR_TIE for each in changed):
            return False
        if min(ours.values()) <= 0.5:  # If every label applies, only their order can differ.
            return True
    return _best_agree(ours, theirs)


def _scores(entries: Any, name: Callable[[Any], Hashable]) -> dict[Hashable, float]:
    scores: dict[Hashable, float] = {}
    for entry in entries:  # They come best first, and two classes may have one name.
        scores.setdefault(name(entry), float(entry["score"]))
    return scores


def _lone_labels_agree(old: float, new: float) -> bool:
    if 0 <= old <= 1 and 0 <= new <= 1:
        return min(old, new) > 0.5 or abs(old - new) <= LONE_PROBABILITY
    return _is_similar_score(old, new)


def _best_agree(old: Mapping[Any, float], new: Mapping[Any, float]) -> bool:
    """Return whether both have the same best choice, or a near tie between their two best choices."""
    ours, theirs = max(old, key=old.__getitem__), max(new, key=new.__getitem__)
    if ours == theirs or ours not in new or theirs not in old:
        return bool(ours == theirs)
    gap = max(old[ours] - old[theirs], new[theirs] - new[ours])
    # Rounding changes the scores. If they are the same and only their labels differ, the labels were swapped.
    is_relabelled = abs(old[ours] - new[theirs]) < gap / 100
    return gap <= NEAR_TIE and not is_relabelled


def _spans_agree(old: Any, new: Any) -> bool:
    """Compare the best answers to a question, or all the entities of a text."""
    old, new = ([each] if isinstance(each, dict) else list(each) for each in (old, new))
    if old and "answer" in old[0]:
        return _best_agree(*(_scores(each, lambda span: (span["start"], span["end"])) for each in (old, new)))
    ours, theirs = (
        {(span.get("entity_group") or span["entity"], span["start"], span["end"]) for span in each}
        for each in (old, new)
    )
    return 2 * len(ours & theirs) >= MIN_SHARE * (len(ours) + len(theirs))


def _boxes_agree(old: Any, new: Any) -> bool:
    """Pair boxes by label and overlap. Each counts by its score, so one near the threshold matters least."""
    old, new = (sorted(each, key=lambda found: -found["score"])[:_MAX_BOXES] for each in (old, new))
    total, paired = sum(each["score"] for each in (*old, *new)), 0.0
    for ours in old:
        alike = [
            (_iou(ours["box"], each["box"]), at)
            for at, each in enumerate(new)
            if each["label"] == ours["label"]
        ]
        overlap, at = max(alike, default=(0, 0))
        if overlap >= MIN_IOU:
            paired += ours["score"] + new.pop(at)["score"]
    return bool(paired >= MIN_BOX_SHARE * total)


def _iou(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    """Return the intersection over the union. Both edges are counted, so that no box is empty."""
    width = min(one["xmax"], other["xmax"]) - max(one["xmin"], other["xmin"]) + 1
    height = min(one["ymax"], other["ymax"]) - max(one["ymin"], other["ymin"]) + 1
    if min(width, height) <= 0:
        return float(one == other)
    areas = sum((box["xmax"] - box["xmin"] + 1) * (box["ymax"] - box["ymin"] + 1) for box in (one, other))
    return width * height / (areas - width * height)


def _transcripts_agree(old: Any, new: Any) -> bool:
    ours, theirs = (_words(each["text"])[:_MAX_WORDS] for each in (old, new))
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return sum(each.size for each in blocks) >= MIN_SHARE * max(len(ours), len(theirs))


def _words(text: str) -> list[str]:
    """Split a transcript into words, without case or punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("-", " ")
    marks = {ord(each): None for each in set(text) if unicodedata.category(each).startswith("P")}
    return _WORD.findall(text.translate(marks))


def _count_ranked(serving: Sequence[bytes], candidate: Sequence[bytes]) -> int | None:
    """Compare a reranker's order of the inputs. Return None unless every answer is one score."""
    try:
        old, new = ([msgspec.json.decode(one, type=float) for one in each] for each in (serving, candidate))
    except msgspec.DecodeError:
        return None
    return _count_in_place(old, new)


def _count_in_place(old: Sequence[float], new: Sequence[float]) -> int:
    """Count the entries that kept their score or their rank, or that took the rank of a near tie."""
    if len(old) < 2:
        return sum(map(_is_similar_score, old, new))
    ranked = sorted(old)
    tie = RANK_TIE * (ranked[-1] - ranked[0])
    return sum(
        abs(old[at] - ranked[rank]) <= tie or _is_same_number(old[at], new[at])
        for rank, at in enumerate(sorted(range(len(new)), key=new.__getitem__))
    )


def _rankings_agree(old: Any, new: Any) -> bool:
    if isinstance(old, float):
        return isinstance(new, float) and _is_similar_score(old, new)
    return len(old) == len(new) and _count_in_place(old, new) >= MIN_SHARE * len(old)


def _vectors_agree(old: Any, new: Any) -> bool:
    """Compare dense, sparse or per-token vectors, or the labels or similarities that an embedder can give."""
    if not (old and new):
        return bool(old == new)
    if isinstance(old[0], list):
        cosines = [_cosine(*pair) for pair in zip(old, new, strict=True)]
        return sum(cosines) >= MIN_COSINE * len(cosines)
    if not isinstance(old[0], dict):
        # So short a list is probably of similarities, whose cosine is high whatever their order.
        return _rankings_agree(old, new) if len(old) < _MIN_DIMENSIONS else _cosine(old, new) >= MIN_COSINE
    if "label" in old[0]:
        return _labels_agree(old, new)
    ours, theirs = ({entry["index"]: entry["value"] for entry in each} for each in (old, new))
    indices = ours.keys() | theirs.keys()
    return _cosine(*([each.get(index, 0) for index in indices] for each in (ours, theirs))) >= MIN_COSINE


def _cosine(one: Sequence[float], other: Sequence[float]) -> float:
    """Use the law of cosines, because `math` computes lengths far faster than Python can a dot product."""
    first, second, between = math.hypot(*one), math.hypot(*other), math.dist(one, other)
    return (
        (first**2 + second**2 - between**2) / (2 * first * second) if first and second else float(not between)
    )


def _segments_agree(old: Any, new: Any) -> bool:
    """Compare the labels of a grid of pixels, leaving out those that neither answer has in a segment."""
    ours, theirs = (
        {at: segment["label"] for segment in each for at, level in enumerate(_grid(segment["mask"])) if level}
        for each in (old, new)
    )
    return len(ours.items() & theirs.items()) >= MIN_SHARE * len(ours.keys() | theirs.keys())


class _DepthAnswer(msgspec.Struct):
    """Leaves out `predicted_depth`, which has a number for every pixel."""

    depth: str


def _decode_depth(answer: bytes) -> list[int]:
    return _grid(msgspec.json.decode(answer, type=_DepthAnswer).depth)


def _depths_agree(old: Sequence[int], new: Sequence[int]) -> bool:
    errors = [abs(ours - theirs) for ours, theirs in zip(old, new, strict=True)]
    return sum(errors) <= MAX_DEPTH_ERROR * len(errors)


def _grid(png: str) -> list[int]:
    from PIL import Image  # A gateway that compares no pictures saves its memory.

    image = Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"])
    return list(image.resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.NEAREST).tobytes())


def _predictions_agree(old: Any, new: Any) -> bool:
    """Compare a row's class, its likeliest class, or the numbers that a regressor gives it."""
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_predictions_agree(old[name], new[name]) for name in old)
    if _are_probabilities(old) and _are_probabilities(new):
        return len(old) == len(new) and _best_agree(dict(enumerate(old)), dict(enumerate(new)))
    return find_difference(old, new, _is_similar_prediction) is None


def _are_probabilities(values: Any) -> bool:
    is_list = isinstance(values, list) and len(values) > 1
    return (
        is_list and all(type(each) is float and each >= 0 for each in values) and abs(sum(values) - 1) < 1e-3
    )


def _is_similar_prediction(old: float, new: float) -> bool:
    """Two whole numbers are classes, even in a model that was fitted on them as floats."""
    return bool(old % 1 or new % 1) and math.isclose(old, new, rel_tol=REGRESSION, abs_tol=1e-6)


_RULES: dict[Comparison, Callable[[Any, Any], bool]] = {
    "json": _json_agrees,
    "labels": _labels_agree,
    "spans": _spans_agree,
    "boxes": _boxes_agree,
    "transcript": _transcripts_agree,
    "ranking": _rankings_agree,
    "vectors": _vectors_agree,
    "segments": _segments_agree,
    "depth": _depths_agree,
    "prediction": _predictions_agree,
}
