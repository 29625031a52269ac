"""Counts finished requests, and derives from the counts the rates, the latencies and the slowest stage."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from batchyard.messages import RequestStats, Stage, StageTiming
from batchyard.messages.stats import KeyTotals, latency_bucket, percentile_ms
from batchyard.telemetry.overview import WINDOW_SECONDS, KeyUsage, StageTraffic, TrafficOverview

STALLED_SECONDS = 2
"""An item that has been in one stage for this long is stalled.

While a model has answered nothing, only a stalled item makes one of its stages count as the slowest.
"""


class AgedStats(NamedTuple):
    """One second of one gateway's statistics for one model, and how many seconds ago they were added."""

    age: float
    stats: RequestStats


class PipelineLoad(NamedTuple):
    """The items that are in each stage now, and the stages that are under backpressure."""

    queued: Mapping[Stage, int]
    running: Mapping[Stage, int]
    backpressured: Set[Stage]
    has_stalled: bool = False
    """Whether some item has been in its stage for `STALLED_SECONDS`."""


def count_answers(
    stats: RequestStats, seconds: Sequence[float], timings: Iterable[Sequence[StageTiming]]
) -> None:
    """Add answered requests to `stats`, given each one's latency and its timings in the stages."""
    stats.answers += len(seconds)
    _count_latencies(stats, seconds)
    # A stream that had no chunks never reached postprocess, so its timings are incomplete.
    complete = [each for each in timings if len(each) == len(stats.stages)]
    stats.timed += len(complete)
    for totals, of_stage in zip(stats.stages, zip(*complete, strict=True), strict=False):
        for timing in of_stage:
            totals.wait += timing.wait
            totals.work += timing.work
            totals.batch_size += timing.batch_size
            if timing.backpressured:
                totals.backpressure_wait += timing.wait


def count_work(
    stats: RequestStats, timings: Sequence[StageTiming], inputs: int, device_seconds: float
) -> None:
    """Add the stages' time for one request to `stats`, given the timings of one of its `inputs`."""
    for timing in timings:
        if timing.stage is not Stage.INFER:
            _add_busy(stats, timing.stage, timing.work / 1000 * max(inputs, 1))
        elif not device_seconds:  # An infer process of release 0.1.0 reports only the time of the batch.
            device_seconds = timing.work / 1000 / max(timing.batch_size, 1) * max(inputs, 1)
    if device_seconds:
        _add_busy(stats, Stage.INFER, device_seconds)


def _add_busy(stats: RequestStats, stage: Stage, seconds: float) -> None:
    stats.busy[stage] = stats.busy.get(stage, 0) + seconds


def count_miss(stats: RequestStats, seconds: float, stage: Stage, *, was_running: bool) -> None:
    """Add a missed deadline to `stats`, and charge all of its time to the stage that its item was in.

    Otherwise the slowest models, which answer nothing in time, would seem idle.
    """
    _count_latencies(stats, [seconds])
    stats.missed += 1
    totals = stats.stages[list(Stage).index(stage)]
    if was_running:
        totals.work += seconds * 1000
        _add_busy(stats, stage, seconds)
    else:
        totals.wait += seconds * 1000


def _count_latencies(stats: RequestStats, seconds: Sequence[float]) -> None:
    for bucket, count in Counter(map(latency_bucket, seconds)).items():
        stats.latencies[bucket] = stats.latencies.get(bucket, 0) + count


