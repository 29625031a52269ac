"""Validates a request's parameters.

Each `read_` function returns None for a parameter that was left out, and raises InvalidInput for a bad one.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from batchyard.errors import InvalidInput

MAX_STRINGS = 1000
"""The most strings in a list that is part of one input, such as its sentences or its labels."""

_JSON_NAMES = {dict: "an object", list: "a list", bool: "a boolean", bytes: "a file", str: "a string"}


def check_names(parameters: Iterable[str], known: Collection[str]) -> None:
    for name in parameters:
        if name not in known:
            raise InvalidInput(f"unknown parameter {name[:40]!r}: this model takes {', '.join(known)}")


def read_flag(parameters: Mapping[str, Any], name: str) -> bool | None:
    value = parameters.get(name)
    if value is None or isinstance(value, bool):
        return value
    raise InvalidInput(f"{name} must be true or false")


def read_count(parameters: Mapping[str, Any], name: str, minimum: int = 1) -> int | None:
    """Read a whole number. It may be written as `1.0`, since many clients have only one type of number."""
    value = parameters.get(name)
    if value is None:
        return None
    if (type(value) is int or (type(value) is float and value.is_integer())) and value >= minimum:
        return int(value)
    raise InvalidInput(f"{name} must be a whole number, {minimum} or more")


def read_fraction(parameters: Mapping[str, Any], name: str) -> float | None:
    value = parameters.get(name)
    if value is None or (type(value) in (int, float) and 0 <= value <= 1):
        return value
    raise InvalidInput(f"{name} must be a number from 0 to 1")


def read_strings(fields: Mapping[str, Any], name: str, *, may_be_empty: bool = False) -> list[str] | None:
    value = fields.get(name)
    if value is None:
        return None
    is_enough = bool(value) or may_be_empty
    if not (isinstance(value, list) and is_enough and all(isinstance(each, str) for each in value)):
        raise InvalidInput(f"{name} must be a list of strings{'' if may_be_empty else ', at least one'}")
    if len(value) > MAX_STRINGS:
        raise InvalidInput(f"{name} may hold {MAX_STRINGS} strings, and has {len(value)}")
    return value


def read_choice(parameters: Mapping[str, Any], name: str, choices: Collection[str]) -> str | None:
    value = parameters.get(name)
    if value is None or (isinstance(value, str) and value in choices):
        return value
    raise InvalidInput(
        f"{name} must be one of: {', '.join(choices)}" if choices else f"this model has no {name}"
    )


def kind_of(value: object) -> str:
    """Name an input's type in the caller's words, for an error message."""
    return "null" if value is None else _JSON_NAMES.get(type(value), "a number")
