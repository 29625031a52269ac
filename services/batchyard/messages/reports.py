"""What stage processes report in their heartbeats, what they are told, and the state of a whole pool."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field

from batchyard.messages.breakers import OpenBreaker
from batchyard.messages.models import SourceResolution
from batchyard.messages.queues import ANY_DOMAIN, Stage
from batchyard.messages.tensors import Signature

KILLED_FOR_MEMORY = "was killed for memory"
"""The text in `ProcessReport.last_death` by which the operator recognises an out-of-memory kill."""

LoadState = Literal["cold", "loading", "loaded", "failed"]


class LoadCommand(Struct, frozen=True, tag="order.1"):
    """A command to load or unload a revision, which `/load` or `/unload` sends to a pool's processes."""

    revision: str
    load: bool


class SharedBase(Struct, frozen=True):
    """A base model that a process holds once, for all of its fine-tunes."""

    id: str
    """The same for the revisions that can run in one batch."""
    source: str
    memory_bytes: int = 0


class ModelState(Struct, frozen=True, omit_defaults=True):
    """The state of one revision in one process."""

    state: LoadState
    error: str | None = None
    backing_off: bool = False
    """Whether the last load failed so recently that the next may not start yet."""
    loads: int = 0
    """How many times this process has loaded the revision."""
    engine: str | None = None
    optimizing: bool = False
    memory_bytes: int | None = None
    signature: Signature | None = None
    """The tensors that a custom model or a model file declares."""
    faster_precisions: tuple[str, ...] = ()
    """The precisions in which a built-in model should run faster on this process's hardware."""
    engine_reason: str | None = None
    """Why a built-in model is on the library path, or what the fast path does not understand in it."""
    base: SharedBase | None = None
    """The base that the revision shares with others in infer. `memory_bytes` then leaves that out."""


class ProcessReport(Struct, tag="report.1"):
    """The state of a stage process, which it sends with each heartbeat. `name` is a field's encoded name."""

    stage: Stage
    template: str
    """The id of the pod's template, which tells the pods of one rolling update from those of the last."""
    models: dict[str, ModelState]
    """The state of each revision that the process knows, by revision id."""
    shm_domain: str = field(name="place", default=ANY_DOMAIN)
    process: str = ""
    checked: dict[str, SourceResolution] = field(default_factory=dict)
    """The sources that the process has resolved, by the id of their draft revision."""
    mounted_pvcs: frozenset[str] = field(name="claims", default=frozenset())
    """The PersistentVolumeClaims from which the process can read sources."""
    accepts_work: bool = field(name="takes_more", default=True)
    """Whether the process accepts new work: it has become ready, and has not been told to stop."""
    is_draining: bool = field(name="is_leaving", default=False)
    """Whether the process has been told to stop, and is draining."""
    backpressured: frozenset[str] = field(name="held_up", default=frozenset())
    """The revisions under backpressure, whose items stay queued because the next stage has no room."""
    no_gpu: str | None = None
    """Why the process lacks the GPU that it was told to use, or None."""
    last_death: str | None = None
    """What ended the process that this one replaces, or None."""


class OtherDomains(Struct, frozen=True):
    """The shm domains, apart from a process's own, in which the next stage accepts tensors."""

    total: int = 0
    without_producer: int = 0
    """How many of these domains have no process of this stage to feed them."""


def states_of(revision: str, reports: Iterable[ProcessReport]) -> list[tuple[Stage, ModelState]]:
    """Return a revision's state in each process that knows the revision."""
    return [(each.stage, each.models[revision]) for each in reports if revision in each.models]


def loaded_in(revision: str, reports: Iterable[ProcessReport]) -> dict[Stage, ModelState]:
    """Return a revision's state in each stage in which some process has loaded it."""
    return {stage: state for stage, state in states_of(revision, reports) if state.state == "loaded"}


class ItemCounts(Struct, frozen=True):
    """How many items wait in a stage's queues, and how many its processes have claimed."""

    waiting: int = 0
    claimed: int = 0


class PoolSnapshot(NamedTuple):
    """The state of a pool at one moment."""

    counts: dict[Stage, ItemCounts]
    """The items in each stage. They are counted in the queues and claims, so the counts cannot drift."""
    waiting: dict[Stage, Counter[str]]
    """The number of items in each stage's queues, by revision id."""
    reports: list[ProcessReport]
    """The latest report of each live process."""
    last_activity: bytes | None = None
    """A value that changes with each request and each command to load, and is None 5 s after the last."""
    shm_bytes: int = 0
    """The bytes of the queued tensors that are in shared memory."""
    breakers: Mapping[str, Sequence[OpenBreaker]] = {}
    """The open circuit breakers, by revision id. Those of other pools may be among them."""

    @property
    def is_empty(self) -> bool:
        return not any(each.waiting or each.claimed for each in self.counts.values())

    def queued(self, revision: str) -> int:
        return sum(each[revision] for each in self.waiting.values())
