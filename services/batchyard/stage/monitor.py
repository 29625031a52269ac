"""Answers a stage's probes."""

import contextlib
import socket
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any


def serve_probes(listener: socket.socket, troubles: Mapping[str, Callable[[], str | None]]) -> None:
    """On a thread of its own. Each path gets a 503 with what its function says, or else a 200."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 1

        def do_GET(self) -> None:
            if trouble := troubles.get(self.path):
                status = HTTPStatus.SERVICE_UNAVAILABLE if (why := trouble()) else HTTPStatus.OK
            else:
                status, why = HTTPStatus.NOT_FOUND, f"there are only {' and '.join(troubles)}"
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
