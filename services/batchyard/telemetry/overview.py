"""The response of `GET /status`, which the console and `batchyard status` display.

The field names are public JSON. Rates and times cover the last `WINDOW_SECONDS`, over all gateways. A time is
None when no request was timed.
"""

from dataclasses import dataclass, field
from typing import Literal

from batchyard.messages import LoadState, RolloutProgress

WINDOW_SECONDS = 10

StageName = Literal["preprocess", "infer", "postprocess"]
ProblemKind = Literal["breaker_open", "load_failed", "update_failed", "invalid_file", "no_replica", "errors"]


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
    running: int = 0
    """The number of items that the stages have claimed, including open streams."""

    @property
    def queued(self) -> int:
        return sum(each.queued for each in self.stages.values())


@dataclass(frozen=True)
class KeyUsage:
    """What one API key has used of a model, in the requests that ended in the window."""

    key: str
    """The key's name, which is empty for the callers that have no key. It is never the key's value."""
    requests: int
    inputs: int
    tokens: int
    device_seconds: float


@dataclass(frozen=True)
class BreakerOverview:
    """An open circuit breaker."""

    key: str
    """The name of the key that is cut off, which is empty if every caller is."""
    message: str
    retry_after: int
    """The seconds until a trial request is admitted."""


@dataclass(frozen=True)
class ModelOverview:
    name: str
    task: str | None
    state: LoadState
    error: str | None
    engine: str | None
    streams: bool
    """Whether the model streams, which is known only once it is loaded."""
    max_batch: int | None
    traffic: TrafficOverview
    faster_precisions: tuple[str, ...] = ()
    """The precisions in which the model should run faster on its hardware, known once it is loaded."""
    custom: bool = False
    """Whether the model runs its author's own code, and so may turn out to stream."""
    usage: tuple[KeyUsage, ...] = ()
    breakers: tuple[BreakerOverview, ...] = ()
    """Like `usage`, this leaves out other callers' keys, unless the caller has a global key."""
    base: str | None = None
    """The source of the base, if the model is a fine-tune. It is then in one of its pool's `bases`."""
    revision: str | None = None
    """The serving revision, as the header `Batchyard-Revision` names it."""
    rollout: RolloutProgress | None = None
    """The update that is being tested, or that was rejected."""

    @property
    def rejection(self) -> str | None:
        """Why the model's update was rejected, if it was."""
        return self.rollout.message if self.rollout and self.rollout.state == "rejected" else None

    @property
    def is_only_rejected(self) -> bool:
        """Whether `error` says no more than `rejection` does."""
        return bool(self.error and self.rejection and self.error.endswith(self.rejection))


@dataclass(frozen=True)
class BaseOverview:
    """The fine-tunes that a pool has of one base. Only those that the caller may use are counted."""

    source: str
    name: str
    """A short name for people. Two bases may have the same."""
    fine_tunes: int
    loaded: int
    failing: int
    """How many have an error, an open breaker or requests that fail."""
    memory_bytes: int
    """What the base and these fine-tunes take, in all infer replicas."""
    saved_bytes: int
    """How much more it would take to give each loaded model a copy of the base."""
    traffic: TrafficOverview
    featured: list[str]
    """The few fine-tunes to show when there is no room for all: failing ones, and then the busiest."""


@dataclass(frozen=True)
class CachedModelOverview:
    model: str
    state: LoadState
    memory_bytes: int | None
    """The model's size, without any base that it shares."""
    candidate: bool = False
    """Whether this is an update's revision. The serving revision has an entry of its own."""


@dataclass(frozen=True)
class CachedBaseOverview:
    """Describes a base in a process's cache. A worker's holds no weights, and only groups its processors."""

    source: str
    name: str
    memory_bytes: int
    models: list[str]
    """The loaded models that share this copy."""


@dataclass(frozen=True)
class ReplicaOverview:
    id: str
    ready: bool
    cache: list[CachedModelOverview]
    """The models (in infer) or processors (elsewhere) that are loaded, are loading or have failed."""
    bases: list[CachedBaseOverview] = field(default_factory=list)

    @property
    def memory_bytes(self) -> int:
        """What the cache takes, with each shared base counted once."""
        own = sum(each.memory_bytes or 0 for each in self.cache)
        return own + sum(each.memory_bytes for each in self.bases)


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
    bases: list[BaseOverview] = field(default_factory=list)


@dataclass(frozen=True)
class Fault:
    """The model and the stage that cause the most delay."""

    model: str | None
    """The model's name, or None if the caller's key may not use it."""
    pool: str
    stage: StageName | None
    """The stage, or None if the model is named for its open circuit breaker."""
    delays: list[str]
    """The other models that it keeps waiting."""


@dataclass(frozen=True)
class Problem:
    kind: ProblemKind
    message: str


@dataclass(frozen=True)
class Summary:
    """What a reader should know first. The sentences are for people, and their wording may change."""

    headline: str
    detail: str
    fault: Fault | None = None
    problems: list[Problem] = field(default_factory=list)
    ranking: list[str] = field(default_factory=list)
    """The models that need attention, with the most urgent first. Idle and healthy ones are left out."""


@dataclass(frozen=True)
class Overview:
    pools: list[PoolOverview]
    summary: Summary | None = None
    """A gateway always sends this, unless it is of release 0.1.0."""
    key_known: bool | None = None
    """Whether the caller's key is a global key or some model's, or None if the caller sent none."""
