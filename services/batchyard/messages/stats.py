"""Statistics of finished requests, which gateways share so that each can report the traffic of all."""

import math
from collections.abc import Mapping

from msgspec import Struct, field

from batchyard.messages.queues import Stage

BUCKETS_PER_DOUBLING = 16
"""The resolution of a latency histogram, which makes a percentile accurate to about 2%."""


def latency_bucket(seconds: float) -> int:
    return round(BUCKETS_PER_DOUBLING * math.log2(max(seconds, 1e-5)))


def percentile_ms(latencies: Mapping[int, int], share: float) -> float | None:
    """Return the latency that `share` of a histogram does not exceed, or None if it is empty."""
    ahead = share * sum(latencies.values())
    for bucket in sorted(latencies):
        if (ahead := ahead - latencies[bucket]) <= 0:
            return round(1000 * math.pow(2, bucket / BUCKETS_PER_DOUBLING), 2)
    return None


class StageTotals(Struct, array_like=True):
    """The sums of many `StageTiming`s of one stage."""

    wait: float = 0
    work: float = 0
    batch_size: int = 0
    backpressure_wait: float = 0
    """The part of `wait` that was caused by backpressure from the next stage."""


class KeyTotals(Struct, array_like=True):
    """What one API key has used of one model."""

    requests: int = 0
    inputs: int = 0
    tokens: int = 0
    device_seconds: float = 0

    def add(self, requests: int, inputs: int, tokens: int, device_seconds: float) -> None:
        self.requests += requests
        self.inputs += inputs
        self.tokens += tokens
        self.device_seconds += device_seconds


class RequestStats(Struct, array_like=True):
    """The statistics of one model's requests that finished in some interval.

    Release 0.1.0 knows the fields up to `stages`, and ignores the rest.
    """

    answers: int = 0
    errors: int = 0
    latencies: dict[int, int] = field(default_factory=dict)
    """A histogram of answers and missed deadlines, by `latency_bucket`."""
    timed: int = 0
    """The number of answers whose timings are summed in `stages`."""
    missed: int = 0
    """The number of missed deadlines. Each adds its whole time to one of `stages`."""
    stages: list[StageTotals] = field(default_factory=lambda: [StageTotals() for _ in Stage])
    abandoned: int = 0
    """The number of requests whose caller left before the end of the answer. They are not errors."""
    busy: dict[Stage, float] = field(default_factory=dict)
    """The seconds that each stage spent on the requests. The items of a batch share its time."""
    by_key: dict[str, KeyTotals] = field(default_factory=dict)
    """The usage of each key, by its name. The callers that have no key are under the empty name."""


class GatewayStats(Struct, tag="tallies.1"):
    """The statistics of one gateway for one second."""

    id: str
    """A unique id, which keeps equal statistics apart as members of a sorted set."""
    by_model: dict[str, RequestStats]
