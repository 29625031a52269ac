"""Collects facts about a request as it runs, and turns them into its counts, log line and span at the end."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from batchyard.broker.gateway_client import ItemLocation
from batchyard.errors import BatchyardError, CallerLeft
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.telemetry.usage import WorkDone
from batchyard.messages import StageTiming
from batchyard.telemetry import logs, tracing

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from batchyard.gateway.telemetry.stats import RequestStatsCollector

log = logging.getLogger(__name__)

_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACE_HEADERS = (b"traceparent", b"tracestate")


class RequestTelemetry:
    """The facts about one request. `headers` may hold the caller's request id and W3C trace context."""

    def __init__(self, headers: Mapping[bytes, bytes]) -> None:
        self.headers, self._started = headers, time.perf_counter()
        given = headers.get(b"x-request-id", b"")
        self.request_id = given.decode() if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
        self.status, self.outcome, self.replays = 200, "ok", 0
        self.key_name = ""
        """The name of the caller's key once it has been authorized, or "" for no key or an unknown one."""
        self.revision = ""
        """The name of the revision that the request was last sent to, or "" if it was sent to none."""
        self.is_candidate = False
        """Whether that revision was a rollout's candidate."""
        self.work = WorkDone()
        self.timings: Sequence[StageTiming] = ()
        """The stages' times for the item that ended last or failed first, or for a stream's first chunk."""
        self.latency = 0.0
        """The seconds until the answer started, which for a stream is its first chunk."""
        self.missed_at: ItemLocation | None = None
        """Where an item of the request was when its deadline passed."""
        self.span: Span | None = None
        self.traceparent: str | None = None

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def mark_answer_started(self) -> None:
        """Set the latency, unless it is already set."""
        self.latency = self.latency or self.elapsed()


class RequestRecorder:
    """Opens a request's span at its start, and counts, logs and traces its outcome at its end."""

    def __init__(
        self, registry: RegistryCache, stats: RequestStatsCollector, tracer: tracing.Tracer | None
    ) -> None:
        self._registry, self._stats, self._tracer = registry, stats, tracer
        self._logs_all = log.isEnabledFor(logging.DEBUG)

    def start(self, request: RequestTelemetry) -> None:
        if self._tracer:
            given = {key.decode(): request.headers.get(key, b"").decode("latin-1") for key in _TRACE_HEADERS}
            request.span, request.traceparent = self._tracer.start_request_span("request", given)

    def finish(self, request: RequestTelemetry, model_name: str, error: BaseException | None) -> None:
        request.mark_answer_started()
        if error:
            kind = _error_kind(error)
            request.status, request.outcome = kind.status, kind.code
        # Only a name from the registry is recorded, so a caller can neither add series nor write to the log.
        registry = self._registry.snapshot
        model = registry.find(model_name).name if registry and model_name in registry else ""
        self._stats.add(model, request)
        self._stats.metrics.usage.count(model, request.key_name, request.outcome, request.work)
        if request.status >= 500 or self._logs_all:
            _log_outcome(request, model)
        if request.span:
            attributes: tracing.Attributes = {
                "batchyard.model": model,
                "batchyard.revision": request.revision,
                "batchyard.candidate": request.is_candidate,
                "batchyard.request_id": request.request_id,
                "batchyard.outcome": request.outcome,
                "batchyard.replays": request.replays,
                "http.response.status_code": request.status,
            }
            tracing.finish(request.span, attributes, request.outcome if request.status >= 500 else None)


def _error_kind(error: BaseException) -> BatchyardError | type[BatchyardError]:
    if isinstance(error, BatchyardError):
        return error
    return CallerLeft if isinstance(error, asyncio.CancelledError) else BatchyardError


def _log_outcome(request: RequestTelemetry, model: str) -> None:
    level = logging.WARNING if request.status >= 500 else logging.DEBUG
    token = logs.request_id.set(request.request_id)
    milliseconds = 1000 * request.elapsed()
    outcome = f"{request.status} {request.outcome} in {milliseconds:.0f} ms"
    key = f", key {request.key_name}" if request.key_name else ""
    log.log(level, "%s: %s%s", model or "no model", outcome, key, extra=logs.of_revision(request.revision))
    logs.request_id.reset(token)
