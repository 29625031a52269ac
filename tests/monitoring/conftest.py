"""Starts a collector of traces, and a `batchyard serve` that sends its spans there."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.authoring.declared import counter
from tests.servers import free_port
from tests.stacks import model_pool, probe, save, serving

KEY = "sk-for-all"


class Span(NamedTuple):
    service: str
    pid: int
    name: str
    trace: str
    id: str
    parent: str
    start: float
    end: float
    attributes: dict
    error: str


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def _spans(body):
    for each in ExportTraceServiceRequest.FromString(body).resource_spans:
        process = _plain(each.resource.attributes)
        for span in (span for scope in each.scope_spans for span in scope.spans):
            ids = (id.hex() for id in (span.trace_id, span.span_id, span.parent_span_id))
            times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
            rest = _plain(span.attributes), span.status.message
            yield Span(process["service.name"], process["process.pid"], span.name, *ids, *times, *rest)


@pytest.fixture(scope="module")
def collector():
    """Yield a server that takes OTLP over HTTP, and keeps the spans in `spans`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.spans.extend(_spans(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, collector):
    """Yield a stack with traces, JSON logs, an API key, and two replicas of each worker."""
    monitor_port, grpc_port = free_port(), free_port()
    file = save(
        tmp_path_factory.mktemp("models") / "models.yaml",
        model_pool(
            **{stage: {"minReplicas": 2, "maxReplicas": 2} for stage in ("preprocess", "postprocess")}
        ),
        probe(pool="shared"),
        probe("counted", pool="shared"),
        probe("late", pool="shared"),
        counter(),
        counter("long"),
    )
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "BATCHYARD_LOG_FORMAT": "json",
        "BATCHYARD_API_KEYS": KEY,
        "BATCHYARD_MONITOR_PORT": str(monitor_port),
    }
    with serving(file, "--grpc-port", grpc_port, env=env) as stack:
        stack.headers["authorization"] = f"Bearer {KEY}"
        stack.monitor_port, stack.grpc_address = monitor_port, f"127.0.0.1:{grpc_port}"
        yield stack
