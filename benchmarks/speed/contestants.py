"""Starts each server, hands it over once it is at full speed, and measures a turn of it."""

import itertools
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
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
OURS, BARE = "Batchyard", "The bare engine"


class Turn(NamedTuple):
    rate: float
    cpu: float
    """Seconds a request, of all the server's processes."""
    memory: int
    p50: float | None = None
    p99: float | None = None


class Peer(NamedTuple):
    name: str
    module: str
    variant: str = ""
    """Of the workload's model."""


class Setting(NamedTuple):
    batch: int
    workers: int

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.workers} worker{'s' * (self.workers > 1)}"


MOSEC, LITSERVE = Peer("Mosec", "on_mosec"), Peer("LitServe", "on_litserve")
RAY, BATCHER = Peer("Ray Serve", "on_ray"), Peer("One process", "batcher")
MOSEC_ONNX = Peer("Mosec on ONNX", "on_mosec", "-onnx")
ON_TORCH = (MOSEC, LITSERVE, BATCHER, *([RAY] if isolation.is_isolated() else []))
"""Ray probes the network as it starts, so it runs only where loopback is all that there is."""


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    setting: str
    workload: Workload
    pid: int
    port: int = 0

    def processes(self) -> list[psutil.Process]:
        return process_tree(self.pid)

    def send(self, seconds: float) -> list[load.Sample]:
        asked = itertools.cycle(self.workload.questions)
        return uvloop.run(load.closed_loop(self.port, asked, seconds, 0, self.workload.callers)).every

    def take_turn(self, seconds: float) -> Turn:
        """Every request counts, to the last answer. So none gains by leaving the long texts for later."""
        processes = self.processes()
        before, started = cpu_seconds(processes), time.perf_counter()
        samples = self.send(seconds)
        rate, cpu = len(samples) / (samples[-1].answered - started), cpu_seconds(processes) - before
        latencies = (load.percentile(samples, rank) for rank in (50, 99))
        return Turn(rate, cpu / len(samples), memory(processes), *latencies)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bare(Entrant):
    process: subprocess.Popen[str]

    def take_turn(self, seconds: float) -> Turn:
        assert self.process.stdin and self.process.stdout
        before = cpu_seconds(processes := self.processes())
        print(seconds, file=self.process.stdin, flush=True)
        count, rate = map(float, self.process.stdout.readline().split())
        return Turn(rate, (cpu_seconds(processes) - before) / count, memory(processes))


@contextmanager
def served(workload: Workload, env: Mapping[str, str] | None = None) -> Iterator[stack.Stack]:
    with stack.serving(workload.resource, env=env) as running:
        running.wait_for_engine(workload.name)
        while has_cuda_driver():  # shapes are compiled as they come
            entered(running, workload).send(5)
            if not running.info(workload.name)["optimizing"]:
                break
        yield running


def entered(running: stack.Stack, workload: Workload, name: str = OURS) -> Entrant:
    engine = running.info(workload.name)["engine"] or ""
    return Entrant(name, engine, workload, running.program.process.pid, running.port)


@contextmanager
def ours(workload: Workload, name: str = OURS) -> Iterator[Entrant]:
    with served(workload) as running:
        yield entered(running, workload, name)


@contextmanager
def peer(which: Peer, setting: Setting, workload: Workload) -> Iterator[Entrant]:
    port, workload = servers.free_port(), workload.in_base64() if which is LITSERVE else workload
    given = {
        "MODEL": workload.name + which.variant,
        "PORT": port,
        "BATCH": setting.batch,
        "WORKERS": setting.workers,
    }
    env, first = {f"PEER_{name}": str(value) for name, value in given.items()}, workload.questions[0]

    def answers() -> bool:
        url, headers = f"http://127.0.0.1:{port}/models/{first.model}", {"content-type": first.content_type}
        reply = httpx.post(url, content=first.body, headers=headers, timeout=120, trust_env=False)
        if reply.status_code in (400, 422, 500):
            raise load.BenchmarkError(f"{which.name} answered {reply.status_code}: {reply.text[:400]}")
        return reply.is_success

    with servers.running([f"benchmarks.peers.{which.module}"], env, python=PEERS_PYTHON) as program:
        program.wait(answers, which.name)
        entrant = Entrant(which.name, str(setting), workload, program.process.pid, port)
        try:
            _wait_until_quiet(entrant)
            yield entrant
        finally:
            # Some take a long while to stop, and leave workers behind.
            signal_all(signal.SIGKILL, entrant.processes())


def _wait_until_quiet(entrant: Entrant) -> None:
    """The first worker answers while the others still load."""
    for _ in range(60):
        before = cpu_seconds(entrant.processes())
        time.sleep(0.5)
        if cpu_seconds(entrant.processes()) - before < 0.2:
            return


@contextmanager
def bare(workload: Workload) -> Iterator[Entrant]:
    """Start it after ours, whose built engine it takes up."""
    command = [sys.executable, "-m", "benchmarks.speed.bare", workload.name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        yield Bare(BARE, process.stdout.readline().strip(), workload, process.pid, process=process)
