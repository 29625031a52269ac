"""Generates load on a server on this machine, and checks every answer."""

import asyncio
import itertools
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import msgspec

LOOPBACK = "127.0.0.1"
REQUEST_TIMEOUT_SECONDS = 600


class BenchmarkError(Exception):
    """The run is invalid, for example because a server did not start or gave a wrong answer."""


@dataclass(frozen=True)
class CheckedRequest:
    """A request to a model, with a function that says whether its parsed answer is right."""

    model: str
    body: bytes
    is_right: Callable[[Any], bool] | None = None
    content_type: str = "application/json"
    path: str | None = None
    """The route to post to, if it is not the model's own."""


@dataclass(frozen=True)
class Sample:
    """The times of one answered request, from `time.perf_counter`."""

    model: str
    sent: float
    answered: float
    timing: str
    """The response's `Server-Timing` header."""

    @property
    def latency(self) -> float:
        return self.answered - self.sent


@dataclass(frozen=True)
class ClosedLoopResult:
    every: list[Sample]
    """Every request, including those of the warm-up and those that were open at the end."""
    measured: list[Sample]
    """The requests that were answered within the measured time. Only these count towards `rate`."""
    rate: float


def connect(port: int, host: str = LOOPBACK) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        f"http://{host}:{port}",
        # Idle connections are closed before the server would close them.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT_SECONDS),
    )


async def send(session: aiohttp.ClientSession, request: CheckedRequest) -> Sample:
    """Send a request and time it. Raises BenchmarkError unless it gets a 200 with the right answer."""
    path = request.path or f"/models/{request.model}"
    sent, headers = time.perf_counter(), {"content-type": request.content_type}
    async with session.post(path, data=request.body, headers=headers) as reply:
        body = await reply.read()
    sample = Sample(request.model, sent, time.perf_counter(), reply.headers.get("server-timing", ""))
    if reply.status != 200:
        raise BenchmarkError(
            f"{request.model} answered {reply.status}: {body[:400].decode(errors='replace')}"
        )
    if request.is_right and not request.is_right(msgspec.json.decode(body)):
        raise BenchmarkError(f"{request.model} gave a wrong answer: {body[:200].decode()}")
    return sample


async def send_all(port: int, requests: Iterable[CheckedRequest], callers: int = 16) -> None:
    """Send each request once, with several callers."""
    remaining = iter(requests)

    async def call(session: aiohttp.ClientSession) -> None:
        for request in remaining:
            await send(session, request)

    async with connect(port) as session, asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(call(session))


async def closed_loop(
    port: int,
    requests: Iterator[CheckedRequest],
    seconds: float,
    warmup: float,
    callers: int = 64,
    host: str = LOOPBACK,
) -> ClosedLoopResult:
    """Run a fixed number of callers, each of which sends again as soon as it is answered."""
    every: list[Sample] = []
    start = time.perf_counter() + warmup
    end = start + seconds

    async def call(session: aiohttp.ClientSession) -> None:
        while time.perf_counter() < end:
            every.append(await send(session, next(requests)))

    async with connect(port, host) as session, asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(call(session))
    measured = [each for each in every if start <= each.answered <= end]
    return ClosedLoopResult(every, measured, len(measured) / seconds)


async def open_loop(
    port: int, requests: Iterable[CheckedRequest], rate: float, seconds: float, host: str = LOOPBACK
) -> list[Sample]:
    """Send requests at a mean rate, whether or not earlier ones have been answered.

    The random arrival times are the same in every run. A request's latency counts from when it was due.
    """
    gaps, due, started = random.Random(0), time.perf_counter(), []
    async with connect(port, host) as session, asyncio.TaskGroup() as group:
        for request in itertools.islice(itertools.cycle(requests), round(rate * seconds)):
            due += gaps.expovariate(rate)
            await asyncio.sleep(due - time.perf_counter())
            started.append((due, group.create_task(send(session, request))))
    return [replace(task.result(), sent=due) for due, task in started]


def batch_size(timing: str, stage: str) -> int:
    """Return how many items a stage ran together, according to an answer's `Server-Timing` header."""
    found = re.search(rf'\b{stage};[^"]*"\w+ of (\d+)', timing)
    if not found:
        raise BenchmarkError(f"Server-Timing gives no batch size for {stage}: {timing}")
    return int(found[1])


def percentile(samples: Iterable[Sample], rank: int) -> float:
    """Return a percentile of the latencies. Rank 100 is the longest."""
    latencies = [each.latency for each in samples]
    if rank == 100 or len(latencies) == 1:
        return max(latencies)
    return statistics.quantiles(latencies, n=100, method="inclusive")[rank - 1]
