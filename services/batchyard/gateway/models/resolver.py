"""What the gateway knows of the models: the registry, who may reach each, and how each stands."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import InvalidInput, LoadError, MalformedRequest, Unauthorized, UnknownModel
from batchyard.gateway.models.keys import GlobalKeys
from batchyard.gateway.models.permissions import Permissions
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.requests import Deadline, RequestOptions
from batchyard.messages import LoadState, PoolSnapshot, Priority, ServedModel, Stage, loaded_in, states_of
from batchyard.registry.naming import RegistrySnapshot

_NOUNS = {"text": "text", "image": "images"}


class ModelInfo(BaseModel):
    name: str
    aliases: list[str]
    task: str | None
    pool: str
    state: LoadState
    error: str | None
    engine: str | None
    optimizing: bool
    memory_bytes: int | None
    queued: int
    loads: int


class ModelResolver:
    def __init__(self, intake: GatewayClient, mirror: RegistryCache, keyring: GlobalKeys) -> None:
        self._intake, self._mirror, self._keyring = intake, mirror, keyring

    @property
    def catalog(self) -> RegistrySnapshot | None:
        return self._mirror.catalog

    async def refresh(self) -> RegistrySnapshot:
        return await self._mirror.refresh()

    async def latest(self) -> RegistrySnapshot:
        return await self._mirror.latest()

    async def find(self, name: str, terms: RequestOptions, *, fresh: bool = False) -> tuple[ServedModel, str]:
        """The model, if the caller may reach it, and the version of the registry that says so.

        A known one is found without Redis. A refusal is checked there, since the copy may lack a new key.
        """
        catalog = self._mirror.catalog
        if catalog is None or name not in catalog:
            return self._found(await self._mirror.refresh(), name, terms)
        if fresh or catalog.find(name).revision is None:
            catalog = await self.latest()
        try:
            return self._found(catalog, name, terms)
        except Unauthorized:
            return self._found(await self.latest(), name, terms)

    async def checked(self, name: str, terms: RequestOptions) -> ServedModel:
        """Waits until the model has a revision, and so a task."""
        model, _ = await self.find(name, terms, fresh=True)
        deadline = Deadline(min(model.timeout, terms.timeout))
        while model.revision is None:
            await wait_for_revision(model, deadline)
            model, _ = await self.find(name, terms, fresh=True)
        return model

    def _found(self, catalog: RegistrySnapshot, name: str, terms: RequestOptions) -> tuple[ServedModel, str]:
        access = self._access(catalog, terms)
        model = access.find(name)
        if terms.priority is Priority.HIGH:
            access.require_key_for_all("high priority")
        return model, catalog.version

    def _access(self, catalog: RegistrySnapshot, terms: RequestOptions) -> Permissions:
        return Permissions(catalog, self._keyring.keys, terms.key)

    async def reachable(self, terms: RequestOptions) -> list[ServedModel]:
        return self._access(await self.latest(), terms).models()

    async def require_key_for_all(self, action: str, terms: RequestOptions) -> None:
        self._access(await self.latest(), terms).require_key_for_all(action)

    async def describe(self, models: Sequence[ServedModel]) -> list[ModelInfo]:
        surveys = {pool: await self._intake.pool_snapshot(pool) for pool in {model.pool for model in models}}
        return [info(model, surveys[model.pool]) for model in models]

    async def require_some_key(self, terms: RequestOptions) -> None:
        """For a request whose model is named in its body, before that is read."""
        with contextlib.suppress(Unauthorized):
            if self._mirror.catalog:
                return self._access(self._mirror.catalog, terms).require_some_key()
        return self._access(await self.latest(), terms).require_some_key()

    async def embedder(self, kind: str, name: str | None, terms: RequestOptions) -> str:
        """The model to embed `kind` with: the one named, or else the only one that can."""
        if name is None:
            return await self.only_one(lambda model: kind in model.embeds, "embed", _NOUNS[kind], terms)
        model, _ = await self.find(name, terms)
        if model.revision and kind not in model.embeds:
            model, _ = await self.find(name, terms, fresh=True)
            if kind not in model.embeds:
                raise InvalidInput(f"the model {model.name!r} does not embed {_NOUNS[kind]}")
        return name

    async def only_one(
        self, can: Callable[[ServedModel], bool], verb: str, what: str, terms: RequestOptions
    ) -> str:
        """For a request that names no model."""
        models = await self.reachable(terms)
        able = [model.name for model in models if can(model)]
        unknown = [model.name for model in models if model.revision is None]
        if len(able) > 1:
            raise MalformedRequest(f"several models {verb} {what}: add ?model= with one of {_some(able)}")
        if not able and len(unknown) > 1:
            raise LoadError(f"{_some(unknown)} are not loaded yet: add ?model= to say which {verb}s {what}")
        if not able + unknown:
            if terms.key is None and (await self.latest()).any_model_has_keys:
                raise Unauthorized(f"no open model {verb}s {what}: send the header Authorization: Bearer KEY")
            raise UnknownModel(f"no model here {verb}s {what}: GET /models lists those that are served")
        return (able + unknown)[0]


async def wait_for_revision(model: ServedModel, deadline: Deadline) -> None:
    """Waits a moment for a model whose source has not been checked yet, unless that is in vain."""
    if model.error:
        raise LoadError(f"the model cannot be loaded: {model.error}")
    if not deadline.left():
        raise deadline.missed("its pool had not checked the source yet")
    await asyncio.sleep(min(0.1, deadline.left()))


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def info(model: ServedModel, survey: PoolSnapshot) -> ModelInfo:
    revision = model.revision.id if model.revision else ""
    states, loaded = states_of(revision, survey.reports), loaded_in(revision, survey.reports)
    lacking = [state for stage, state in states if stage not in loaded]
    failure = next((state.error for state in lacking if state.error), None if revision else model.error)
    is_loading = any(state.state == "loading" for state in lacking)
    infer = loaded.get(Stage.INFER)
    overall: LoadState = "loading" if is_loading else "cold"
    if failure:
        overall = "failed"
    elif infer:  # workers keep only so many processors, and a missing one is quick to load
        overall = "loading" if is_loading or (model.pinned and len(loaded) < len(Stage)) else "loaded"
    return ModelInfo(
        name=model.name,
        aliases=model.aliases,
        task=model.task,
        pool=model.pool,
        state=overall,
        error=failure
        or (model.error and f"the update failed, so the last revision serves on: {model.error}"),
        engine=infer.engine if infer else None,
        optimizing=infer.optimizing if infer else False,
        memory_bytes=infer.memory_bytes if infer else None,
        queued=survey.queued(revision),
        loads=sum(state.loads for stage, state in states if stage is Stage.INFER),
    )
