"""Counts the requests that have ended: for Prometheus, and in Redis, where any gateway can read them all."""

import asyncio
import contextlib
from collections import defaultdict

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import BrokerUnavailable
from batchyard.gateway.telemetry.metrics import GatewayMetrics
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import RequestStats
from batchyard.policy import request_stats

PAGE = 64
"""Requests are counted so many at a time, which is several times cheaper, and before any count is read."""


class RequestStatsCollector:
    def __init__(self, intake: GatewayClient) -> None:
        self._intake, self.metrics = intake, GatewayMetrics()
        self._uncounted: dict[str, list[RequestTelemetry]] = defaultdict(list)
        self._tallies: dict[str, RequestStats] = defaultdict(RequestStats)
        """Of this second. Both are by model."""

    def enter(self, model: str, trail: RequestTelemetry) -> None:
        (page := self._uncounted[model]).append(trail)
        if len(page) >= PAGE:
            self._count(model)

    def settle(self) -> None:
        for model in list(self._uncounted):
            self._count(model)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.settle()
            closed, self._tallies = self._tallies, defaultdict(RequestStats)
            if closed:
                with contextlib.suppress(BrokerUnavailable):  # the other loops log it
                    await self._intake.add_stats(closed)

    async def recent(self) -> dict[str, list[request_stats.AgedStats]]:
        """By model, from all gateways."""
        seconds = defaultdict(list)
        for age, by_model in await self._intake.recent_stats():
            for model, tally in by_model.items():
                seconds[model].append(request_stats.AgedStats(age, tally))
        return seconds

    def _count(self, model: str) -> None:
        trails, tally = self._uncounted.pop(model), self._tallies[model]
        answered = [each for each in trails if each.status == 200]
        seconds = [each.seconds for each in answered]
        self.metrics.count_answers(model, seconds)
        self.metrics.count_replays(model, sum(each.replays for each in trails))
        request_stats.count_answers(tally, seconds, [each.timings for each in answered])
        for trail in trails:
            if trail.status != 200:
                self.metrics.count_error(model, trail.status, trail.outcome)
                tally.errors += 1
            if where := trail.missed_at:
                request_stats.count_miss(tally, trail.seconds, where.stage, was_running=where.claimed)
