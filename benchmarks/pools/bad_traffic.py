"""Sends the traffic of a model that misbehaves.

It runs in a process of its own, so that its large bodies and answers do not delay the client that measures.
"""

import asyncio
import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import uvloop

from benchmarks import load

MODEL = "bad"
LONGEST_SECONDS = 60
PAUSE_AFTER_REFUSAL_SECONDS = 0.1
SLOW_READ_BYTES_A_SECOND = 4 * 2**20


@dataclass(frozen=True)
class BadTraffic:
    """By default, one new number is sent each second, whether or not the last has been answered."""

    callers: int = 0
    """This many callers send back to back instead. Half read slowly, and all ignore `Retry-After`."""
    body_bytes: int = 0
    texts: int = 0
    """If this is set, a body is a JSON list of this many texts. Otherwise it is raw bytes."""
    answer_bytes: int = 0
    unloads: bool = False
    """Whether the model is unloaded after each answer, which calls its `close`."""
    opens_breaker: bool = False
    """Whether the traffic must go on until the model's circuit breaker has refused a request."""


@dataclass
class BadTrafficRecord:
    """The times are from `time.perf_counter`, which all processes share."""

    started: float
    ended: float = 0
    breaker_opened: float | None = None
    statuses: Counter[int] = field(default_factory=Counter)
    """How many responses had each status. A connection that broke counts as 0."""


def send(port: int, traffic: BadTraffic, seconds: float) -> BadTrafficRecord:
    return uvloop.run(_send(port, traffic, seconds))


def _large_body(traffic: BadTraffic) -> bytes:
    if not traffic.texts:
        return bytes(traffic.body_bytes)
    text = "x" * (traffic.body_bytes // traffic.texts - 16)  # The rest is for the JSON around the texts.
    return json.dumps({"inputs": [text] * traffic.texts}).encode()


async def _send(port: int, traffic: BadTraffic, seconds: float) -> BadTrafficRecord:
    body, numbers = _large_body(traffic), itertools.count()
    headers = {
        "content-type": "application/octet-stream" if body and not traffic.texts else "application/json"
    }
    record = BadTrafficRecord(time.perf_counter())

    async def once(is_slow: bool = False) -> int:
        data = body or json.dumps({"inputs": traffic.answer_bytes or next(numbers)}).encode()
        try:
            async with session.post(
                f"/models/{MODEL}", data=aiohttp.BytesPayload(data), headers=headers
            ) as reply:
                async for piece in reply.content.iter_any():
                    await asyncio.sleep(is_slow * len(piece) / SLOW_READ_BYTES_A_SECOND)
        except aiohttp.ClientError:
            record.statuses[0] += 1
            return 0
        record.statuses[reply.status] += 1
        if reply.status == 503 and "retry-after" in reply.headers and traffic.opens_breaker:
            record.breaker_opened = record.breaker_opened or time.perf_counter()
        if traffic.unloads:
            (await session.post(f"/models/{MODEL}/unload")).release()
        return reply.status

    async def back_to_back(is_slow: bool) -> None:
        while True:
            if await once(is_slow) != 200:
                await asyncio.sleep(PAUSE_AFTER_REFUSAL_SECONDS)

    def is_over() -> bool:
        awaits_breaker = traffic.opens_breaker and record.breaker_opened is None
        return time.perf_counter() - record.started >= (LONGEST_SECONDS if awaits_breaker else seconds)

    async with load.connect(port) as session, asyncio.TaskGroup() as group:
        tasks: list[asyncio.Task[object]] = [
            group.create_task(back_to_back(is_slow=bool(at % 2))) for at in range(traffic.callers)
        ]
        while not is_over():
            if not traffic.callers:
                tasks.append(group.create_task(once()))
            await asyncio.sleep(1)
        record.ended = time.perf_counter()
        for task in tasks:
            task.cancel()
    return record
