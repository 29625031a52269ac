"""Load on a server of this machine. Every answer is checked."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import msgspec

REQUEST_TIMEOUT_SECONDS = 600


class BenchmarkError(Exception):
    """The run shows nothing, because a server did not start or did not give the right answer."""


@dataclass(frozen=True)
class CheckedRequest:
    model: str
    body: bytes
    is_right: Callable[[Any], bool] | None = None
    content_type: str = "application/json"


@dataclass(frozen=True)
class Sample:
    model: str
    sent: float
    answered: float
    timing: str
    """The `Server-Timing` header."""

    @property
    def latency(self) -> float:
        return self.answered - self.sent


@dataclass(frozen=True)
class ClosedLoopResult:
    every: list[Sample]
    """From the first request of the warm-up to the last that was open at the end."""
    measured: list[Sample]
    rate: float


def connect(port: int) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        f"http://127.0.0.1:{port}",
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # sooner than the server hangs up
        timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT_SECONDS),
    )


async def send(session: aiohttp.ClientSession, question: CheckedRequest) -> Sample:
    """Any answer but a 200 that is right ends the run."""
    sent, headers = time.perf_counter(), {"content-type": question.content_type}
    async with session.post(f"/models/{question.model}", data=question.body, headers=headers) as reply:
        body = await reply.read()
    sample = Sample(question.model, sent, time.perf_counter(), reply.headers.get("server-timing", ""))
    if reply.status != 200:
        raise BenchmarkError(
            f"{question.model} answered {reply.status}: {body[:400].decode(errors='replace')}"
        )
    if question.is_right and not question.is_right(msgspec.json.decode(body)):
        raise BenchmarkError(f"{question.model} gave a wrong answer: {body[:200].decode()}")
    return sample


async def closed_loop(
    port: int, questions: Iterator[CheckedRequest], seconds: float, warmup: float, callers: int = 64
) -> ClosedLoopResult:
    """Each caller sends again as soon as it is answered."""
    every: list[Sample] = []
    start = time.perf_counter() + warmup
    end = start + seconds

    async def call(session: aiohttp.ClientSession) -> None:
        while time.perf_counter() < end:
            every.append(await send(session, next(questions)))

    async with connect(port) as session, asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(call(session))
    measured = [each for each in every if start <= each.answered <= end]
    return ClosedLoopResult(every, measured, len(measured) / seconds)


async def open_loop(
    port: int, questions: Iterable[CheckedRequest], rate: float, seconds: float
) -> list[Sample]:
    """Requests come at the same random times in every run. Each is timed from when it was due."""
    gaps, due, asked = random.Random(0), time.perf_counter(), []
    async with connect(port) as session, asyncio.TaskGroup() as group:
        for question in itertools.islice(itertools.cycle(questions), round(rate * seconds)):
            due += gaps.expovariate(rate)
            await asyncio.sleep(due - time.perf_counter())
            asked.append((due, group.create_task(send(session, question))))
    return [replace(task.result(), sent=due) for due, task in asked]


def percentile(samples: Iterable[Sample], rank: int) -> float:
    """Of the latencies. 100 is the longest."""
    latencies = [each.latency for each in samples]
    if rank == 100 or len(latencies) == 1:
        return max(latencies)
    return statistics.quantiles(latencies, n=100, method="inclusive")[rank - 1]
