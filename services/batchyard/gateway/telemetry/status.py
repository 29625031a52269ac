"""Reads what the whole stack is doing from Redis, so that any gateway gives the same report."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence

from batchyard.broker.gateway_client import QUICK_READ_SECONDS, GatewayClient
from batchyard.errors import BrokerUnavailable
from batchyard.gateway.budget import MemoryBudget
from batchyard.gateway.models.permissions import Permissions
from batchyard.gateway.models.progress import ProgressReader
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.tenants import Tenant
from batchyard.gateway.telemetry.overviews import (
    KeyFilter,
    PoolReading,
    active_models,
    model_overview,
    pool_overview,
)
from batchyard.gateway.telemetry.stats import RequestStatsCollector
from batchyard.messages import ServedModel
from batchyard.policy.faults import ModelActivity
from batchyard.policy.request_stats import STALLED_SECONDS
from batchyard.policy.summary import write_summary
from batchyard.settings import Settings
from batchyard.telemetry import prometheus
from batchyard.telemetry.overview import Overview, PoolOverview

_MODELS_PER_SLICE = 50
"""How many models are described before requests get a turn on the event loop."""
_HIDDEN_FILE_ERROR = "A file has a mistake. The server's log has the cause, and a global key shows it here."
"""This replaces the errors for a caller who may not see every model, since an error can name any of them."""


class StatusReader:
    """Builds the content of `/status` and `/metrics`. The caller of `metrics` must check the key."""

    def __init__(
        self,
        settings: Settings,
        broker: GatewayClient,
        registry: RegistryCache,
        stats: RequestStatsCollector,
        budget: MemoryBudget,
        progress: ProgressReader,
    ) -> None:
        self._settings, self._broker, self._registry = settings, broker, registry
        self._stats, self._budget, self._progress = stats, budget, progress

    async def overview(
        self, permissions: Permissions, tenant_at: Callable[[ServedModel], Tenant]
    ) -> Overview:
        """Return the queues, replicas and recent traffic of the caller's models and their pools.

        `tenant_at` identifies the caller at a model. Only a global key shows the names of other keys.
        """

        def may_see(model: ServedModel, key_name: str) -> bool:
            return permissions.is_unrestricted or key_name == tenant_at(model).name

        visible = permissions.usable_models()
        served = self._registry.snapshot.models if self._registry.snapshot else visible
        pools, activity = await self._read_pools(visible, served, may_see)
        file_errors = await self._broker.file_errors()
        if file_errors and not permissions.is_unrestricted:
            file_errors = [_HIDDEN_FILE_ERROR]
        summary = write_summary(pools, activity, file_errors, hides_models=len(visible) < len(served))
        return Overview(pools, summary, permissions.is_key_known)

    async def metrics(self) -> bytes:
        """Return the gateway's Prometheus metrics, and those of the stages that share its metrics folder."""
        overview = None
        with contextlib.suppress(BrokerUnavailable):
            if registry := self._registry.snapshot:
                pools, _ = await self._read_pools(
                    registry.models, registry.models, lambda *_: True, with_rates=False
                )
                overview = Overview(pools)
        self._stats.flush()
        own = await asyncio.to_thread(self._stats.metrics.render, overview, self._budget.total)
        return own + await asyncio.to_thread(prometheus.render_stage_metrics, self._settings.metrics_dir)

    async def _read_pools(
        self,
        visible: Sequence[ServedModel],
        served: Sequence[ServedModel],
        may_see: KeyFilter,
        *,
        with_rates: bool = True,
    ) -> tuple[list[PoolOverview], list[ModelActivity]]:
        """Return the pools of the `visible` models, and the activity of all the models that share those.

        Rates and times take most of the work, and the gauges need none of them.
        """
        try:
            async with asyncio.timeout(QUICK_READ_SECONDS):
                recent = await self._stats.recent()
        except TimeoutError:
            raise BrokerUnavailable("Redis does not answer") from None
        rollouts = await self._progress.read(visible)
        pools, activity, neighbours = [], list[ModelActivity](), _by_pool(served)
        for name, models in sorted(_by_pool(visible).items()):
            snapshot = await self._broker.pool_snapshot(name)
            running = await self._broker.running_items(name, STALLED_SECONDS)
            pool = PoolReading(name, snapshot, running, recent if with_rates else {}, rollouts)
            active, overviews = dict[str, ModelActivity](), []
            async for some in _in_slices(neighbours[name]):
                active |= active_models(pool, some)
            async for some in _in_slices(models):
                overviews += [model_overview(pool, each, active.get(each.name), may_see) for each in some]
            pools.append(pool_overview(pool, models, overviews))
            activity += active.values()
        return pools, activity


async def _in_slices(models: Sequence[ServedModel]) -> AsyncIterator[Sequence[ServedModel]]:
    """Yield a few models at a time. A thousand busy fine-tunes at once would stall every request."""
    for start in range(0, len(models), _MODELS_PER_SLICE):
        yield models[start : start + _MODELS_PER_SLICE]
        if len(models) > _MODELS_PER_SLICE:
            await asyncio.sleep(0)


def _by_pool(models: Sequence[ServedModel]) -> defaultdict[str, list[ServedModel]]:
    by_pool = defaultdict(list)
    for model in models:
        by_pool[model.pool].append(model)
    return by_pool
