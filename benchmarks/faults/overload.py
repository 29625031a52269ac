"""Ten times as many requests as a model can answer, for a minute.

The peak is what 64 callers get in 10 s. Then requests arrive on a clock, whatever has become of the earlier
ones: at a fifth of the peak for 5 s, which gives the usual latency; at ten times the peak for 60 s; and at a
fifth again. Every time runs from when the request was due. Memory is each process's resident set.

In the first two cases the model sleeps as a GPU would, 80 ms for a batch of 8, which leaves the cores to the
gateway and the sender. In one `maxQueued` is 200. In the other it is the default, and callers give 2 s.

The third is MiniLM with `maxQueued` at 200. It shares its cores with the sending and the refusing, so its
figures depend on the machine. They are printed, and only its answers are judged.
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
from benchmarks.faults.client import MOST_CONNECTIONS, Client
from benchmarks.faults.harness import Harness, shm_folder, start_harness
from benchmarks.faults.overload_checks import OverloadRecord
from benchmarks.faults.traffic import arrive
from benchmarks.load import CheckedRequest
from benchmarks.scenario import ScenarioOptions, Target, print_row

NAME = "left"
CALM_SHARE, BEFORE_SECONDS, AFTER_SECONDS = 0.2, 5, 15
MODEL_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class OverloadOptions(ScenarioOptions):
    cases: Sequence[str]


@dataclass(frozen=True)
class Case:
    model: stack.Document
    questions: Callable[[], list[CheckedRequest]]
    timeout: float | None = None
    is_judged: bool = True


def _sleeper(**spec: object) -> stack.Document:
    return digest_requests.model(NAME, {"batch": 0.02, "item": 0.0075}, batching={"maxSize": 8}, **spec)


def _numbers() -> list[CheckedRequest]:
    return [digest_requests.request(NAME, number) for number in range(10_000)]


def _texts() -> list[CheckedRequest]:
    texts = corpus.texts()[:257]  # a prime, so that no rhythm of admission picks out the same few
    (vectors,) = references.vectors([hub.folder(MINILM)], texts)
    return [checked_requests.of_text(NAME, text, vector) for text, vector in zip(texts, vectors, strict=True)]


CASES = {
    "max-queued": Case(_sleeper(maxQueued=200), _numbers),
    "deadlines": Case(_sleeper(), _numbers, timeout=2),
    "minilm": Case(stack.model(NAME, f"hf://{MINILM}", maxQueued=200), _texts, is_judged=False),
}


def run(options: OverloadOptions) -> list[Target]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MOST_CONNECTIONS, hard)), hard))
    return [target for name in options.cases for target in _measure(name, CASES[name], options)]


def _measure(name: str, case: Case, options: ScenarioOptions) -> list[Target]:
    asked = itertools.cycle(case.questions())
    with shm_folder() as shm, start_harness(shm, stack.pool(), case.model) as harness:
        engine = harness.served.wait_for_engine(NAME)
        peak = uvloop.run(load.closed_loop(harness.served.port, asked, options.size(10, 3), warmup=2)).rate
        print_row(name, f"on {engine}, a peak of {peak:.1f} requests/s")
        gc.disable()  # a collection over all the outcomes would hold up the sender, and count as latency
        try:
            flood = uvloop.run(_flood(harness, asked, peak, case.timeout, options.size(60, 9)))
        finally:
            gc.enable()
    statuses = Counter(each.status for each in flood.during)
    print_row(
        "  in the flood", ", ".join(f"{count:,} x {status}" for status, count in sorted(statuses.items()))
    )
    figures = [judge(name, flood) for judge in overload_checks.FIGURE_CHECKS]
    if case.is_judged:
        return [overload_checks.check_answers(name, flood), *figures]
    for each in figures:
        print_row("  not judged", each.measured)
    return [overload_checks.check_answers(name, flood)]


async def _flood(
    harness: Harness, asked: Iterator[CheckedRequest], peak: float, timeout: float | None, seconds: int
) -> OverloadRecord:
    processes = harness.served.by_role() | {"Redis": [harness.redis.process()]}
    with Client(harness.served.port, {"Batchyard-Timeout": str(timeout)} if timeout else {}) as client:
        before = await arrive(client, asked, CALM_SHARE * peak, time.perf_counter(), BEFORE_SECONDS)
        start = time.perf_counter()
        during, after, memory = await asyncio.gather(
            arrive(client, asked, overload_checks.TIMES_CAPACITY * peak, start, seconds),
            arrive(client, asked, CALM_SHARE * peak, start + seconds, AFTER_SECONDS),
            _watch_memory(processes, seconds),
        )
    return OverloadRecord(
        peak, timeout or MODEL_TIMEOUT_SECONDS, start, seconds, before, during, after, memory
    )


async def _watch_memory(
    processes: Mapping[str, Sequence[psutil.Process]], seconds: int
) -> dict[str, list[int]]:
    """Raises if one of them dies."""
    sizes: dict[str, list[int]] = {name: [] for name in processes}
    for _ in range(seconds):
        await asyncio.sleep(1)
        for name, group in processes.items():
            sizes[name].append(sum(each.memory_info().rss for each in group))
    return sizes
