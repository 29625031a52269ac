"""OpenTelemetry traces. They are off, and the SDK is not imported, unless an OTLP endpoint is set."""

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
    """It has a provider of its own, so a model's code and FastAPI are left to theirs."""

    def __init__(self, role: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes a bad tracestate
        service = os.environ.get("OTEL_SERVICE_NAME") or "batchyard"
        resource = Resource.create({"service.name": f"{service}-{role}", "process.pid": os.getpid()})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer, self._w3c = self._provider.get_tracer("batchyard"), TraceContextTextMapPropagator()

    def start_request_span(self, name: str, headers: Mapping[str, str]) -> tuple[Span, str | None]:
        """Continues the caller's trace, or begins one. If sampled, it has a `traceparent` to pass on."""
        from opentelemetry.trace import SpanKind, set_span_in_context

        span = self._tracer.start_span(name, self._w3c.extract(headers), SpanKind.SERVER)
        onward: dict[str, str] = {}
        if span.is_recording():
            self._w3c.inject(onward, set_span_in_context(span))
        return span, onward.get("traceparent")

    def record_span(
        self,
        name: str,
        parent: str,
        start: float,
        end: float,
        attributes: Attributes,
        error: str | None = None,
    ) -> None:
        """A span that is already over. Its times are seconds since the epoch."""
        context = self._w3c.extract({"traceparent": parent})
        span = self._tracer.start_span(name, context, start_time=int(start * 1e9))
        finish(span, attributes, error, end)

    def close(self) -> None:
        self._provider.shutdown()


def finish(span: Span, attributes: Attributes, error: str | None, end: float | None = None) -> None:
    """`error` is a code, and never a message, which may quote an input."""
    from opentelemetry.trace import StatusCode

    span.set_attributes(attributes)
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR, error)
    span.end(None if end is None else int(end * 1e9))


def start(role: str) -> Tracer | None:
    """Call after the last fork. The variables may be meant for other programs, so none is fatal."""
    if not _option("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER", "otlp") not in ("otlp", ""):
        return None
    if (protocol := _option("PROTOCOL")) not in (None, "http/protobuf"):
        log.warning("traces are off: OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, not %s", protocol)
        return None
    try:
        return Tracer(role)
    except (ValueError, RuntimeError, OSError) as error:
        log.warning("traces are off: an OTEL_* variable cannot be used: %s", error)
        return None


def _option(name: str) -> str | None:
    names = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, map(os.environ.get, names)), None)
