"""Statistics of finished requests, which gateways share so that each can report the traffic of all."""

from msgspec import Struct, field

from batchyard.messages.queues import Stage


class StageTotals(Struct, array_like=True):
    """The sums of many `StageTiming`s of one stage."""

    wait: float = 0
    work: float = 0
    batch_size: int = 0
    backpressure_wait: float = 0
    """The part of `wait` that was caused by backpressure from the next stage."""


class RequestStats(Struct, array_like=True):
    """The statistics of one model's requests that finished in some interval."""

    answers: int = 0
    errors: int = 0
    latencies: dict[int, int] = field(default_factory=dict)
    """A histogram of answers and missed deadlines, in the buckets of `policy.request_stats`."""
    timed: int = 0
    """The number of answers whose timings are summed in `stages`."""
    missed: int = 0
    """The number of missed deadlines. Each adds its whole time to one of `stages`."""
    stages: list[StageTotals] = field(default_factory=lambda: [StageTotals() for _ in Stage])


class GatewayStats(Struct, tag="tallies.1"):
    """The statistics of one gateway for one second."""

    id: str
    """A unique id, which keeps equal statistics apart as members of a sorted set."""
    by_model: dict[str, RequestStats]
