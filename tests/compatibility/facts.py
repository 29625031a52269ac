"""Describes a public interface as a flat mapping of facts, and compares two such mappings.

A fact is a path and a value, such as `"serve --port maximum": 65535`. New code is compatible with a release
when it keeps every fact of that release. It may add as many as it likes.
"""

import json
import math

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength")


def flatten(value, path, ignore=()):
    """Return a fact for each leaf of a JSON value, except those under a key in `ignore`.

    A list's items go by their names where they have any, so that new items can be inserted. A string that
    holds a JSON object is read as one.
    """
    if isinstance(value, str) and value.startswith('{"'):
        value = json.loads(value)
    if isinstance(value, list):
        value = {_name_of(item, index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return {path: value}
    return {
        leaf_path: leaf
        for key, child in value.items()
        if key not in ignore
        for leaf_path, leaf in flatten(child, f"{path}.{key}", ignore).items()
    }


def _name_of(item, index):
    return (isinstance(item, dict) and (item.get("name") or item.get("type"))) or index


def of_schema(schema, path, root=None):
    """Return the fields of a JSON Schema, with their types, defaults, choices and bounds.

    References are followed within `root`, so that the names of Python classes are not among the facts.
    """
    root = root or schema
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        schema = target | {key: value for key, value in schema.items() if key != "$ref"}
    facts = {f"{path} {key}": schema[key] for key in (*_LOWER_BOUNDS, *_UPPER_BOUNDS) if key in schema}
    if "default" in schema:
        facts |= flatten(schema["default"], f"{path} default")
    types = schema.get("type", [])
    facts |= {f"{path} is {name}": True for name in ([types] if isinstance(types, str) else types)}
    facts |= {f"{path} may be {choice}": True for choice in schema.get("enum", [])}
    for alternative in (*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])):
        facts |= of_schema(alternative, path, root)
    for name, field in schema.get("properties", {}).items():
        facts |= of_schema(field, f"{path}.{name}", root) or {f"{path}.{name}": True}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            facts |= of_schema(schema[key], f"{path}[]", root)
    return facts


def differences(changed, plain):
    """Return the facts of `changed` that `plain` lacks, which shows what some settings did."""
    return dict(changed.items() - plain.items())


def broken(recorded, current):
    """Return a sentence for each recorded fact that no longer holds."""
    return [
        f"{path}: was {old!r}, and is {f'now {current[path]!r}' if path in current else 'gone'}"
        for path, old in recorded.items()
        if not _holds(path, old, current)
    ]


def _holds(path, old, current):
    last_word = path.rpartition(" ")[2]
    if last_word in _LOWER_BOUNDS:
        return current.get(path, old) <= old
    if last_word in _UPPER_BOUNDS:
        return current.get(path, old) >= old
    if path not in current:
        return False
    if isinstance(old, float) and isinstance(current[path], float):
        return math.isclose(old, current[path], abs_tol=1e-4)  # Processors round differently.
    return current[path] == old
