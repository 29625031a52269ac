"""Starts real gateways, each with its own settings, and sends them HTTP that is written by hand."""

import http.client
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.servers import eventually, free_port, is_listening, running
from tests.stacks import BATCHYARD, Client, resource, served

ECHO = Path(__file__).parent / "echo"
STOCK_UVICORN = [sys.executable, "-m", "uvicorn", "--factory", "batchyard.gateway.app:create_app"]


def echo(name="echo", options=None, aliases=(), pool="shared", **fields):
    custom = {"model": "echo:Same", "processor": "echo:Echo", "options": options or {}}
    document = resource(name, source=f"file://{ECHO}", custom=custom, aliases=list(aliases), pool=pool)
    return served(document, **fields)


def embedder(name, **fields):
    return echo(name, {"answer": [1.0]}, embeds=("text", "image"), **fields)


def environment(**settings):
    return os.environ | {f"BATCHYARD_{name.upper()}": str(value) for name, value in settings.items()}


class GatewayProcess(Client):
    """A client of a running gateway, which can also read its log and measure its process."""

    def __init__(self, port, process, log, grpc_port=None):
        super().__init__(port)
        self.grpc_port, self.grpc_address = grpc_port, grpc_port and f"127.0.0.1:{grpc_port}"
        self.process, self.log = psutil.Process(process.pid), log.read_text

    def connect(self, sent=b""):
        return RawConnection(self.port, sent)

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    @contextmanager
    def resource_cap(self, mebibytes, cpu_seconds):
        """Fail if the gateway's memory grows by more than `mebibytes`, or it uses more than `cpu_seconds`."""
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # This resets the peak.
        memory, cpu = self.peak_bytes(), self.cpu_seconds()
        yield
        assert (self.peak_bytes() - memory) / 2**20 < mebibytes
        assert self.cpu_seconds() - cpu < cpu_seconds


@contextmanager
def running_gateway(redis_url, folder, prefix=(), stock_uvicorn=False, grpc=False, **settings):
    """Run `batchyard gateway` after the words of `prefix`, or run its application on plain uvicorn.

    With `grpc`, the gateway also listens on its `grpc_address`.
    """
    port = free_port()
    if grpc:
        settings["grpc_port"] = free_port()
    command = [*STOCK_UVICORN, "--port", port] if stock_uvicorn else [*prefix, BATCHYARD, "gateway"]
    log = folder / f"gateway-{port}.log"
    env = environment(redis_url=redis_url, port=port, log_level="debug", **settings)
    with (
        log.open("w") as file,
        running(command, env=env, stdout=file, stderr=subprocess.STDOUT) as process,
        GatewayProcess(port, process, log, settings.get("grpc_port")) as gateway,
    ):
        eventually(lambda: is_listening(port) or process.poll() is not None)
        try:
            gateway.get("/healthz")
            yield gateway
        finally:
            print(gateway.log())


def head(path="/models/echo", length=None, *lines):
    """Return the head of a POST request, with `lines` as its further headers."""
    lines = [*lines, *([] if length is None else [f"Content-Length: {length}"])]
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: here", *lines, "", ""]).encode()


def request(body, path="/models/echo", *lines):
    return head(path, len(body), *lines) + body


class RawConnection(socket.socket):
    """A connection that sends exactly the bytes that it is given, and reads responses one at a time."""

    def __init__(self, port, sent=b""):
        super().__init__()
        self.settimeout(60)
        self.connect(("127.0.0.1", port))
        self.stream = self.makefile("rb")
        self.sendall(sent)

    def response(self):
        status = int(self.stream.readline().split()[1])
        headers = http.client.parse_headers(self.stream)
        body = self.stream.read(int(headers.get("content-length", 0)))
        return httpx.Response(status, headers=headers.items(), content=body)

    def is_dropped(self):
        """Return whether the gateway has closed its end. Nothing is read from the connection."""
        established = 1
        return self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != established

    def close(self):
        self.stream.close()
        super().close()
