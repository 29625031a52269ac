"""Decides which models a process fetches, loads and evicts.

`plan` makes the decisions, and the stage's `ModelCache` carries them out. A revision is wanted either because
items are queued for it, or as a *preload*: it is pinned, it is an update's successor, or `/load` asked for
it.

Fine-tunes share a base, which is in memory for as long as any of them is. It counts once, and all of them
take one place.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from batchyard.messages import Revision, SharedBase
from batchyard.resources.quantities import format_bytes

OVERDUE_SECONDS = 5.0
"""A model that has waited this long for a load goes before every model that has not."""
IDLE_SECONDS = 0.1
"""A model that ran this recently counts as in use, since its callers' next items are in other stages."""
FIRST_USE_SECONDS = 5.0
"""How long a model that `/load` asked for is kept for its first request."""
RETIRE_SECONDS = 10.0
"""How long a revision that has left the registry is kept after its last use."""
OVERTAKE_SECONDS = 10.0
"""How long a load may run before the next one starts beside it.

Loads normally run one at a time, because libraries patch global state while they load.
"""
MAX_FETCHES = 16
MAX_PRELOADS = 4
MAX_ABANDONED = 8
"""How many loads and closes that never returned a process may carry, before it is restarted."""
ABANDONED_HEADROOM = 1.25
"""With the memory that those hold, the models may take this many times the cache's limit."""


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

    def fits(self, slots: Collection["CacheSlot"]) -> bool:
        return CacheUsage(slots).fits(self)


@dataclass(eq=False)
class CacheSlot:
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
    users: int = 0
    """The number of batches that are using the model."""
    streams: int = 0
    """How many of those batches are streams, which may run for a long time."""
    served: bool = False
    """Whether the model has run since it was last loaded."""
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
        """What the slot counts as toward the limit on models."""
        return self.base.id if self.base else self.revision.model


S = TypeVar("S", bound=CacheSlot)


class CacheUsage:
    """The places and the memory that some slots take together."""

    def __init__(self, slots: Iterable[CacheSlot]) -> None:
        self.places, self._bases = set[str](), set[str]()
        self.nbytes = 0
        for slot in slots:
            self.add(slot)

    def add(self, slot: CacheSlot) -> None:
        self.nbytes += self._bytes_for(slot)
        if slot.base:
            self._bases.add(slot.base.id)
        if not slot.is_stalled:
            self.places.add(slot.place)

    def fits(self, limits: CacheLimits, extra: CacheSlot | None = None) -> bool:
        """Return whether the slots are within the limits, together with an `extra` one if it is given."""
        takes_place = extra is not None and not extra.is_stalled and extra.place not in self.places
        nbytes = self.nbytes + (self._bytes_for(extra) if extra else 0)
        return len(self.places) + takes_place <= limits.models and nbytes <= limits.nbytes

    def _bytes_for(self, slot: CacheSlot) -> int:
        return slot.nbytes + (slot.base.memory_bytes if slot.base and slot.base.id not in self._bases else 0)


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


@dataclass
class CachePlan:
    """What a cache should do now."""

    fetch: list[CacheSlot] = field(default_factory=list)
    """The revisions to start downloading."""
    refuse: dict[CacheSlot, str] = field(default_factory=dict)
    """The revisions that can never fit, each with the reason."""
    drain: list[CacheSlot] = field(default_factory=list)
    """The revisions to evict, each as soon as it has no users."""
    next: CacheSlot | None = None
    """The revision that is next to load, for which the evictions make room."""
    load: bool = False
    """Whether `next` fits already, and so may start to load."""


