"""Sends ten times as many requests as a model can answer, for a minute.

The peak is the rate that 64 callers reach in 10 s. Then requests are sent at fixed rates, whatever has become
of the earlier ones: a fifth of the peak for 5 s, which gives the usual latency; ten times the peak for 60 s;
and a fifth again. Every latency counts from when the request was due. Memory is each process's resident set.

In the first two cases the model sleeps as a GPU would, 80 ms for a batch of 8, which leaves the cores to the
gateway and the sender. In one case `maxQueued` is 200. In the other it is the default, and callers set a
timeout of 2 s.

The third case is MiniLM with `maxQueued` at 200. It shares its cores with the sender and the gateway, so its
figures depend on the machine. They are printed, but only its answers have a target.
"""

import asyncio
import gc
import itertools
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import psutil
import uvloop

from benchmarks import checked_requests, corpus, hub, load, references, stack
from benchmarks.checkpoints import MINILM
from benchmarks.faults import digest_requests, overload_checks
from benchmarks.faults.client import MAX_CONNECTIONS, RawHttpClient
from benchmarks.faults.harness import Harness, shm_folder, start_harness
from benchmarks.faults.overload_checks import OverloadRecord
from benchmarks.faults.traffic import send_at_rate
from benchmarks.load import CheckedRequest
from benchmarks.scenario import ScenarioOptions, Target, print_row

NAME = "left"
LIGHT_LOAD_SHARE, BEFORE_SECONDS, AFTER_SECONDS = 0.2, 5, 15
MODEL_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class OverloadOptions(ScenarioOptions):
    cases: Sequence[str]


@dataclass(frozen=True)
class OverloadCase:
    model: stack.Document
    requests: Callable[[], list[CheckedRequest]]
    timeout: float | None = None
    has_targets: bool = True


def _sleeper(**spec: object) -> stack.Document:
    return digest_requests.model(NAME, {"batch": 0.02, "item": 0.0075}, batching={"maxSize": 8}, **spec)


def _numbers() -> list[CheckedRequest]:
    return [digest_requests.request(NAME, number) for number in range(10_000)]


def _texts() -> list[CheckedRequest]:
    # The count is prime, so that a pattern in admission cannot keep picking the same texts.
    texts = corpus.texts()[:257]
    (vectors,) = references.vectors([hub.folder(MINILM)], texts)
    return [checked_requests.of_text(NAME, text, vector) for text, vector in zip(texts, vectors, strict=True)]


CASES = {
    "max-queued": OverloadCase(_sleeper(maxQueued=200), _numbers),
    "deadlines": OverloadCase(_sleeper(), _numbers, timeout=2),
    "minilm": OverloadCase(stack.model(NAME, f"hf://{MINILM}", maxQueued=200), _texts, has_targets=False),
}


def run(options: OverloadOptions) -> list[Target]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MAX_CONNECTIONS, hard)), hard))
    return [target for name in options.cases for target in _measure(name, CASES[name], options)]


def _measure(name: str, case: OverloadCase, options: ScenarioOptions) -> list[Target]:
    requests = itertools.cycle(case.requests())
    with shm_folder() as shm, start_harness(shm, stack.pool(), case.model) as harness:
        engine = harness.served.wait_for_engine(NAME)
        peak = uvloop.run(load.closed_loop(harness.served.port, requests, options.size(10, 3), warmup=2)).rate
        print_row(name, f"on {engine}, a peak of {peak:.1f} requests/s")
        # A garbage collection over all the outcomes would stall the sender, and count as latency.
        gc.disable()
        try:
            record = uvloop.run(_overload(harness, requests, peak, case.timeout, options.size(60, 9)))
        finally:
            gc.enable()
    statuses = Counter(each.status for each in record.during)
    print_row(
        "  during the overload",
        ", ".join(f"{count:,} x {status}" for status, count in sorted(statuses.items())),
    )
    figures = [check(name, record) for check in overload_checks.FIGURE_CHECKS]
    if case.has_targets:
        return [overload_checks.check_answers(name, record), *figures]
    for each in figures:
        print_row("  with no target", each.measured)
    return [overload_checks.check_answers(name, record)]


async def _overload(
    harness: Harness, requests: Iterator[CheckedRequest], peak: float, timeout: float | None, seconds: int
) -> OverloadRecord:
    processes = harness.served.by_role() | {"Redis": [harness.redis.process()]}
    with RawHttpClient(harness.served.port, {"Batchyard-Timeout": str(timeout)} if timeout else {}) as client:
        before = await send_at_rate(
            client, requests, LIGHT_LOAD_SHARE * peak, time.perf_counter(), BEFORE_SECONDS
        )
        start = time.perf_counter()
        during, after, memory = await asyncio.gather(
            send_at_rate(client, requests, overload_checks.TIMES_CAPACITY * peak, start, seconds),
            send_at_rate(client, requests, LIGHT_LOAD_SHARE * peak, start + seconds, AFTER_SECONDS),
            _watch_memory(processes, seconds),
        )
    return OverloadRecord(
        peak, timeout or MODEL_TIMEOUT_SECONDS, start, seconds, before, during, after, memory
    )


async def _watch_memory(
    processes: Mapping[str, Sequence[psutil.Process]], seconds: int
) -> dict[str, list[int]]:
    """Return each role's resident bytes at every second. Raises an error if a process dies."""
    sizes: dict[str, list[int]] = {name: [] for name in processes}
    for _ in range(seconds):
        await asyncio.sleep(1)
        for name, group in processes.items():
            sizes[name].append(sum(each.memory_info().rss for each in group))
    return sizes
