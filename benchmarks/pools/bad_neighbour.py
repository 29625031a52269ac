"""Measures two healthy models while a third in their pool misbehaves.

Each case gets a fresh pool whose cache holds three models. The healthy models do no work, and one of them
takes 3 s to load. Each gets ten requests a second: first for 5 s, whose median is its usual time, and then
for the 60 s in which the third model is called. A request's time counts from when it was due. Afterwards a
cold model is called, which shows that the cache can still make room.

The third model has `timeoutSeconds: 5`, except where it is flooded. It gets one request a second, or a flood
of 16 callers with bodies or answers of 32 MiB. Such a body is raw bytes, or a JSON list of 32 texts. Where
the model crashes or hangs in `predict`, times are judged from its first 503 with a `Retry-After`. In the
other cases they are judged from the start. The target is for the healthy models' requests together, and each
model's own share is printed too. The gateway's memory is the peak of its resident set, as the kernel recorded
it.
"""

import asyncio
import itertools
import multiprocessing
import operator
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from batchyard.settings import Settings
from benchmarks import checked_requests, stack
from benchmarks.faults.client import RawHttpClient
from benchmarks.faults.outcomes import Outcome, examples
from benchmarks.load import CheckedRequest
from benchmarks.pools import bad_traffic
from benchmarks.pools.bad_traffic import BadTraffic, BadTrafficRecord
from benchmarks.scenario import ScenarioOptions, Target, ms, print_row

MIB = 2**20
HEALTHY = "quick", "slow-to-load"
REQUESTS_A_SECOND = 10
SLACK_SECONDS, SLACK_BYTES = 0.1, 200 * MIB
BREAKER_SECONDS = 20


@dataclass(frozen=True)
class Misbehaviour:
    model: stack.Document
    traffic: BadTraffic


def _model(
    name: str, model: str, processor: str = "Number", timeout: int = 120, **options: int
) -> stack.Document:
    return stack.custom(name, model, processor, options, "misbehaving", timeoutSeconds=timeout)


_bad = partial(_model, bad_traffic.MODEL)
CASES = {
    "crashes on every item": Misbehaviour(
        _bad("Crashing", timeout=5, every=1), BadTraffic(opens_breaker=True)
    ),
    "crashes on some items": Misbehaviour(
        _bad("Crashing", timeout=5, every=3), BadTraffic(opens_breaker=True)
    ),
    "hangs in predict": Misbehaviour(_bad("HangsInPredict", timeout=5), BadTraffic(opens_breaker=True)),
    "hangs in its load": Misbehaviour(_bad("HangsInLoad", timeout=5), BadTraffic()),
    "hangs in close()": Misbehaviour(_bad("HangsInClose", timeout=5), BadTraffic(unloads=True)),
    "huge answers": Misbehaviour(_bad("Identity", "HugeAnswer"), BadTraffic(16, answer_bytes=32 * MIB)),
    "large bodies": Misbehaviour(_bad("Identity", "BodyLength"), BadTraffic(16, body_bytes=32 * MIB)),
    "large lists": Misbehaviour(_bad("Identity", "BodyLength"), BadTraffic(16, 32 * MIB, texts=32)),
}


@dataclass(frozen=True)
class NeighbourRecord:
    usual: list[Outcome]
    beside: list[Outcome]
    cold: Outcome
    bad: BadTrafficRecord
    gateway_peak_bytes: int


def run(options: ScenarioOptions) -> list[Target]:
    targets = []
    for name, case in CASES.items():
        record = measure(case, options)
        print_row(name, f"the bad model's statuses: {dict(sorted(record.bad.statuses.items()))}")
        targets += safety_targets(name, case, record)
        if not options.quick:
            targets += _time_targets(name, record)
    return targets


