"""Provides a fake server for what a real one will not do on demand, such as dropping a connection."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from tests.tools.overviews import model, overview

MODEL_SUMMARY = {"name": "m", "pool": "m", "engine": None, "optimizing": False}
TIMING = "preprocess;dur=1, infer;dur=5, postprocess;dur=1, total;dur=8"


class Handler(BaseHTTPRequestHandler):
    """Answers from `server.replies`, which has a list for each route.

    The last reply of a list is repeated, and a reply of None drops the connection.
    """

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(route := f"{self.command} {self.path}")
        replies = self.server.replies[route]
        if (reply := replies.pop(0) if replies[1:] else replies[0]) is None:
            return
        status, body, headers = reply
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else msgspec.json.encode(body))

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def fake_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", []
        server.replies = {
            "GET /models/m": [(200, MODEL_SUMMARY, {})],
            "GET /status": [(200, overview(model("m")), {})],
            "POST /models/m": [(200, 1, {"Server-Timing": TIMING})],
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
