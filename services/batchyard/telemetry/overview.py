"""The answer of `GET /status`, which the console and `batchyard status` draw.

Rates and times cover the last `WINDOW_SECONDS`, over all gateways. A time is None when no request was timed.
"""

from dataclasses import dataclass
from typing import Literal

WINDOW_SECONDS = 10

StageName = Literal["preprocess", "infer", "postprocess"]
StateName = Literal["cold", "loading", "loaded", "failed"]


@dataclass(frozen=True)
class StageTraffic:
    """How items pass through one stage. Times and `batch` are the means of answers' `Server-Timing`."""

    queued: int
    wait_ms: float | None
    work_ms: float | None
    batch: float | None
    held_up: bool
    """Items wait, or mostly did, because the following stage has no room. That wait is not its own."""


@dataclass(frozen=True)
class TrafficOverview:
    requests_per_second: float
    errors_per_second: float
    p50_ms: float | None
    p95_ms: float | None
    stages: dict[StageName, StageTraffic]
    slowest: StageName | None
    """The stage that costs an item most time. While none is answered, the one in which they linger."""


@dataclass(frozen=True)
class ModelOverview:
    name: str
    task: str | None
    state: StateName
    error: str | None
    engine: str | None
    streams: bool
    """Known once it is loaded."""
    max_batch: int | None
    traffic: TrafficOverview


@dataclass(frozen=True)
class CachedModelOverview:
    model: str
    state: StateName
    memory_bytes: int | None


@dataclass(frozen=True)
class ReplicaOverview:
    id: str
    ready: bool
    cache: list[CachedModelOverview]
    """What it has loaded, is loading or has failed to load: models in infer, and processors elsewhere."""


@dataclass(frozen=True)
class StageOverview:
    """The processes of one stage."""

    running: int
    """The items that they hold."""
    replicas: list[ReplicaOverview]


@dataclass(frozen=True)
class PoolOverview:
    name: str
    crews: dict[StageName, StageOverview]
    traffic: TrafficOverview
    models: list[ModelOverview]
    shared_memory_bytes: int = 0
    """Of the tensors that wait there."""


@dataclass(frozen=True)
class Overview:
    pools: list[PoolOverview]
