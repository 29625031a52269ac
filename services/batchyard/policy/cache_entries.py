"""What the cache's policy decides from: the state of each revision, the demand for it, and the limits.

Fine-tunes share a base, which is in memory for as long as any of them is. It counts once, and all of them
take one place.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from batchyard.messages import Revision, SharedBase


class CachePhase(Enum):
    """The phases of a revision, in order. It returns to `COLD` after an eviction or a failure."""

    COLD = auto()
    FETCHING = auto()
    FETCHED = auto()
    LOADING = auto()
    LOADED = auto()
    CLOSING = auto()


@dataclass(frozen=True)
class CacheLimits:
    """The most models and the most memory that a cache may hold."""

    models: float = math.inf
    """The revisions of one model count once, so that an update evicts no other model. So does a base."""
    nbytes: float = math.inf
    load_seconds: float = math.inf
    """How long a load may run before it is abandoned. The other time limits follow from it."""

    @property
    def stall_seconds(self) -> float:
        """How long a load may run before it stops counting toward `models`."""
        return self.load_seconds / 20

    @property
    def close_seconds(self) -> float:
        """How long a `close()` may run before it is abandoned."""
        return self.load_seconds / 60

    @property
    def exit_seconds(self) -> float:
        """How long a process that is stopping waits for its models to close."""
        return 2 * self.close_seconds

    def fits(self, entries: Collection["CacheEntry"]) -> bool:
        return CacheUsage(entries).fits(self)


@dataclass(eq=False)
class CacheEntry:
    """The state of one revision in a process's cache."""

    revision: Revision
    used_at: float
    phase: CachePhase = CachePhase.COLD
    phase_since: float = 0
    nbytes: int = 0
    """The model's memory: an estimate at first, and a measurement once it has been loaded."""
    base: SharedBase | None = None
    """The base that the revision shares with others, which `nbytes` leaves out."""
    base_id: str | None = None
    """If the revision is loaded alone, the id under which its fine-tunes would hold the same weights."""
    load_seconds: float = 0
    """How long the last load took, in this process or the one before. It is 0 if that is not known."""
    is_restored: bool = False
    """Whether the revision was in the last process's working set, and has yet to be loaded in this one."""
    users: int = 0
    """The number of batches that are using the model."""
    streams: int = 0
    """How many of those batches are streams, which may run for a long time."""
    served: bool = False
    """Whether the model has run since it was last loaded."""
    served_at: float = -math.inf
    """When the model's last batch began, in this process or an earlier one."""
    kept_until: float = 0
    """Until when a newly loaded model is kept for its first use, even if no item is queued for it."""
    draining: bool = False
    """Whether the model starts no more batches, and is evicted when its running batches end."""
    is_stalled: bool = False
    """Whether the load is so slow that it has given up its place. Its memory still counts."""
    unload_requested: bool = False
    pinned: bool = False
    in_registry: bool = True
    retry_at: float = -math.inf
    """When the next load may start after a failure."""

    @property
    def place(self) -> str:
        """What the entry counts as toward the limit on models."""
        return self.base.id if self.base else self.revision.model


E = TypeVar("E", bound=CacheEntry)


class CacheUsage:
    """The places and the memory that some entries take together."""

    def __init__(self, entries: Iterable[CacheEntry]) -> None:
        self.places, self._bases = set[str](), set[str]()
        self.nbytes = 0
        for entry in entries:
            self.add(entry)

    def add(self, entry: CacheEntry) -> None:
        self.nbytes += self._bytes_for(entry)
        if entry.base:
            self._bases.add(entry.base.id)
        if not entry.is_stalled:
            self.places.add(entry.place)

    def fits(self, limits: CacheLimits, extra: CacheEntry | None = None) -> bool:
        """Return whether the entries are within the limits, together with an `extra` one if it is given."""
        takes_place = extra is not None and not extra.is_stalled and extra.place not in self.places
        nbytes = self.nbytes + (self._bytes_for(extra) if extra else 0)
        return len(self.places) + takes_place <= limits.models and nbytes <= limits.nbytes

    def _bytes_for(self, entry: CacheEntry) -> int:
        return entry.nbytes + (
            entry.base.memory_bytes if entry.base and entry.base.id not in self._bases else 0
        )


@dataclass(frozen=True)
class Demand:
    """How strongly a revision is wanted. Two demands for one revision can be added."""

    since: float
    """When the revision began to wait."""
    items: float = 0
    """The number of queued items, weighted by priority. It is 0 for a preload."""
    may_preempt: bool = True
    """Whether the revision may evict a model that is in use, or a pinned revision of its own model."""

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(
            min(self.since, other.since), self.items + other.items, self.may_preempt or other.may_preempt
        )


Demands = Mapping[str, Demand]
"""The demands by revision id."""


def loaded_bases(entries: Iterable[CacheEntry]) -> set[str]:
    loaded = CachePhase.LOADED
    return {entry.base.id for entry in entries if entry.base and entry.phase is loaded}


def pinned_others(entry: CacheEntry | None, present: Iterable[CacheEntry]) -> list[CacheEntry]:
    """Return the pinned entries that may not be evicted for `entry`.

    Pinned revisions of its own model are left out, or else an update could never replace them. So is a copy
    of its base that was loaded alone, which will then be loaded again to share that base.
    """
    name, base = (entry.revision.model, entry.base) if entry else (None, None)
    shared = base and (base.id, base.source)
    return [
        each
        for each in present
        if each.pinned and each.revision.model != name and (each.base_id, each.revision.source) != shared
    ]
