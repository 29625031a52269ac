"""Closed-loop load on a server of this machine: each caller sends again as soon as it is answered."""

import asyncio
import itertools
import json
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from benchmarks import workload

WARMUP_SECONDS = 4
PATIENCE_SECONDS = 600


class Failed(Exception):
    """The run shows nothing, because a server did not start or did not give the right answer."""


@dataclass(frozen=True)
class Question:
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
class Round:
    every: list[Sample]
    """From the first request of the warm-up to the last that was open at the end."""
    measured: list[Sample]
    rate: float


@dataclass(frozen=True)
class Result:
    rate: float
    p50: float
    p99: float
    batch: float | None
    """The size of the batch that the average request ran in, where the server says."""


def connect(port: int) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        f"http://127.0.0.1:{port}",
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # sooner than the server hangs up
        timeout=aiohttp.ClientTimeout(PATIENCE_SECONDS),
    )


async def ask(session: aiohttp.ClientSession, question: Question) -> Sample:
    """Any answer but a 200 that is right ends the run."""
    sent, headers = time.perf_counter(), {"content-type": question.content_type}
    async with session.post(f"/models/{question.model}", data=question.body, headers=headers) as reply:
        body = await reply.read()
    sample = Sample(question.model, sent, time.perf_counter(), reply.headers.get("server-timing", ""))
    if reply.status != 200:
        raise Failed(f"{question.model} answered {reply.status}: {body[:400].decode(errors='replace')}")
    if question.is_right and not question.is_right(msgspec.json.decode(body)):
        raise Failed(f"{question.model} gave a wrong answer: {body[:200].decode()}")
    return sample


async def closed_loop(port: int, questions: Iterator[Question], seconds: float, warmup: float) -> Round:
    every: list[Sample] = []
    start = time.perf_counter() + warmup
    end = start + seconds

    async def call(session: aiohttp.ClientSession) -> None:
        while time.perf_counter() < end:
            every.append(await ask(session, next(questions)))

    async with connect(port) as session, asyncio.TaskGroup() as callers:
        for _ in range(workload.CALLERS):
            callers.create_task(call(session))
    measured = [each for each in every if start <= each.answered <= end]
    return Round(every, measured, len(measured) / seconds)


def percentile(samples: Iterable[Sample], rank: int) -> float:
    """Of the latencies. 100 is the longest."""
    latencies = [each.latency for each in samples]
    if rank == 100 or len(latencies) == 1:
        return max(latencies)
    return statistics.quantiles(latencies, n=100, method="inclusive")[rank - 1]


async def measure(port: int, seconds: float) -> Result:
    """The text workload. Every run sends the same texts in the same order."""
    questions = [Question(workload.NAME, json.dumps({"inputs": text}).encode()) for text in workload.texts()]
    done = await closed_loop(port, itertools.cycle(questions), seconds, WARMUP_SECONDS)
    batches = [int(size) for each in done.measured for size in re.findall(r"batch of (\d+)", each.timing)]
    p50, p99 = (percentile(done.measured, rank) for rank in (50, 99))
    return Result(done.rate, p50, p99, statistics.mean(batches) if batches else None)
