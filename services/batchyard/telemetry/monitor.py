"""A pod's own port: its metrics, with no key, and its probes."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from batchyard.settings import Settings
from batchyard.system.listening import listen

log = logging.getLogger(__name__)

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
READ_SECONDS, WRITE_SECONDS = 1, 5
"""Callers take turns, and a probe waits for 10 s."""

Probes = Mapping[str, Callable[[], str | None]]
"""By path: what is wrong, if anything."""


def open_port(settings: Settings) -> socket.socket | None:
    return (
        listen(settings.host, settings.monitor_port, "BATCHYARD_MONITOR_PORT")
        if settings.monitor_port
        else None
    )


def serve(listener: socket.socket, probes: Probes, metrics: Callable[[], bytes]) -> None:
    """On a thread of its own, so that it answers however busy the process is."""

    def answer(path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, metrics()
        if path not in probes:
            return HTTPStatus.NOT_FOUND, f"there are only {', '.join([*probes, '/metrics'])}\n".encode()
        trouble = probes[path]()
        return HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK, f"{trouble or 'ok'}\n".encode()

    class Handler(BaseHTTPRequestHandler):
        timeout = READ_SECONDS

        def do_GET(self) -> None:
            try:
                status, body = answer(self.path.partition("?")[0])
            except Exception:  # the probes must outlive it
                log.exception("the metrics could not be read")
                status, body = HTTPStatus.INTERNAL_SERVER_ERROR, b"the log has the cause\n"
            self.connection.settimeout(WRITE_SECONDS)
            self.send_response(status)
            self.send_header("Content-Type", METRICS_TYPE)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    def accept() -> None:
        no_server: Any = None
        while True:
            with contextlib.suppress(OSError, ValueError):
                connection, address = listener.accept()
                with connection:
                    Handler(connection, address, no_server)

    threading.Thread(target=accept, name="monitor", daemon=True).start()
