"""Keeps track of which revisions the model cache is asked for."""

from collections.abc import Iterable

from batchyard.policy.cache_entries import Demand, Demands
from batchyard.stage.models.entry import CachedModel, M


class DemandTracker:
    """Joins the demand from the queues with that of the preloads. The caller holds the cache's lock.

    Every preload counts its wait from the start of the last one, so that a long list of them cannot outrank
    the models that callers are waiting for.
    """

    def __init__(self) -> None:
        self.queued: Demands = {}
        """The revisions that have items waiting."""
        self._preloads_waiting_since: float | None = None

    def with_preloads(self, entries: Iterable[CachedModel[M]], now: float) -> Demands:
        preloads = [entry for entry in entries if entry.needs_preload and entry.retry_at <= now]
        since = now if self._preloads_waiting_since is None else self._preloads_waiting_since
        self._preloads_waiting_since = since if preloads else None
        demands = {each.revision.id: Demand(since, may_preempt=each.preload_may_preempt) for each in preloads}
        return demands | dict(self.queued)

    def record_preload_start(self) -> None:
        self._preloads_waiting_since = None
