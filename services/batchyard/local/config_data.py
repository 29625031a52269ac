"""ConfigMaps and Secrets that lie among the models, and the variables and keys that come from them."""

import base64
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchyard.errors import SetupError
from batchyard.registry.keys import digests
from batchyard.resources.specs import PoolSpec

CONFIG_MAP, SECRET = "ConfigMap", "Secret"
LONGEST_VARIABLE_BYTES = 128 * 1024
"""Linux starts no program that is given a longer one."""

_IS_BASE64 = {CONFIG_MAP: {"data": False, "binaryData": True}, SECRET: {"data": True, "stringData": False}}
_KEY = re.compile(r"(?!\.$|\.\.)[-.\w]{1,253}", re.ASCII)
_WHOLE = {"configMapRef": CONFIG_MAP, "secretRef": SECRET}
_ONE_KEY = {"configMapKeyRef": CONFIG_MAP, "secretKeyRef": SECRET}


@dataclass(frozen=True)
class ConfigData:
    """A ConfigMap or a Secret. It may be meant for another program, so a `fault` counts only on use."""

    kind: str
    name: str
    values: dict[str, bytes] = field(repr=False)
    fault: str | None = None


ConfigDataIndex = Mapping[tuple[str, str], ConfigData]
"""By kind and name."""


def read_config_data(kind: str, name: str, document: Mapping[str, Any]) -> ConfigData:
    try:
        return ConfigData(kind, name, dict(_values(kind, document)))
    except SetupError as error:
        return ConfigData(kind, name, {}, f"the {kind} {name!r} cannot be used: {error}")


def _values(kind: str, document: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    for section, is_base64 in _IS_BASE64[kind].items():
        values = document.get(section) or {}
        if not isinstance(values, dict):
            raise SetupError(f"{section} must be a mapping")
        for key, value in values.items():
            if not _KEY.fullmatch(str(key)):
                raise SetupError(f"each key of {section} must be letters, digits, '-', '_' and '.'")
            if not isinstance(text := "" if value is None else value, str):
                raise SetupError(f"{section}.{key} must be text: put it in quotes")
            try:
                content = (
                    base64.b64decode("".join(text.split()), validate=True) if is_base64 else text.encode()
                )
            except ValueError:
                raise SetupError(f"{section}.{key} must be base64") from None
            yield str(key), content


def api_keys(name: str, bundles: ConfigDataIndex) -> tuple[tuple[str, ...], str | None]:
    """The digests of a Secret's values, or why there are none."""
    bundle = bundles.get((SECRET, name))
    if bundle is None:
        return (), f"there is no Secret {name!r}: declare it in one of the files"
    if keys := digests(bundle.values.values()):
        return keys, None
    return (), bundle.fault or f"the Secret {name!r} holds no key: give it one under stringData"


def environment(pool: PoolSpec, bundles: ConfigDataIndex) -> tuple[dict[str, str], list[str]]:
    """The pool's variables, and why some are left out. Those that only a cluster can give are no fault."""
    values: dict[str, bytes] = {}
    faults = []
    for source in pool.env_from:
        for bundle, _ in _referred(source, _WHOLE, bundles):
            faults += [bundle.fault] if bundle.fault else []
            values |= {f"{source.get('prefix') or ''}{key}": value for key, value in bundle.values.items()}
    for variable in pool.env:
        if not variable.value_from:
            values[variable.name] = variable.value.encode()
        for bundle, reference in _referred(variable.value_from or {}, _ONE_KEY, bundles):
            if (key := str(reference.get("key"))) in bundle.values:
                values[variable.name] = bundle.values[key]
            elif bundle.fault or not reference.get("optional"):
                why = bundle.fault or f"the {bundle.kind} {bundle.name!r} has no key {key!r}"
                faults.append(f"{variable.name} is not set: {why}")
    unfit = [name for name, value in values.items() if not _fits(name, value)]
    faults += [f"{name} is not set: a variable cannot have that name, size or content" for name in unfit]
    return {name: os.fsdecode(value) for name, value in values.items() if name not in unfit}, faults


def _referred(
    source: Mapping[str, Any], kinds: Mapping[str, str], bundles: ConfigDataIndex
) -> Iterator[tuple[ConfigData, Mapping[str, Any]]]:
    for field_name, kind in kinds.items():
        reference = source.get(field_name)
        if isinstance(reference, dict) and (bundle := bundles.get((kind, str(reference.get("name"))))):
            yield bundle, reference


def _fits(name: str, value: bytes) -> bool:
    entry = name.encode() + b"=" + value
    return "=" not in name and b"\0" not in entry and len(entry) < LONGEST_VARIABLE_BYTES
