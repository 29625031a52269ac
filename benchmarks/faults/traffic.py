"""The two ways to send: callers that each wait for their answer, and arrivals that wait for nothing."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from benchmarks.faults.client import Client
from benchmarks.faults.outcomes import Outcome
from benchmarks.load import BenchmarkError, CheckedRequest

PATIENCE_SECONDS = 300

T = TypeVar("T")


async def until(condition: Callable[[], T], what: str, pause: float = 0.005) -> T:
    if not (value := await within(PATIENCE_SECONDS, condition, pause)):
        raise BenchmarkError(f"waited in vain for {what}")
    return value


async def within(seconds: float, condition: Callable[[], T], pause: float) -> T:
    """The condition's first true value, or its last."""
    deadline = time.perf_counter() + seconds
    while not (value := condition()) and time.perf_counter() < deadline:
        await asyncio.sleep(pause)
    return value


class Callers:
    """Ask each question once and in order, as far as they have been allowed to."""

    def __init__(self, client: Client, questions: Sequence[CheckedRequest], count: int) -> None:
        self._client, self._questions, self._count = client, questions, count
        self._allowed, self._more = 0, asyncio.Event()
        self.sent = 0
        self.outcomes: dict[int, Outcome] = {}
        """By the question's position."""
        self.first_failure = asyncio.Event()

    def allow(self, count: int) -> None:
        self._allowed = count
        self._more.set()

    async def reach(self, count: int) -> None:
        await until(lambda: self.sent >= count, f"request {count} to be sent")

    def are_idle(self) -> bool:
        return len(self.outcomes) == self._allowed

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self._count):
                group.create_task(self._call())

    async def _call(self) -> None:
        while (position := self.sent) < len(self._questions):
            if position >= self._allowed:
                self._more.clear()
                await self._more.wait()
                continue
            self.sent += 1
            self.outcomes[position] = await self._client.send(self._questions[position], time.perf_counter())
            if self.outcomes[position].status != 200:
                self.first_failure.set()


async def arrive(
    client: Client, questions: Iterator[CheckedRequest], rate: float, start: float, seconds: float
) -> list[Outcome]:
    """Evenly spaced from `start`, however many are still open."""
    outcomes = []

    async def send(question: CheckedRequest, due: float) -> None:
        outcomes.append(await client.send(question, due))

    async with asyncio.TaskGroup() as group:
        for number in range(round(rate * seconds)):
            due = start + number / rate
            while (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))  # the loop's timers count in milliseconds
            group.create_task(send(next(questions), due))
    return outcomes
