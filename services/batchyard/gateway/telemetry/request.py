"""What a request leaves behind on its way. `observing.recorder` reads it at the end."""

import re
import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from batchyard.broker.gateway_client import ItemLocation
from batchyard.errors import BatchyardError
from batchyard.messages import StageTiming
from batchyard.telemetry import tracing

if TYPE_CHECKING:
    from opentelemetry.trace import Span


_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACE_HEADERS = (b"traceparent", b"tracestate")


class RequestTelemetry:
    def __init__(self, headers: dict[bytes, bytes], tracer: tracing.Tracer | None) -> None:
        self._headers, self._tracer, self.started = headers, tracer, time.perf_counter()
        given = headers.get(b"x-request-id", b"")
        self.id = given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        self.name: str | None = None
        """Of the model, as its caller wrote it. None on a route that runs no model."""
        self.timings: Sequence[StageTiming] = ()
        """Of the item that ended last or failed first, or of a stream's first chunk."""
        self.status, self.outcome, self.replays = 200, "ok", 0
        self.seconds = 0.0
        """Until its answer began, which for a stream is its first chunk."""
        self.missed_at: ItemLocation | None = None
        """Where its item was when the deadline came."""
        self.span: Span | None = None
        self.traceparent: str | None = None

    def begin_call(self, name: str) -> None:
        self.name = name
        if self._tracer:
            given = {key.decode(): self._headers.get(key, b"").decode("latin-1") for key in _TRACE_HEADERS}
            self.span, self.traceparent = self._tracer.start_request_span("request", given)

    def fail(self, error: BatchyardError) -> None:
        self.status, self.outcome = error.status, error.code