def measure(case: Misbehaviour, options: ScenarioOptions) -> NeighbourRecord:
    quick, slow = _model(HEALTHY[0], "Identity"), _model(HEALTHY[1], "Identity", load=options.size(3, 1))
    documents = stack.pool(cache={"maxModels": 3}), quick, slow, _model("cold", "Identity"), case.model
    with stack.serving(*documents) as served:
        served.send(*(_request(name, 0) for name in HEALTHY))
        return uvloop.run(_send_beside(served, case.traffic, options))


async def _send_beside(served: stack.Stack, traffic: BadTraffic, options: ScenarioOptions) -> NeighbourRecord:
    spawn, (gateway,) = multiprocessing.get_context("spawn"), served.by_role()["gateway"]
    with RawHttpClient(served.port) as client, ProcessPoolExecutor(1, spawn) as process:
        end = time.perf_counter() + options.size(5, 0.5)
        usual = await _send_steadily(client, lambda: time.perf_counter() >= end)
        bad = process.submit(bad_traffic.send, served.port, traffic, options.size(60, 4))
        beside = await _send_steadily(client, bad.done)
        cold = await client.send(_request("cold", 0), time.perf_counter())
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{gateway.pid}/status").read_text())
    return NeighbourRecord(usual, beside, cold, bad.result(), int(peak_kib) * 1024)


async def _send_steadily(client: RawHttpClient, is_over: Callable[[], bool]) -> list[Outcome]:
    start, tasks = time.perf_counter(), []
    async with asyncio.TaskGroup() as group:
        for number, name in enumerate(itertools.cycle(HEALTHY)):
            due = start + number / (REQUESTS_A_SECOND * len(HEALTHY))
            await asyncio.sleep(due - time.perf_counter())
            if is_over():
                break
            tasks.append(group.create_task(client.send(_request(name, number), due)))
    return [task.result() for task in tasks]


def _request(model: str, number: int) -> CheckedRequest:
    return checked_requests.of_json(model, number, partial(operator.eq, number))


def safety_targets(name: str, case: Misbehaviour, record: NeighbourRecord) -> list[Target]:
    """Return the targets that hold however slow the machine is."""
    outcomes = [*record.usual, *record.beside, record.cold]
    failed = [each for each in outcomes if not each.is_right()]
    failures = f"{len(failed)} of {len(outcomes):,} healthy requests failed{examples(failed)}"
    peak, limit = record.gateway_peak_bytes, Settings.read().max_queued_bytes + SLACK_BYTES
    targets = [
        Target(name, failures, "none", not failed),
        Target(name, f"the gateway reached {peak // MIB} MiB", f"at most {limit // MIB} MiB", peak <= limit),
    ]
    if case.traffic.opens_breaker and record.bad.breaker_opened is None:
        targets.append(Target(name, "the breaker never opened", "a 503 with Retry-After", met=False))
    return targets


def _time_targets(name: str, record: NeighbourRecord) -> list[Target]:
    start = record.bad.breaker_opened or record.bad.started
    judged = [each for each in record.beside if start <= each.due <= record.bad.ended]
    targets = [_latency_target(name, record.usual, judged)]
    if record.bad.breaker_opened:
        seconds = record.bad.breaker_opened - record.bad.started
        opened = f"the breaker opened {seconds:.1f} s after the first bad request"
        targets.append(Target(name, opened, f"at most {BREAKER_SECONDS} s", seconds <= BREAKER_SECONDS))
    return targets


def _latency_target(name: str, usual: Sequence[Outcome], judged: Sequence[Outcome]) -> Target:
    on_time = []
    for model in HEALTHY:
        median = statistics.median(each.latency for each in usual if each.request.model == model)
        limit = 2 * median + SLACK_SECONDS
        latencies = [each.latency for each in judged if each.request.model == model]
        own = [each <= limit for each in latencies]
        on_time += own
        print_row(model, f"{statistics.mean(own):.1%} within {ms(limit)}, the slowest {ms(max(latencies))}")
    share = statistics.mean(on_time)
    return Target(name, f"{share:.1%} of the healthy requests were on time", "at least 95%", share >= 0.95)
