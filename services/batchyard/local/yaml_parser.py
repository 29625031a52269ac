"""Reads YAML as people save it, and as `kubectl` does: a date stays text, and no key may come twice."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import yaml

from batchyard.errors import SetupError
from batchyard.local import yaml_hints, yaml_loader
from batchyard.local.yaml_loader import MAX_BYTES

_QUOTED_VALUE = re.compile(r"(alias|anchor|tag|handle) ['\"].*")
"""A password that starts with `*`, `&` or `!` would be repeated in the parser's complaint."""


def parse(content: bytes, warn: Callable[[str], None] = lambda _: None) -> list[Any]:
    """The documents that are not empty, or a SetupError. `warn` is told what may not be as it looks."""
    text = _decode(content)
    if yaml.__with_libyaml__:
        # The slower parser has the last word: it explains better, and takes the emoji that JSON writes.
        with suppress(yaml.YAMLError):
            return _load(yaml_loader.LibyamlLoader(text), warn)
    if text.lstrip().startswith("{"):
        text = re.sub(r"(?m)^\t+", " ", text)  # JSON may be indented with tabs, which this parser refuses
    try:
        return _load(yaml_loader.PythonYamlLoader(text), warn)
    except yaml.MarkedYAMLError as error:
        problem = _QUOTED_VALUE.sub(r"\1", str(error.problem))
        raise yaml_loader.mistake(
            error.problem_mark, f"{problem}{yaml_hints.likely_cause(text, error)}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SetupError(f"not YAML text: line {line} has the character U+{error.character:04X}") from None
    except (ValueError, OverflowError):  # from the scanner
        raise SetupError("not valid YAML: an escape stands for no character") from None


def _decode(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise SetupError(f"the file has more than {MAX_BYTES >> 20} MiB: split it")
    encoding = json.detect_encoding(content)  # YAML has JSON's rule
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SetupError(f"not YAML text, from line {line}: save it as UTF-8") from None
    return text.replace("\n\ufeff", "\n")  # files that were joined keep their byte order marks


def _load(loader: Any, warn: Callable[[str], None]) -> list[Any]:
    documents = []
    while loader.check_data():
        documents.append(loader.get_data())
    for doubt in loader.doubts[:3]:
        warn(doubt)
    return [document for document in documents if document is not None]
