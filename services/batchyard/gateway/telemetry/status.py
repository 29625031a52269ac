"""`GET /status` and `GET /metrics`: what the whole stack is doing, as any gateway can tell it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from batchyard.broker.gateway_client import QUICK_READ_SECONDS, GatewayClient
from batchyard.errors import BrokerUnavailable
from batchyard.gateway.http.call import Desk
from batchyard.gateway.http.openapi import keyed_route
from batchyard.gateway.requests import RequestOptions
from batchyard.gateway.telemetry import overviews
from batchyard.gateway.telemetry.stats import RequestStatsCollector
from batchyard.messages import ServedModel
from batchyard.policy.request_stats import STALLED_SECONDS
from batchyard.telemetry import monitor, prometheus
from batchyard.telemetry.overview import Overview


class Watchtower:
    def __init__(self, desk: Desk, intake: GatewayClient, books: RequestStatsCollector) -> None:
        self._desk, self._intake, self._books = desk, intake, books

    def routes(self) -> APIRouter:
        router, directory = APIRouter(), self._desk.directory

        @router.get("/status", response_model=Overview, **keyed_route())
        async def status(request: Request) -> Response:
            """Queues, replicas, caches, rates and latency, for the models that the caller's key reaches."""
            overview = await self.overview(
                await directory.reachable(RequestOptions.key_of(request.headers.raw))
            )
            return Response(msgspec.json.encode(overview), media_type="application/json")

        @router.get("/metrics", response_class=PlainTextResponse, **keyed_route())
        async def metrics(request: Request) -> Response:
            """For Prometheus. Once any key exists, it needs one for all models."""
            await directory.require_key_for_all("/metrics", RequestOptions.key_of(request.headers.raw))
            return Response(await self.scrape(), media_type=monitor.METRICS_TYPE)

        return router

    async def overview(self, models: Sequence[ServedModel]) -> Overview:
        members = defaultdict(list)
        for model in models:
            members[model.pool].append(model)
        try:
            async with asyncio.timeout(QUICK_READ_SECONDS):
                recent = await self._books.recent()
        except TimeoutError:
            raise BrokerUnavailable("Redis does not answer") from None
        pools = []
        for pool in sorted(members):
            survey = await self._intake.pool_snapshot(pool)
            running = await self._intake.running_items(pool, STALLED_SECONDS)
            pools.append(overviews.of_pool(pool, members[pool], survey, running, recent))
        return Overview(pools)

    async def scrape(self) -> bytes:
        """With those of the stages, where they share a folder with this gateway."""
        overview = None
        with contextlib.suppress(BrokerUnavailable):
            if catalog := self._desk.directory.catalog:
                overview = await self.overview(catalog.models)
        self._books.settle()
        own = await asyncio.to_thread(self._books.metrics.render, overview, self._desk.budget.total)
        return own + await asyncio.to_thread(prometheus.render_stage_metrics, self._desk.settings.metrics_dir)
