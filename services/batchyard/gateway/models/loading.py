"""Loads and unloads models on request."""

import asyncio
import itertools

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import LoadError, ModelPinned
from batchyard.gateway.models.info import ModelInfo
from batchyard.gateway.models.resolver import ModelResolver, pause_for_revision
from batchyard.gateway.requests import Caller, Deadline, RequestOptions
from batchyard.messages import (
    TENSOR,
    LoadCommand,
    PoolSnapshot,
    Revision,
    ServedModel,
    Signature,
    Stage,
    loaded_in,
    states_of,
)

MAX_REMEMBERED = 10_000
POLL_SECONDS = 0.025
POLLS_PER_COMMAND = 40
"""The command is repeated about once a second, for any process that has started since."""


class LoadController:
    """Sends a load or unload command to a pool's processes, and polls until their reports show it done."""

    def __init__(self, broker: GatewayClient, models: ModelResolver) -> None:
        self._broker, self._models = broker, models
        self._signatures: dict[str, Signature] = {}
        """The signatures that requests have needed lately, by revision id. A revision never changes."""

    async def set_loaded(
        self, name: str, caller: Caller, options: RequestOptions, *, load: bool
    ) -> ModelInfo:
        """Load or unload a model, and return its new state. This needs a global key."""
        await self._models.require_global_key("loading" if load else "unloading", caller)
        return await self._models.describe_in(*await self._command(name, caller, options, load=load))

    async def signature(self, name: str, caller: Caller, options: RequestOptions) -> Signature:
        """Return the tensors that a custom model or a file declares, which are known only once it is loaded.

        This needs no global key, because any caller of the model could load it with a request.
        """
        model = await self._models.find(name, caller, options, fresh=True)
        pool = await self._broker.pool_snapshot(model.pool)
        if not (model.revision and Stage.INFER in loaded_in(model.revision.id, pool.reports)):
            model, pool = await self._command(name, caller, options, load=True)
        assert model.revision
        return _signature_in(model.revision.id, pool)

    async def cached_signature(
        self, model: ServedModel, caller: Caller, options: RequestOptions
    ) -> Signature:
        """Return the signature of a model that has a revision. Only the first call needs Redis or a load."""
        assert model.revision
        if (signature := self._signatures.get(model.revision.id)) is None:
            signature = await self.signature(model.name, caller, options)
            latest = await self._models.find(model.name, caller, options)
            if latest.revision == model.revision:  # Otherwise the signature may be its successor's.
                self._remember(model.revision, signature)
        return signature

    async def takes_whole_tensors(self, model: ServedModel, caller: Caller, options: RequestOptions) -> bool:
        """Return whether a model's answer would change if a request's tensors were split into rows."""
        if not (model.revision and model.is_file and model.task == TENSOR):
            return False
        return bool((await self.cached_signature(model, caller, options)).is_whole)

    async def revision_takes_whole_tensors(self, revision: Revision) -> bool:
        """Return the same for any revision, which is loaded if need be. The caller must limit the wait."""
        for poll in itertools.count():
            if revision.id in self._signatures:
                break
            pool = await self._broker.pool_snapshot(revision.pool)
            if _is_loaded(revision.id, pool):
                self._remember(revision, _signature_in(revision.id, pool))
                break
            if poll % POLLS_PER_COMMAND == 0:
                await self._broker.send_command(revision.pool, LoadCommand(revision.id, True))
            await asyncio.sleep(POLL_SECONDS)
        return bool(self._signatures[revision.id].is_whole)

    async def count_loads(self, revision: Revision) -> int:
        """Return the most times that any one process has loaded the revision."""
        pool = await self._broker.pool_snapshot(revision.pool)
        return max((state.loads for _, state in states_of(revision.id, pool.reports)), default=0)

    def _remember(self, revision: Revision, signature: Signature) -> None:
        if len(self._signatures) >= MAX_REMEMBERED:
            del self._signatures[next(iter(self._signatures))]
        self._signatures[revision.id] = signature

    async def _command(
        self, name: str, caller: Caller, options: RequestOptions, *, load: bool
    ) -> tuple[ServedModel, PoolSnapshot]:
        model = await self._models.find(name, caller, options)
        if model.pinned and not load:
            raise ModelPinned(f"{model.name!r} is pinned, or has a pool of its own, so it stays loaded")
        deadline = Deadline(options.timeout_for(model))
        before = await self._broker.pool_snapshot(model.pool)
        for poll in itertools.count():
            model = await self._models.find(name, caller, options, fresh=True)
            if model.revision is None and load:
                await pause_for_revision(model, deadline)
                continue
            revision = model.revision.id if model.revision else ""
            if poll % POLLS_PER_COMMAND == 0:
                await self._broker.send_command(model.pool, LoadCommand(revision, load))
            await asyncio.sleep(POLL_SECONDS)
            pool = await self._broker.pool_snapshot(model.pool)
            if _is_loaded(revision, pool) if load else _was_evicted(revision, before, pool):
                break
            if not deadline.remaining():
                raise deadline.no_answer_error(
                    "the load carries on" if load else "a batch or a load was still running"
                )
        return model, pool


def _signature_in(revision: str, pool: PoolSnapshot) -> Signature:
    return loaded_in(revision, pool.reports)[Stage.INFER].signature or Signature()


def _is_loaded(revision: str, pool: PoolSnapshot) -> bool:
    """Return whether every stage has the revision. Raise if all of a stage's attempts have failed."""
    for stage in Stage:
        states = [state for each, state in states_of(revision, pool.reports) if each is stage]
        if states and all(state.backing_off for state in states):
            raise LoadError(f"the model cannot be loaded: {states[0].error}")
    return len(loaded_in(revision, pool.reports)) == len(Stage)


def _was_evicted(revision: str, before: PoolSnapshot, after: PoolSnapshot) -> bool:
    """Return whether infer evicted the revision. A higher count of loads shows an eviction and a reload."""
    loads = {each.process: each.models[revision].loads for each in before.reports if revision in each.models}
    return not any(
        state.state in ("loaded", "loading") and state.loads == loads.get(report.process)
        for report in after.reports
        if report.stage is Stage.INFER and (state := report.models.get(revision))
    )
