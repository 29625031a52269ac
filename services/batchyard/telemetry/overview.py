"""The response of `GET /status`, which the console and `batchyard status` display.

The field names are public JSON. Rates and times cover the last `WINDOW_SECONDS`, over all gateways. A time is
None when no request was timed.
"""

from dataclasses import dataclass
from typing import Literal

WINDOW_SECONDS = 10

StageName = Literal["preprocess", "infer", "postprocess"]
StateName = Literal["cold", "loading", "loaded", "failed"]


@dataclass(frozen=True)
class StageTraffic:
    """The traffic through one stage. The times and `batch` are means of the answers' `Server-Timing`."""

    queued: int
    wait_ms: float | None
    work_ms: float | None
    batch: float | None
    held_up: bool
    """Whether items wait, or mostly waited, because of backpressure from the next stage."""


@dataclass(frozen=True)
class TrafficOverview:
    requests_per_second: float
    errors_per_second: float
    p50_ms: float | None
    p95_ms: float | None
    stages: dict[StageName, StageTraffic]
    slowest: StageName | None
    """The stage that costs an item most time, or where items are stalled if none is answered."""


@dataclass(frozen=True)
class ModelOverview:
    name: str
    task: str | None
    state: StateName
    error: str | None
    engine: str | None
    streams: bool
    """Whether the model streams, which is known only once it is loaded."""
    max_batch: int | None
    traffic: TrafficOverview
    faster_precisions: tuple[str, ...] = ()
    """The precisions in which the model should run faster on its hardware, known once it is loaded."""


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
    """The models (in infer) or processors (elsewhere) that are loaded, are loading or have failed."""


@dataclass(frozen=True)
class StageOverview:
    """The processes of one stage."""

    running: int
    """The number of items that the processes have claimed."""
    replicas: list[ReplicaOverview]


@dataclass(frozen=True)
class PoolOverview:
    name: str
    crews: dict[StageName, StageOverview]
    """The processes of each stage."""
    traffic: TrafficOverview
    models: list[ModelOverview]
    shared_memory_bytes: int = 0
    """The bytes of the queued tensors that are in shared memory."""


@dataclass(frozen=True)
class Overview:
    pools: list[PoolOverview]
