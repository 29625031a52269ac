"""What `batchyard bench` measures at one number of callers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchyard.messages import Stage
from batchyard.policy.request_stats import is_mostly_backpressure
from batchyard.telemetry.overview import StageTraffic

_ENTRY = re.compile(r'([\w-]+);dur=(\d+(?:\.\d+)?)(?:;desc="(?:(?:batch|group) of (\d+)|(held up)))?')


@dataclass(frozen=True)
class Level:
    callers: int
    answered: int
    refused: int
    """With a 429."""
    failed: int
    unanswered: int
    """Still open when the time was up, and so missing from the latencies."""
    requests_per_second: float
    items_per_second: float
    """More than the requests, where inputs are lists."""
    p50_ms: float | None
    p95_ms: float | None
    stages: dict[Stage, StageTraffic]
    gateway_ms: float
    """Of a request's mean time in the server, what was in no stage."""
    outside_ms: float
    """What the caller waited beyond that."""
    own_cpu: float
    """The share of a core that `bench` used. It has only one."""
    first_error: str | None


@dataclass
class Samples:
    latencies_ms: list[float] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=dict)
    items: int = 0
    refused: int = 0
    failed: int = 0
    first_error: str | None = None

    def answer(self, seconds: float, items: int, server_timing: str) -> None:
        self.latencies_ms.append(seconds * 1000)
        self.items += items
        for name, value in read_timing(server_timing).items():
            self.sums[name] = self.sums.get(name, 0) + value

    def fail(self, error: str) -> None:
        self.failed += 1
        self.first_error = self.first_error or error

    def level(
        self,
        callers: int,
        seconds: float,
        unanswered: int,
        cpu_seconds: float,
        queued: Mapping[Stage, int],
    ) -> Level:
        """Only `queued` comes from `/status`, whose times span other loads too."""
        ordered = sorted(self.latencies_ms)

        def mean(name: str) -> float | None:
            return round(self.sums[name] / len(ordered), 2) if name in self.sums else None

        def percentile(share: float) -> float | None:
            return round(ordered[math.ceil(share * len(ordered)) - 1], 2) if ordered else None

        def of_stage(stage: Stage) -> StageTraffic:
            wait = mean(f"{stage}-wait")
            held_up = is_mostly_backpressure(wait or 0, mean(f"{stage}-wait-held") or 0)
            return StageTraffic(queued[stage], wait, mean(stage), mean(f"{stage}-group"), held_up)

        stages = {stage: of_stage(stage) for stage in queued}
        in_stages, total = sum(map(spent, stages.values())), mean("total") or 0
        return Level(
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


def spent(flow: StageTraffic) -> float:
    return (flow.wait_ms or 0) + (flow.work_ms or 0)


def read_timing(header: str) -> dict[str, float]:
    """The durations of a `Server-Timing` by name.

    `STAGE-group` is how many items a stage took, and `STAGE-wait-held` repeats a wait that was held up.
    """
    found = {}
    for name, duration, group, held_up in _ENTRY.findall(header):
        found[name] = float(duration)
        if held_up:
            found[f"{name}-held"] = float(duration)
        if group:
            found[f"{name}-group"] = float(group)
    return found
