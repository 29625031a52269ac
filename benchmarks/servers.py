"""Starts each server, and hands it over once it is at full speed."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks import workload

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Server:
    name: str
    port: int

    def embed(self, text: str) -> list[float]:
        return self.call("POST", json={"inputs": text})

    def call(self, method: str, **body: object):
        url = f"http://127.0.0.1:{self.port}{workload.PATH}"
        return httpx.request(method, url, timeout=120, trust_env=False, **body).raise_for_status().json()


@contextmanager
def batchyard() -> Iterator[Server]:
    """The example as it stands, with an empty cache: the engine is chosen anew."""
    port = _free_port()
    command = ["batchyard", "serve", "examples/minilm.yaml", "--port", str(port)]
    with tempfile.TemporaryDirectory() as cache, _running(command, {"BATCHYARD_CACHE_DIR": cache}) as wait:
        server = Server("", port)
        wait(lambda: (info := server.call("GET"))["state"] == "loaded" and not info["optimizing"])
        yield Server(f"Batchyard, defaults ({server.call('GET')['engine']})", port)


@contextmanager
def mosec(batch: int, workers: int) -> Iterator[Server]:
    server = Server(f"Mosec, batch {batch}, {workers} worker{'s' * (workers > 1)}", _free_port())
    env = {"PEER_BATCH": str(batch), "PEER_WORKERS": str(workers), "MOSEC_PORT": str(server.port)}
    env |= {"MOSEC_ADDRESS": "127.0.0.1", "MOSEC_TIMEOUT": "60000", "MOSEC_LOG_LEVEL": "error"}
    with _running(["benchmarks.mosec_peer"], env) as wait:
        wait(lambda: server.embed("ready?"))
        yield server


@contextmanager
def _running(module: list[str], env: dict[str, str]) -> Iterator[Callable[[Callable[[], object]], None]]:
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", *module]
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | env, stdout=log, stderr=log)

        def wait(condition: Callable[[], object]) -> None:
            deadline = time.monotonic() + 300
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.HTTPError):
                    if condition():
                        return
                time.sleep(0.5)
            log.seek(0)
            sys.exit(f"{module[0]} did not become ready:\n{log.read()}")

        try:
            yield wait
        finally:
            process.terminate()
            process.wait(60)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
