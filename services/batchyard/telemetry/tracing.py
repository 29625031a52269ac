"""OpenTelemetry tracing. It is off, and the SDK is not imported, unless an OTLP endpoint is set."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

Attributes = Mapping[str, str | int | bool]


class Tracer:
    """Records Batchyard's spans, and exports them from a background thread. Any thread may call it.

    It has its own provider, which leaves the global one to a model's code and to FastAPI.
    """

    def __init__(self, role: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        # This logger's warnings quote a caller's invalid `tracestate` header.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        service = os.environ.get("OTEL_SERVICE_NAME") or "batchyard"
        resource = Resource.create({"service.name": f"{service}-{role}", "process.pid": os.getpid()})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer, self._w3c = self._provider.get_tracer("batchyard"), TraceContextTextMapPropagator()

    def start_request_span(self, name: str, headers: Mapping[str, str]) -> tuple[Span, str | None]:
        """Start a request's span, in the caller's trace or in a new one.

        Return the span, and the `traceparent` to pass to the stages, which is None if the trace is not
        sampled.
        """
        from opentelemetry.trace import SpanKind, set_span_in_context

        span = self._tracer.start_span(name, self._w3c.extract(headers), SpanKind.SERVER)
        carrier: dict[str, str] = {}
        if span.is_recording():
            self._w3c.inject(carrier, set_span_in_context(span))
        return span, carrier.get("traceparent")

    def record_span(
        self,
        name: str,
        parent: str,
        start: float,
        end: float,
        attributes: Attributes,
        error: str | None = None,
    ) -> None:
        """Record a span that has already ended. Its times are in seconds since the epoch."""
        context = self._w3c.extract({"traceparent": parent})
        span = self._tracer.start_span(name, context, start_time=int(start * 1e9))
        finish(span, attributes, error, end)

    def close(self) -> None:
        self._provider.shutdown()


def finish(span: Span, attributes: Attributes, error: str | None, end: float | None = None) -> None:
    """End a span. `error` must be an error's code and never its message, which may quote an input."""
    from opentelemetry.trace import StatusCode

    span.set_attributes(attributes)
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR, error)
    span.end(None if end is None else int(end * 1e9))


def start(role: str) -> Tracer | None:
    """Return a tracer, or None if tracing is off. Call it after the last fork, since it starts a thread.

    An unusable `OTEL_*` variable only causes a warning, because it may be meant for another program.
    """
    if not _otlp_option("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER", "otlp") not in ("otlp", ""):
        return None
    if (protocol := _otlp_option("PROTOCOL")) not in (None, "http/protobuf"):
        log.warning("traces are off: OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, not %s", protocol)
        return None
    try:
        return Tracer(role)
    except (ValueError, RuntimeError, OSError) as error:
        log.warning("traces are off: an OTEL_* variable cannot be used: %s", error)
        return None


def _otlp_option(name: str) -> str | None:
    names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, map(os.environ.get, names)), None)
