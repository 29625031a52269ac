"""Finds the first place at which two JSON values differ, with a tolerance for numbers."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET

NumbersMatch = Callable[[float, float], bool]


class JsonDifference(NamedTuple):
    path: tuple[str | int, ...]
    """The keys and positions that lead to it."""
    expected: Any
    found: Any
    """This is `UNSET` if the key or the position is missing."""

    @property
    def where(self) -> str:
        return "".join(f"[{step!r}]" for step in self.path)


def find_difference(
    expected: Any, found: Any, numbers_match: NumbersMatch, *, allows_more: bool = False
) -> JsonDifference | None:
    """Return the first difference, or None if there is none. A boolean is not a number.

    With `allows_more`, an object in `found` may have further keys, and a list further entries at its end.
    """
    parts: Iterable[tuple[str | int, Any, Any]]
    if type(expected) in (int, float) and type(found) in (int, float):
        is_same = expected == found or numbers_match(expected, found)
        return None if is_same else JsonDifference((), expected, found)
    match expected, found:
        case dict(), dict() if allows_more or expected.keys() == found.keys():
            parts = ((key, each, found.get(key, UNSET)) for key, each in expected.items())
        case list(), list() if allows_more or len(expected) == len(found):
            parts = ((at, each, found[at] if at < len(found) else UNSET) for at, each in enumerate(expected))
        case _:
            is_same = type(expected) is type(found) and expected == found
            return None if is_same else JsonDifference((), expected, found)
    for step, ours, theirs in parts:
        if inner := find_difference(ours, theirs, numbers_match, allows_more=allows_more):
            return inner._replace(path=(step, *inner.path))
    return None


def within(tolerance: float) -> NumbersMatch:
    """Return a rule whose tolerance is relative, or absolute below 1. Two integers must be equal."""

    def numbers_match(one: float, other: float) -> bool:
        if isinstance(one, int) and isinstance(other, int):
            return one == other
        return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance)

    return numbers_match


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"


def short_json(value: object, limit: int = 80) -> str:
    return shorten(msgspec.json.encode(value).decode(), limit)
