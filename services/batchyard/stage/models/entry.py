"""The model cache's record of one revision."""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from msgspec.structs import replace

from batchyard.errors import AUTHOR_ERRORS, BatchyardError
from batchyard.messages import ModelState, Revision, SharedBase
from batchyard.policy import cache_policy, evictions
from batchyard.policy.cache_entries import CacheEntry, CachePhase
from batchyard.stage import metrics
from batchyard.tasks.loading import FetchedRevision
from batchyard.telemetry import logs

log = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 30
EVICTION_BACKOFF_FACTOR = 10
"""A load that evicted another model and then failed waits this many times as long before it is retried."""


class Cacheable(Protocol):
    """What the cache needs from a loaded model or processor."""

    @property
    def memory_bytes(self) -> int: ...
    @property
    def base(self) -> SharedBase | None: ...
    def state(self) -> ModelState: ...
    def close(self) -> None: ...


M = TypeVar("M", bound=Cacheable)


@dataclass(eq=False)
class CachedModel(CacheEntry, Generic[M]):
    """One revision in the cache: its files, its loaded model, and the history of its loads.

    The fields that the eviction policy reads are in `CacheEntry`. The cache's lock guards every field, except
    that `files` and `model` belong to the thread that is loading or closing the revision.
    """

    files: FetchedRevision | None = None
    model: M | None = None
    is_measured: bool = False
    """Whether `nbytes` comes from a load, and not from an estimate."""
    loads: int = 0
    load_requested: bool = False
    """Whether a `/load` command is waiting for this revision."""
    is_successor: bool = False
    """Whether the revision is an update, which takes over once every stage has loaded it."""
    caused_eviction: bool = False
    """Whether another model has been evicted for this one since this one last loaded."""
    error: str | None = None
    backoff: float = 0
    may_evict_at: float = 0
    """The time before which running out of memory may not evict another model for this one."""
    disk_full_since: float | None = None
    """When the download first found the disk full, or None."""
    load_thread: int | None = None
    """The id of the thread that is loading the revision."""

    @property
    def is_present(self) -> bool:
        """Whether the model is loaded or loading."""
        return self.phase in (CachePhase.LOADING, CachePhase.LOADED)

    @property
    def needs_preload(self) -> bool:
        """Whether the model should be loaded even if no item is waiting for it."""
        # No items are sent to an update whose last load failed, so only a preload can try it again.
        is_awaited_update = self.is_successor and (not self.loads or self.error is not None)
        is_wanted = self.pinned or self.load_requested or self.is_restored or is_awaited_update
        return is_wanted and not self.is_present

    @property
    def preload_may_preempt(self) -> bool:
        """Whether a preload is worth evicting a model that is in use.

        It is not if it is an update that has already failed, or if the model is only being restored.
        """
        if self.is_successor:
            return not self.error
        return self.pinned or self.load_requested

    def record_download(self, files: FetchedRevision, available_bytes: float) -> None:
        """Keep the downloaded files, and estimate the model's memory from them."""
        if bool(files.base) != bool(self.base):  # The earlier size counted the base differently.
            self.nbytes = 0
        self.files, self.base, self.base_id, self.disk_full_since = files, files.base, files.base_id, None
        if not self.revision.custom:
            self.nbytes = max(self.nbytes, files.memory_bytes)
        elif not self.is_measured:
            # A custom model's size is only a guess, so it is capped to keep it from causing a refusal.
            self.nbytes = int(max(min(files.memory_bytes, available_bytes), 0))

    def measure(self) -> None:
        """Read the loaded model's size, which changes when it switches engines."""
        if self.model:
            self.nbytes, self.base = self.model.memory_bytes, self.model.base

    def record_load(self, now: float) -> None:
        self.loads += 1
        self.load_seconds, self.used_at = now - self.phase_since, now
        metrics.of(self.revision.model).record_load(self.load_seconds)
        if self.load_requested:
            self.kept_until = now + cache_policy.FIRST_USE_SECONDS
        elif not self.is_restored:
            self.kept_until = now + evictions.min_residency(self.load_seconds)
        self.error, self.backoff = None, 0
        self.served = self.load_requested = self.is_restored = self.caused_eviction = False

    def record_failure(self, why: str, error: BaseException | None, now: float) -> None:
        """Remember why a download or a load failed, and double the wait before the next attempt."""
        if why != self.error:
            trace = None if isinstance(error, BatchyardError) else error
            extra = logs.of_revision(self.revision.id)
            log.error("cannot load %s: %s", self.revision.model, why, exc_info=trace, extra=extra)
        metrics.of(self.revision.model).failed_loads.inc()
        self.error, self.load_requested, self.is_restored = why, False, False
        self.is_measured = False  # The growth that was measured may have been another model's.
        self.backoff = min(max(1, 2 * self.backoff), MAX_BACKOFF_SECONDS)
        self.retry_at = now + self.backoff * (EVICTION_BACKOFF_FACTOR if self.caused_eviction else 1)

    def record_removal(self) -> None:
        """Drop a waiting `/load`, and the back-off, so that a model that is created again starts afresh."""
        self.error, self.backoff, self.retry_at = None, 0, -math.inf
        self.caused_eviction = self.load_requested = self.is_restored = False

    def cold_copy(self, now: float) -> Self:
        """Return a copy of the history, to replace this entry when its load or its close is abandoned."""
        copy = dataclasses.replace(self, files=None, model=None, load_thread=None)
        copy.phase, copy.phase_since = CachePhase.COLD, now
        copy.is_stalled = copy.draining = copy.unload_requested = copy.is_restored = False
        return copy

    def close_model(self, supervise: Callable[[Revision, Callable[[], None]], None]) -> None:
        model, self.model = self.model, None
        try:
            if model:
                supervise(self.revision, model.close)
        except AUTHOR_ERRORS:
            log.exception("close() of %s raised", self.revision.model)

    def release_files(self) -> None:
        """Release the downloaded files and the imported code, so that the next load sees an author's fix."""
        files, self.files = self.files, None
        if files:
            files.release()

    def state(self, now: float) -> ModelState:
        if self.model and self.phase is CachePhase.LOADED:
            return replace(self.model.state(), loads=self.loads)
        if self.error:  # The error is reported during a retry too, so that a status does not flicker.
            return ModelState("failed", self.error, backing_off=now < self.retry_at, loads=self.loads)
        # A restored model may have long to wait for its turn, and no other replica should wait with it.
        is_cold = (
            not self.is_present if self.is_restored else self.phase in (CachePhase.COLD, CachePhase.CLOSING)
        )
        return ModelState("cold" if is_cold else "loading", loads=self.loads)
