"""Turns the name that a caller gave, or the lack of one, into a model that the caller may use."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import (
    CandidateGone,
    InvalidInput,
    LoadError,
    MalformedRequest,
    Unauthorized,
    UnknownModel,
    list_names,
)
from batchyard.gateway.models.info import ModelInfo, model_info
from batchyard.gateway.models.keys import GlobalKeys
from batchyard.gateway.models.permissions import Permissions
from batchyard.gateway.models.progress import ProgressReader
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.tenants import Tenant, identify
from batchyard.gateway.requests import DEFAULT_OPTIONS, Caller, Deadline, RequestOptions
from batchyard.messages import PoolSnapshot, Priority, RolloutCandidate, RolloutPhase, ServedModel
from batchyard.registry.naming import RegistrySnapshot

UNRESOLVED = "its pool had not checked the source yet"
"""Why a request timed out, if its model had no revision."""
_NOUNS = {"text": "text", "image": "images"}


class ModelResolver:
    """Finds models for callers, on the event loop. Every lookup checks the caller's key.

    A known model is found in the cached registry, without Redis. A lookup is refused only after the registry
    has been read again, because the cached copy may lack a new model or a new key.
    """

    def __init__(
        self, broker: GatewayClient, registry: RegistryCache, keys: GlobalKeys, progress: ProgressReader
    ) -> None:
        self._broker, self._registry, self._keys, self._progress = broker, registry, keys, progress
        self._choices: dict[tuple[str, str, str | None], str] = {}
        """What `choose_only` has chosen, by job and known key, so that it need not search each time."""
        self._chosen_under: tuple[object, object] = None, None
        """The registry and the global keys for which those choices hold."""

    async def find(
        self, name: str, caller: Caller, options: RequestOptions = DEFAULT_OPTIONS, *, fresh: bool = False
    ) -> ServedModel:
        """Return the model if the caller may use it with these options. `fresh` reads the registry first."""
        model, _ = await self.find_versioned(name, caller, options, fresh=fresh)
        return model

    async def find_versioned(
        self, name: str, caller: Caller, options: RequestOptions, *, fresh: bool = False
    ) -> tuple[ServedModel, str]:
        """Return what `find` does, and the version of the registry in which the model was found."""
        registry = self._registry.snapshot
        if registry is None or name not in registry:
            return self._authorize(await self._registry.refresh(), name, caller, options)
        if fresh or registry.find(name).revision is None:
            registry = await self._registry.latest()
        try:
            return self._authorize(registry, name, caller, options)
        except Unauthorized:
            return self._authorize(await self._registry.latest(), name, caller, options)

    async def find_resolved(self, name: str, caller: Caller, options: RequestOptions) -> ServedModel:
        """Find a model, and wait until its pool has resolved its source, so that its task is known."""
        model = await self.find(name, caller, options, fresh=True)
        deadline = Deadline(options.timeout_for(model))
        while model.revision is None:
            await pause_for_revision(model, deadline)
            model = await self.find(name, caller, options, fresh=True)
        return model

    def find_candidate(self, candidate: RolloutCandidate) -> tuple[ServedModel, str]:
        """Return the model as its candidate would serve it, and the cached registry's version.

        No key is checked. It raises `CandidateGone` unless the candidate is under test or has been promoted.
        """
        registry, name = self._registry.snapshot, candidate.revision.model
        if registry and registry.has_model(name):
            model = registry.find(name)
            if model.revision_name == candidate.name:
                return model, registry.version
            current = model.candidate
            if current and current.name == candidate.name and current.phase is not RolloutPhase.REJECTED:
                return model.as_candidate(), registry.version
        raise CandidateGone(f"revision {candidate.name} is no longer being tested")

    def tenant(self, model: ServedModel, caller: Caller) -> Tenant:
        """Return the tenant of a caller that `find` has authorized for the model."""
        registry = self._registry.snapshot
        assert registry, "a model has been found in it"
        return identify(model, registry.key_names_of(model.name), self._keys.names, caller)

    async def permissions(self, caller: Caller) -> Permissions:
        """Return the caller's rights under the registry as it is now."""
        return self._permissions(await self._registry.latest(), caller)

    async def usable_models(self, caller: Caller) -> list[ServedModel]:
        return (await self.permissions(caller)).usable_models()

    async def describe(self, models: Sequence[ServedModel]) -> list[ModelInfo]:
        pools = {pool: await self._broker.pool_snapshot(pool) for pool in {model.pool for model in models}}
        rollouts = await self._progress.read(models)
        return [model_info(model, pools[model.pool], rollouts.get(model.name)) for model in models]

    async def describe_in(self, model: ServedModel, pool: PoolSnapshot) -> ModelInfo:
        """Describe a model whose pool has just been read."""
        return model_info(model, pool, (await self._progress.read([model])).get(model.name))

    async def require_global_key(self, action: str, caller: Caller) -> None:
        self._permissions(await self._registry.latest(), caller).require_global_key(action)

    async def require_any_key(self, caller: Caller) -> None:
        """Refuse a caller with no valid key, for a route that must read the body to learn the model."""
        with contextlib.suppress(Unauthorized):
            if self._registry.snapshot:
                return self._permissions(self._registry.snapshot, caller).require_any_key()
        return self._permissions(await self._registry.latest(), caller).require_any_key()

    async def choose_embedder(
        self, kind: str, name: str | None, caller: Caller, options: RequestOptions
    ) -> str:
        """Return the name of the model to embed `kind` with: the one named, or else the only one that can."""
        if name is None:
            return await self.choose_only(lambda model: kind in model.embeds, "embed", _NOUNS[kind], caller)
        model = await self.find(name, caller, options)
        if model.revision and kind not in model.embeds:
            model = await self.find(name, caller, options, fresh=True)
            if kind not in model.embeds:
                raise InvalidInput(f"the model {model.name!r} does not embed {_NOUNS[kind]}")
        return name

    async def choose_only(
        self,
        is_suitable: Callable[[ServedModel], bool],
        verb: str,
        noun: str,
        caller: Caller,
        advice: str = "add ?model=",
    ) -> str:
        """Return the name of the caller's only suitable model, for a request that names none.

        If none is known to be suitable, a single model whose task is still unknown is tried. `verb` and
        `noun` describe the job in errors, as in "several models embed images". They must determine which
        models are suitable, because the choice is remembered under them. `advice` says how to name a model.
        """
        registry, global_keys = await self._registry.latest(), self._keys.names
        if self._chosen_under[0] is not registry or self._chosen_under[1] is not global_keys:
            self._choices, self._chosen_under = {}, (registry, global_keys)
        permissions = self._permissions(registry, caller)
        job = verb, noun, caller.key_digest if permissions.is_key_known else None
        if job in self._choices:
            return self._choices[job]
        models = permissions.usable_models()
        suitable = [model.name for model in models if is_suitable(model)]
        unknown = [model.name for model in models if model.revision is None]
        if len(suitable) > 1:
            raise MalformedRequest(
                f"several models {verb} {noun}: {advice} with one of {list_names(suitable, 5)}"
            )
        if not suitable and len(unknown) > 1:
            raise LoadError(
                f"{list_names(unknown, 5)} are not loaded yet: {advice} to say which {verb}s {noun}"
            )
        if not suitable + unknown:
            if caller.key_digest is None and registry.any_model_has_keys:
                raise Unauthorized(f"no open model {verb}s {noun}: send the header Authorization: Bearer KEY")
            raise UnknownModel(f"no model here {verb}s {noun}: GET /models lists those that are served")
        self._choices[job] = (suitable + unknown)[0]
        return self._choices[job]

    def _authorize(
        self, registry: RegistrySnapshot, name: str, caller: Caller, options: RequestOptions
    ) -> tuple[ServedModel, str]:
        permissions = self._permissions(registry, caller)
        model = permissions.find(name)
        # A quota's priority replaces this rule: it either grants high priority, or lowers the request.
        if options.priority is Priority.HIGH and self.tenant(model, caller).quota.priority is None:
            permissions.require_global_key("high priority")
        return model, registry.version

    def _permissions(self, registry: RegistrySnapshot, caller: Caller) -> Permissions:
        return Permissions(registry, self._keys.names if self._keys.are_required else None, caller)


async def pause_for_revision(model: ServedModel, deadline: Deadline) -> None:
    """Sleep briefly for a model that has no revision yet, or raise if more waiting would not help."""
    if model.error:
        raise LoadError(f"the model cannot be loaded: {model.error}")
    if not deadline.remaining():
        raise deadline.no_answer_error(UNRESOLVED)
    await asyncio.sleep(min(0.1, deadline.remaining()))
