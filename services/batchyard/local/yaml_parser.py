"""Parses YAML in any common encoding. As with `kubectl`, a date stays text and no key may appear twice."""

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
"""Matches the value that a parser error quotes. It may be a password that starts with `*`, `&` or `!`."""


def parse(content: bytes, warn: Callable[[str], None] = lambda _: None) -> list[Any]:
    """Return the non-empty documents, or raise SetupError. `warn` gets a message for a suspicious value."""
    text = _decode(content)
    if yaml.__with_libyaml__:
        # If libyaml fails, the Python parser tries. It explains errors better, and accepts JSON's emoji.
        with suppress(yaml.YAMLError):
            return _load(yaml_loader.LibyamlLoader(text), warn)
    if text.lstrip().startswith("{"):
        text = re.sub(r"(?m)^\t+", " ", text)  # JSON may be indented with tabs, but YAML may not.
    try:
        return _load(yaml_loader.PythonYamlLoader(text), warn)
    except yaml.MarkedYAMLError as error:
        problem = _QUOTED_VALUE.sub(r"\1", str(error.problem))
        raise yaml_loader.syntax_error(
            error.problem_mark, f"{problem}{yaml_hints.likely_cause(text, error)}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SetupError(f"not YAML text: line {line} has the character U+{error.character:04X}") from None
    except (ValueError, OverflowError):  # The scanner raises these for an escape that is out of range.
        raise SetupError("not valid YAML: an escape stands for no character") from None


def _decode(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise SetupError(f"the file has more than {MAX_BYTES >> 20} MiB: split it")
    encoding = json.detect_encoding(content)  # YAML detects encodings by the same rule as JSON.
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SetupError(f"not YAML text, from line {line}: save it as UTF-8") from None
    return text.replace("\n\ufeff", "\n")  # Concatenated files keep their byte order marks.


def _load(loader: Any, warn: Callable[[str], None]) -> list[Any]:
    documents = []
    while loader.check_data():
        documents.append(loader.get_data())
    for warning in loader.warnings[:3]:
        warn(warning)
    return [document for document in documents if document is not None]