def plan(slots: Collection[CacheSlot], demands: Demands, limits: CacheLimits, now: float) -> CachePlan:
    """Decide what to download, which revision to load next, and what to evict for it."""
    wanted = [slot for slot in slots if slot.revision.id in demands and slot.retry_at <= now]
    wanted.sort(key=lambda slot: urgency(demands[slot.revision.id], now), reverse=True)
    present = [
        slot for slot in slots if slot.phase in (CachePhase.LOADING, CachePhase.LOADED, CachePhase.CLOSING)
    ]
    evictions = _EvictionPlanner(slots, present, demands, limits, now)
    result = CachePlan(fetch=_choose_fetches(wanted, demands), drain=evictions.unwanted)
    # A fine-tune of a loaded base takes milliseconds, so it and a whole model do not wait for each other.
    bases = loaded_bases(present)
    running_loads = {
        slot.place in bases
        for slot in present
        if slot.phase is CachePhase.LOADING and now - slot.phase_since < OVERTAKE_SECONDS
    }
    stalled = [slot for slot in present if slot.is_stalled]
    is_room_awaited = False
    for slot in (slot for slot in wanted if slot.phase is CachePhase.FETCHED):
        demand, is_quick = demands[slot.revision.id], slot.place in bases
        if (is_quick and is_quick in running_loads) or (
            is_room_awaited and slot.place not in evictions.resident_bases
        ):
            continue
        if why := why_cannot_fit(slot, present, limits):
            result.refuse[slot] = why
        elif stalled and not limits.fits({*stalled, *pinned_others(slot, present), slot}):
            continue  # It needs the memory of a load that may never end, so smaller models go past it.
        elif is_quick not in running_loads:
            victims = evictions.victims(slot, demand.may_preempt)
            if victims is None and not demand.may_preempt:
                continue
            if victims is None and evictions.resident_bases and slot.place not in evictions.resident_bases:
                is_room_awaited = True  # Only those bases' fine-tunes may load, until their time is up.
                continue
            # A series of preloads reuses one place in the cache, instead of evicting one model after another.
            if victims != [] and not demand.items and evictions.has_unused_preload:
                continue
            # No other model may load while this one waits for room, or a large model would never get any.
            result.next, result.load = slot, limits.fits([*present, slot])
            result.drain += victims or []
            break
    if result.next is None:  # The cache may be overfull, if a model was larger than expected.
        result.drain += evictions.victims(None, may_preempt=True) or []
    return result


def without_settled(slots: Collection[S], limits: CacheLimits) -> list[S]:
    """Return the slots that `plan` must see. Planning for a thousand would take longer than a load does.

    While everything fits, no plan changes a loaded fine-tune, so one of them can stand for its base.
    """
    loaded, kept, bases, left_out_bytes = CachePhase.LOADED, [], set(), 0
    for slot in slots:
        if (
            slot.base
            and slot.phase is loaded
            and slot.in_registry
            and not (slot.draining or slot.unload_requested)
        ):
            if slot.base.id in bases:
                left_out_bytes += slot.nbytes
                continue
            bases.add(slot.base.id)
        kept.append(slot)
    usage = CacheUsage(slot for slot in kept if slot.phase is not CachePhase.COLD)
    usage.nbytes += left_out_bytes
    return kept if usage.fits(limits) else list(slots)


def loaded_bases(slots: Iterable[CacheSlot]) -> set[str]:
    loaded = CachePhase.LOADED
    return {slot.base.id for slot in slots if slot.base and slot.phase is loaded}


def urgency(demand: Demand, now: float) -> tuple[float, float]:
    """Return a sort key by which the greatest demand loads first.

    Overdue revisions go in the order of their waits. The others go by queued items times waiting time, so
    that each load serves many callers.
    """
    waited = max(now - demand.since, 0)
    return (waited if waited >= OVERDUE_SECONDS else 0), demand.items * (waited + 1)


def min_residency(load_seconds: float) -> float:
    """Return how long a model in use is safe from eviction, so that the cache does not thrash."""
    return min(max(3 * load_seconds, 0.5), 20)


def victims_for_memory(requester: CacheSlot, present: Collection[S]) -> list[S]:
    """Return the model to evict for one that has run out of memory, or nothing if none may go.

    Only its base takes much memory, so a fine-tune goes together with all of its siblings.
    """

    def weights_of(slot: CacheSlot) -> str:
        return slot.base.id if slot.base else slot.revision.id

    def value(slots: list[S]) -> tuple[float, ...]:
        return max((each.pinned, each.streams, not each.served, each.users, each.used_at) for each in slots)

    protected = set(map(weights_of, [requester, *pinned_others(requester, present)]))
    sharing = defaultdict[str, list[S]](list)
    for slot in present:
        if slot.phase is CachePhase.LOADED and weights_of(slot) not in protected:
            sharing[weights_of(slot)].append(slot)
    return min(sharing.values(), key=value, default=[])


def load_limit(slot: CacheSlot, limits: CacheLimits) -> float:
    """Return how long a load may run. One that has ended before always gets twice as long as it then took."""
    return max(limits.load_seconds, math.ceil(2 * slot.load_seconds))