def summarize(by_model: Iterable[Sequence[AgedStats]], load: PipelineLoad) -> TrafficOverview:
    """Compute the traffic of one model, or of several together, from each one's recent statistics."""
    others = errors = 0.0
    all_stats, latencies = list[RequestStats](), Counter[int]()
    for intervals in filter(None, by_model):
        # A rate counts from the model's first request in the window, or it would take 10 s to show in full.
        span = min(int(max(each.age for each in intervals)) + 1, WINDOW_SECONDS)
        others += sum(each.stats.answers + each.stats.abandoned for each in intervals) / span
        errors += sum(each.stats.errors for each in intervals) / span
        all_stats += [each.stats for each in intervals]
    for stats in all_stats:
        latencies.update(stats.latencies)
    stages = {stage: _stage_traffic(stage, all_stats, load) for stage in Stage}
    blamed = slowest(stages, load.running) if latencies or load.has_stalled else None
    return TrafficOverview(
        requests_per_second=round(others + errors, 2),
        errors_per_second=round(errors, 2),
        p50_ms=percentile_ms(latencies, 0.5),
        p95_ms=percentile_ms(latencies, 0.95),
        stages={stage.value: traffic for stage, traffic in stages.items()},
        slowest=blamed.value if blamed else None,
        running=sum(load.running.values()),
    )


def busy_seconds(intervals: Sequence[AgedStats]) -> dict[Stage, float]:
    """Return the time that each stage spent on one model's recent requests."""
    return {stage: sum(each.stats.busy.get(stage, 0) for each in intervals) for stage in Stage}


def usage_by_key(intervals: Sequence[AgedStats]) -> list[KeyUsage]:
    """Return what each key has used of one model, in the order of the keys' names."""
    totals = defaultdict[str, KeyTotals](KeyTotals)
    for each in intervals:
        for key, used in each.stats.by_key.items():
            totals[key].add(used.requests, used.inputs, used.tokens, used.device_seconds)
    return [
        KeyUsage(key, used.requests, used.inputs, used.tokens, round(used.device_seconds, 6))
        for key, used in sorted(totals.items())
    ]


def has_just_answered(intervals: Sequence[AgedStats]) -> bool:
    """Return whether a model has answered in the time that it takes an item to count as stalled."""
    return any(each.stats.answers and each.age < STALLED_SECONDS for each in intervals)


def cause_of_waits(stage: Stage, stages: Mapping[Stage, StageTraffic]) -> Stage:
    """Return the stage that the items in a queue wait for, which under backpressure is a later one."""
    return cause_of_waits(stage.next_stage, stages) if stages[stage].held_up and stage.next_stage else stage


def slowest(stages: Mapping[Stage, StageTraffic], running: Mapping[Stage, int]) -> Stage | None:
    """Return the stage that costs the most time, or that has the most items if no item has been timed.

    A wait under backpressure counts against the downstream stage that caused it.
    """
    times, items = dict.fromkeys(Stage, 0.0), dict.fromkeys(Stage, 0.0)
    for stage, traffic in stages.items():
        times[cause_of_waits(stage, stages)] += traffic.wait_ms or 0
        times[stage] += traffic.work_ms or 0
        items[cause_of_waits(stage, stages)] += traffic.queued
        items[stage] += running.get(stage, 0)
    return next((max(each, key=each.__getitem__) for each in (times, items) if any(each.values())), None)


def _stage_traffic(stage: Stage, all_stats: Sequence[RequestStats], load: PipelineLoad) -> StageTraffic:
    timed, missed = sum(each.timed for each in all_stats), sum(each.missed for each in all_stats)
    position = list(Stage).index(stage)
    totals = [each.stages[position] for each in all_stats]
    wait = sum(each.wait for each in totals)
    backpressure_wait = sum(each.backpressure_wait for each in totals)

    def mean(total: float, count: int) -> float | None:
        return round(total / count, 2) if count else None

    return StageTraffic(
        queued=load.queued.get(stage, 0),
        wait_ms=mean(wait, timed + missed),
        work_ms=mean(sum(each.work for each in totals), timed + missed),
        batch=mean(sum(each.batch_size for each in totals), timed),
        held_up=stage in load.backpressured or is_mostly_backpressure(wait, backpressure_wait),
    )


def is_mostly_backpressure(wait: float, backpressure_wait: float) -> bool:
    return backpressure_wait > wait / 2
