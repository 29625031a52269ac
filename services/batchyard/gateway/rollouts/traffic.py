"""Routes the requests of the models whose candidate gets live traffic, and writes the evidence to Redis."""

import asyncio
import contextlib
from typing import NamedTuple, TypeVar

from batchyard.broker.rollout_client import RolloutClient
from batchyard.errors import BrokerUnavailable
from batchyard.gateway.budget import MemoryBudget
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.runner import RequestRunner
from batchyard.gateway.models.loading import LoadController
from batchyard.gateway.requests import Render
from batchyard.gateway.rollouts.canary import Canary
from batchyard.gateway.rollouts.candidate_runs import CandidateTraffic
from batchyard.gateway.rollouts.copy_sender import CopySender
from batchyard.gateway.rollouts.evidence import EvidenceCounter
from batchyard.gateway.rollouts.shadow import Shadow
from batchyard.gateway.telemetry.rollouts import RolloutMetrics
from batchyard.messages import RolloutCandidate, RolloutPhase, ServedModel
from batchyard.registry.naming import RegistrySnapshot

T = TypeVar("T")

FLUSH_SECONDS = 0.25
CLOSE_SECONDS = 1


def gets_traffic(model: ServedModel) -> bool:
    """Return whether a model has a candidate that is being tested in shadow or canary mode."""
    return model.candidate is not None and model.candidate.phase is RolloutPhase.TRAFFIC


class _ActiveRollout(NamedTuple):
    mode: Canary | Shadow
    evidence: EvidenceCounter


class RolloutTraffic:
    """Holds a `Canary` or a `Shadow` for each candidate that this gateway has had a request for.

    Everything runs on the gateway's event loop. Counts reach Redis a few times a second. Those of a write
    that fails are dropped, because a second try might count them twice, and lost evidence only delays a
    decision.
    """

    def __init__(
        self,
        runner: RequestRunner,
        loader: LoadController,
        budget: MemoryBudget,
        client: RolloutClient,
        metrics: RolloutMetrics,
    ) -> None:
        self._runner, self._loader = runner, loader
        self._budget, self._client, self._metrics = budget, client, metrics
        self._rollouts: dict[str, _ActiveRollout] = {}
        """The rollout of each candidate, by its id."""
        self._senders: dict[str, CopySender] = {}
        """The sender of the copies for each pool, by its name."""
        budget.shed = self._drop_copies

    async def answer(self, admitted: AdmittedRequest, render: Render[T]) -> T:
        """Answer a request to a model that `gets_traffic`."""
        candidate = admitted.model.candidate
        assert candidate
        if candidate.id not in self._rollouts:
            self._rollouts[candidate.id] = self._start(candidate)
        return await self._rollouts[candidate.id].mode.answer(admitted, render)

    def on_registry_change(self, registry: RegistrySnapshot) -> None:
        """Forget the candidates that have been promoted, rejected or replaced, and drop their copies."""
        if not self._rollouts:
            return
        active = {
            each.candidate.id: each.candidate
            for each in registry.models
            if each.candidate and gets_traffic(each)
        }
        for id in self._rollouts.keys() - active.keys():
            if isinstance(mode := self._rollouts.pop(id).mode, Shadow):
                mode.close()
        for pool in self._senders.keys() - {each.revision.pool for each in active.values()}:
            del self._senders[pool]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_SECONDS)
            await self._flush()

    async def close(self) -> None:
        self._drop_copies()
        for sender in self._senders.values():
            sender.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_SECONDS):
                await self._flush()

    def _start(self, candidate: RolloutCandidate) -> _ActiveRollout:
        evidence = EvidenceCounter(candidate.revision.model, self._metrics)
        traffic = CandidateTraffic(self._runner, self._loader, evidence)
        if candidate.policy.mode == "canary":
            return _ActiveRollout(Canary(traffic), evidence)
        if (pool := candidate.revision.pool) not in self._senders:
            self._senders[pool] = CopySender(pool, self._client)
        return _ActiveRollout(Shadow(traffic, self._senders[pool], self._budget), evidence)

    def _drop_copies(self) -> bool:
        shadows = [mode for mode, _ in self._rollouts.values() if isinstance(mode, Shadow)]
        return sum(each.drop_copies() for each in shadows) > 0

    async def _flush(self) -> None:
        for id, rollout in list(self._rollouts.items()):
            if counts := rollout.evidence.take():
                with contextlib.suppress(BrokerUnavailable):  # The other loops log the outage.
                    await self._client.add(id, counts)
