"""Runs the test before a cutover on one candidate, through all three stages."""

import asyncio
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import BatchyardError, BrokerUnavailable, CandidateGone, DeadlineExceeded, LoadError
from batchyard.gateway.dispatch.inflight import DispatchServices
from batchyard.gateway.models.keys import GlobalKeys
from batchyard.gateway.models.progress import ProgressReader
from batchyard.gateway.models.resolver import ModelResolver
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.requests import RequestOptions
from batchyard.gateway.rollouts.candidate_calls import CandidateCaller
from batchyard.messages import Failure, Priority, RolloutCandidate, ServedModel, Signature, states_of
from batchyard.settings import Settings
from batchyard.tasks import catalog
from batchyard.tasks.examples import ExampleCall, ExampleSteps, run_examples, run_sample

MIN_CALL_SECONDS = 20
"""An example's call may take this long whatever the model's timeout, since a first call is often slow."""
DEADLINE_FACTOR = 3
"""A request's deadline is this many times the limit of one call, so that a hang is reported before it."""
MAX_DEADLINE_SECONDS = 7200
RETRY_SECONDS, MAX_RETRY_SECONDS = 0.1, 5
_TRANSIENT_STATUSES = 429, 503, 504


class _ExampleResolver(ModelResolver):
    """Finds a candidate without its default parameters, which an `ExampleCall` holds or leaves out."""

    def find_candidate(self, candidate: RolloutCandidate) -> tuple[ServedModel, str]:
        model, version = super().find_candidate(candidate)
        return replace(model, parameters={}, timeout=max(model.timeout, MIN_CALL_SECONDS)), version


def services_for_examples(
    live: DispatchServices, keys: GlobalKeys, progress: ProgressReader
) -> DispatchServices:
    """Return the services of live requests, changed so that examples can be dispatched with them."""
    # Only the replay of a lost item tells a crash that the example causes from one that it merely meets.
    settings = live.settings.model_copy(update={"replay": True})
    return live._replace(
        settings=settings, models=_ExampleResolver(live.broker, live.registry, keys, progress)
    )


class ExampleCaller:
    """Sends the requests that `tasks.examples` asks for, from the gateway's event loop.

    Trouble that is not the candidate's fault never reaches the verdict: the request is sent again, until the
    caller cancels the test.
    """

    def __init__(self, caller: CandidateCaller, broker: GatewayClient, settings: Settings) -> None:
        """`caller` must dispatch with the services that `services_for_examples` returns."""
        self._caller, self._broker, self._settings = caller, broker, settings

    async def test(self, model: ServedModel, candidate: RolloutCandidate) -> str | None:
        """Return the reason to reject the candidate, or None if it has passed."""
        task = catalog.find(candidate.task)
        if task and model.revision and not candidate.revision.custom:
            sample = run_sample(
                task, await self._signature(candidate), candidate.parameters, model.parameters
            )
            if failure := await self._drive(sample, model, candidate):
                return failure
        return await self._drive(run_examples(candidate.examples, candidate.parameters), model, candidate)

    async def _signature(self, candidate: RolloutCandidate) -> Signature | None:
        revision = candidate.revision
        while revision.is_file:
            try:
                states = states_of(revision.id, (await self._broker.pool_snapshot(revision.pool)).reports)
                return next((state.signature for _, state in states if state.signature), None)
            except BrokerUnavailable:
                await asyncio.sleep(RETRY_SECONDS)
        return None

    async def _drive(
        self, steps: ExampleSteps, model: ServedModel, candidate: RolloutCandidate
    ) -> str | None:
        outcome = None
        while True:
            try:
                call = steps.send(outcome)
            except StopIteration as end:
                failure: str | None = end.value
                return failure
            outcome = await self._outcome(
                call, model, _serving(model, candidate) if call.is_for_serving else candidate
            )

    async def _outcome(self, call: ExampleCall, model: ServedModel, target: RolloutCandidate) -> Any:
        seconds, pause = DEADLINE_FACTOR * max(model.timeout, MIN_CALL_SECONDS), RETRY_SECONDS
        while True:
            try:
                return await self._send(call, replace(model, timeout=seconds), target)
            except BatchyardError as error:
                if call.is_for_serving and error.code == LoadError.code:
                    return UNSET
                if not (isinstance(error, CandidateGone) or error.status in _TRANSIENT_STATUSES):
                    return Failure.of(error)
                if error.code == DeadlineExceeded.code:  # A cold start or a long queue needs more time.
                    seconds = max(seconds, min(2 * seconds, MAX_DEADLINE_SECONDS))
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RETRY_SECONDS)

    async def _send(self, call: ExampleCall, model: ServedModel, target: RolloutCandidate) -> Any:
        request = request_from_values(call.each_input, call.is_list, call.parameters, self._settings)
        # After an edit of the parameters alone, the request shares the queue of live ones, which may be full.
        priority = Priority.HIGH if target.revision == model.revision else Priority.NORMAL
        result = await self._caller.call(model, target, request, RequestOptions(priority))
        return call.body(
            [msgspec.json.decode(each.answer) for each in result.replies], catalog.find(target.task)
        )


def _serving(model: ServedModel, candidate: RolloutCandidate) -> RolloutCandidate:
    """Describe the serving revision as a candidate, which is all that a `CandidateCaller` can call."""
    assert model.revision
    return replace(candidate, revision=model.revision, parameters_id=model.parameters_id, task=model.task)
