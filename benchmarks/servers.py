"""Starts each server, and hands it over once it is at full speed."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks import workload
from benchmarks.load import Failed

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
    port = free_port()
    command = ["batchyard", "serve", "examples/minilm.yaml", "--port", str(port)]
    with tempfile.TemporaryDirectory() as cache, running(command, {"BATCHYARD_CACHE_DIR": cache}) as program:
        server = Server("", port)
        program.wait(lambda: (info := server.call("GET"))["state"] == "loaded" and not info["optimizing"])
        yield Server(f"Batchyard, defaults ({server.call('GET')['engine']})", port)


@contextmanager
def mosec(batch: int, workers: int) -> Iterator[Server]:
    server = Server(f"Mosec, batch {batch}, {workers} worker{'s' * (workers > 1)}", free_port())
    env = {"PEER_BATCH": str(batch), "PEER_WORKERS": str(workers), "MOSEC_PORT": str(server.port)}
    env |= {"MOSEC_ADDRESS": "127.0.0.1", "MOSEC_TIMEOUT": "60000", "MOSEC_LOG_LEVEL": "error"}
    with running(["benchmarks.mosec_peer"], env) as program:
        program.wait(lambda: server.embed("ready?"))
        yield server


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    log: Path

    def wait(self, condition: Callable[[], object], what: str = "the server to be ready") -> None:
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if condition():
                    return
            time.sleep(0.25)
        raise Failed(f"waited in vain for {what}")


@contextmanager
def running(module: list[str], env: dict[str, str], launcher: Sequence[str] = ()) -> Iterator[Running]:
    """`LAUNCHER... python -m MODULE...`. The end of its log is shown if the run fails."""
    with tempfile.NamedTemporaryFile() as log:
        command = [*launcher, sys.executable, "-m", *module]
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | env, stdout=log, stderr=log)
        try:
            yield Running(process, Path(log.name))
        except Exception:
            print(f"The log of {module[0]} ends:\n{Path(log.name).read_text()[-3000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
