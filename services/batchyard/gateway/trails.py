"""What a request leaves behind on its way: all that its headers, metrics, log line and span are made of."""

import logging
import re
import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchyard import logs, tracing
from batchyard.errors import BatchyardError
from batchyard.gateway.headers import stamps
from batchyard.gateway.metrics import Metrics
from batchyard.gateway.mirror import Mirror
from batchyard.gateway.tallies import Tallier
from batchyard.messages import Timing

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACE_HEADERS = (b"traceparent", b"tracestate")


class Trail:
    def __init__(self, headers: dict[bytes, bytes], tracer: tracing.Tracer | None) -> None:
        self._headers, self._tracer, self.started = headers, tracer, time.perf_counter()
        given = headers.get(b"x-request-id", b"")
        self.id = given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        self.name: str | None = None
        """Of the model, as its caller wrote it. None on a route that runs no model."""
        self.timings: Sequence[Timing] = ()
        """Of the item that ended last or failed first, or of a stream's first chunk."""
        self.status, self.outcome, self.replays = 200, "ok", 0
        self.span: Span | None = None
        self.traceparent: str | None = None

    def begin_call(self, name: str) -> None:
        self.name = name
        if self._tracer:
            given = {key.decode(): self._headers.get(key, b"").decode("latin-1") for key in _TRACE_HEADERS}
            self.span, self.traceparent = self._tracer.receive("request", given)

    def fail(self, error: BatchyardError) -> None:
        self.status, self.outcome = error.status, error.code


class Trails:
    """The outermost layer. It gives each request its trail, stamps the answer, and records how it ended."""

    def __init__(
        self, app: ASGIApp, mirror: Mirror, metrics: Metrics, tallier: Tallier, tracer: tracing.Tracer | None
    ) -> None:
        self._app, self._mirror, self._metrics = app, mirror, metrics
        self._tallier, self._tracer = tallier, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        scope["state"]["trail"] = trail = Trail(headers, self._tracer)
        before = logs.request_id.set(trail.id)

        async def stamp(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = stamps(trail.id, trail.timings, time.perf_counter() - trail.started)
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

    def _record(self, trail: Trail, name: str) -> None:
        """Only a declared model's own name is kept, so callers can neither add series nor write logs."""
        catalog, seconds = self._mirror.catalog, time.perf_counter() - trail.started
        model = catalog.find(name).name if catalog and name in catalog else ""
        self._metrics.count(model, trail.status, trail.outcome, seconds, trail.replays)
        self._tallier.count(model, trail.status == 200, seconds, trail.timings)
        level = logging.WARNING if trail.status >= 500 else logging.DEBUG
        log.log(
            level, "%s: %d %s in %.0f ms", model or "no model", trail.status, trail.outcome, seconds * 1000
        )
        if trail.span:
            about: tracing.Attributes = {
                "batchyard.model": model,
                "batchyard.request_id": trail.id,
                "batchyard.outcome": trail.outcome,
                "batchyard.replays": trail.replays,
                "http.response.status_code": trail.status,
            }
            tracing.finish(trail.span, about, trail.outcome if trail.status >= 500 else None)
