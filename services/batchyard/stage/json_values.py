"""Converts between JSON text and the values that a processor takes and returns."""

from typing import Any

import msgspec

from batchyard.errors import MalformedRequest, ModelError


def to_json(value: object, origin: str) -> bytes:
    """Encode a value that may contain arrays. `origin` names the value in the error, if there is one."""
    try:
        return msgspec.json.encode(value, enc_hook=_from_numpy)
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{origin} must be JSON: {error}") from None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds an instance of {type(value).__name__}")
    return value.tolist()


def from_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MalformedRequest(f"the body is not valid JSON: {error}") from None
