"""Turns the requests that `batchyard bench` sent at one level of concurrency into statistics."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchyard.messages import Stage
from batchyard.policy.request_stats import is_mostly_backpressure
from batchyard.telemetry.overview import StageTraffic

_TIMING_ENTRY = re.compile(r'([\w-]+);dur=(\d+(?:\.\d+)?)(?:;desc="(?:(?:batch|group) of (\d+)|(held up)))?')


@dataclass(frozen=True)
class LevelStats:
    """The results for one number of callers. `--json` prints these fields."""

    callers: int
    answered: int
    refused: int
    """How many requests got a 429."""
    failed: int
    unanswered: int
    """How many requests were still open when the time ran out. The latencies leave them out."""
    requests_per_second: float
    items_per_second: float
    """The rate of items, which exceeds that of requests when the inputs are lists."""
    p50_ms: float | None
    p95_ms: float | None
    stages: dict[Stage, StageTraffic]
    gateway_ms: float
    """The mean time that a request spent in the server but in no stage."""
    outside_ms: float
    """The mean time that a caller waited beyond the server's own total."""
    own_cpu: float
    """The share of a core that `bench` used. It cannot use more than one."""
    first_error: str | None


@dataclass
class LevelSamples:
    """Collects the outcome of each request while a level runs."""

    latencies_ms: list[float] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=dict)
    items: int = 0
    refused: int = 0
    failed: int = 0
    first_error: str | None = None

    def add_answer(self, seconds: float, items: int, server_timing: str) -> None:
        self.latencies_ms.append(seconds * 1000)
        self.items += items
        for name, value in read_timing(server_timing).items():
            self.sums[name] = self.sums.get(name, 0) + value

    def add_failure(self, error: str) -> None:
        self.failed += 1
        self.first_error = self.first_error or error

    def summarize(
        self,
        callers: int,
        seconds: float,
        unanswered: int,
        cpu_seconds: float,
        queued: Mapping[Stage, int],
    ) -> LevelStats:
        """Return the level's statistics.

        Only `queued` comes from `/status`. The times come from the answers' own headers, because those in
        `/status` include other traffic.
        """
        ordered = sorted(self.latencies_ms)

        def mean(name: str) -> float | None:
            return round(self.sums[name] / len(ordered), 2) if name in self.sums else None

        def percentile(share: float) -> float | None:
            return round(ordered[math.ceil(share * len(ordered)) - 1], 2) if ordered else None

        def of_stage(stage: Stage) -> StageTraffic:
            wait = mean(f"{stage}-wait")
            backpressured = is_mostly_backpressure(wait or 0, mean(f"{stage}-wait-held") or 0)
            return StageTraffic(queued[stage], wait, mean(stage), mean(f"{stage}-group"), backpressured)

        stages = {stage: of_stage(stage) for stage in queued}
        in_stages, total = sum(map(time_in_stage, stages.values())), mean("total") or 0
        return LevelStats(
            callers=callers,
            answered=len(ordered),
            refused=self.refused,
            failed=self.failed,
            unanswered=unanswered,
            requests_per_second=round(len(ordered) / seconds, 2),
            items_per_second=round(self.items / seconds, 2),
            p50_ms=percentile(0.5),
            p95_ms=percentile(0.95),
            stages=stages,
            gateway_ms=round(max(total - in_stages, 0), 2),
            outside_ms=round(max(sum(ordered) / max(len(ordered), 1) - total, 0), 2),
            own_cpu=round(cpu_seconds / seconds, 2),
            first_error=self.first_error,
        )


def time_in_stage(stats: StageTraffic) -> float:
    return (stats.wait_ms or 0) + (stats.work_ms or 0)


def read_timing(header: str) -> dict[str, float]:
    """Parse a `Server-Timing` header into its durations by name.

    Two more kinds of key are added. `STAGE-group` is how many items the stage took at once. `STAGE-wait-held`
    repeats the wait if it was caused by backpressure from a later stage.
    """
    found = {}
    for name, duration, group, backpressured in _TIMING_ENTRY.findall(header):
        found[name] = float(duration)
        if backpressured:
            found[f"{name}-held"] = float(duration)
        if group:
            found[f"{name}-group"] = float(group)
    return found
