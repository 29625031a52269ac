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

from benchmarks import hub, load, prose, questions, references, stack
from benchmarks.checkpoints import MINILM
from benchmarks.faults import numbered, strain
from benchmarks.faults.client import MOST_CONNECTIONS, Client
from benchmarks.faults.rig import Rig, rigged, shm_folder
from benchmarks.faults.strain import Flood
from benchmarks.faults.traffic import arrive
from benchmarks.load import Question
from benchmarks.scenario import Options, Target, say

NAME = "left"
CALM_SHARE, BEFORE_SECONDS, AFTER_SECONDS = 0.2, 5, 15
MODEL_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class OverloadOptions(Options):
    cases: Sequence[str]


@dataclass(frozen=True)
class Case:
    model: stack.Document
    questions: Callable[[], list[Question]]
    timeout: float | None = None
    is_judged: bool = True


def _sleeper(**spec: object) -> stack.Document:
    return numbered.model(NAME, {"batch": 0.02, "item": 0.0075}, batching={"maxSize": 8}, **spec)


def _numbers() -> list[Question]:
    return [numbered.question(NAME, number) for number in range(10_000)]


def _texts() -> list[Question]:
    texts = prose.texts()[:257]  # a prime, so that no rhythm of admission picks out the same few
    (vectors,) = references.vectors([hub.folder(MINILM)], texts)
    return [questions.of_text(NAME, text, vector) for text, vector in zip(texts, vectors, strict=True)]


CASES = {
    "max-queued": Case(_sleeper(maxQueued=200), _numbers),
    "deadlines": Case(_sleeper(), _numbers, timeout=2),
    "minilm": Case(stack.model(NAME, f"hf://{MINILM}", maxQueued=200), _texts, is_judged=False),
}


def run(options: OverloadOptions) -> list[Target]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MOST_CONNECTIONS, hard)), hard))
    return [target for name in options.cases for target in _measure(name, CASES[name], options)]


def _measure(name: str, case: Case, options: Options) -> list[Target]:
    asked = itertools.cycle(case.questions())
    with shm_folder() as shm, rigged(shm, stack.pool(), case.model) as rig:
        engine = rig.served.settle(NAME)
        peak = uvloop.run(load.closed_loop(rig.served.port, asked, options.size(10, 3), warmup=2)).rate
        say(name, f"on {engine}, a peak of {peak:.1f} requests/s")
        gc.disable()  # a collection over all the outcomes would hold up the sender, and count as latency
        try:
            flood = uvloop.run(_flood(rig, asked, peak, case.timeout, options.size(60, 9)))
        finally:
            gc.enable()
    statuses = Counter(each.status for each in flood.during)
    say("  in the flood", ", ".join(f"{count:,} x {status}" for status, count in sorted(statuses.items())))
    figures = [judge(name, flood) for judge in strain.JUDGES]
    if case.is_judged:
        return [strain.on_answers(name, flood), *figures]
    for each in figures:
        say("  not judged", each.measured)
    return [strain.on_answers(name, flood)]


async def _flood(
    rig: Rig, asked: Iterator[Question], peak: float, timeout: float | None, seconds: int
) -> Flood:
    processes = rig.served.by_role() | {"Redis": [rig.redis.process()]}
    with Client(rig.served.port, {"Batchyard-Timeout": str(timeout)} if timeout else {}) as client:
        before = await arrive(client, asked, CALM_SHARE * peak, time.perf_counter(), BEFORE_SECONDS)
        start = time.perf_counter()
        during, after, memory = await asyncio.gather(
            arrive(client, asked, strain.TIMES_CAPACITY * peak, start, seconds),
            arrive(client, asked, CALM_SHARE * peak, start + seconds, AFTER_SECONDS),
            _watch_memory(processes, seconds),
        )
    return Flood(peak, timeout or MODEL_TIMEOUT_SECONDS, start, seconds, before, during, after, memory)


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
