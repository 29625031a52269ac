"""What stage processes are told and say of themselves, and how a pool stands by that."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, field

from batchyard.messages.models import Checked
from batchyard.messages.queues import ANYWHERE, Stage
from batchyard.messages.tensors import Signature

KILLED_FOR_MEMORY = "was killed for memory"
"""Part of the cause of such a death, by which the operator knows it."""

State = Literal["cold", "loading", "loaded", "failed"]


class Order(Struct, frozen=True, tag="order.1"):
    """What `/load` or `/unload` asks of each process of a pool."""

    revision: str
    load: bool


class ModelState(Struct, frozen=True, omit_defaults=True):
    """How one revision stands in one process."""

    state: State
    error: str | None = None
    backing_off: bool = False
    """The last load failed, and the next may not start yet."""
    loads: int = 0
    engine: str | None = None
    optimizing: bool = False
    memory_bytes: int | None = None
    signature: Signature | None = None
    """Of a custom model."""


class Report(Struct, tag="report.1"):
    """A stage process's heartbeat. `template` tells the pods of one rollout from those of the last."""

    stage: Stage
    template: str
    models: dict[str, ModelState]
    place: str = ANYWHERE
    process: str = ""
    checked: dict[str, Checked] = field(default_factory=dict)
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


class Elsewhere(Struct, frozen=True):
    """The other places at which the following stage takes tensors."""

    places: int = 0
    unfed: int = 0
    """Those of them that have no process of this stage."""


def states_of(revision: str, reports: Iterable[Report]) -> list[tuple[Stage, ModelState]]:
    """How a revision stands in each process that knows of it."""
    return [(each.stage, each.models[revision]) for each in reports if revision in each.models]


def loaded_in(revision: str, reports: Iterable[Report]) -> dict[Stage, ModelState]:
    """The stages in which some process has loaded it."""
    return {stage: state for stage, state in states_of(revision, reports) if state.state == "loaded"}


class Count(Struct, frozen=True):
    """The items of one stage: those in its queues, and those that a process has claimed."""

    waiting: int = 0
    held: int = 0


class Survey(NamedTuple):
    """How a pool stands."""

    counts: dict[Stage, Count]
    """Read from the queues and claims themselves, so they cannot drift."""
    waiting: dict[Stage, Counter[str]]
    """The items in each stage's queues, by revision."""
    reports: list[Report]
    """The last heartbeat of each live process."""
    last_call: bytes | None = None
    """It changes with each request and each order to load, and lasts a few seconds."""
    shared_bytes: int = 0
    """Of the tensors that wait in shared memory."""

    @property
    def is_empty(self) -> bool:
        return not any(each.waiting or each.held for each in self.counts.values())

    def queued(self, revision: str) -> int:
        return sum(each[revision] for each in self.waiting.values())
