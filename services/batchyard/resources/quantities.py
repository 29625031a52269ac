"""Parses and formats sizes as Kubernetes writes them: 8Gi, 500M, or a number of bytes."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

PATTERN = r"^([1-9][0-9]{0,17}(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)([KMGT]i|[kMGT])?$"

_UNITS = {"": 1} | {unit: 1000**power for power, unit in enumerate("kMGT", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGT", 1)}


def to_bytes(size: int | str) -> int:
    match = re.fullmatch(PATTERN, str(size)) if type(size) in (int, str) else None
    if match is None:
        raise ValueError("must be a size above zero, such as 512Mi or 8Gi")
    return max(1, int(Decimal(match[1]) * _UNITS[match[3] or ""]))


def format_bytes(size: int) -> str:
    unit = next((unit for unit in ("Ti", "Gi", "Mi", "Ki") if size >= _UNITS[unit]), "")
    return f"{size / _UNITS[unit]:.4g} {unit}B"


def _checked(size: int | str) -> int | str:
    to_bytes(size)
    return size


Quantity = Annotated[
    int | str,
    PlainValidator(_checked),
    WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": PATTERN, "minimum": 1}),
]
