"""Measures the latency of a quiet model beside one that has thousands of items queued.

MiniLM gets 200 short texts, one at a time, with pauses of up to 100 ms: first in an idle pool, and then
during a flood. The flood is 125 callers that each keep a request of many items open. The busy model's
status is read twice a second to confirm that it always has a backlog. That starts at over 2,000 items, and
falls far before it refills, because the requests take turns and so end at about the same time. "One busy
item" is the median latency of a single item on the idle pool.

The flood's rate is the number of items that infer runs, from the metrics, because a request is answered only
with its last item. The rate beside MiniLM is compared with the mean of two periods, one before and one after,
in which MiniLM has not been called for so long that it no longer counts as active.

In the first two cases a request has 20 small photos, which ResNet-50 labels, on the engine that `auto`
chooses and then on torch. MiniLM's p99 may be twice its idle p99 plus one busy item, and the flood must keep
85% of its rate. The other cases have a looser limit on the p99, and none on the rate. In the third the photos
have six megapixels and the model is trivial, so `Server-Timing` must show that they waited for preprocess. In
the fourth each caller has its own list of 32 numbers, and an item sleeps for a millisecond in every stage.
These must travel as blocks, which the keys in Redis show at the end of the flood.

The last two cases are about fine-tunes, and have the looser limit. In `sibling` both models are adapters of
MiniLM, so they can share batches, and a request of the flood has 32 paragraphs. In `adapters` the quiet model
is E5, and 512 callers each send one paragraph at a time to any of 1,000 adapters of MiniLM. No single adapter
is busy there, and only together do they fill the device.
"""

import asyncio
import io
import itertools
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import aiohttp
import numpy as np
import redis
import uvloop
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from batchyard.messages import count_items
from batchyard.policy.scheduler import QUIET_ACTIVE_SECONDS
from benchmarks import adapters, checked_requests, corpus, hub, load, references, stack
from benchmarks.checkpoints import E5, MINILM, RESNET
from benchmarks.faults import digest_requests
from benchmarks.load import CheckedRequest, Sample, percentile
from benchmarks.pools import fine_tune_traffic
from benchmarks.pools.options import PoolOptions
from benchmarks.scenario import Target, latencies, ms, print_row

PHOTOS_A_REQUEST, LIST_LENGTH = 20, 32
CALLERS, ADAPTER_CALLERS = 125, 512
QUIET = "quiet"
ITEM_SECONDS = 0.001
SLACK_SECONDS = 0.25
KEPT_RATE = 0.85


class QuietModel(NamedTuple):
    source: str
    requests: Sequence[CheckedRequest]


def _embedder(repo: str = MINILM) -> QuietModel:
    return QuietModel(f"hf://{repo}", checked_requests.for_embedder(QUIET, repo))


@dataclass(frozen=True)
class NoisyCase:
    name: str
    busy: Sequence[stack.Document]
    one: CheckedRequest
    many: Sequence[CheckedRequest]
    """The requests of the flood, which are dealt out to the callers."""
    waits_in: str | None = None
    needs_blocks: bool = False
    is_strict: bool = False
    """Whether the quiet model may wait for only one busy item, while the flood keeps most of its rate."""
    quiet: QuietModel = field(default_factory=_embedder)
    callers: int | None = None
    """The number of callers, for a flood whose requests have one item each."""


@dataclass
class FloodRecord:
    quiet: list[Sample] = field(default_factory=list)
    busy: list[Sample] = field(default_factory=list)
    queued: list[int] = field(default_factory=list)
    share_in_blocks: float = 0
    rates_alone: list[float] = field(default_factory=list)
    rate_beside: float = 0


def run(options: PoolOptions) -> list[Target]:
    return [target for name in options.cases for target in _measure(CASES[name](options), options)]


def _flood_of_photos(name: str, engine: str, _: PoolOptions) -> NoisyCase:
    resnet = stack.model("busy", f"hf://{RESNET}", engine=engine, timeoutSeconds=3600)
    labelling = partial(checked_requests.for_resnet, "busy")
    return NoisyCase(name, [resnet], labelling(1), [labelling(PHOTOS_A_REQUEST)], is_strict=True)


def _flood_of_large_photos(_: PoolOptions) -> NoisyCase:
    shrinker = stack.custom("busy", "Mean", "Thumbnail", {}, timeoutSeconds=3600)
    large = [(each, _has_the_mean_of(each)) for each in checked_requests.photos((3000, 2000), quality=30)]
    shrinking = partial(checked_requests.of_files, "busy", large)
    return NoisyCase(
        "preprocess flooded", [shrinker], shrinking(1), [shrinking(PHOTOS_A_REQUEST)], waits_in="preprocess"
    )


