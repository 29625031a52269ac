"""Gives up on the loads and closes of the model cache that do not return."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic

from batchyard.policy import cache_policy
from batchyard.policy.cache_entries import CacheEntry, CacheLimits, CachePhase, Demands
from batchyard.stage.models.entry import CachedModel, M
from batchyard.stage.supervisor.cache_events import CacheSupervision
from batchyard.system import load_lock

log = logging.getLogger(__name__)


class OverrunTracker(Generic[M]):
    """Finds the loads and closes that overrun, and keeps account of them until their threads end.

    A thread cannot be stopped, so such work is *abandoned*. The thread keeps its entry, with the files and
    the model, and a cold copy takes that entry's place in the cache. If an abandoned load does return, its
    model is used after all. The process restarts when abandoned work holds what other models need.

    The caller holds the cache's lock.
    """

    def __init__(self, entries: dict[str, CachedModel[M]], supervision: CacheSupervision) -> None:
        self._entries, self._supervision = entries, supervision
        self._abandoned: dict[CachedModel[M], CachePhase] = {}
        """Each abandoned entry, with the phase in which it overran."""

    def check(self, demands: Demands, limits: CacheLimits, now: float) -> bool:
        """Mark the loads that have stalled, and abandon what has overrun. Return whether anything had."""
        # An abandoned load that returns too late goes on to a close, which may overrun in its turn.
        moved_on = [entry for entry, phase in self._abandoned.items() if entry.phase is not phase]
        overdue = []
        for entry in (*self._entries.values(), *moved_on):
            if not entry.is_stalled and cache_policy.is_stalled(entry, demands, limits, now):
                entry.is_stalled = True
                log.warning("%s is still loading after %.0f s", entry.revision.model, now - entry.phase_since)
            if cache_policy.must_abandon(entry, demands, limits, now):
                overdue.append(entry)
        for entry in overdue:
            self._abandon(entry, limits, now)
        return bool(overdue)

    def restart_if_in_the_way(self, next_load: Iterable[CacheEntry], limits: CacheLimits) -> None:
        """Restart the process if abandoned work holds a lock or memory that other models need."""
        if not self._abandoned:
            return
        held = [*(each for each in self._entries.values() if each.is_present), *next_load]
        why = cache_policy.why_restart(self._abandoned, held, limits)
        blocking = load_lock.blocking_threads(limits.stall_seconds)
        for entry in self._abandoned:
            if entry.load_thread in blocking:
                why = f"the load of {entry.revision.model} never returned, and other loads wait for it"
        if why:
            self._supervision.restart(why)

    def readmit(self, entry: CachedModel[M]) -> bool:
        """Return whether a load that has ended has a place in the cache, and give it back one that it lost.

        An abandoned load has none if its revision has left the registry, or is being loaded again.
        """
        if entry not in self._abandoned:
            return True
        current = self._entries.get(entry.revision.id)
        if not current or not current.in_registry or current.phase is not CachePhase.COLD:
            return False
        self.forget(entry)
        self._entries[entry.revision.id] = entry
        entry.in_registry, entry.pinned, entry.is_successor = True, current.pinned, current.is_successor
        return True

    def forget(self, entry: CachedModel[M]) -> None:
        """Note that an entry's thread has ended, whether or not it was abandoned."""
        self._abandoned.pop(entry, None)

    def _abandon(self, entry: CachedModel[M], limits: CacheLimits, now: float) -> None:
        revision, replacement = entry.revision, entry.cold_copy(now)
        if entry not in self._abandoned:
            self._entries[revision.id] = replacement
        self._abandoned[entry] = entry.phase
        if entry.phase is CachePhase.CLOSING:
            log.error("close() of %s has not returned, and is abandoned", revision.model)
            self._supervision.abandon_close(revision)
        elif now - entry.phase_since < (limit := cache_policy.load_limit(entry, limits)):
            log.warning("the load of %s is no longer wanted, and is abandoned", revision.model)
            self._supervision.abandon_load(revision, None, limits.load_seconds)
        else:
            why = f"its load took over {limit:g} s (BATCHYARD_LOAD_SECONDS allows more)"
            self._supervision.abandon_load(revision, why, limits.load_seconds)
            replacement.record_failure(why, None, now)


def run_for_at_most(seconds: float, works: Iterable[Callable[[], None]]) -> bool:
    """Run each function on a daemon thread, and return whether all of them ended in time."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=work, name="closer", daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
    return not any(thread.is_alive() for thread in threads)
