"""Reads YAML as `kubectl` does: a date stays text, and a key given twice is a mistake."""

import re
from contextlib import suppress
from typing import Any

import yaml

from batchyard.errors import SetupError

_QUOTED_VALUE = re.compile(r"(alias|anchor|tag|handle) ['\"].*")
"""A password that starts with `*`, `&` or `!` would be repeated in the parser's complaint."""


def parse(content: bytes) -> list[Any]:
    """The documents that are not empty, or a SetupError."""
    if yaml.__with_libyaml__:
        # The slower parser has the last word: it explains better, and takes the emoji that JSON writes.
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            return _load(content, _FastLoader)
    try:
        return _load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = _QUOTED_VALUE.sub(r"\1", str(error.problem))
        raise SetupError(f"{line}not valid YAML: {problem}") from None
    except yaml.reader.ReaderError:
        raise SetupError("not YAML text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"not valid YAML: {error}") from None


def _load(content: bytes, loader: Any) -> list[Any]:
    return [document for document in yaml.load_all(content, loader) if document is not None]


class _Constructor(yaml.constructor.SafeConstructor):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.Node) -> str:
        """Joins the two escapes in which JSON writes an emoji."""
        text = str(node.value)
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        "tag:yaml.org,2002:str": construct_text,
        "tag:yaml.org,2002:timestamp": construct_text,
    }


class _Loader(_Constructor, yaml.SafeLoader):
    pass


if yaml.__with_libyaml__:

    class _FastLoader(_Constructor, yaml.composer.Composer, yaml.CSafeLoader):
        """libyaml under Python's composer. Its own overflows the C stack on a file nested deeply enough."""

        def __init__(self, stream: bytes) -> None:
            yaml.CSafeLoader.__init__(self, stream)
            yaml.composer.Composer.__init__(self)
