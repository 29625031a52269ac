"""Answers a stage's probe."""

import contextlib
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any


def serve_probe(listener: socket.socket, trouble: Callable[[], str | None]) -> None:
    """`GET /healthz`, on a thread of its own: a 503 with what `trouble` says, or else a 200."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 1

        def do_GET(self) -> None:
            why = trouble()
            status = HTTPStatus.SERVICE_UNAVAILABLE if why else HTTPStatus.OK
            if self.path != "/healthz":
                status, why = HTTPStatus.NOT_FOUND, "there is only /healthz"
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Content-Length", str(len(body := f"{why or 'ok'}\n".encode())))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    def accept() -> None:
        no_server: Any = None
        while True:
            with contextlib.suppress(OSError):
                connection, address = listener.accept()
                with connection:
                    Handler(connection, address, no_server)

    threading.Thread(target=accept, name="monitor", daemon=True).start()
