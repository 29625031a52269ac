"""Closed-loop load on a server of this machine: each caller sends again as soon as it is answered."""

import asyncio
import itertools
import json
import re
import statistics
import time
from dataclasses import dataclass

import aiohttp

from benchmarks import workload

WARMUP_SECONDS = 4


@dataclass(frozen=True)
class Result:
    rate: float
    p50: float
    p99: float
    batch: float | None
    """The size of the batch that the average request ran in, where the server says."""


async def measure(port: int, seconds: float) -> Result:
    """Every run sends the same texts in the same order. Any answer but 200 ends it."""
    bodies = itertools.cycle([json.dumps({"inputs": text}).encode() for text in workload.texts()])
    url, headers = f"http://127.0.0.1:{port}{workload.PATH}", {"content-type": "application/json"}
    latencies: list[float] = []
    batches: list[int] = []
    start = time.perf_counter() + WARMUP_SECONDS
    end = start + seconds

    async def call(session: aiohttp.ClientSession) -> None:
        while (sent := time.perf_counter()) < end:
            async with session.post(url, data=next(bodies), headers=headers, raise_for_status=True) as reply:
                await reply.read()
            if start <= (now := time.perf_counter()) <= end:
                latencies.append(now - sent)
                batches.extend(
                    map(int, re.findall(r"batch of (\d+)", reply.headers.get("server-timing", "")))
                )

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(call(session) for _ in range(workload.CALLERS)))
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    return Result(len(latencies) / seconds, cuts[49], cuts[98], statistics.mean(batches) if batches else None)
