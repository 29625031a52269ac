"""Reads how far the models' rollouts have got, for `GET /models`, `/status` and `/metrics`."""

import asyncio
from collections.abc import Sequence

from batchyard.broker.gateway_client import MAX_CONCURRENT_QUERIES
from batchyard.broker.rollout_client import RolloutClient
from batchyard.messages import RolloutProgress, ServedModel
from batchyard.registry.progress import progress_of


class ProgressReader:
    def __init__(self, evidence: RolloutClient) -> None:
        self._evidence, self._query_limit = evidence, asyncio.Semaphore(MAX_CONCURRENT_QUERIES)

    async def read(self, models: Sequence[ServedModel]) -> dict[str, RolloutProgress]:
        """Return the progress of the models that have a candidate, by name. Only those need Redis."""
        candidates = [(model, model.candidate.id) for model in models if model.candidate]
        async with self._query_limit:
            evidence = await self._evidence.read([id for _, id in candidates])
        return {
            model.name: each for model, id in candidates if (each := progress_of(model, evidence.get(id)))
        }