def is_stalled(slot: CacheSlot, demands: Demands, limits: CacheLimits, now: float) -> bool:
    """Return whether a load must give up its place, because it may have hung or is no longer wanted."""
    if slot.phase is not CachePhase.LOADING:
        return False
    patience = _patience(slot, limits) if _is_wanted(slot, demands) else OVERTAKE_SECONDS
    return now - slot.phase_since >= patience


def must_abandon(slot: CacheSlot, demands: Demands, limits: CacheLimits, now: float) -> bool:
    """Return whether to stop waiting for a load or a close. An unwanted load is given up sooner."""
    if slot.phase is CachePhase.LOADING:
        limit = load_limit(slot, limits) if _is_wanted(slot, demands) else _patience(slot, limits)
        return now - slot.phase_since >= limit
    is_closing = slot.phase is CachePhase.CLOSING and not slot.users
    return is_closing and now - slot.phase_since >= limits.close_seconds


def why_restart(
    abandoned: Collection[CacheSlot], held: Iterable[CacheSlot], limits: CacheLimits
) -> str | None:
    """Return why abandoned loads and closes take too much to go on beside the `held` models, or None."""
    names = ", ".join(sorted({slot.revision.model for slot in abandoned})[:3])
    if len(abandoned) > MAX_ABANDONED:
        return f"{len(abandoned)} loads and closes never returned, such as those of {names}"
    lost = sum(slot.nbytes for slot in abandoned)
    if lost + min(CacheUsage(held).nbytes, limits.nbytes) > ABANDONED_HEADROOM * limits.nbytes:
        return (
            f"{format_bytes(lost)} is held by loads and closes that never returned, such as those of {names}"
        )
    return None


def why_cannot_fit(slot: CacheSlot, present: Iterable[CacheSlot], limits: CacheLimits) -> str | None:
    """Return why no eviction could make room for a revision, or None if some could."""
    pinned = CacheUsage(pinned_others(slot, present))
    if pinned.fits(limits, slot):
        return None
    if slot.place not in pinned.places and len(pinned.places) >= limits.models:
        return (
            f"pinned models take all {limits.models} places in the cache: raise cache.maxModels, or unpin one"
        )
    needed = format_bytes(CacheUsage([slot]).nbytes) + (" with its base" if slot.base else "")
    pins = f", of which pinned models take {format_bytes(pinned.nbytes)}" if pinned.nbytes else ""
    return (
        f"it needs {needed}, and the cache holds {format_bytes(int(limits.nbytes))}{pins}:"
        " raise cache.maxMemory"
    )


def pinned_others(slot: CacheSlot | None, present: Iterable[CacheSlot]) -> list[CacheSlot]:
    """Return the pinned slots that may not be evicted for `slot`.

    Pinned revisions of its own model are left out, or else an update could never replace them. So is a copy
    of its base that was loaded alone, which will then be loaded again to share that base.
    """
    name, base = (slot.revision.model, slot.base) if slot else (None, None)
    shared = base and (base.id, base.source)
    return [
        each
        for each in present
        if each.pinned and each.revision.model != name and (each.base_id, each.revision.source) != shared
    ]


def _patience(slot: CacheSlot, limits: CacheLimits) -> float:
    """Return how long a load may run before it is suspected of having hung."""
    return max(limits.stall_seconds, 2 * slot.load_seconds)


def _is_wanted(slot: CacheSlot, demands: Demands) -> bool:
    return slot.in_registry or slot.revision.id in demands


def _choose_fetches(wanted: list[CacheSlot], demands: Demands) -> list[CacheSlot]:
    """Return the downloads to start. Preloads have a limit of their own, so they cannot crowd out callers."""
    cold = [slot for slot in wanted if slot.phase is CachePhase.COLD]
    started = [slot for slot in wanted if slot.phase in (CachePhase.FETCHING, CachePhase.FETCHED)]
    free_fetches = MAX_FETCHES - sum(slot.phase is CachePhase.FETCHING for slot in started)
    started_demands = (demands[slot.revision.id] for slot in started)
    free_preloads = MAX_PRELOADS - sum(not each.items and each.may_preempt for each in started_demands)
    with_items = [slot for slot in cold if demands[slot.revision.id].items]
    preloads = [slot for slot in cold if not demands[slot.revision.id].items]
    return with_items[: max(free_fetches, 0)] + preloads[: max(free_preloads, 0)]


