"""What gateways tell each other of the requests that they have ended."""

from msgspec import Struct, field

from batchyard.messages.queues import Stage


class StageTotals(Struct, array_like=True):
    """Of the fields of many `Timing`s."""

    wait: float = 0
    work: float = 0
    batch_size: int = 0
    backpressure_wait: float = 0
    """Of `wait`, what the following stage was at fault for."""


class RequestStats(Struct, array_like=True):
    """The requests for one model that ended within some time."""

    answers: int = 0
    errors: int = 0
    latencies: dict[int, int] = field(default_factory=dict)
    """How many answers and missed deadlines fell into each bucket of `policy.rates`."""
    timed: int = 0
    """The answers that `stages` are the sums of."""
    missed: int = 0
    """And the missed deadlines, which add to the times of one stage."""
    stages: list[StageTotals] = field(default_factory=lambda: [StageTotals() for _ in Stage])


class GatewayStats(Struct, tag="tallies.1"):
    """What one gateway saw in one second."""

    id: str
    """So that two equal ones are two members of a set."""
    by_model: dict[str, RequestStats]
