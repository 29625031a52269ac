"""`/load` and `/unload`: tells a pool's processes, and waits until their reports show it done."""

import asyncio
import itertools

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import LoadError, ModelPinned
from batchyard.gateway.models.resolver import ModelInfo, ModelResolver, info, wait_for_revision
from batchyard.gateway.requests import Deadline, RequestOptions
from batchyard.messages import LoadCommand, PoolSnapshot, ServedModel, Signature, Stage, loaded_in, states_of

LOOK_SECONDS = 0.025
LOOKS_AN_ORDER = 40
"""The order is given again now and then, for a process that has started since."""


class LoadController:
    def __init__(self, intake: GatewayClient, directory: ModelResolver) -> None:
        self._intake, self._directory = intake, directory

    async def carry_out(self, name: str, terms: RequestOptions, *, load: bool) -> ModelInfo:
        await self._directory.require_key_for_all("loading" if load else "unloading", terms)
        return info(*await self._see_to(name, terms, load=load))

    async def signature(self, name: str, terms: RequestOptions) -> Signature:
        """A custom model's, which is known only once it is loaded. Whoever may call it may have it loaded."""
        model, _ = await self._directory.find(name, terms, fresh=True)
        survey = await self._intake.pool_snapshot(model.pool)
        if not (model.revision and Stage.INFER in loaded_in(model.revision.id, survey.reports)):
            model, survey = await self._see_to(name, terms, load=True)
        assert model.revision
        return loaded_in(model.revision.id, survey.reports)[Stage.INFER].signature or Signature()

    async def _see_to(
        self, name: str, terms: RequestOptions, *, load: bool
    ) -> tuple[ServedModel, PoolSnapshot]:
        model, _ = await self._directory.find(name, terms)
        if model.pinned and not load:
            raise ModelPinned(f"{model.name!r} is pinned, or has a pool of its own, so it stays loaded")
        deadline = Deadline(min(model.timeout, terms.timeout))
        before = await self._intake.pool_snapshot(model.pool)
        for look in itertools.count():
            model, _ = await self._directory.find(name, terms, fresh=True)
            if model.revision is None and load:
                await wait_for_revision(model, deadline)
                continue
            revision = model.revision.id if model.revision else ""
            if look % LOOKS_AN_ORDER == 0:
                await self._intake.send_command(model.pool, LoadCommand(revision, load))
            await asyncio.sleep(LOOK_SECONDS)
            survey = await self._intake.pool_snapshot(model.pool)
            if _is_loaded(revision, survey) if load else _was_evicted(revision, before, survey):
                break
            if not deadline.left():
                raise deadline.missed(
                    "the load carries on" if load else "a batch or a load was still running"
                )
        return model, survey


def _is_loaded(revision: str, survey: PoolSnapshot) -> bool:
    for stage in Stage:
        states = [state for each, state in states_of(revision, survey.reports) if each is stage]
        if states and all(state.backing_off for state in states):
            raise LoadError(f"the model cannot be loaded: {states[0].error}")
    return len(loaded_in(revision, survey.reports)) == len(Stage)


def _was_evicted(revision: str, before: PoolSnapshot, after: PoolSnapshot) -> bool:
    """Its callers may have had it loaded again since, which its count of loads shows."""
    loads = {each.process: each.models[revision].loads for each in before.reports if revision in each.models}
    return not any(
        state.state in ("loaded", "loading") and state.loads == loads.get(report.process)
        for report in after.reports
        if report.stage is Stage.INFER and (state := report.models.get(revision))
    )
