"""Real gateways, each with settings of its own, and callers that write HTTP by hand."""

import http.client
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.servers import eventually, free_port, is_listening, running
from tests.stacks import BATCHYARD, Client, resource, served

ECHO = Path(__file__).parent / "echo"


def echo(name="echo", options=None, aliases=(), pool="shared", **fields):
    custom = {"model": "echo:Same", "processor": "echo:Echo", "options": options or {}}
    document = resource(name, source=f"file://{ECHO}", custom=custom, aliases=list(aliases), pool=pool)
    return served(document, **fields)


def embedder(name, **fields):
    return echo(name, {"answer": [1.0]}, embeds=("text", "image"), **fields)


def environment(**settings):
    return os.environ | {f"BATCHYARD_{name.upper()}": str(value) for name, value in settings.items()}


class Door(Client):
    def __init__(self, port, process, log):
        super().__init__(port)
        self.process, self.log = psutil.Process(process.pid), log.read_text

    def connect(self, sent=b""):
        return Caller(self.port, sent)

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    @contextmanager
    def capped(self, mebibytes, cpu_seconds):
        """Fails if the gateway grows by more than that, or computes for longer."""
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")  # starts the peak afresh
        memory, cpu = self.peak_bytes(), self.cpu_seconds()
        yield
        assert (self.peak_bytes() - memory) / 2**20 < mebibytes
        assert self.cpu_seconds() - cpu < cpu_seconds


@contextmanager
def running_gateway(redis_url, folder, prefix=(), **settings):
    port = free_port()
    log = folder / f"gateway-{port}.log"
    env = environment(redis_url=redis_url, port=port, log_level="debug", **settings)
    with (
        log.open("w") as file,
        running([*prefix, BATCHYARD, "gateway"], env=env, stdout=file, stderr=subprocess.STDOUT) as process,
        Door(port, process, log) as door,
    ):
        eventually(lambda: is_listening(port) or process.poll() is not None)
        try:
            door.get("/healthz")
            yield door
        finally:
            print(door.log())


def head(path="/models/echo", length=None, *lines):
    lines = [*lines, *([] if length is None else [f"Content-Length: {length}"])]
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: here", *lines, "", ""]).encode()


def request(body, path="/models/echo", *lines):
    return head(path, len(body), *lines) + body


class Caller(socket.socket):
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
        """Whether the gateway has closed its end, without reading what it sent before."""
        established = 1
        return self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != established

    def close(self):
        self.stream.close()
        super().close()
