"""Evicts from the model cache for a call or a load that has run out of memory."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from batchyard.policy import evictions
from batchyard.policy.cache_entries import CachePhase
from batchyard.stage.models.entry import CachedModel, M

EVICTION_WAIT_SECONDS = 5
"""How long a batch that ran out of memory waits for another eviction or close, or for its victim's batch.

The wait is bounded, because that other batch may be waiting for the first one's execution slot.
"""
FUTILE_EVICTION_SECONDS = 300
"""How long nothing is evicted for a model that ran out of memory even with no other model left to evict."""


class MemoryEvictor(Generic[M]):
    """Evicts on the caller's thread, and lets callers that run out of memory together share one eviction.

    `entries` and `lock` are the cache's own. `close` closes the victims, and is called without the lock.
    """

    def __init__(
        self,
        entries: Mapping[str, CachedModel[M]],
        lock: threading.Condition,
        clock: Callable[[], float],
        close: Callable[[Sequence[CachedModel[M]]], None],
    ) -> None:
        self._entries, self._lock, self._clock, self._close = entries, lock, clock, close
        self._evicting: list[CachedModel[M]] = []
        """The models for which `evict_for` is evicting another now."""
        self._eviction_began_at = self._eviction_ended_at = -math.inf
        """When `evict_for` last chose a victim, and when it last finished closing one."""
        self._any_closed_at = -math.inf
        """When the cache last closed a model for any reason, such as an unload."""

    def record_close(self) -> None:
        """Record that the cache has closed a model, for whatever reason. The caller holds the lock."""
        self._any_closed_at = self._clock()
        self._lock.notify_all()

    def evict_for(self, id: str, tried_at: float) -> bool:
        """Evict a model or a base for a revision that ran out of memory. Return whether it should try again.

        `tried_at` is when the failed call or load began. Several can run out together, so if another has
        caused an eviction since then, this one is only told to try again.

        The caller does not hold the lock. This method waits for the victim's batches, and closes the victim.
        """
        with self._lock:
            self._wait_for_other_evictions(id)
            requester = self._entries.get(id)
            if not requester or not (requester.is_present or requester.users):  # Its load was abandoned.
                return False
            if self._eviction_ended_at > tried_at:
                return True
            if self._clock() < requester.may_evict_at:
                return False
            present = [each for each in self._entries.values() if each.is_present]
            victims = evictions.victims_for_memory(requester, present)
            if not victims and not self._evicting:
                return self._wait_for_other_closes(requester, tried_at)
            # A model that is evicting may be waiting for this very call, so it cannot be the victim.
            if not victims or any(each in self._evicting for each in victims):
                return False
            self._evicting.append(requester)
            self._eviction_began_at = self._clock()
            may_close = self._withdraw(victims, requester)
        try:
            if may_close:
                self._close(victims)
            return may_close
        finally:
            with self._lock:
                self._evicting.remove(requester)
                if may_close:
                    self._eviction_ended_at = self._clock()
                self._lock.notify_all()

    def _wait_for_other_evictions(self, id: str) -> None:
        """Wait for other calls' evictions, until `EVICTION_WAIT_SECONDS` after the latest one began.

        A victim does not wait, since the eviction is waiting for its batch.
        """
        entry = self._entries.get(id)
        self._lock.wait_for(
            lambda: not self._evicting or not entry or entry.phase is CachePhase.CLOSING,
            max(self._eviction_began_at + EVICTION_WAIT_SECONDS - self._clock(), 0),
        )

    def _wait_for_other_closes(self, requester: CachedModel[M], tried_at: float) -> bool:
        """Wait for the models that the cache is closing anyway, and return whether to try again.

        Only a call with no victim does this. Otherwise, a steady flow of small evictions would have it retry
        without end. If no memory was or will be freed, evictions on its behalf are futile for a while.
        """
        closing = [e for e in self._entries.values() if e.phase is CachePhase.CLOSING and e is not requester]
        began_at = max((each.phase_since for each in closing), default=-math.inf)
        seconds = max(began_at + EVICTION_WAIT_SECONDS - self._clock(), 0)
        if self._lock.wait_for(lambda: self._any_closed_at > tried_at, seconds):
            return True
        if not closing:
            requester.may_evict_at = self._clock() + FUTILE_EVICTION_SECONDS
        return False

    def _withdraw(self, victims: Sequence[CachedModel[M]], requester: CachedModel[M]) -> bool:
        """Take victims out of service, and wait for their batches. If that times out, put them back."""
        is_loading = requester.phase is CachePhase.LOADING
        loaded_since = [each.phase_since for each in victims]
        for victim in victims:
            victim.phase, victim.phase_since = CachePhase.CLOSING, math.inf  # Its close has yet to begin.
        requester.caused_eviction |= is_loading
        if not self._lock.wait_for(
            lambda: not any(each.users for each in victims), None if is_loading else EVICTION_WAIT_SECONDS
        ):
            for victim, since in zip(victims, loaded_since, strict=True):
                victim.phase, victim.phase_since = CachePhase.LOADED, since
            return False
        for victim in victims:
            victim.phase_since = self._clock()
        return True
