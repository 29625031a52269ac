"""The models or processors that a process holds: least recently used first out, loaded in the background."""

import gc
import logging
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from batchyard.errors import AUTHOR_ERRORS, BatchyardError, describe
from batchyard.messages import ModelState

log = logging.getLogger(__name__)

FIRST_USE_SECONDS = 5
"""How long a fresh load is safe from eviction while it waits for the work that asked for it."""
RETIRE_SECONDS = 10
"""How long a revision that has left the registry is kept after its last use."""
LONGEST_BACKOFF_SECONDS = 30


class Resident(Protocol):
    def state(self) -> ModelState: ...
    def close(self) -> None: ...


R = TypeVar("R", bound=Resident)


@dataclass
class _Slot(Generic[R]):
    used_at: float
    resident: R | None = None
    loading: bool = False
    users: int = 0
    loads: int = 0
    safe_until: float = 0
    error: str | None = None
    backoff: float = 0
    retry_at: float = 0


class Cache(Generic[R]):
    """Residents by revision id. Any thread may call it, and none waits for a load."""

    def __init__(
        self,
        load: Callable[[str], R],
        capacity: int,
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._load, self._capacity, self._on_change, self._clock = load, capacity, on_change, clock
        self._slots: OrderedDict[str, _Slot[R]] = OrderedDict()
        self._lock = threading.RLock()
        self._wanted: queue.SimpleQueue[str] = queue.SimpleQueue()
        # One thread: imports and `from_pretrained` are not safe side by side. It must not delay an exit.
        threading.Thread(target=self._keep_loading, name="loader", daemon=True).start()

    def want(self, revision: str) -> ModelState:
        """How the revision stands, after starting a load if one is due."""
        with self._lock:
            slot = self._slots.setdefault(revision, _Slot(self._clock()))
            if slot.resident is None and not slot.loading and self._clock() >= slot.retry_at:
                slot.loading = True
                self._wanted.put(revision)
                self._on_change()
            return _state(slot)

    def acquire(self, revision: str) -> R | None:
        """The resident, which stays until `release`. None if it has just been evicted."""
        with self._lock:
            slot = self._slots.get(revision)
            if slot is None or slot.resident is None:
                return None
            slot.users += 1
            slot.safe_until = 0
            self._slots.move_to_end(revision)
            return slot.resident

    def release(self, revision: str) -> None:
        with self._lock:
            self._slots[revision].users -= 1
            self._slots[revision].used_at = self._clock()
        self._trim()

    def follow(self, current: Collection[str]) -> None:
        """Loads the registry's revisions while there is room, and drops those that have left it."""
        with self._lock:
            stale = self._clock() - RETIRE_SECONDS
            retired = [
                self._slots.pop(revision).resident
                for revision, slot in list(self._slots.items())
                if revision not in current and not slot.users and not slot.loading and slot.used_at < stale
            ]
            for revision in current:
                if sum(bool(slot.resident or slot.loading) for slot in self._slots.values()) < self._capacity:
                    self.want(revision)
        self._close(retired)
        self._trim()

    def states(self) -> dict[str, ModelState]:
        with self._lock:
            return {revision: _state(slot) for revision, slot in self._slots.items()}

    def close(self) -> None:
        with self._lock:
            residents = [slot.resident for slot in self._slots.values()]
        self._close(residents)

    def _keep_loading(self) -> None:
        while True:
            self._fill(self._wanted.get())
            self._trim()
            self._on_change()

    def _fill(self, revision: str) -> None:
        slot = self._slots[revision]
        try:
            resident = self._load(revision)
        except AUTHOR_ERRORS as error:
            if describe(error) != slot.error:
                trace = not isinstance(error, BatchyardError)
                log.error("cannot load the model: %s", describe(error), exc_info=trace)
            with self._lock:
                slot.error, slot.loading = describe(error), False
                slot.backoff = min(max(1, 2 * slot.backoff), LONGEST_BACKOFF_SECONDS)
                slot.retry_at = self._clock() + slot.backoff
            return
        with self._lock:
            slot.resident, slot.loading, slot.error, slot.backoff = resident, False, None, 0
            slot.loads += 1
            slot.used_at, slot.safe_until = self._clock(), self._clock() + FIRST_USE_SECONDS
            self._slots.move_to_end(revision)

    def _trim(self) -> None:
        """Evicts after a load and not before it, so that a model that cannot be loaded evicts nothing."""
        with self._lock:
            loaded = [slot for slot in self._slots.values() if slot.resident]
            oldest = loaded[: -self._capacity]
            evicted = [slot for slot in oldest if not slot.users and slot.safe_until <= self._clock()]
            residents = [slot.resident for slot in evicted]
            for slot in evicted:
                slot.resident = None
        self._close(residents)

    def _close(self, residents: list[R | None]) -> None:
        """Empties the list, so that their memory can go."""
        while residents:
            if resident := residents.pop():
                try:
                    resident.close()
                except Exception:
                    log.exception("close() raised")
                del resident
                gc.collect()  # classes and modules lie in cycles, and an idle process seldom collects
                self._on_change()


def _state(slot: _Slot[R]) -> ModelState:
    if slot.resident:
        return replace(slot.resident.state(), loads=slot.loads)
    # A failure stands while the load is tried again, so that callers are refused and not left waiting.
    state = (
        ModelState("failed", slot.error) if slot.error else ModelState("loading" if slot.loading else "cold")
    )
    return replace(state, loads=slot.loads)
