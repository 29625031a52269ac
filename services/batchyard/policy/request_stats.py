"""From tallies of requests to rates, latencies and the stage that is slowest."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from batchyard.messages import RequestStats, Stage, StageTiming
from batchyard.telemetry.overview import WINDOW_SECONDS, StageTraffic, TrafficOverview

STEPS = 16
"""Buckets of latency to each doubling, so a percentile is right to about 2%."""
STALLED_SECONDS = 2
"""An idle model's request is no news for as long as this."""


class AgedStats(NamedTuple):
    """One gateway's tally of one model, and how long ago it was closed."""

    age: float
    stats: RequestStats


class PipelineLoad(NamedTuple):
    """Where items are just now."""

    queued: Mapping[Stage, int]
    running: Mapping[Stage, int]
    backpressured: Set[Stage]
    has_stalled: bool = False
    """Some item has been in its stage for `STALLED_SECONDS`."""


def count_answers(
    tally: RequestStats, seconds: Sequence[float], timings: Iterable[Sequence[StageTiming]]
) -> None:
    tally.answers += len(seconds)
    _count_latencies(tally, seconds)
    whole = [each for each in timings if len(each) == len(tally.stages)]  # a stream of no chunks has none
    tally.timed += len(whole)
    for sums, of_stage in zip(tally.stages, zip(*whole, strict=True), strict=False):
        for timing in of_stage:
            sums.wait += timing.wait
            sums.work += timing.work
            sums.batch_size += timing.batch_size
            if timing.backpressured:
                sums.backpressure_wait += timing.wait


def count_miss(tally: RequestStats, seconds: float, stage: Stage, *, was_running: bool) -> None:
    """All of its time goes to the stage that it was found in, or the slowest models would seem idle."""
    _count_latencies(tally, [seconds])
    tally.missed += 1
    sums = tally.stages[list(Stage).index(stage)]
    if was_running:
        sums.work += seconds * 1000
    else:
        sums.wait += seconds * 1000


def _count_latencies(tally: RequestStats, seconds: Sequence[float]) -> None:
    for bucket, count in Counter([round(STEPS * math.log2(max(each, 1e-5))) for each in seconds]).items():
        tally.latencies[bucket] = tally.latencies.get(bucket, 0) + count


def summarize(by_model: Iterable[Sequence[AgedStats]], standing: PipelineLoad) -> TrafficOverview:
    """Of one model, or of several together."""
    answers = errors = 0.0
    tallies, latencies = list[RequestStats](), Counter[int]()
    for seconds in filter(None, by_model):
        # From its first request in the window, or a rate would take the whole window to show.
        span = min(int(max(each.age for each in seconds)) + 1, WINDOW_SECONDS)
        answers += sum(each.stats.answers for each in seconds) / span
        errors += sum(each.stats.errors for each in seconds) / span
        tallies += [each.stats for each in seconds]
    for tally in tallies:
        latencies.update(tally.latencies)
    flows = {stage: _flow(stage, tallies, standing) for stage in Stage}
    blamed = slowest(flows, standing.running) if latencies or standing.has_stalled else None
    return TrafficOverview(
        requests_per_second=round(answers + errors, 2),
        errors_per_second=round(errors, 2),
        p50_ms=_percentile(latencies, 0.5),
        p95_ms=_percentile(latencies, 0.95),
        stages={stage.value: flow for stage, flow in flows.items()},
        slowest=blamed.value if blamed else None,
    )


def slowest(flows: Mapping[Stage, StageTraffic], running: Mapping[Stage, int]) -> Stage | None:
    """By the time of answered items, or with none by where the others stand."""

    def at_fault_for_waits(stage: Stage) -> Stage:
        return at_fault_for_waits(stage.next_stage) if flows[stage].held_up and stage.next_stage else stage

    times, items = dict.fromkeys(Stage, 0.0), dict.fromkeys(Stage, 0.0)
    for stage, flow in flows.items():
        times[at_fault_for_waits(stage)] += flow.wait_ms or 0
        times[stage] += flow.work_ms or 0
        items[at_fault_for_waits(stage)] += flow.queued
        items[stage] += running.get(stage, 0)
    return next((max(each, key=each.__getitem__) for each in (times, items) if any(each.values())), None)


def _flow(stage: Stage, tallies: Sequence[RequestStats], standing: PipelineLoad) -> StageTraffic:
    timed, missed = sum(each.timed for each in tallies), sum(each.missed for each in tallies)
    position = list(Stage).index(stage)
    sums = [each.stages[position] for each in tallies]
    wait = sum(each.wait for each in sums)

    def mean(total: float, count: int) -> float | None:
        return round(total / count, 2) if count else None

    return StageTraffic(
        queued=standing.queued.get(stage, 0),
        wait_ms=mean(wait, timed + missed),
        work_ms=mean(sum(each.work for each in sums), timed + missed),
        batch=mean(sum(each.batch_size for each in sums), timed),
        held_up=stage in standing.backpressured
        or is_mostly_backpressure(wait, sum(each.backpressure_wait for each in sums)),
    )


def is_mostly_backpressure(wait: float, held_up: float) -> bool:
    return held_up > wait / 2


def _percentile(latencies: Counter[int], share: float) -> float | None:
    ahead = share * latencies.total()
    for bucket in sorted(latencies):
        if (ahead := ahead - latencies[bucket]) <= 0:
            return round(1000 * math.pow(2, bucket / STEPS), 2)
    return None
