"""Which models a process fetches, loads and evicts."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from batchyard.messages import Revision
from batchyard.resources.quantities import format_bytes

OVERDUE_SECONDS = 5.0
"""A model that has waited this long for a load goes before every one that has not."""
IDLE_SECONDS = 0.1
"""A model that ran this lately is in use: its callers' next items are still in the other stages."""
FIRST_USE_SECONDS = 5.0
"""How long a model that `/load` asked for is kept for its first request."""
RETIRE_SECONDS = 10.0
"""How long a revision that has left the registry is kept after its last use."""
OVERTAKE_SECONDS = 10.0
"""Loads take turns, since libraries patch global state as they load. One this slow is overtaken."""
MAX_FETCHES = 16
MAX_PRELOADS = 4


class CachePhase(Enum):
    COLD = auto()
    FETCHING = auto()
    FETCHED = auto()
    LOADING = auto()
    LOADED = auto()
    CLOSING = auto()


@dataclass(frozen=True)
class CacheLimits:
    models: float = math.inf
    """Revisions of one model count once, so that an update puts out no other model."""
    nbytes: float = math.inf

    def fits(self, slots: Collection["CacheSlot"]) -> bool:
        names = {slot.revision.model for slot in slots}
        return len(names) <= self.models and sum(slot.nbytes for slot in slots) <= self.nbytes


@dataclass(eq=False)
class CacheSlot:
    """How one revision stands in a process."""

    revision: Revision
    used_at: float
    phase: CachePhase = CachePhase.COLD
    phase_since: float = 0
    nbytes: int = 0
    """Measured once it has been loaded, and until then expected."""
    load_seconds: float = 0
    users: int = 0
    streams: int = 0
    """Those of them that take many steps, and so may stay for long."""
    served: bool = False
    """Whether it has run since it was last loaded."""
    kept_until: float = 0
    """How long it may wait for that, if no item waits for it."""
    draining: bool = False
    """It starts no more batches, and goes when those that run have ended."""
    unload_requested: bool = False
    pinned: bool = False
    in_registry: bool = True
    retry_at: float = -math.inf


@dataclass(frozen=True)
class Demand:
    """Why a revision is wanted: items wait for it, or else it is an errand, such as a pin or an update."""

    since: float
    items: float = 0
    """Weighted by priority."""
    may_preempt: bool = True
    """Whether it may put out a model that is in use, or a pinned revision of its own model."""

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(
            min(self.since, other.since), self.items + other.items, self.may_preempt or other.may_preempt
        )


Demands = Mapping[str, Demand]


@dataclass
class CachePlan:
    fetch: list[CacheSlot] = field(default_factory=list)
    refuse: dict[CacheSlot, str] = field(default_factory=dict)
    drain: list[CacheSlot] = field(default_factory=list)
    """Each is evicted as soon as it has no users."""
    next: CacheSlot | None = None
    """What the room is made for."""
    load: bool = False
    """Whether `next` may start now."""


def plan(slots: Collection[CacheSlot], needs: Demands, limits: CacheLimits, now: float) -> CachePlan:
    wanted = [slot for slot in slots if slot.revision.id in needs and slot.retry_at <= now]
    wanted.sort(key=lambda slot: urgency(needs[slot.revision.id], now), reverse=True)
    present = [
        slot for slot in slots if slot.phase in (CachePhase.LOADING, CachePhase.LOADED, CachePhase.CLOSING)
    ]
    room = _Room(present, needs, limits, now)
    decided = CachePlan(fetch=_fetches(wanted, needs), drain=room.unwanted)
    is_turn = all(
        slot.phase is not CachePhase.LOADING or now - slot.phase_since >= OVERTAKE_SECONDS for slot in present
    )
    for slot in (slot for slot in wanted if slot.phase is CachePhase.FETCHED):
        need = needs[slot.revision.id]
        if why := why_cannot_fit(slot, present, limits):
            decided.refuse[slot] = why
        elif is_turn:
            victims = room.victims(slot, need.may_preempt)
            # A run of errands takes one place in turn, rather than put out model after model.
            if (victims is None and not need.may_preempt) or (
                victims != [] and not need.items and room.is_lent
            ):
                continue
            # No other may jump the line while this one waits for room, or a large model would never get any.
            decided.next, decided.load = slot, limits.fits([*present, slot])
            decided.drain += victims or []
            break
    if decided.next is None:  # a model may have turned out larger than expected
        decided.drain += room.victims(None, insistent=True) or []
    return decided


def urgency(need: Demand, now: float) -> tuple[float, float]:
    """The load that answers the most waiting goes first, so that each is shared by many callers."""
    waited = max(now - need.since, 0)
    return (waited if waited >= OVERDUE_SECONDS else 0), need.items * (waited + 1)


