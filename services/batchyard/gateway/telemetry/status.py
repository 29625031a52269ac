"""Reads what the whole stack is doing from Redis, so that any gateway gives the same report."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence

from batchyard.broker.gateway_client import QUICK_READ_SECONDS, GatewayClient
from batchyard.errors import BrokerUnavailable
from batchyard.gateway.budget import MemoryBudget
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.telemetry.overviews import pool_overview
from batchyard.gateway.telemetry.stats import RequestStatsCollector
from batchyard.messages import ServedModel
from batchyard.policy.request_stats import STALLED_SECONDS
from batchyard.settings import Settings
from batchyard.telemetry import prometheus
from batchyard.telemetry.overview import Overview


class StatusReader:
    """Builds the content of `/status` and `/metrics`. It checks no keys."""

    def __init__(
        self,
        settings: Settings,
        broker: GatewayClient,
        registry: RegistryCache,
        stats: RequestStatsCollector,
        budget: MemoryBudget,
    ) -> None:
        self._settings, self._broker, self._registry = settings, broker, registry
        self._stats, self._budget = stats, budget

    async def overview(self, models: Sequence[ServedModel]) -> Overview:
        """Return the queues, replicas and recent traffic of these models and their pools."""
        by_pool = defaultdict(list)
        for model in models:
            by_pool[model.pool].append(model)
        try:
            async with asyncio.timeout(QUICK_READ_SECONDS):
                recent = await self._stats.recent()
        except TimeoutError:
            raise BrokerUnavailable("Redis does not answer") from None
        pools = []
        for pool in sorted(by_pool):
            snapshot = await self._broker.pool_snapshot(pool)
            running = await self._broker.running_items(pool, STALLED_SECONDS)
            pools.append(pool_overview(pool, by_pool[pool], snapshot, running, recent))
        return Overview(pools)

    async def metrics(self) -> bytes:
        """Return the gateway's Prometheus metrics, and those of the stages that share its metrics folder."""
        overview = None
        with contextlib.suppress(BrokerUnavailable):
            if registry := self._registry.snapshot:
                overview = await self.overview(registry.models)
        self._stats.flush()
        own = await asyncio.to_thread(self._stats.metrics.render, overview, self._budget.total)
        return own + await asyncio.to_thread(prometheus.render_stage_metrics, self._settings.metrics_dir)