def _flood_of_lists(_: PoolOptions) -> NoisyCase:
    work = {"step": ITEM_SECONDS, "batch": 0.005, "item": ITEM_SECONDS}
    model, request = (
        digest_requests.model("left", work, timeoutSeconds=3600),
        partial(digest_requests.request, "left"),
    )
    lists = [request([*range(at * LIST_LENGTH, (at + 1) * LIST_LENGTH)]) for at in range(CALLERS)]
    return NoisyCase("lists flooded", [model], request(0), lists, needs_blocks=True)


def _flood_of_a_sibling(_: PoolOptions) -> NoisyCase:
    (quiet, busy), base = adapters.of_minilm(2), hub.folder(MINILM)
    short, paragraphs = checked_requests.short_texts(), corpus.texts()[:LIST_LENGTH]
    own = np.array(references.fine_tune_answers(base, [quiet], short)[0], np.float32)
    vectors = np.array(references.fine_tune_answers(base, [busy], paragraphs)[0], np.float32)
    return NoisyCase(
        "a sibling fine-tune flooded",
        [stack.model("busy", f"file://{busy}", timeoutSeconds=3600)],
        checked_requests.of_text("busy", paragraphs[0], vectors[0]),
        [checked_requests.of_text("busy", paragraphs, vectors)],
        quiet=QuietModel(
            f"file://{quiet}",
            [checked_requests.of_text(QUIET, *each) for each in zip(short, own, strict=True)],
        ),
    )


def _flood_of_adapters(options: PoolOptions) -> NoisyCase:
    traffic = fine_tune_traffic.build(options.adapters)
    return NoisyCase(
        f"{options.adapters:,} adapters flooded",
        traffic.models(timeoutSeconds=3600),
        traffic.requests[0],
        traffic.requests,
        quiet=_embedder(E5),
        callers=options.size(ADAPTER_CALLERS, 64),
    )


CASES: dict[str, Callable[[PoolOptions], NoisyCase]] = {
    "resnet": partial(_flood_of_photos, "ResNet-50 flooded", "auto"),
    "resnet-torch": partial(_flood_of_photos, "ResNet-50 flooded on torch", "torch"),
    "preprocess": _flood_of_large_photos,
    "lists": _flood_of_lists,
    "sibling": _flood_of_a_sibling,
    "adapters": _flood_of_adapters,
}


def _measure(case: NoisyCase, options: PoolOptions) -> list[Target]:
    texts = case.quiet.requests[: options.size(200, 15)]
    callers, min_queued = options.size((CALLERS, 2000), (15, 200))
    if case.callers:
        callers, min_queued = case.callers, case.callers // 2
    with stack.serving(stack.pool(), stack.model(QUIET, case.quiet.source), *case.busy) as served:
        quiet, busy = map(served.wait_for_engine, (QUIET, case.one.model))
        print_row(case.name, f"quiet model on {quiet}, busy model on {busy}")
        if len(case.busy) > 1:
            fine_tune_traffic.load_all(served, [each["metadata"]["name"] for each in case.busy])
        served.send(*texts[:10], case.one)
        if case.needs_blocks:
            served.send(*case.many[:3])  # The gateway makes no block until it has seen what an item costs.
        item = percentile(served.send(*[case.one] * options.size(21, 3)), 50)
        idle = uvloop.run(_send_with_pauses(served.port, texts))
        flood = uvloop.run(_send_during_flood(served, texts, case, callers, min_queued, options.size(10, 2)))

    waits = _share_of_waiting(flood.busy)
    print_row("quiet model, idle", latencies(idle))
    print_row("one busy item", ms(item))
    print_row("quiet model, in the flood", latencies(flood.quiet))
    print_row("busy items queued", f"{min(flood.queued):,} to {max(flood.queued):,}")
    before, after = flood.rates_alone
    print_row("busy items a second, alone", f"{before:,.1f} before and {after:,.1f} after")
    kept = flood.rate_beside / statistics.mean(flood.rates_alone)
    print_row("beside the quiet model", f"{flood.rate_beside:,.1f}, which is {kept:.0%}")
    print_row("where they waited", ", ".join(f"{stage} {share:.0%}" for stage, share in waits.items()))
    base, p99, fewest = percentile(idle, 99), percentile(flood.quiet, 99), min(flood.queued)
    backlog = min_queued // 20
    factor, additions = (2, [item]) if case.is_strict else (3, [item, SLACK_SECONDS])
    limit = factor * base + sum(additions)
    wanted = f"at most {factor} x {' + '.join(map(ms, [base, *additions]))} = {ms(limit)}"
    targets = [
        Target(case.name, f"quiet p99 {ms(p99)}", wanted, p99 <= limit),
        Target(case.name, f"never under {fewest:,} queued", f"at least {backlog:,}", fewest >= backlog),
    ]
    if case.is_strict:
        measured = f"the flood kept {kept:.1%} of its rate"
        targets += [Target(case.name, measured, f"at least {KEPT_RATE:.0%}", kept >= KEPT_RATE)]
    if case.waits_in:
        share = waits[case.waits_in]
        targets += [Target(case.name, f"{share:.0%} of waiting in {case.waits_in}", "over 50%", share > 0.5)]
    if case.needs_blocks:
        share = flood.share_in_blocks
        targets += [Target(case.name, f"{share:.0%} of items in blocks", "over 50%", share > 0.5)]
    return targets


