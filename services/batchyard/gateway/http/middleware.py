"""Turns the trail of each request into its headers, metrics, tally, log line and span."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchyard.gateway.http.headers import stamps
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.gateway.telemetry.stats import RequestStatsCollector
from batchyard.telemetry import logs, tracing

log = logging.getLogger(__name__)


class Recorder:
    """The outermost layer. It gives each request its trail, stamps the answer, and records how it ended."""

    def __init__(
        self, app: ASGIApp, mirror: RegistryCache, books: RequestStatsCollector, tracer: tracing.Tracer | None
    ) -> None:
        self._app, self._mirror, self._books, self._tracer = app, mirror, books, tracer
        self._logs_all = log.isEnabledFor(logging.DEBUG)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        scope["state"]["trail"] = trail = RequestTelemetry(headers, self._tracer)
        before = logs.request_id.set(trail.id)

        async def stamp(message: Message) -> None:
            if message["type"] == "http.response.start":
                trail.seconds = time.perf_counter() - trail.started
                added = stamps(trail.id, trail.timings, trail.seconds)
                if b"expect" in headers and message["status"] >= 300:
                    # The body may never follow, and then the next request would be taken for it.
                    added.append((b"connection", b"close"))
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            return await self._app(scope, receive, stamp)
        finally:
            if trail.name is not None:
                self._record(trail, trail.name)
            logs.request_id.reset(before)

    def _record(self, trail: RequestTelemetry, name: str) -> None:
        """Only a declared model's own name is kept, so callers can neither add series nor write logs."""
        catalog = self._mirror.catalog
        model = catalog.find(name).name if catalog and name in catalog else ""
        self._books.enter(model, trail)
        if trail.status >= 500 or self._logs_all:
            level = logging.WARNING if trail.status >= 500 else logging.DEBUG
            took = 1000 * (time.perf_counter() - trail.started)
            log.log(level, "%s: %d %s in %.0f ms", model or "no model", trail.status, trail.outcome, took)
        if trail.span:
            about: tracing.Attributes = {
                "batchyard.model": model,
                "batchyard.request_id": trail.id,
                "batchyard.outcome": trail.outcome,
                "batchyard.replays": trail.replays,
                "http.response.status_code": trail.status,
            }
            tracing.finish(trail.span, about, trail.outcome if trail.status >= 500 else None)
