"""Names the two kinds of resource, and parses their specs. Other packages import the specs from here."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from batchyard.errors import SetupError
from batchyard.resources.base import NAME_LENGTH, NAME_PATTERN, NAME_RULE, Spec
from batchyard.resources.models import ModelSpec, config_map_of, pvc_of
from batchyard.resources.pools import InferSpec, PoolSpec, WorkerSpec

__all__ = [
    "API_VERSION",
    "GROUP",
    "KIND",
    "NAME_LENGTH",
    "PLURAL",
    "POOL_KIND",
    "POOL_PLURAL",
    "VERSION",
    "InferSpec",
    "ModelSpec",
    "PoolSpec",
    "WorkerSpec",
    "config_map_of",
    "parse_model",
    "parse_model_pool",
    "parse_pool",
    "pvc_of",
]

GROUP = "batchyard.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceModel"
PLURAL = "inferencemodels"
POOL_KIND = "ModelPool"
POOL_PLURAL = "modelpools"

_S = TypeVar("_S", bound=Spec)


def parse_model(name: object, spec: object) -> ModelSpec:
    """Parse an `InferenceModel`, or raise a SetupError that names each field at fault."""
    _check_name(name)
    return _parse(ModelSpec, spec, "spec")


def parse_model_pool(name: object, spec: object) -> PoolSpec:
    """Parse a `ModelPool` in the same way. Its spec may be left out."""
    _check_name(name)
    return _parse(PoolSpec, {} if spec is None else spec, "spec")


def parse_pool(spec: object) -> PoolSpec:
    """Parse a pool's spec that has no name, such as the chart's defaults."""
    return _parse(PoolSpec, spec, "pool")


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or len(name) > NAME_LENGTH:
        raise SetupError(f"metadata.name {NAME_RULE}" if name else "metadata.name is required")


def _parse(kind: type[_S], data: object, root: str) -> _S:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise SetupError("; ".join(_describe_fault(root, fault) for fault in error.errors())) from None


def _describe_fault(root: str, fault: Mapping[str, Any]) -> str:
    message = "must be a mapping" if fault["type"] == "model_type" else fault["msg"]
    if fault["type"] == "string_pattern_mismatch" and fault["loc"][0] == "custom":
        message = "must be module:Class, such as model:Scale for the class Scale in model.py"
    elif fault["type"] == "string_type" and isinstance(fault["input"], int | float):
        message += ": put it in quotes"
    return f"{'.'.join(map(str, (root, *fault['loc'])))}: {message.removeprefix('Value error, ')}"
