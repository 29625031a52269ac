"""PyYAML's safe loaders, with limits on size, and with `kubectl`'s reading of keys, dates and numbers."""

import json
import re
from typing import Any, NamedTuple

import yaml

from batchyard.errors import SetupError
from batchyard.local import yaml_hints

MAX_BYTES = 16 << 20
"""The size limit of a file, which also applies to its text with every alias expanded."""
MAX_VALUES = 500_000
"""The most keys, values, lists and mappings in a file, with aliases expanded. A model has about twenty."""
MAX_DEPTH = 100

_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"(?![0-9e]{7,}$)[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+")
"""Matches what `kubectl` and JSON read as a number but YAML 1.1 does not, except a possible commit hash."""
_OCTAL = re.compile(r"0o[0-7]+")
_FREE_FORM = ("parameters", "options", "examples")
"""These keys have no schema, so a number under them that was read as text would go unnoticed."""
_MAX_NUMBER_LENGTH = 400


def syntax_error(mark: Any, problem: str) -> SetupError:
    return SetupError(f"line {mark.line + 1}: not valid YAML: {problem}")


class _Extent(NamedTuple):
    """The size of an anchored node, which counts toward the limits again for each alias."""

    values: int
    characters: int
    depth: int


class _Composer(yaml.composer.Composer):
    """Checks each node as it is read, so that nothing is built from a file that exceeds a limit."""

    def __init__(self) -> None:
        yaml.composer.Composer.__init__(self)
        self._values = self._characters = self._depth = self._deepest = 0
        self._anchored: dict[yaml.Node, _Extent] = {}
        self._is_free_form = False
        self.warnings: list[str] = []

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[attr-defined]
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._anchored:
                raise syntax_error(event.start_mark, "an alias is inside what it refers to")
            self._count(event, *self._anchored[node])
            return node
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(event, 1, len(getattr(event, "value", "")), 1)
        self._depth, is_free_form = self._depth + 1, self._is_free_form
        self._is_free_form |= isinstance(index, yaml.ScalarNode) and index.value in _FREE_FORM
        node = super().compose_node(parent, index)
        self._depth, self._is_free_form = self._depth - 1, is_free_form
        if event.anchor:
            self._anchored[node] = _Extent(
                self._values - values, self._characters - characters, self._deepest - self._depth
            )
        self._deepest = max(self._deepest, deepest)
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
        elif isinstance(node, yaml.ScalarNode) and not node.style:
            if is_free_form and event.tag is None and index is not None:
                node.tag = _tag_for_kubectl(node.value) or node.tag
            if not node.value.isascii() and (advice := yaml_hints.paste_warning(node.value)):
                self.warnings.append(f"line {node.start_mark.line + 1} has {advice}")
        return node

    def _count(self, event: yaml.Event, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, self._depth + depth)
        if self._deepest > MAX_DEPTH:
            raise syntax_error(event.start_mark, f"it is nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            most = f"{MAX_VALUES:,} values" if self._values > MAX_VALUES else f"{MAX_BYTES >> 20} MiB"
            raise syntax_error(
                event.start_mark, f"the file has more than {most}, with any aliases written out"
            )


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                advice = ": put a line of --- between resources" if key.value == "apiVersion" else ""
                raise syntax_error(key.start_mark, f"{key.value[:80]!r} is given twice{advice}")
            seen.add(key.value)


def _tag_for_kubectl(value: str) -> str | None:
    """Return the tag that `kubectl` gives an unquoted value, where that differs from YAML 1.1."""
    if len(value) > _MAX_NUMBER_LENGTH or ":" in value:  # YAML 1.1 would read 1:30 as 90.
        return f"{_TAG}str"
    if _EXPONENT.fullmatch(value):
        return f"{_TAG}float"
    return f"{_TAG}int" if _OCTAL.fullmatch(value) else None


class _Resolver(yaml.resolver.Resolver):
    def resolve(self, kind: type[yaml.Node], value: str, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and (len(value) > _MAX_NUMBER_LENGTH or value == "="):
            return f"{_TAG}str"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


class _Constructor(yaml.constructor.SafeConstructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag in (f"{_TAG}int", f"{_TAG}float") and len(node.value) > _MAX_NUMBER_LENGTH:
                raise ValueError
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):  # Their messages could quote a secret.
            raise syntax_error(node.start_mark, f"this is no {node.tag.removeprefix(_TAG)}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Convert keys to strings, as `kubectl` does when it turns YAML into JSON."""
        return {
            json.dumps(key) if isinstance(key, int | float) else key: value
            for key, value in super().construct_mapping(node, deep).items()
        }

    def construct_text(self, node: yaml.ScalarNode) -> str:
        """Construct a string, and join the surrogate pairs with which JSON escapes an emoji."""
        text = str(self.construct_scalar(node))
        try:
            return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise syntax_error(node.start_mark, "an escape stands for half a character") from None

    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        f"{_TAG}str": construct_text,
        f"{_TAG}timestamp": construct_text,
    }


class PythonYamlLoader(_Constructor, _Composer, _Resolver, yaml.SafeLoader):
    def __init__(self, stream: str) -> None:
        yaml.SafeLoader.__init__(self, stream)
        _Composer.__init__(self)


if yaml.__with_libyaml__:

    class LibyamlLoader(_Constructor, _Composer, _Resolver, yaml.CSafeLoader):
        """Parses with libyaml but composes in Python, because deep nesting overflows libyaml's C stack."""

        def __init__(self, stream: str) -> None:
            yaml.CSafeLoader.__init__(self, stream)
            _Composer.__init__(self)
