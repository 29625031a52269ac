"""The cache of loaded models. It carries out the plans of `policy.cache_policy` in the background."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import partial
from typing import Generic

from batchyard.errors import AUTHOR_ERRORS, BrokerUnavailable, DownloadsFull, describe
from batchyard.messages import TENSOR, ModelState, Revision, SharedBase
from batchyard.policy import cache_entries, cache_policy, evictions
from batchyard.policy.cache_entries import CacheLimits, CachePhase, CacheUsage, Demands
from batchyard.policy.process_activity import RecentUse
from batchyard.stage import metrics
from batchyard.stage.models import memory
from batchyard.stage.models.demand import DemandTracker
from batchyard.stage.models.entry import CachedModel, M
from batchyard.stage.models.out_of_memory import MemoryEvictor
from batchyard.stage.models.overruns import OverrunTracker, run_for_at_most
from batchyard.stage.supervisor.cache_events import CacheSupervision
from batchyard.tasks.loading import FetchedRevision

log = logging.getLogger(__name__)

DISK_WAIT_SECONDS = 10
"""How long a download waits for disk space that no load in this process is about to free."""


def in_background(work: Callable[[], None]) -> None:
    """Run `work` on a daemon thread, so that a download cannot delay the exit of the process."""
    threading.Thread(target=work, name="loader", daemon=True).start()


class ModelCache(Generic[M]):
    """Holds loaded models by revision id, within limits on their number and their memory.

    A revision goes through the phases COLD, FETCHING, FETCHED, LOADING, LOADED and CLOSING, and is then COLD
    again. Whenever demand, the registry or a phase changes, `_reconcile` asks the policy for a plan, and
    starts each download, load and eviction on a thread of its own. A model is never evicted between
    `acquire` and `release`. `OverrunTracker` replaces the entry of a load or a close that does not return.

    Any thread may call the cache. One lock guards its state, and is never held during a download, a load or
    an eviction. `revision`, `base_of`, `is_ready`, `is_cold` and `load_error` skip the lock, so their answers
    may be out of date at once; `acquire` checks again under it.
    """

    def __init__(
        self,
        fetch: Callable[[Revision], FetchedRevision],
        build: Callable[[FetchedRevision], M],
        limits: CacheLimits,
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        start: Callable[[Callable[[], None]], None] = in_background,
        supervision: CacheSupervision | None = None,
        on_load: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` is called with the lock held, and `on_load` without it, after each load."""
        self._on_load = on_load
        self._fetch, self._build, self._limits, self._on_change = fetch, build, limits, on_change
        self._clock, self._start, self._supervision = clock, start, supervision or CacheSupervision()
        self._entries: dict[str, CachedModel[M]] = {}
        self._demand, self._overruns = DemandTracker(), OverrunTracker(self._entries, self._supervision)
        self._lock = threading.Condition()
        self._evictor = MemoryEvictor(self._entries, self._lock, clock, self._evict_and_wait)

    def revision(self, id: str) -> Revision | None:
        entry = self._entries.get(id)
        return entry.revision if entry else None

    def base_of(self, id: str) -> str | None:
        """Return the id of the base that a revision shares with others, if it has been fetched."""
        entry = self._entries.get(id)
        return entry.base.id if entry and entry.base else None

    def has_base(self, matches: Callable[[SharedBase], bool]) -> bool:
        """Return whether a base that matches is loaded."""
        with self._lock:
            entries = self._entries.values()
            return any(e.base and e.phase is CachePhase.LOADED and matches(e.base) for e in entries)

    def is_ready(self, id: str) -> bool:
        """Return whether the model is loaded, and is not about to be evicted."""
        entry = self._entries.get(id)
        return bool(entry and entry.phase is CachePhase.LOADED and not entry.draining)

    def is_cold(self, id: str) -> bool:
        """Return whether the model is neither loaded nor loading."""
        entry = self._entries.get(id)
        return entry is None or not entry.is_present

    def load_error(self, id: str) -> str | None:
        """Return why the last load failed, for as long as the next attempt is backing off."""
        entry = self._entries.get(id)
        return entry.error if entry and self._clock() < entry.retry_at else None

    def set_limits(self, limits: CacheLimits) -> None:
        with self._lock:
            self._limits = limits

    def set_demand(self, revisions: Iterable[Revision], demands: Demands) -> None:
        """Record which revisions have items waiting, and start to load those that are missing."""
        with self._lock:
            previous, self._demand.queued = self._demand.queued, demands
            for revision in revisions:
                self._entry(revision)
            if not all(self.is_ready(id) or self._is_under_way(id) for id in (*demands, *previous)):
                self._reconcile()

    def set_registry(
        self, ids: Collection[str], pinned: Collection[Revision], successors: Collection[Revision]
    ) -> None:
        """Record what the registry holds. Call this regularly, since some rules depend only on the time."""
        with self._lock:
            pins, updates = set(map(self._entry, pinned)), set(map(self._entry, successors))
            for id, entry in list(self._entries.items()):
                if entry.in_registry and id not in ids:
                    entry.record_removal()
                if entry.phase is CachePhase.LOADED:
                    entry.measure()
                entry.in_registry, entry.pinned, entry.is_successor = (
                    id in ids,
                    entry in pins,
                    entry in updates,
                )
                if entry.is_restored and not entry.is_present:
                    entry.is_restored = self._clock() - entry.used_at < cache_policy.WORKING_SET_SECONDS
                is_wanted = entry.in_registry or id in self._demand.queued
                is_old = self._clock() - entry.used_at >= evictions.RETIRE_SECONDS
                if entry.phase is CachePhase.COLD and is_old and not is_wanted:
                    del self._entries[id]
                    self._supervision.forget_pace(id)
            if self._overruns.check(self._demand.queued, self._limits, self._clock()):
                self._on_change()
            self._reconcile()

    def restore(self, working_set: Iterable[tuple[Revision, RecentUse]]) -> None:
        """Preload the revisions that the last process was using, the quickest first."""
        with self._lock:
            for revision, use in sorted(working_set, key=lambda each: each[1].load_seconds):
                entry = self._entry(revision)
                entry.is_restored, entry.load_seconds, entry.served_at = True, use.load_seconds, use.served_at

    def working_set(self) -> dict[str, RecentUse]:
        with self._lock:
            return cache_policy.working_set(self._entries.values(), self._clock())

    def evict_unshared_copies(self, sources: Container[str]) -> None:
        """Evict the models of these sources that were loaded alone, once fine-tunes hold the same weights.

        Such a model's next load takes milliseconds, and shares the fine-tunes' base.
        """
        with self._lock:
            bases = cache_entries.loaded_bases(self._entries.values())
            for entry in self._entries.values() if bases else ():
                if entry.phase is CachePhase.LOADED and entry.base_id in bases:
                    entry.unload_requested |= entry.revision.source in sources

    def apply_command(self, revision: Revision, *, load: bool) -> None:
        """Carry out a `/load` or an `/unload` command."""
        with self._lock:
            entry, now = self._entry(revision), self._clock()
            entry.load_requested = load and entry.phase is not CachePhase.LOADED and now >= entry.retry_at
            entry.unload_requested = not load and entry.is_present
            entry.used_at, entry.is_restored = now, False
            self._reconcile()

    def acquire(self, id: str) -> M | None:
        """Return the model and keep it loaded until `release`, or return None if it is not ready."""
        with self._lock:
            if not self.is_ready(id):
                return None
            entry = self._entries[id]
            entry.users += 1
            entry.served = True
            entry.served_at = entry.used_at = self._clock()
            return entry.model

    def count_streams(self, id: str, change: int) -> None:
        """Add `change` to the number of the model's users that are streams, and so may keep it for long."""
        with self._lock:
            self._entries[id].streams += change

    def release(self, id: str) -> None:
        with self._lock:
            entry = self._entries[id]
            entry.users -= 1
            entry.used_at = self._clock()
            if entry.draining or entry.phase is CachePhase.CLOSING:
                self._lock.notify_all()
                self._reconcile()

    def evict_for(self, id: str, tried_at: float) -> bool:
        """Evict for a revision that has run out of memory, and return whether it should try again.

        Unlike the other methods, this one blocks. See `MemoryEvictor.evict_for`.
        """
        return self._evictor.evict_for(id, tried_at)

    def states(self) -> dict[str, ModelState]:
        with self._lock:
            return {id: entry.state(self._clock()) for id, entry in self._entries.items()}

    def close(self) -> None:
        """Close every loaded model, and start no more background work."""
        with self._lock:
            self._start = lambda _: None
            loaded = [entry for entry in self._entries.values() if entry.phase is CachePhase.LOADED]
            for entry in loaded:
                entry.phase = CachePhase.CLOSING
        if not run_for_at_most(self._limits.exit_seconds, self._evictions(loaded)):
            names = ", ".join(each.revision.model for each in loaded if each.phase is CachePhase.CLOSING)
            log.error("close() of %s has not returned, and the process exits without waiting", names)

    # The methods from here to `_reconcile` are called without the lock, and take it when they need it.

    def _download(self, entry: CachedModel[M]) -> None:
        try:
            files = self._fetch(entry.revision)
        except AUTHOR_ERRORS as error:
            with self._lock:
                waits_for_disk = isinstance(error, DownloadsFull) and self._may_wait_for_disk(entry)
                if waits_for_disk or isinstance(error, BrokerUnavailable):  # Neither is the model's fault.
                    entry.retry_at = self._clock() + 0.5
                    self._make_cold(entry)
                else:
                    self._fail(entry, describe(error), error)
                self._reconcile()
        else:
            with self._lock:
                pinned = CacheUsage(cache_entries.pinned_others(entry, self._pinned()))
                entry.record_download(files, self._limits.nbytes - pinned.nbytes)
                self._set_phase(entry, CachePhase.FETCHED)
                self._reconcile()

    def _load(self, entry: CachedModel[M]) -> None:
        assert entry.files
        entry.load_thread = threading.get_ident()
        try:
            entry.model = self._build(entry.files)
        except AUTHOR_ERRORS as error:
            why = describe(error)  # This may run an author's code, which must not hold the lock.
            with self._lock:
                self._fail(entry, why, error)
        else:
            self._keep_if_it_fits(entry)
        if entry.phase is CachePhase.COLD:
            memory.release_unused(collect=True)  # This frees what the failed load had allocated.
        self._on_load()
        with self._lock:
            self._reconcile()

    def _keep_if_it_fits(self, entry: CachedModel[M]) -> None:
        """Mark a model as loaded, or close it if its measured size shows that it can never fit."""
        with self._lock:
            entry.measure()
            entry.is_measured = True
            why = cache_policy.why_cannot_fit(entry, self._pinned(), self._limits)
            if not why and self._overruns.readmit(entry):
                entry.record_load(self._clock())
                self._set_phase(entry, CachePhase.LOADED)
                return
            self._set_phase(entry, CachePhase.CLOSING)
        entry.close_model(self._supervision.close_model)
        with self._lock:
            if why:
                self._fail(entry, why)
            else:
                self._make_cold(entry)

    def _evict_and_wait(self, entries: Sequence[CachedModel[M]]) -> None:
        run_for_at_most(self._limits.close_seconds, self._evictions(entries))

    def _evictions(self, entries: Sequence[CachedModel[M]]) -> list[Callable[[], None]]:
        """Return the work for each thread. Fine-tunes go on one, since there may be a thousand of them."""
        groups = [[each] for each in entries if not each.base] + [[each for each in entries if each.base]]
        return [partial(self._evict, group) for group in groups if group]

    def _evict(self, entries: Sequence[CachedModel[M]]) -> None:
        for entry in entries:
            entry.close_model(self._supervision.close_model)
            entry.release_files()
            metrics.of(entry.revision.model).evictions.inc()
        revision = entries[0].revision
        memory.release_unused(
            collect=bool(revision.custom) or revision.engine == "compile" or revision.task == TENSOR
        )
        with self._lock:
            for entry in entries:
                self._make_cold(entry)
            self._evictor.record_close()
            self._reconcile()

    # The methods below are called with the lock held.

    def _reconcile(self) -> None:
        """Ask the policy what to download, load and evict now, and start that."""
        now, entries = self._clock(), cache_policy.without_settled(self._entries.values(), self._limits)
        demands = self._demand.with_preloads(entries, now)
        for entry in entries:
            if entry.phase is CachePhase.LOADED:
                entry.measure()
        plan = cache_policy.plan(entries, demands, self._limits, now)
        self._overruns.restart_if_in_the_way([plan.next] if plan.next and plan.load else [], self._limits)
        draining, closing = set(plan.drain), []
        for entry in entries:
            was_draining, entry.draining = entry.draining, entry in draining
            if entry is plan.next and plan.drain:
                entry.caused_eviction = True
            if entry in plan.refuse:
                self._fail(entry, plan.refuse[entry])
            elif entry in plan.fetch:
                self._set_phase(entry, CachePhase.FETCHING, self._download)
            elif entry.draining and not entry.users:
                self._set_phase(entry, CachePhase.CLOSING)
                closing.append(entry)
            elif entry is plan.next and plan.load:
                if entry.needs_preload:
                    self._demand.record_preload_start()
                self._set_phase(entry, CachePhase.LOADING, self._load)
            elif entry.phase is CachePhase.FETCHED and entry.revision.id not in demands:
                self._make_cold(entry)
            elif was_draining and not entry.draining:
                self._on_change()
        for eviction in self._evictions(closing):
            self._start(eviction)

    def _is_under_way(self, id: str) -> bool:
        """Return whether a revision is being fetched or loaded. The end of either makes a new plan."""
        entry = self._entries.get(id)
        return entry is not None and entry.phase in (CachePhase.FETCHING, CachePhase.LOADING)

    def _may_wait_for_disk(self, entry: CachedModel[M]) -> bool:
        """Return whether a download that found the disk full should be retried, and not fail.

        The wait restarts while other models are about to load, since each will evict one and free its files.
        """
        phases = (CachePhase.FETCHED, CachePhase.LOADING)
        loading = (each for each in self._entries.values() if each.phase in phases)
        if entry.disk_full_since is None or any(each.revision.id in self._demand.queued for each in loading):
            entry.disk_full_since = self._clock()
        return not entry.error and self._clock() - entry.disk_full_since < DISK_WAIT_SECONDS

    def _set_phase(
        self, entry: CachedModel[M], phase: CachePhase, work: Callable[[CachedModel[M]], None] | None = None
    ) -> None:
        """Move an entry to a phase, and start that phase's `work` in the background."""
        entry.phase, entry.phase_since = phase, self._clock()
        entry.is_stalled, entry.load_thread = False, None
        if work:
            self._start(partial(work, entry))
        self._on_change()

    def _fail(self, entry: CachedModel[M], why: str, error: BaseException | None = None) -> None:
        entry.record_failure(why, error, self._clock())
        self._make_cold(entry)

    def _make_cold(self, entry: CachedModel[M]) -> None:
        entry.release_files()
        entry.unload_requested = False
        self._overruns.forget(entry)
        self._set_phase(entry, CachePhase.COLD)

    def _entry(self, revision: Revision) -> CachedModel[M]:
        if revision.id not in self._entries:
            self._entries[revision.id] = CachedModel(revision, self._clock())
        return self._entries[revision.id]

    def _pinned(self) -> list[CachedModel[M]]:
        return [each for each in self._entries.values() if each.pinned and each.is_present]
