"""Sends traffic in a closed loop, where callers wait for their answers, or at a fixed rate."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from benchmarks.faults.client import RawHttpClient
from benchmarks.faults.outcomes import Outcome
from benchmarks.load import BenchmarkError, CheckedRequest

WAIT_TIMEOUT_SECONDS = 300

T = TypeVar("T")


async def wait_until(condition: Callable[[], T], what: str, pause: float = 0.005) -> T:
    if not (value := await poll(WAIT_TIMEOUT_SECONDS, condition, pause)):
        raise BenchmarkError(f"timed out waiting for {what}")
    return value


async def poll(seconds: float, condition: Callable[[], T], pause: float) -> T:
    """Return the condition's first true value, or its last value when the time runs out."""
    deadline = time.perf_counter() + seconds
    while not (value := condition()) and time.perf_counter() < deadline:
        await asyncio.sleep(pause)
    return value


class ClosedLoopCallers:
    """Sends each request once and in order, but only as many as `allow` has permitted so far."""

    def __init__(self, client: RawHttpClient, requests: Sequence[CheckedRequest], count: int) -> None:
        self._client, self._requests, self._count = client, requests, count
        self._allowed, self._more = 0, asyncio.Event()
        self.sent = 0
        self.outcomes: dict[int, Outcome] = {}
        """Each finished request's outcome, by the request's position."""
        self.first_failure = asyncio.Event()

    def allow(self, count: int) -> None:
        self._allowed = count
        self._more.set()

    async def wait_until_sent(self, count: int) -> None:
        await wait_until(lambda: self.sent >= count, f"request {count} to be sent")

    def is_idle(self) -> bool:
        return len(self.outcomes) == self._allowed

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self._count):
                group.create_task(self._call())

    async def _call(self) -> None:
        while (position := self.sent) < len(self._requests):
            if position >= self._allowed:
                self._more.clear()
                await self._more.wait()
                continue
            self.sent += 1
            self.outcomes[position] = await self._client.send(self._requests[position], time.perf_counter())
            if self.outcomes[position].status != 200:
                self.first_failure.set()


async def send_at_rate(
    client: RawHttpClient, requests: Iterator[CheckedRequest], rate: float, start: float, seconds: float
) -> list[Outcome]:
    """Send evenly spaced requests from `start` on, however many are still open."""
    outcomes = []

    async def send(request: CheckedRequest, due: float) -> None:
        outcomes.append(await client.send(request, due))

    async with asyncio.TaskGroup() as group:
        for number in range(round(rate * seconds)):
            due = start + number / rate
            while (early := due - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))  # The event loop's timers have a resolution of 1 ms.
            group.create_task(send(next(requests), due))
    return outcomes
