"""The models or processors that a process holds. It carries out `policy.residency`, in the background."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Generic

from batchyard.errors import AUTHOR_ERRORS, BrokerUnavailable, DownloadsFull, describe
from batchyard.messages import ModelState, Revision
from batchyard.policy import cache_policy
from batchyard.policy.cache_policy import CacheLimits, CachePhase, Demand, Demands
from batchyard.stage import metrics
from batchyard.stage.models import memory
from batchyard.stage.models.entry import Entry, R
from batchyard.tasks.loading import FetchedRevision

SHED_SECONDS = 5
"""How long a batch waits for another model's to end. That one may in turn be waiting for its lane."""
VAIN_SECONDS = 300
"""Nothing more is shed for a model for this long, once an empty cache has not been enough for it."""
DISK_SECONDS = 10
"""How long a download waits for room that no load here is about to free."""


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="loader", daemon=True).start()  # a download must not hold up an exit


class ModelCache(Generic[R]):
    """Residents by revision id. Any thread may call it, and none waits for a load."""

    def __init__(
        self,
        fetch: Callable[[Revision], FetchedRevision],
        build: Callable[[FetchedRevision], R],
        limits: CacheLimits,
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        start: Callable[[Callable[[], None]], None] = in_background,
    ) -> None:
        self._fetch, self._build, self.limits, self._on_change = fetch, build, limits, on_change
        self._clock, self._start = clock, start
        self._entries: dict[str, Entry[R]] = {}
        self._awaited: Demands = {}
        self._errand_at: float | None = None
        self._lock = threading.Condition()

    def revision(self, id: str) -> Revision | None:
        entry = self._entries.get(id)
        return entry.revision if entry else None

    def is_ready(self, id: str) -> bool:
        entry = self._entries.get(id)
        return bool(entry and entry.phase is CachePhase.LOADED and not entry.draining)

    def is_cold(self, id: str) -> bool:
        entry = self._entries.get(id)
        return entry is None or not entry.is_present

    def load_error(self, id: str) -> str | None:
        """Why its items cannot be served, while its load backs off."""
        entry = self._entries.get(id)
        return entry.error if entry and self._clock() < entry.retry_at else None

    def set_demand(self, revisions: Iterable[Revision], awaited: Demands) -> None:
        """Says what waits in the queues, and starts what that calls for."""
        with self._lock:
            before, self._awaited = self._awaited, awaited
            for revision in revisions:
                self._entry(revision)
            if not all(map(self.is_ready, (*awaited, *before))):
                self._tend()

    def set_registry(
        self, declared: Collection[str], pinned: Collection[Revision], successors: Collection[Revision]
    ) -> None:
        """Says what the registry holds. Call it every so often, since some rules wait on time."""
        with self._lock:
            pins, heirs = set(map(self._entry, pinned)), set(map(self._entry, successors))
            for id, entry in list(self._entries.items()):
                entry.in_registry, entry.pinned, entry.successor = (
                    id in declared,
                    entry in pins,
                    entry in heirs,
                )
                is_old = self._clock() - entry.used_at >= cache_policy.RETIRE_SECONDS
                if (
                    entry.phase is CachePhase.COLD
                    and not entry.in_registry
                    and is_old
                    and id not in self._awaited
                ):
                    del self._entries[id]
            self._tend()

    def apply_order(self, revision: Revision, *, load: bool) -> None:
        with self._lock:
            entry = self._entry(revision)
            entry.asked = load and entry.phase is not CachePhase.LOADED and self._clock() >= entry.retry_at
            entry.unload_requested = not load and entry.is_present
            entry.used_at = self._clock()
            self._tend()

    def acquire(self, id: str) -> R | None:
        """The resident, which stays until `release`. None if it is on its way out."""
        with self._lock:
            if not self.is_ready(id):
                return None
            entry = self._entries[id]
            entry.users += 1
            entry.served, entry.used_at = True, self._clock()
            return entry.resident

    def count_streams(self, id: str, change: int) -> None:
        """Says that one more, or one fewer, of those who have acquired it takes many steps."""
        with self._lock:
            self._entries[id].streams += change

    def release(self, id: str) -> None:
        with self._lock:
            entry = self._entries[id]
            entry.users -= 1
            entry.used_at = self._clock()
            if entry.draining or entry.phase is CachePhase.CLOSING:
                self._lock.notify_all()
                self._tend()

    def evict_for(self, id: str) -> bool:
        """Evicts a model for one that has run out of memory, and waits for that. False if none can go."""
        with self._lock:
            needy, present = self._entries[id], self._present()
            if self._clock() < needy.sheds_from:
                return False
            staying = [needy, *cache_policy.pinned_others(needy, present)]
            others = [each for each in present if each.phase is CachePhase.LOADED and each not in staying]
            if not others:
                needy.sheds_from = self._clock() + VAIN_SECONDS
                return False
            victim = min(
                others,
                key=lambda each: (each.pinned, each.streams, not each.served, each.users, each.used_at),
            )
            victim.phase, is_load = CachePhase.CLOSING, needy.phase is CachePhase.LOADING
            needy.displaced |= is_load
            if not self._lock.wait_for(lambda: not victim.users, None if is_load else SHED_SECONDS):
                victim.phase = CachePhase.LOADED
                return False
        self._evict(victim)
        return True

    def states(self) -> dict[str, ModelState]:
        with self._lock:
            return {id: entry.state(self._clock()) for id, entry in self._entries.items()}

    def close(self) -> None:
        with self._lock:
            self._start = lambda _: None
            loaded = [entry for entry in self._entries.values() if entry.phase is CachePhase.LOADED]
            for entry in loaded:
                entry.phase = CachePhase.CLOSING
        for entry in loaded:
            self._evict(entry)

    def _entry(self, revision: Revision) -> Entry[R]:
        if revision.id not in self._entries:
            self._entries[revision.id] = Entry(revision, self._clock())
        return self._entries[revision.id]

    def _needs(self, now: float) -> Demands:
        """Errands count their wait from the start of the last, so that many cannot crowd out callers."""
        errands = [entry for entry in self._entries.values() if entry.is_errand and entry.retry_at <= now]
        since = now if self._errand_at is None else self._errand_at
        self._errand_at = since if errands else None
        # With no caller asking for it, a broken update is not worth a model that is in use.
        needs = {
            each.revision.id: Demand(since, may_preempt=not (each.successor and each.error))
            for each in errands
        }
        return needs | dict(self._awaited)

    def _tend(self) -> None:
        now = self._clock()
        needs, entries = self._needs(now), self._entries.values()
        for entry in entries:
            if entry.resident and entry.phase is CachePhase.LOADED:
                entry.nbytes = entry.resident.memory_bytes  # a change of engine changes it
        plan = cache_policy.plan(entries, needs, self.limits, now)
        for entry in list(entries):
            was_draining, entry.draining = entry.draining, entry in plan.drain
            if entry is plan.next and plan.drain:
                entry.displaced = True
            if entry in plan.refuse:
                self._fail(entry, plan.refuse[entry])
            elif entry in plan.fetch:
                self._enter(entry, CachePhase.FETCHING, self._download)
            elif entry.draining and not entry.users:
                self._enter(entry, CachePhase.CLOSING, self._evict)
            elif entry is plan.next and plan.load:
                self._errand_at = None if entry.is_errand else self._errand_at
                self._enter(entry, CachePhase.LOADING, self._load)
            elif entry.phase is CachePhase.FETCHED and entry.revision.id not in needs:
                self._let_go(entry)
            elif was_draining and not entry.draining:
                self._on_change()

    def _enter(
        self, entry: Entry[R], phase: CachePhase, work: Callable[[Entry[R]], None] | None = None
    ) -> None:
        entry.phase, entry.phase_since = phase, self._clock()
        if work:
            self._start(partial(work, entry))
        self._on_change()

    def _download(self, entry: Entry[R]) -> None:
        try:
            files = self._fetch(entry.revision)
        except AUTHOR_ERRORS as error:
            with self._lock:
                is_short = isinstance(error, DownloadsFull) and self._may_wait_for_disk(entry)
                if is_short or isinstance(error, BrokerUnavailable):  # neither is the model's fault
                    entry.retry_at = self._clock() + 0.5
                    self._let_go(entry)
                else:
                    self._fail(entry, describe(error), error)
                return self._tend()
        with self._lock:
            pins = cache_policy.pinned_others(entry, self._present())
            entry.take_files(files, room=self.limits.nbytes - sum(each.nbytes for each in pins))
            self._enter(entry, CachePhase.FETCHED)
            return self._tend()

    def _may_wait_for_disk(self, entry: Entry[R]) -> bool:
        """Each load that is under way will evict a model, and so let go of its files."""
        ahead = (
            each for each in self._entries.values() if each.phase in (CachePhase.FETCHED, CachePhase.LOADING)
        )
        if entry.short_since is None or any(each.revision.id in self._awaited for each in ahead):
            entry.short_since = self._clock()
        return not entry.error and self._clock() - entry.short_since < DISK_SECONDS

    def _load(self, entry: Entry[R]) -> None:
        assert entry.files
        try:
            entry.resident = self._build(entry.files)
        except AUTHOR_ERRORS as error:
            with self._lock:
                self._fail(entry, describe(error), error)
        else:
            self._admit(entry)
        if entry.phase is CachePhase.COLD:
            memory.release_unused(collect=True)  # what a failed load had allocated
        with self._lock:
            self._tend()

    def _admit(self, entry: Entry[R]) -> None:
        with self._lock:
            assert entry.resident
            entry.nbytes, entry.measured = entry.resident.memory_bytes, True
            if not (why := cache_policy.why_cannot_fit(entry, self._present(), self.limits)):
                entry.succeed(self._clock())
                return self._enter(entry, CachePhase.LOADED)
        entry.close_resident()
        with self._lock:
            return self._fail(entry, why)

    def _evict(self, entry: Entry[R]) -> None:
        entry.close_resident()
        entry.release_files()
        metrics.of(entry.revision.model).evictions.inc()
        memory.release_unused(collect=entry.revision.custom is not None or entry.revision.engine == "compile")
        with self._lock:
            self._let_go(entry)
            self._tend()

    def _fail(self, entry: Entry[R], why: str, error: BaseException | None = None) -> None:
        entry.fail(why, error, self._clock())
        self._let_go(entry)

    def _let_go(self, entry: Entry[R]) -> None:
        entry.release_files()
        entry.unload_requested = False
        self._enter(entry, CachePhase.COLD)

    def _present(self) -> list[Entry[R]]:
        return [each for each in self._entries.values() if each.is_present]