async def _send_with_pauses(port: int, texts: Sequence[CheckedRequest]) -> list[Sample]:
    samples, jitter = [], random.Random(0)
    async with load.connect(port) as session:
        for request in texts:
            await asyncio.sleep(jitter.uniform(0, 0.1))
            samples.append(await load.send(session, request))
    return samples


async def _send_during_flood(
    served: stack.Stack,
    texts: Sequence[CheckedRequest],
    case: NoisyCase,
    callers: int,
    min_queued: int,
    alone_seconds: float,
) -> FloodRecord:
    flood, port = FloodRecord(), served.port
    busy = {each["metadata"]["name"] for each in case.busy}

    async def call(session: aiohttp.ClientSession, number: int) -> None:
        for request in itertools.cycle(case.many[number % len(case.many) :: callers]):
            flood.busy.append(await load.send(session, request))

    async def watch(session: aiohttp.ClientSession) -> None:
        while True:
            flood.queued.append(await _queued(session, busy))
            await asyncio.sleep(0.5 if len(busy) == 1 else 3)  # Listing many models is itself a load.

    async def call_quiet_model() -> None:
        flood.quiet = await _send_with_pauses(port, texts)

    async def measure_alone(session: aiohttp.ClientSession) -> None:
        await asyncio.sleep(QUIET_ACTIVE_SECONDS + 1)
        flood.rates_alone.append(await _rate_during(session, busy, asyncio.sleep(alone_seconds)))

    async with load.connect(port) as session, asyncio.TaskGroup() as group, asyncio.timeout(500):
        tasks = [group.create_task(call(session, number)) for number in range(callers)]
        while await _queued(session, busy) < min_queued:
            await asyncio.sleep(0.1)
        tasks.append(group.create_task(watch(session)))
        await measure_alone(session)
        flood.rate_beside = await _rate_during(session, busy, call_quiet_model())
        await measure_alone(session)
        while len(flood.busy) < 3:  # The busy model must not starve either.
            await asyncio.sleep(0.1)
        flood.share_in_blocks = _share_in_blocks(served)
        for task in tasks:
            task.cancel()  # Closing a connection withdraws its items.
    return flood


async def _rate_during(session: aiohttp.ClientSession, models: Set[str], period: Awaitable[None]) -> float:
    """Return how many of the models' items infer runs in a second, until `period` ends."""
    before, started = await _items_run(session, models), time.perf_counter()
    await period
    return (await _items_run(session, models) - before) / (time.perf_counter() - started)


async def _items_run(session: aiohttp.ClientSession, models: Set[str]) -> float:
    async with session.get("/metrics", raise_for_status=True) as reply:
        families = text_string_to_metric_families(await reply.text())
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == "batchyard_stage_work_seconds_count"
        and sample.labels["stage"] == "infer"
        and sample.labels["model"] in models
    )


async def _queued(session: aiohttp.ClientSession, models: Set[str]) -> int:
    async with session.get("/models", raise_for_status=True) as reply:
        return sum(each["queued"] for each in (await reply.json())["models"] if each["name"] in models)


def _share_of_waiting(samples: Sequence[Sample]) -> dict[str, float]:
    waits = Counter[str]()
    for sample in samples:
        for stage, duration in re.findall(r"(\w+)-wait;dur=(\d+)", sample.timing):
            waits[stage] += int(duration)
    return {stage: wait / waits.total() for stage, wait in waits.items()}


def _share_in_blocks(served: stack.Stack) -> float:
    """Return the share of the items in the stack's own Redis that belong to blocks."""
    (server,) = stack.redis_servers(served.program.process.pid)
    with redis.Redis(unix_socket_path=f"{server.cwd()}/redis.sock", decode_responses=True) as client:
        counts = [count_items(str(key).rpartition(":")[2]) for key in client.keys("batchyard:item:*")]
    return sum(count for count in counts if count > 1) / sum(counts)


def _has_the_mean_of(photo: bytes) -> checked_requests.Check:
    mean = float(np.asarray(Image.open(io.BytesIO(photo))).mean())
    return lambda answer: abs(answer - mean) < 1
