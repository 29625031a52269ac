"""The models or processors that a process holds. It carries out `policy.residency`, in the background."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from batchyard.errors import AUTHOR_ERRORS, BatchyardError, describe
from batchyard.messages import ModelState, Revision
from batchyard.policy import residency
from batchyard.policy.residency import Limits, Need, Needs, Phase, Slot
from batchyard.stage import memory
from batchyard.tasks.loading import Fetched

log = logging.getLogger(__name__)

LONGEST_BACKOFF_SECONDS = 30
DISPLACING_BACKOFF = 10
"""A load that put out another model and then failed waits this many times as long."""
SHED_SECONDS = 5


class Resident(Protocol):
    @property
    def memory_bytes(self) -> int: ...
    def state(self) -> ModelState: ...
    def close(self) -> None: ...


R = TypeVar("R", bound=Resident)


@dataclass(eq=False)
class _Entry(Slot, Generic[R]):
    files: Fetched | None = None
    resident: R | None = None
    measured: bool = False
    loads: int = 0
    asked: bool = False
    successor: bool = False
    displaced: bool = False
    error: str | None = None
    backoff: float = 0


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="loader", daemon=True).start()  # a download must not hold up an exit


class Cache(Generic[R]):
    """Residents by revision id. Any thread may call it, and none waits for a load."""

    def __init__(
        self,
        fetch: Callable[[Revision], Fetched],
        build: Callable[[Fetched], R],
        limits: Limits,
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        start: Callable[[Callable[[], None]], None] = in_background,
    ) -> None:
        self._fetch, self._build, self._limits, self._on_change = fetch, build, limits, on_change
        self._clock, self._start = clock, start
        self._entries: dict[str, _Entry[R]] = {}
        self._awaited: Needs = {}
        self._errand_at: float | None = None
        self._lock = threading.Condition()

    def revision(self, id: str) -> Revision | None:
        entry = self._entries.get(id)
        return entry.revision if entry else None

    def is_ready(self, id: str) -> bool:
        entry = self._entries.get(id)
        return bool(entry and entry.phase is Phase.LOADED and not entry.draining)

    def is_cold(self, id: str) -> bool:
        entry = self._entries.get(id)
        return entry is None or entry.phase not in (Phase.LOADING, Phase.LOADED)

    def refusal(self, id: str) -> str | None:
        """Why its items cannot be served, while its load backs off."""
        entry = self._entries.get(id)
        return entry.error if entry and self._clock() < entry.retry_at else None

    def expect(self, revisions: Iterable[Revision], awaited: Needs) -> None:
        """Says what waits in the queues, and starts what that calls for."""
        with self._lock:
            before, self._awaited = self._awaited, awaited
            for revision in revisions:
                self._entry(revision)
            if not all(map(self.is_ready, (*awaited, *before))):
                self._tend()

    def follow(
        self, declared: Collection[str], pinned: Collection[Revision], successors: Collection[Revision]
    ) -> None:
        """Says what the registry holds. Call it every so often, since some rules wait on time."""
        with self._lock:
            pins, heirs = set(map(self._entry, pinned)), set(map(self._entry, successors))
            for id, entry in list(self._entries.items()):
                entry.declared, entry.pinned, entry.successor = id in declared, entry in pins, entry in heirs
                is_old = self._clock() - entry.used_at >= residency.RETIRE_SECONDS
                if entry.phase is Phase.COLD and not entry.declared and is_old and id not in self._awaited:
                    del self._entries[id]
            self._tend()

    def order(self, revision: Revision, *, load: bool) -> None:
        with self._lock:
            entry = self._entry(revision)
            entry.asked = load and entry.phase is not Phase.LOADED and self._clock() >= entry.retry_at
            entry.dismissed = not load and entry.phase in (Phase.LOADING, Phase.LOADED)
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

    def release(self, id: str) -> None:
        with self._lock:
            entry = self._entries[id]
            entry.users -= 1
            entry.used_at = self._clock()
            if entry.draining or entry.phase is Phase.CLOSING:
                self._lock.notify_all()
                self._tend()

    def shed(self, sparing: str) -> bool:
        """Evicts one more and waits for that, when memory has run out. False if none can go."""
        with self._lock:
            loaded = (each for each in self._entries.values() if each.phase is Phase.LOADED)
            others = [each for each in loaded if not each.pinned and each.revision.id != sparing]
            if not others:
                return False
            victim = min(others, key=lambda each: (not each.served, each.users, each.used_at))
            self._enter(victim, Phase.CLOSING)
            if not self._lock.wait_for(lambda: not victim.users, SHED_SECONDS):
                victim.phase = Phase.LOADED
                return False
        self._evict(victim)
        return True

    def states(self) -> dict[str, ModelState]:
        with self._lock:
            return {id: _state(entry, self._clock()) for id, entry in self._entries.items()}

    def close(self) -> None:
        with self._lock:
            self._start = lambda _: None
            loaded = [entry for entry in self._entries.values() if entry.phase is Phase.LOADED]
            for entry in loaded:
                entry.phase = Phase.CLOSING
        for entry in loaded:
            self._evict(entry)

    def _entry(self, revision: Revision) -> _Entry[R]:
        if revision.id not in self._entries:
            self._entries[revision.id] = _Entry(revision, self._clock())
        return self._entries[revision.id]

    def _needs(self, now: float) -> Needs:
        """Errands count their wait from the start of the last, so that many cannot crowd out callers."""
        errands = [id for id, entry in self._entries.items() if _is_errand(entry) and entry.retry_at <= now]
        self._errand_at = (now if self._errand_at is None else self._errand_at) if errands else None
        return {id: Need(self._errand_at or now) for id in errands} | dict(self._awaited)

    def _tend(self) -> None:
        now = self._clock()
        needs, entries = self._needs(now), self._entries.values()
        for entry in entries:
            if entry.resident and entry.phase is Phase.LOADED:
                entry.nbytes = entry.resident.memory_bytes  # a change of engine changes it
        plan = residency.plan(entries, needs, self._limits, now)
        for entry in list(entries):
            was_draining, entry.draining = entry.draining, entry in plan.drain
            if entry is plan.next and plan.drain:
                entry.displaced = True
            if entry in plan.refuse:
                self._fail(entry, plan.refuse[entry])
            elif entry in plan.fetch:
                self._enter(entry, Phase.FETCHING, self._download)
            elif entry.draining and not entry.users:
                self._enter(entry, Phase.CLOSING, self._evict)
            elif entry is plan.next and plan.load:
                self._errand_at = None if _is_errand(entry) else self._errand_at
                self._enter(entry, Phase.LOADING, self._load)
            elif entry.phase is Phase.FETCHED and entry.revision.id not in needs:
                self._let_go(entry)
            elif was_draining and not entry.draining:
                self._on_change()

    def _enter(self, entry: _Entry[R], phase: Phase, work: Callable[[_Entry[R]], None] | None = None) -> None:
        entry.phase, entry.phase_at = phase, self._clock()
        if work:
            self._start(partial(work, entry))
        self._on_change()

    def _download(self, entry: _Entry[R]) -> None:
        try:
            files = self._fetch(entry.revision)
        except AUTHOR_ERRORS as error:
            with self._lock:
                self._fail(entry, describe(error), error)
                return self._tend()
        with self._lock:
            entry.files = files
            if not entry.revision.custom:
                entry.nbytes = max(entry.nbytes, files.memory_bytes)
            elif not entry.measured:  # a guess, so it must not be what the model is refused for
                pins = residency.pins_against(entry, self._present())
                room = self._limits.nbytes - sum(each.nbytes for each in pins)
                entry.nbytes = int(max(min(files.memory_bytes, room), 0))
            self._enter(entry, Phase.FETCHED)
            return self._tend()

    def _load(self, entry: _Entry[R]) -> None:
        assert entry.files
        try:
            entry.resident = self._build(entry.files)
        except AUTHOR_ERRORS as error:
            with self._lock:
                self._fail(entry, describe(error), error)
        else:
            self._admit(entry)
        if entry.phase is Phase.COLD:
            memory.give_back(collect=True)  # what a failed load had allocated
        with self._lock:
            self._tend()

    def _admit(self, entry: _Entry[R]) -> None:
        with self._lock:
            assert entry.resident
            entry.nbytes, entry.measured = entry.resident.memory_bytes, True
            if not (why := residency.obstacle(entry, self._present(), self._limits)):
                entry.loads += 1
                entry.load_seconds, entry.used_at = self._clock() - entry.phase_at, self._clock()
                entry.error, entry.backoff = None, 0
                entry.served = entry.asked = entry.displaced = False
                return self._enter(entry, Phase.LOADED)
        _close(entry)
        with self._lock:
            return self._fail(entry, why)

    def _evict(self, entry: _Entry[R]) -> None:
        _close(entry)
        if entry.files:
            entry.files.release()
        memory.give_back(collect=entry.revision.custom is not None)
        with self._lock:
            self._let_go(entry)
            self._tend()

    def _fail(self, entry: _Entry[R], why: str, error: BaseException | None = None) -> None:
        if why != entry.error:
            trace = None if isinstance(error, BatchyardError) else error
            log.error("cannot load %s: %s", entry.revision.model, why, exc_info=trace)
        entry.error, entry.asked = why, False
        entry.backoff = min(max(1, 2 * entry.backoff), LONGEST_BACKOFF_SECONDS)
        entry.retry_at = self._clock() + entry.backoff * (DISPLACING_BACKOFF if entry.displaced else 1)
        self._let_go(entry)

    def _let_go(self, entry: _Entry[R]) -> None:
        if entry.files:
            entry.files.release()  # also its code, so that the next try reads what its author has mended
        entry.files, entry.dismissed = None, False
        self._enter(entry, Phase.COLD)

    def _present(self) -> list[_Entry[R]]:
        return [each for each in self._entries.values() if each.phase in (Phase.LOADING, Phase.LOADED)]


def _is_errand(entry: _Entry[R]) -> bool:
    if entry.phase in (Phase.LOADING, Phase.LOADED):
        return False
    # With no caller asking for it, a broken update puts out a model that serves only once.
    is_unproved = entry.successor and not entry.loads and not (entry.error and entry.displaced)
    return entry.pinned or entry.asked or is_unproved


def _close(entry: _Entry[R]) -> None:
    resident, entry.resident = entry.resident, None
    try:
        if resident:
            resident.close()
    except AUTHOR_ERRORS:
        log.exception("close() of %s raised", entry.revision.model)


def _state(entry: _Entry[R], now: float) -> ModelState:
    if entry.resident and entry.phase is Phase.LOADED:
        return replace(entry.resident.state(), loads=entry.loads)
    if entry.error:  # it stands while the load is tried again, so that a status does not flicker
        return ModelState("failed", entry.error, backing_off=now < entry.retry_at, loads=entry.loads)
    return ModelState("cold" if entry.phase in (Phase.COLD, Phase.CLOSING) else "loading", loads=entry.loads)
