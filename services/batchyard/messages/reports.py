"""What stage processes are told and say of themselves, and how a pool stands by that."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, field

from batchyard.messages.models import SourceResolution
from batchyard.messages.queues import ANY_DOMAIN, Stage
from batchyard.messages.tensors import Signature

KILLED_FOR_MEMORY = "was killed for memory"
"""Part of the cause of such a death, by which the operator knows it."""

LoadState = Literal["cold", "loading", "loaded", "failed"]


class LoadCommand(Struct, frozen=True, tag="order.1"):
    """What `/load` or `/unload` asks of each process of a pool."""

    revision: str
    load: bool


class ModelState(Struct, frozen=True, omit_defaults=True):
    """How one revision stands in one process."""

    state: LoadState
    error: str | None = None
    backing_off: bool = False
    """The last load failed, and the next may not start yet."""
    loads: int = 0
    engine: str | None = None
    optimizing: bool = False
    memory_bytes: int | None = None
    signature: Signature | None = None
    """Of a custom model."""


class ProcessReport(Struct, tag="report.1"):
    """A stage process's heartbeat. `template` tells the pods of one rollout from those of the last."""

    stage: Stage
    template: str
    models: dict[str, ModelState]
    place: str = ANY_DOMAIN
    process: str = ""
    checked: dict[str, SourceResolution] = field(default_factory=dict)
    """By the id of the draft."""
    claims: frozenset[str] = frozenset()
    """Those that it can read sources from."""
    takes_more: bool = True
    """From when it is ready until it is told to stop."""
    is_leaving: bool = False
    held_up: frozenset[str] = frozenset()
    """The revisions whose items it passes over, because the following stage has no room for them."""
    no_gpu: str | None = None
    """Why it lacks the GPU that it was told to use."""
    last_death: str | None = None
    """What ended the process that it replaces."""


class OtherDomains(Struct, frozen=True):
    """The other places at which the following stage takes tensors."""

    total: int = 0
    without_producer: int = 0
    """Those of them that have no process of this stage."""


def states_of(revision: str, reports: Iterable[ProcessReport]) -> list[tuple[Stage, ModelState]]:
    """How a revision stands in each process that knows of it."""
    return [(each.stage, each.models[revision]) for each in reports if revision in each.models]


def loaded_in(revision: str, reports: Iterable[ProcessReport]) -> dict[Stage, ModelState]:
    """The stages in which some process has loaded it."""
    return {stage: state for stage, state in states_of(revision, reports) if state.state == "loaded"}


class ItemCounts(Struct, frozen=True):
    """The items of one stage: those in its queues, and those that a process has claimed."""

    waiting: int = 0
    claimed: int = 0


class PoolSnapshot(NamedTuple):
    """How a pool stands."""

    counts: dict[Stage, ItemCounts]
    """Read from the queues and claims themselves, so they cannot drift."""
    waiting: dict[Stage, Counter[str]]
    """The items in each stage's queues, by revision."""
    reports: list[ProcessReport]
    """The last heartbeat of each live process."""
    last_activity: bytes | None = None
    """It changes with each request and each order to load, and lasts a few seconds."""
    shm_bytes: int = 0
    """Of the tensors that wait in shared memory."""

    @property
    def is_empty(self) -> bool:
        return not any(each.waiting or each.claimed for each in self.counts.values())

    def queued(self, revision: str) -> int:
        return sum(each[revision] for each in self.waiting.values())
