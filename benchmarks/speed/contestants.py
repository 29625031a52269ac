"""Starts the servers that are compared, and measures one turn of each.

Each `start_` function is a context manager, which yields a contestant once it has reached its full speed.
"""

import itertools
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import uvloop

from batchyard.system.hardware import has_cuda_driver
from benchmarks import isolation, load, servers, stack
from benchmarks.paths import BUILD_DIR, ROOT
from benchmarks.processes import cpu_seconds, memory, process_tree, signal_all
from benchmarks.speed.workloads import Workload

PEERS_PYTHON = BUILD_DIR / "peers/bin/python"
BATCHYARD, BARE = "Batchyard", "The bare engine"


class TurnResult(NamedTuple):
    """What a contestant achieved in its turn of one round."""

    rate: float
    cpu: float
    """The CPU seconds for each request, summed over all the server's processes."""
    memory: int
    p50: float | None = None
    p99: float | None = None


class Peer(NamedTuple):
    """Another server, and the module of `benchmarks/peers` that runs it."""

    name: str
    module: str
    variant: str = ""
    """A suffix that selects a variant of the workload's model."""
    python: Path = PEERS_PYTHON


class PeerSetting(NamedTuple):
    batch: int
    workers: int

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.workers} worker{'s' * (self.workers > 1)}"


MOSEC, LITSERVE = Peer("Mosec", "on_mosec"), Peer("LitServe", "on_litserve")
RAY, BATCHER = Peer("Ray Serve", "on_ray"), Peer("One process", "batcher")
MOSEC_ONNX = Peer("Mosec on ONNX", "on_mosec", "-onnx")
PEFT = Peer("switching with PEFT", "batcher", "-peft", Path(sys.executable))
ON_TORCH = (MOSEC, LITSERVE, BATCHER, *([RAY] if isolation.is_isolated() else []))
"""The peers that run eager torch. Ray probes the network as it starts, so it runs only in isolation."""


@dataclass(frozen=True, eq=False)
class Contestant:
    """A running server, and the workload that it is measured on."""

    name: str
    setting: str
    workload: Workload
    pid: int
    port: int = 0

    def processes(self) -> list[psutil.Process]:
        return process_tree(self.pid)

    def send(self, seconds: float) -> list[load.Sample]:
        requests = itertools.cycle(self.workload.requests)
        if self.workload.rate:
            return uvloop.run(load.open_loop(self.port, requests, self.workload.rate, seconds))
        return uvloop.run(load.closed_loop(self.port, requests, seconds, 0, self.workload.callers)).every

    def take_turn(self, seconds: float) -> TurnResult:
        """Measure up to the last answer, so that no server gains by leaving the long texts for later."""
        processes = self.processes()
        before, started = cpu_seconds(processes), time.perf_counter()
        samples = self.send(seconds)
        rate, cpu = len(samples) / (samples[-1].answered - started), cpu_seconds(processes) - before
        latencies = (load.percentile(samples, rank) for rank in (50, 99))
        return TurnResult(rate, cpu / len(samples), memory(processes), *latencies)


@dataclass(frozen=True, eq=False, kw_only=True)
class BareEngine(Contestant):
    """The process of `bare.py`, which generates its own load."""

    process: subprocess.Popen[str]

    def take_turn(self, seconds: float) -> TurnResult:
        assert self.process.stdin and self.process.stdout
        before = cpu_seconds(processes := self.processes())
        print(seconds, file=self.process.stdin, flush=True)
        count, rate = map(float, self.process.stdout.readline().split())
        return TurnResult(rate, (cpu_seconds(processes) - before) / count, memory(processes))


@contextmanager
def serve_workload(workload: Workload, env: Mapping[str, str] | None = None) -> Iterator[stack.Stack]:
    """Serve a workload's model with Batchyard, and yield the stack once its engine is final."""
    with stack.serving(workload.resource, env={**workload.env, **(env or {})}) as running:
        running.wait_for_engine(workload.name)
        while has_cuda_driver():  # On a GPU, each shape is compiled when it is first seen.
            from_stack(running, workload).send(5)
            if not running.info(workload.name)["optimizing"]:
                break
        yield running


def from_stack(running: stack.Stack, workload: Workload, name: str = BATCHYARD) -> Contestant:
    engine = running.info(workload.name)["engine"] or ""
    return Contestant(name, engine, workload, running.program.process.pid, running.port)


@contextmanager
def start_batchyard(workload: Workload, name: str = BATCHYARD) -> Iterator[Contestant]:
    with serve_workload(workload) as running:
        yield from_stack(running, workload, name)


def find_commit(revision: str) -> str | None:
    """Return the commit that a git revision names, or None if there is none."""
    command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True).stdout.strip() or None


@contextmanager
def start_commit(workload: Workload, commit: str, name: str) -> Iterator[Contestant]:
    """Start Batchyard from the source of a git commit, on the libraries that are installed now."""
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/source.zip"
        subprocess.run(["git", "archive", "--output", archive, commit, "services"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder)
        with serve_workload(workload, {"PYTHONPATH": f"{folder}/services"}) as running:
            yield from_stack(running, workload, name)


@contextmanager
def start_peer(
    which: Peer, setting: PeerSetting, workload: Workload, env: Mapping[str, str] | None = None
) -> Iterator[Contestant]:
    port, workload = servers.free_port(), workload.in_base64() if which is LITSERVE else workload
    given = {
        "MODEL": workload.name + which.variant,
        "PORT": port,
        "BATCH": setting.batch,
        "WORKERS": setting.workers,
    }
    variables = {f"PEER_{name}": str(value) for name, value in given.items()} | dict(env or {})
    first = workload.requests[0]

    def answers() -> bool:
        url, headers = f"http://127.0.0.1:{port}/models/{first.model}", {"content-type": first.content_type}
        reply = httpx.post(url, content=first.body, headers=headers, timeout=120, trust_env=False)
        if reply.status_code in (400, 422, 500):
            raise load.BenchmarkError(f"{which.name} answered {reply.status_code}: {reply.text[:400]}")
        return reply.is_success

    with servers.running([f"benchmarks.peers.{which.module}"], variables, python=which.python) as program:
        program.wait(answers, which.name)
        contestant = Contestant(which.name, str(setting), workload, program.process.pid, port)
        try:
            _wait_until_quiet(contestant)
            yield contestant
        finally:
            # Some peers are slow to stop, and leave workers behind.
            signal_all(signal.SIGKILL, contestant.processes())


def _wait_until_quiet(contestant: Contestant) -> None:
    """Wait until the server's CPU use drops. Its first worker can answer while the others still load."""
    for _ in range(60):
        before = cpu_seconds(contestant.processes())
        time.sleep(0.5)
        if cpu_seconds(contestant.processes()) - before < 0.2:
            return


@contextmanager
def start_bare_engine(workload: Workload) -> Iterator[Contestant]:
    """Start the bare engine. Start Batchyard first, because this reuses the engine that Batchyard built."""
    command = [sys.executable, "-m", "benchmarks.speed.bare", workload.name]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        yield BareEngine(BARE, process.stdout.readline().strip(), workload, process.pid, process=process)
