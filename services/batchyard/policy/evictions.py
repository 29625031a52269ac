"""Chooses which models leave the cache."""

from collections import defaultdict
from collections.abc import Collection

from batchyard.policy.cache_slots import (
    CacheLimits,
    CachePhase,
    CacheSlot,
    CacheUsage,
    Demands,
    S,
    pinned_others,
)

IDLE_SECONDS = 0.1
"""A model that ran this recently counts as in use, since its callers' next items are in other stages."""
RETIRE_SECONDS = 10.0
"""How long a revision that has left the registry is kept after its last use."""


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


class EvictionPlanner:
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
