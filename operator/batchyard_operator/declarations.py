"""Checks a resource's spec, and applies the chart's defaults. Pure."""

from contextlib import suppress
from dataclasses import dataclass

from batchyard.errors import SetupError, describe
from batchyard.resources import specs
from batchyard.resources.specs import ModelSpec, PoolSpec
from batchyard_operator.objects import MONITOR_VARIABLE, TEMPLATE_VARIABLE, Resource

# Readiness is judged by the first two and liveness by the third, so a pool that changed them would never run.
_RESERVED_ENV = ("BATCHYARD_POOL", TEMPLATE_VARIABLE, MONITOR_VARIABLE)


@dataclass(frozen=True)
class DeclaredPool:
    """It has either a spec or a fault."""

    spec: PoolSpec | None
    fault: str | None = None


@dataclass(frozen=True)
class DeclaredModel:
    spec: ModelSpec
    """With a `fault`, only what an earlier revision needs in order to serve on."""
    pool: DeclaredPool | None
    """Its own, unless it shares one."""
    fault: str | None = None


def pool(resource: Resource, defaults: PoolSpec) -> DeclaredPool:
    try:
        return _with_defaults(specs.parse_model_pool(resource.name, resource.spec), defaults, "spec")
    except SetupError as error:
        return DeclaredPool(None, describe(error))


def model(resource: Resource, defaults: PoolSpec) -> DeclaredModel:
    try:
        spec = specs.parse_model(resource.name, resource.spec)
        own = None if spec.pool else _with_defaults(spec.dedicated_pool, defaults, "spec.dedicatedPool")
        if own and own.spec and (fault := misfit(spec, own.spec)):
            raise SetupError(fault)
    except SetupError as error:
        spec = _salvage(resource)
        return DeclaredModel(
            spec, None if spec.pool else DeclaredPool(None, describe(error)), describe(error)
        )
    return DeclaredModel(spec, own)


def misfit(model: ModelSpec, pool: PoolSpec) -> str | None:
    """Why the model cannot run in the pool. The API server sees neither the defaults nor a ModelPool."""
    return f"spec.engine: {specs.ONNX_RULE}" if model.engine == "onnx" and pool.infer.gpus else None


def _with_defaults(spec: PoolSpec, defaults: PoolSpec, path: str) -> DeclaredPool:
    merged = spec.over(defaults)
    for variable in merged.env:
        if variable.name in _RESERVED_ENV:
            raise SetupError(f"{path}.env: {variable.name} is set by the operator")
    return DeclaredPool(merged)


def _salvage(resource: Resource) -> ModelSpec:
    spec = ModelSpec(source="file://invalid")
    for field in ("aliases", "timeoutSeconds", "maxQueued", "pinned", "apiKeysSecret", "pool"):
        with suppress(SetupError):
            spec = specs.parse_model(resource.name, spec.as_written() | {field: resource.spec.get(field)})
    if spec.api_keys_secret is None and resource.spec.get("apiKeysSecret") is not None:
        # Keys were asked for, so the old revision must not serve without them. No Secret has this name.
        return spec.model_copy(update={"api_keys_secret": ""})
    return spec
