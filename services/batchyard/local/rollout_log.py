"""Tells the person at the terminal that an update is being tested on live traffic, and what it waits for."""

import logging
from collections.abc import Mapping, Sequence

from batchyard.messages import RolloutEvidence, RolloutPhase, ServedModel
from batchyard.registry import promotion
from batchyard.registry.progress import progress_of

log = logging.getLogger(__name__)


class RolloutLog:
    """Logs a rollout when it starts, and when it has passed but needs approval. `Announcer` logs its end."""

    def __init__(self) -> None:
        self._logged: dict[str, promotion.RolloutAction] = {}

    def update(self, models: Sequence[ServedModel], evidence: Mapping[str, RolloutEvidence]) -> None:
        before, self._logged = self._logged, {}
        for model in models if evidence else ():
            candidate = model.candidate
            if candidate and candidate.phase is RolloutPhase.TRAFFIC and (seen := evidence.get(candidate.id)):
                self._logged[candidate.id] = action = promotion.decide(candidate.policy, seen.counts).action
                if before.get(candidate.id) is not action and (progress := progress_of(model, seen)):
                    log.info("%s: revision %s is in %s", model.name, candidate.name, progress.message)
