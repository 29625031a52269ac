"""Checks a resource's spec, and applies the chart's defaults. Pure."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from batchyard.errors import SetupError, describe
from batchyard.resources import specs
from batchyard.resources.specs import ModelSpec, PoolSpec
from batchyard_operator.kube.objects import CustomResource, ObjectVersion

_T = TypeVar("_T")


@dataclass(frozen=True)
class ParsedPool:
    """It has either a spec or a fault."""

    spec: PoolSpec | None
    fault: str | None = None


@dataclass(frozen=True)
class ParsedModel:
    spec: ModelSpec
    """With a `fault`, only what an earlier revision needs in order to serve on."""
    pool: ParsedPool | None
    """Its own, unless it shares one."""
    fault: str | None = None


class SpecParser:
    """Checks each spec once, however many plans it is in."""

    def __init__(self, defaults: PoolSpec) -> None:
        self._defaults = defaults
        self._models: dict[ObjectVersion, ParsedModel] = {}
        self._pools: dict[ObjectVersion, ParsedPool] = {}

    def of_models(self, resources: Iterable[CustomResource]) -> list[tuple[CustomResource, ParsedModel]]:
        return self._check(resources, model, self._models)

    def of_pools(self, resources: Iterable[CustomResource]) -> list[tuple[CustomResource, ParsedPool]]:
        return self._check(resources, pool, self._pools)

    def _check(
        self,
        resources: Iterable[CustomResource],
        check: Callable[[CustomResource, PoolSpec], _T],
        known: dict[ObjectVersion, _T],
    ) -> list[tuple[CustomResource, _T]]:
        # The garbage collector is at work on what is being deleted: do not fight it.
        alive = [each for each in resources if not each.stamp.deleting]
        checked = [(each, known.get(each.stamp) or check(each, self._defaults)) for each in alive]
        known.clear()
        known.update((resource.stamp, declared) for resource, declared in checked)
        return checked


def pool(resource: CustomResource, defaults: PoolSpec) -> ParsedPool:
    try:
        return ParsedPool(specs.parse_model_pool(resource.name, resource.spec).with_defaults(defaults))
    except SetupError as error:
        return ParsedPool(None, describe(error))


def model(resource: CustomResource, defaults: PoolSpec) -> ParsedModel:
    try:
        spec = specs.parse_model(resource.name, resource.spec)
        own = None if spec.pool else ParsedPool(spec.dedicated_pool.with_defaults(defaults))
        if own and own.spec and (fault := spec.conflict_with(own.spec)):
            raise SetupError(fault)
    except SetupError as error:
        spec, fault = _salvage(resource), describe(error)
        return ParsedModel(spec, None if spec.pool else ParsedPool(None, fault), fault)
    return ParsedModel(spec, own)


def _salvage(resource: CustomResource) -> ModelSpec:
    spec = ModelSpec(source="file://invalid")
    for field in ("aliases", "timeoutSeconds", "maxQueued", "pinned", "apiKeysSecret", "pool"):
        with suppress(SetupError):
            spec = specs.parse_model(resource.name, spec.as_written() | {field: resource.spec.get(field)})
    if spec.api_keys_secret is None and resource.spec.get("apiKeysSecret") is not None:
        # Keys were asked for, so the old revision must not serve without them. No Secret has this name.
        return spec.model_copy(update={"api_keys_secret": ""})
    return spec
