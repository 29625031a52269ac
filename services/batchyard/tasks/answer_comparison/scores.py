"""Compares plain JSON, and a reranker's scores. The other rules share its tolerances for numbers."""

from collections.abc import Sequence
from typing import Any

import msgspec

from batchyard.tasks.json_difference import find_difference, within

ROUNDING = 0.01
"""How much a number may change and still count as the same. It is relative for numbers above 1."""
LONE_SCORE = 0.1
"""How much a score may change when there is no other to rank it against."""
RANK_TIE = 0.05
"""Two ranked inputs may change places if their scores differ by this share of the list's range."""
MIN_SHARE = 0.9
"""The share of an answer's entities, words, ranks or pixels that must match."""
_is_same_number, is_similar_score = within(ROUNDING), within(LONE_SCORE)


def json_agrees(old: Any, new: Any) -> bool:
    return find_difference(old, new, _is_same_number) is None


def count_ranked(serving: Sequence[bytes], candidate: Sequence[bytes]) -> int | None:
    """Compare a reranker's order of the inputs. Return None unless every answer is one score."""
    try:
        old, new = ([msgspec.json.decode(one, type=float) for one in each] for each in (serving, candidate))
    except msgspec.DecodeError:
        return None
    return _count_in_place(old, new)


def _count_in_place(old: Sequence[float], new: Sequence[float]) -> int:
    """Count the entries that kept their score or their rank, or that took the rank of a near tie."""
    if len(old) < 2:
        return sum(map(is_similar_score, old, new))
    ranked = sorted(old)
    tie = RANK_TIE * (ranked[-1] - ranked[0])
    return sum(
        abs(old[at] - ranked[rank]) <= tie or _is_same_number(old[at], new[at])
        for rank, at in enumerate(sorted(range(len(new)), key=new.__getitem__))
    )


def rankings_agree(old: Any, new: Any) -> bool:
    if isinstance(old, float):
        return isinstance(new, float) and is_similar_score(old, new)
    return len(old) == len(new) and _count_in_place(old, new) >= MIN_SHARE * len(old)