class _EvictionPlanner:
    """Chooses what to evict, for one call of `plan`."""

    def __init__(
        self,
        slots: Collection[CacheSlot],
        present: list[CacheSlot],
        demands: Demands,
        limits: CacheLimits,
        now: float,
    ) -> None:
        self._demands, self._limits, self._now = demands, limits, now
        self.unwanted = [
            slot for slot in present if slot.phase is CachePhase.LOADED and self._is_unwanted(slot)
        ]
        """The slots to evict in any case: they were unloaded, or have left the registry and are idle."""
        leaving = set(self.unwanted)
        self._staying = [s for s in present if s.phase is not CachePhase.CLOSING and s not in leaving]
        self.has_unused_preload = any(
            not self._has_queued_items(slot) and self._awaits_first_use(slot) for slot in self._staying
        )
        """Whether a preloaded model, which has not run and may soon be evicted, holds a place."""
        self.resident_bases = self._find_resident_bases(slots)
        """The bases that are in use and within their `min_residency`, and so may not go for another model."""

    def victims(self, newcomer: CacheSlot | None, may_preempt: bool) -> list[CacheSlot] | None:
        """Return the slots to evict so that `newcomer` fits, or None if too many must stay for now.

        Idle and least recently used models go first, and none goes that could stay. With no newcomer, the
        result brings an overfull cache back within its limits.
        """
        staying = {*self._staying, *filter(None, [newcomer])}
        if self._limits.fits(staying):
            return []
        pinned = set(pinned_others(newcomer, self._staying))
        evictable = [
            s for s in self._staying if s not in pinned and self._may_evict(s, may_preempt, newcomer is None)
        ]
        if newcomer:
            protected = self.resident_bases - {newcomer.place}
            evictable = [slot for slot in evictable if slot.place not in protected]
        evictable.sort(key=self._eviction_order)
        staying -= set(evictable)
        if not (usage := CacheUsage(staying)).fits(self._limits):
            return None
        for slot in reversed(evictable):  # Keep each one that still fits, the most valuable first.
            if usage.fits(self._limits, slot):
                usage.add(slot)
                staying.add(slot)
        return [slot for slot in evictable if slot not in staying]

    def _find_resident_bases(self, slots: Collection[CacheSlot]) -> set[str]:
        """Time each base from the slowest load among its fine-tunes, which is the one that opened it."""
        loaded = (slot for slot in self._staying if slot.base and slot.phase is CachePhase.LOADED)
        openers = {slot.place: slot for slot in sorted(loaded, key=lambda slot: slot.load_seconds)}
        recent = {
            id
            for id, slot in openers.items()
            if self._now - slot.phase_since < min_residency(slot.load_seconds)
        }
        return recent and {slot.place for slot in slots if slot.place in recent and self._is_in_use(slot)}

    def _eviction_order(self, slot: CacheSlot) -> tuple[float, ...]:
        """Return a sort key by which the slot that costs least to evict comes first."""
        has_streams, is_in_use = slot.streams > 0, self._is_in_use(slot)
        return has_streams, not slot.draining, slot.pinned, is_in_use, slot.in_registry, slot.used_at

    def _has_queued_items(self, slot: CacheSlot) -> bool:
        demand = self._demands.get(slot.revision.id)
        return bool(demand and demand.items)

    def _is_in_use(self, slot: CacheSlot) -> bool:
        return bool(slot.users) or self._has_queued_items(slot) or self._now - slot.used_at < IDLE_SECONDS

    def _awaits_first_use(self, slot: CacheSlot) -> bool:
        is_unused = slot.phase is CachePhase.LOADED and not slot.served
        return is_unused and (self._has_queued_items(slot) or self._now < slot.kept_until)

    def _is_unwanted(self, slot: CacheSlot) -> bool:
        if slot.unload_requested:
            return slot.served or not self._has_queued_items(slot)
        return (
            not slot.in_registry and not self._is_in_use(slot) and self._now - slot.used_at >= RETIRE_SECONDS
        )

    def _may_evict(self, slot: CacheSlot, may_preempt: bool, is_overfull: bool) -> bool:
        if slot.phase is not CachePhase.LOADED:
            return False
        if self._awaits_first_use(slot) or (slot.pinned and not may_preempt):
            return False
        if is_overfull or not self._is_in_use(slot):
            return True
        return may_preempt and (
            slot.draining or self._now - slot.phase_since >= min_residency(slot.load_seconds)
        )