def min_residency(load_seconds: float) -> float:
    """How long a model that is in use may stay, so that the time goes to serving and not to loading."""
    return min(max(3 * load_seconds, 0.5), 20)


def why_cannot_fit(slot: CacheSlot, present: Iterable[CacheSlot], limits: CacheLimits) -> str | None:
    """Why no eviction could make room for it."""
    pinned = pinned_others(slot, present)
    if limits.fits([*pinned, slot]):
        return None
    if len({each.revision.model for each in pinned}) >= limits.models:
        return (
            f"pinned models take all {limits.models} places in the cache: raise cache.maxModels, or unpin one"
        )
    taken = sum(each.nbytes for each in pinned)
    pins = f", of which pinned models take {format_bytes(taken)}" if taken else ""
    return (
        f"it needs {format_bytes(slot.nbytes)}, and the cache holds {format_bytes(int(limits.nbytes))}{pins}:"
        " raise cache.maxMemory"
    )


def pinned_others(slot: CacheSlot | None, present: Iterable[CacheSlot]) -> list[CacheSlot]:
    """A pin does not hold against another revision of its own model, which could then never take over."""
    name = slot and slot.revision.model
    return [each for each in present if each.pinned and each.revision.model != name]


def _fetches(wanted: list[CacheSlot], needs: Demands) -> list[CacheSlot]:
    cold = [slot for slot in wanted if slot.phase is CachePhase.COLD]
    begun = [slot for slot in wanted if slot.phase in (CachePhase.FETCHING, CachePhase.FETCHED)]
    free = MAX_FETCHES - sum(slot.phase is CachePhase.FETCHING for slot in begun)
    errands = MAX_PRELOADS - sum(not (n := needs[slot.revision.id]).items and n.may_preempt for slot in begun)
    awaited = [slot for slot in cold if needs[slot.revision.id].items]
    others = [slot for slot in cold if not needs[slot.revision.id].items]
    return awaited[: max(free, 0)] + others[: max(errands, 0)]


class _Room:
    def __init__(self, present: list[CacheSlot], needs: Demands, limits: CacheLimits, now: float) -> None:
        self._needs, self._limits, self._now = needs, limits, now
        self.unwanted = [
            slot for slot in present if slot.phase is CachePhase.LOADED and self._is_unwanted(slot)
        ]
        self._staying = [s for s in present if s.phase is not CachePhase.CLOSING and s not in self.unwanted]
        self.is_lent = any(not self._is_awaited(slot) and self._is_new(slot) for slot in self._staying)
        """Whether a model that nothing waits for holds a place that it will soon have to give up."""

    def victims(self, newcomer: CacheSlot | None, insistent: bool) -> list[CacheSlot] | None:
        """The fewest that make room, idle and least recently used first. None if those must stay for now."""
        staying = {*self._staying, *filter(None, [newcomer])}
        if self._limits.fits(staying):
            return []
        pinned = pinned_others(newcomer, self._staying)
        movable = [
            s for s in self._staying if s not in pinned and self._may_go(s, insistent, newcomer is None)
        ]
        movable.sort(
            key=lambda s: (
                s.streams > 0,
                not s.draining,
                s.pinned,
                self._is_in_use(s),
                s.in_registry,
                s.used_at,
            )
        )
        staying -= set(movable)
        if not self._limits.fits(staying):
            return None
        for slot in reversed(movable):
            if self._limits.fits([*staying, slot]):
                staying.add(slot)
        return [slot for slot in movable if slot not in staying]

    def _is_awaited(self, slot: CacheSlot) -> bool:
        need = self._needs.get(slot.revision.id)
        return bool(need and need.items)

    def _is_in_use(self, slot: CacheSlot) -> bool:
        return bool(slot.users) or self._is_awaited(slot) or self._now - slot.used_at < IDLE_SECONDS

    def _is_new(self, slot: CacheSlot) -> bool:
        is_unused = slot.phase is CachePhase.LOADED and not slot.served
        return is_unused and (self._is_awaited(slot) or self._now < slot.kept_until)

    def _is_unwanted(self, slot: CacheSlot) -> bool:
        if slot.unload_requested:
            return slot.served or not self._is_awaited(slot)
        return (
            not slot.in_registry and not self._is_in_use(slot) and self._now - slot.used_at >= RETIRE_SECONDS
        )

    def _may_go(self, slot: CacheSlot, insistent: bool, overfull: bool) -> bool:
        if slot.phase is not CachePhase.LOADED:
            return False
        if self._is_new(slot) or (slot.pinned and not insistent):
            return False
        if overfull or not self._is_in_use(slot):
            return True
        return insistent and (
            slot.draining or self._now - slot.phase_since >= min_residency(slot.load_seconds)
        )
