"""Answers the calls that describe, list, load and unload models, for both REST and gRPC."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batchyard.errors import MalformedRequest, UnknownModel
from batchyard.gateway.protocols.oip import metadata
from batchyard.gateway.requests import DEFAULT_OPTIONS, Caller, RequestOptions
from batchyard.gateway.service import InferenceService
from batchyard.messages import ServedModel, Signature


@dataclass(frozen=True)
class ModelRepository:
    """The models as one caller sees them. Each `name` has been through `without_version`."""

    service: InferenceService
    caller: Caller
    options: RequestOptions = DEFAULT_OPTIONS

    async def why_not_ready(self, name: str) -> str | None:
        model = await self.service.models.find(name, self.caller, fresh=True)
        return metadata.why_not_ready(model, *await self.service.models.describe([model]))

    async def describe(self, name: str) -> dict[str, Any]:
        _, signature = await self._find_with_signature(name)
        return metadata.describe(name, signature)

    async def configuration(self, name: str) -> dict[str, Any]:
        model, signature = await self._find_with_signature(name)
        assert model.revision
        return metadata.configuration(name, model.revision.max_batch, signature)

    async def index(self, *, only_loaded: bool) -> list[dict[str, Any]]:
        infos = await self.service.models.describe(await self.service.models.usable_models(self.caller))
        return [metadata.index_entry(each) for each in infos if each.state == "loaded" or not only_loaded]

    async def set_loaded(self, name: str, *, load: bool) -> dict[str, Any]:
        info = await self.service.loader.set_loaded(name, self.caller, self.options, load=load)
        return metadata.index_entry(info)

    async def _find_with_signature(self, name: str) -> tuple[ServedModel, Signature]:
        model = await self.service.models.find_resolved(name, self.caller, self.options)
        declared = Signature()
        if model.is_custom or model.is_file:
            declared = await self.service.loader.signature(name, self.caller, self.options)
        return model, metadata.public_signature(model, declared)


def without_version(path: str, service: InferenceService, version: str = "") -> str:
    """Return the name in `NAME/versions/1`, unless the whole path is a model's alias.

    gRPC gives the `version` in a field of its own.
    """
    name, separator, in_path = path.rpartition("/versions/")
    if version:
        name = path
    elif separator and not (service.registry.snapshot and path in service.registry.snapshot):
        version = in_path
    else:
        return path
    if version != metadata.VERSION:
        raise UnknownModel(f"there is no version {version[:80]!r}: every model has only {metadata.VERSION}")
    return name


def check_load_parameters(names: Iterable[str]) -> None:
    """Raise if a caller sends a model's configuration or files, as Triton allows."""
    if given := set(names) - {"unload_dependents"}:
        raise MalformedRequest(
            f"the parameter {min(given)[:80]!r} is not supported: a model's resource declares it"
        )
