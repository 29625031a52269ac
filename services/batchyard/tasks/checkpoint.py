"""Reads a checkpoint's small files, without the seconds that importing transformers takes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from batchyard.errors import LoadError, describe


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        raise LoadError(f"the checkpoint has no {file.name} in {file.parent}") from None
    except (OSError, ValueError) as error:
        raise LoadError(f"{file} cannot be read: {describe(error)}") from None


def read_config(file: Path, *, required: bool = True) -> dict[str, Any]:
    return _as_object(file, read_json(file) if required or file.exists() else {})


def parse_config(name: str, data: bytes) -> dict[str, Any]:
    try:
        return _as_object(name, json.loads(data))
    except ValueError as error:
        raise LoadError(f"{name} cannot be read: {describe(error)}") from None


def _as_object(name: object, config: object) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise LoadError(f"{name} must hold a JSON object")
    return config


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model"))


@contextmanager
def reading(part: str) -> Iterator[None]:
    """Turns whatever a library raises into a `LoadError` that names the part."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"the checkpoint's {part} cannot be loaded: {describe(error)}") from error
