"""What the built-in processors share: late loading, and the checking of parameters."""

from collections.abc import Collection, Mapping
from typing import Any

from batchyard.authoring import Context, Processor
from batchyard.errors import InvalidInput

_JSON_NAMES = {dict: "an object", list: "a list", bool: "a boolean", bytes: "a file", str: "a string"}


class BuiltinProcessor(Processor):
    """Reads only configuration when it is made, because the postprocess stage needs no more."""

    def __init__(self, context: Context, trusted: bool) -> None:
        super().__init__(context)
        self.trusted = trusted
        """Whether the checkpoint's own code may run."""

    def warm(self) -> None:
        """Loads what `preprocess` needs, so that the first request does not wait for it."""
        raise NotImplementedError


def check_names(parameters: Mapping[str, Any], known: Collection[str]) -> None:
    for name in parameters:
        if name not in known:
            raise InvalidInput(f"unknown parameter {name[:40]!r}: this model takes {', '.join(known)}")


def flag(parameters: Mapping[str, Any], name: str) -> bool | None:
    value = parameters.get(name)
    if value is None or isinstance(value, bool):
        return value
    raise InvalidInput(f"{name} must be true or false")


def count(parameters: Mapping[str, Any], name: str) -> int | None:
    value = parameters.get(name)
    if value is None or (type(value) is int and value > 0):
        return value
    raise InvalidInput(f"{name} must be a whole number, 1 or more")


def choice(parameters: Mapping[str, Any], name: str, choices: Collection[str]) -> str | None:
    value = parameters.get(name)
    if value is None or (isinstance(value, str) and value in choices):
        return value
    raise InvalidInput(
        f"{name} must be one of: {', '.join(choices)}" if choices else f"this model has no {name}"
    )


def kind_of(value: object) -> str:
    """Names an input's type as its caller would."""
    return "null" if value is None else _JSON_NAMES.get(type(value), "a number")
