"""Chooses which models leave the cache."""

from collections import defaultdict
from collections.abc import Collection

from batchyard.policy.cache_entries import (
    CacheEntry,
    CacheLimits,
    CachePhase,
    CacheUsage,
    Demands,
    E,
    pinned_others,
)

IDLE_SECONDS = 0.1
"""A model that ran this recently counts as in use, since its callers' next items are in other stages."""
RETIRE_SECONDS = 10.0
"""How long a revision that has left the registry is kept after its last use."""


def min_residency(load_seconds: float) -> float:
    """Return how long a model in use is safe from eviction, so that the cache does not thrash."""
    return min(max(3 * load_seconds, 0.5), 20)


def victims_for_memory(requester: CacheEntry, present: Collection[E]) -> list[E]:
    """Return the model to evict for one that has run out of memory, or nothing if none may go.

    Only its base takes much memory, so a fine-tune goes together with all of its siblings.
    """

    def weights_of(entry: CacheEntry) -> str:
        return entry.base.id if entry.base else entry.revision.id

    def value(entries: list[E]) -> tuple[float, ...]:
        return max((each.pinned, each.streams, not each.served, each.users, each.used_at) for each in entries)

    protected = set(map(weights_of, [requester, *pinned_others(requester, present)]))
    sharing = defaultdict[str, list[E]](list)
    for entry in present:
        if entry.phase is CachePhase.LOADED and weights_of(entry) not in protected:
            sharing[weights_of(entry)].append(entry)
    return min(sharing.values(), key=value, default=[])


class EvictionPlanner:
    """Chooses what to evict, for one call of `plan`."""

    def __init__(
        self,
        entries: Collection[CacheEntry],
        present: list[CacheEntry],
        demands: Demands,
        limits: CacheLimits,
        now: float,
    ) -> None:
        self._demands, self._limits, self._now = demands, limits, now
        self.unwanted = [
            entry for entry in present if entry.phase is CachePhase.LOADED and self._is_unwanted(entry)
        ]
        """The entries to evict in any case: they were unloaded, or have left the registry and are idle."""
        leaving = set(self.unwanted)
        self._staying = [e for e in present if e.phase is not CachePhase.CLOSING and e not in leaving]
        self.has_unused_preload = any(
            not self._has_queued_items(entry) and self._awaits_first_use(entry) for entry in self._staying
        )
        """Whether a preloaded model, which has not run and may soon be evicted, holds a place."""
        self.resident_bases = self._find_resident_bases(entries)
        """The bases that are in use and within their `min_residency`, and so may not go for another model."""

    def victims(self, newcomer: CacheEntry | None, may_preempt: bool) -> list[CacheEntry] | None:
        """Return the entries to evict so that `newcomer` fits, or None if too many must stay for now.

        Idle and least recently used models go first, and none goes that could stay. With no newcomer, the
        result brings an overfull cache back within its limits.
        """
        staying = {*self._staying, *filter(None, [newcomer])}
        if self._limits.fits(staying):
            return []
        pinned = set(pinned_others(newcomer, self._staying))
        evictable = [
            e for e in self._staying if e not in pinned and self._may_evict(e, may_preempt, newcomer is None)
        ]
        if newcomer:
            protected = self.resident_bases - {newcomer.place}
            evictable = [entry for entry in evictable if entry.place not in protected]
        evictable.sort(key=self._eviction_order)
        staying -= set(evictable)
        if not (usage := CacheUsage(staying)).fits(self._limits):
            return None
        for entry in reversed(evictable):  # Keep each one that still fits, the most valuable first.
            if usage.fits(self._limits, entry):
                usage.add(entry)
                staying.add(entry)
        return [entry for entry in evictable if entry not in staying]

    def _find_resident_bases(self, entries: Collection[CacheEntry]) -> set[str]:
        """Time each base from the slowest load among its fine-tunes, which is the one that opened it."""
        loaded = (entry for entry in self._staying if entry.base and entry.phase is CachePhase.LOADED)
        openers = {entry.place: entry for entry in sorted(loaded, key=lambda entry: entry.load_seconds)}
        recent = {
            id
            for id, entry in openers.items()
            if self._now - entry.phase_since < min_residency(entry.load_seconds)
        }
        return recent and {
            entry.place for entry in entries if entry.place in recent and self._is_in_use(entry)
        }

    def _eviction_order(self, entry: CacheEntry) -> tuple[float, ...]:
        """Return a sort key by which the entry that costs least to evict comes first."""
        has_streams, is_in_use = entry.streams > 0, self._is_in_use(entry)
        return has_streams, not entry.draining, entry.pinned, is_in_use, entry.in_registry, entry.used_at

    def _has_queued_items(self, entry: CacheEntry) -> bool:
        demand = self._demands.get(entry.revision.id)
        return bool(demand and demand.items)

    def _is_in_use(self, entry: CacheEntry) -> bool:
        return bool(entry.users) or self._has_queued_items(entry) or self._now - entry.used_at < IDLE_SECONDS

    def _awaits_first_use(self, entry: CacheEntry) -> bool:
        is_unused = entry.phase is CachePhase.LOADED and not entry.served
        return is_unused and (self._has_queued_items(entry) or self._now < entry.kept_until)

    def _is_unwanted(self, entry: CacheEntry) -> bool:
        if entry.unload_requested:
            return entry.served or not self._has_queued_items(entry)
        return (
            not entry.in_registry
            and not self._is_in_use(entry)
            and self._now - entry.used_at >= RETIRE_SECONDS
        )

    def _may_evict(self, entry: CacheEntry, may_preempt: bool, is_overfull: bool) -> bool:
        if entry.phase is not CachePhase.LOADED:
            return False
        if self._awaits_first_use(entry) or (entry.pinned and not may_preempt):
            return False
        if is_overfull or not self._is_in_use(entry):
            return True
        return may_preempt and (
            entry.draining or self._now - entry.phase_since >= min_residency(entry.load_seconds)
        )
