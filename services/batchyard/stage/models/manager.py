"""Decides which models a stage process needs, from its queues, the registry and its peers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence, Set
from typing import Generic, NamedTuple

from batchyard.broker.stage_client import QueueSnapshot, StageClient
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import (
    LoadCommand,
    ModelState,
    ProcessReport,
    QueueHead,
    Revision,
    SourceResolution,
    Stage,
)
from batchyard.policy import replicas
from batchyard.policy.cache_entries import CacheLimits, Demand
from batchyard.policy.process_activity import BASE_PREFIX
from batchyard.policy.replicas import LoadDecision
from batchyard.policy.scheduler import WEIGHTS, FairShareUsage
from batchyard.policy.watchdog import LATE_SECONDS
from batchyard.settings import Settings
from batchyard.stage.models.cache import ModelCache
from batchyard.stage.models.entry import M
from batchyard.stage.models.resolver import SourceResolver
from batchyard.stage.state import PoolRevisions, SharedState
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks import loading

PEER_REPORTS_SECONDS = 0.05
"""How long the reports of the other replicas are reused before they are read again."""


class ServableQueues(NamedTuple):
    """The queues that this process can act on now. A queue that is waiting for a load is in neither list."""

    ready: list[tuple[QueueHead, Revision]]
    unloadable: list[tuple[QueueHead, Revision | None, LoadError]]
    """The queues whose model cannot be loaded here, and that no other replica can serve."""


class ModelManager(Generic[M]):
    """Tells the model cache what to hold, and lends its models to batches.

    A model is wanted when items wait for it, when the registry pins it or lists it as an update, when a user
    has called `/load`, or when the process that this one replaces was using it. The main thread reports the
    first with `load_for`, and the heartbeat thread the others with `sync`. Neither call waits for a download
    or a load.

    Any thread may call the remaining methods, because the cache and the resolver have their own locks. The
    copy of the peers' reports belongs to the main thread.
    """

    def __init__(
        self,
        client: StageClient,
        settings: Settings,
        state: SharedState,
        activity: ActivityRecorder,
        load: Callable[[loading.FetchedRevision], M],
        cache_limits: Callable[[PoolRevisions], CacheLimits],
        wake_loop: Callable[[], None],
    ) -> None:
        self._client, self._settings, self._state, self._activity = client, settings, state, activity
        self._load_model, self._cache_limits, self._wake_loop = load, cache_limits, wake_loop
        self._synced = state.revisions
        """The registry that the heartbeat thread last followed."""
        self._to_restore = activity.inherited_working_set
        """The last process's working set, until the first `sync` has passed it to the cache."""
        limits = self._limits(state.revisions)
        self._cache = ModelCache(
            self._fetch,
            self._load,
            limits,
            self._on_cache_change,
            supervision=activity,
            on_load=self._on_load,
        )
        self._resolver = SourceResolver(self._resolve, state.heartbeat_due.set)
        self._peer_reports: list[ProcessReport] = []
        self._peers_read_at = -math.inf

    @property
    def has_several_models(self) -> bool:
        """Whether the pool serves more than one model."""
        return self._state.revisions.has_several_models

    def load_for(self, snapshot: QueueSnapshot, usage: FairShareUsage) -> ServableQueues:
        """Start the loads that the waiting items need, and return the queues that can be acted on now."""
        if self._to_restore:  # A slow load that started now would hold up the quick ones.
            return ServableQueues([], [])
        process, now = self._client.process, snapshot.now
        wanted, unloadable, demands = [], [], dict[str, Demand]()
        for head in snapshot.queues:
            queue, id = head.queue, head.queue.revision
            is_warming_up = not self._state.is_ready and not self._cache.is_ready(id)
            if is_warming_up and replicas.ready_peers(queue, process, self._peers(now)):
                continue  # A replica that is ready will serve this queue.
            revision = self._loadable_revision(id)
            if isinstance(revision, LoadError):
                if not replicas.holders(queue, process, self._peers(now)):
                    unloadable.append((head, self._cache.revision(id), revision))
            elif (decision := self._decide_load(head, revision, now)) is not LoadDecision.SKIP:
                items = head.length * WEIGHTS[head.front.priority]
                demand = Demand(usage.unserved_since(queue), items, may_preempt=decision is LoadDecision.LOAD)
                demands[id] = demand + demands[id] if id in demands else demand
                wanted.append((head, revision))
        self._cache.set_demand((revision for _, revision in wanted), demands)
        self._activity.record_starved(id for id, each in demands.items() if now - each.since >= LATE_SECONDS)
        held = self._activity.held_back()
        ready = [
            (head, revision)
            for head, revision in wanted
            if self._cache.is_ready(revision.id)
            and not self._is_among(revision.id, held.all_items)
            and not (head.queue.is_quarantine and self._is_among(revision.id, held.quarantined_items))
        ]
        return ServableQueues(ready, unloadable)

    def sync(self, revisions: PoolRevisions, commands: Sequence[LoadCommand]) -> None:
        """Follow the registry, and carry out the `/load` and `/unload` commands that have arrived."""
        if self._client.stage is Stage.PREPROCESS:
            self._resolver.set_drafts(revisions.drafts)
        if revisions is not self._synced:
            removed, self._synced = self._synced.loadable.keys() - revisions.loadable.keys(), revisions
            self._activity.record_registry(removed, revisions.has_several_models)
        self._cache.set_limits(self._limits(revisions))
        self._cache.evict_unshared_copies(revisions.bases)
        loadable = revisions.loadable
        self._cache.restore((loadable[id], use) for id, use in self._to_restore.items() if id in loadable)
        self._to_restore = {}
        self._cache.set_registry(loadable, revisions.pinned, revisions.successors)
        self._activity.record_working_set(self._cache.working_set())
        for command in commands:
            if revision := loadable.get(command.revision):
                self._cache.apply_command(revision, load=command.load)

    def acquire(self, id: str) -> tuple[Revision, M] | None:
        """Keep a revision loaded until `release`, and return it with its model, or None if it cannot run."""
        if self._is_among(id, self._activity.held_back().all_items):
            return None
        if (revision := self._cache.revision(id)) and (model := self._cache.acquire(id)):
            return revision, model
        return None

    def base_of(self, id: str) -> str | None:
        """Return the id of the base that a revision shares. Revisions with the same one can share a batch."""
        return self._cache.base_of(id)

    def release(self, id: str) -> None:
        self._cache.release(id)

    def count_streams(self, id: str, change: int) -> None:
        """Add `change` to a revision's number of open streams. A model with open streams is evicted last."""
        self._cache.count_streams(id, change)

    def evict_for(self, id: str, tried_at: float) -> bool:
        """Evict for a revision that has run out of memory, and return whether it should try again."""
        return self._cache.evict_for(id, tried_at)

    def states(self) -> dict[str, ModelState]:
        return self._cache.states()

    def resolutions(self) -> dict[str, SourceResolution]:
        return self._resolver.results()

    def close(self) -> None:
        self._cache.close()

    def _is_among(self, id: str, held: Set[str]) -> bool:
        """Return whether a revision is held back, by its own id or by its base's."""
        return bool(held) and (id in held or f"{BASE_PREFIX}{self.base_of(id)}" in held)

    def _limits(self, revisions: PoolRevisions) -> CacheLimits:
        return dataclasses.replace(self._cache_limits(revisions), load_seconds=self._settings.load_seconds)

    def _loadable_revision(self, id: str) -> Revision | LoadError:
        """Return the revision with this id, or the error with which its items should fail."""
        try:
            if why := self._cache.load_error(id):
                raise LoadError(why)
            return self._cache.revision(id) or self._client.read_revision(id)
        except LoadError as error:
            return LoadError(f"the model cannot be loaded: {error}")

    def _decide_load(self, head: QueueHead, revision: Revision, now: float) -> LoadDecision:
        """Decide whether this replica loads a model.

        It always loads what is small: a processor, or a fine-tune of a base that it holds.
        """
        if self._client.stage is not Stage.INFER or not self._cache.is_cold(revision.id):
            return LoadDecision.LOAD
        if revision.base and self._cache.has_base(lambda each: each.source == revision.base):
            return LoadDecision.LOAD
        return replicas.decide_load(head, self._client.process, self._peers(now), now)

    def _peers(self, now: float) -> list[ProcessReport]:
        if now - self._peers_read_at >= PEER_REPORTS_SECONDS:
            self._peer_reports, self._peers_read_at = self._client.peer_reports(), now
        return self._peer_reports

    def _on_cache_change(self) -> None:
        self._state.heartbeat_due.set()
        self._wake_loop()

    # The cache and the resolver call the methods below on their background threads.

    def _fetch(self, revision: Revision) -> loading.FetchedRevision:
        # A load that keeps crashing the process is refused here, before any model is evicted for it.
        if why := self._activity.load_backoff_reason(revision.id):
            raise LoadError(why)
        fetched = loading.fetch(
            revision,
            self._settings,
            self._client.read_files,
            weights=self._client.stage is Stage.INFER,
            is_base=revision.source in self._state.revisions.bases,
        )
        if why := self._activity.load_backoff_reason(self._load_key(fetched)):
            fetched.release()
            raise LoadError(why)
        return fetched

    def _load_key(self, fetched: loading.FetchedRevision) -> str:
        """Return what a crash in this load counts against: the base if it opens one, or else the revision."""
        id = fetched.base.id if fetched.base else None
        if id and not self._cache.has_base(lambda each: each.id == id):
            return BASE_PREFIX + id
        return fetched.revision.id

    def _on_load(self) -> None:
        """Wake a worker, which waits in Redis. The next heartbeat would too, but tens of ms later."""
        if self._client.stage is not Stage.INFER:
            with contextlib.suppress(BrokerUnavailable):
                self._client.notify()

    def _load(self, fetched: loading.FetchedRevision) -> M:
        with self._activity.loading_as(fetched.revision.id, self._load_key(fetched)):
            return self._load_model(fetched)

    def _resolve(self, draft: Revision) -> SourceResolution:
        return loading.resolve(draft, self._settings, self._client.read_files)
