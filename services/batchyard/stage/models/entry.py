"""One revision in a process's cache: what it holds, and what it remembers of its loads."""

import logging
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from batchyard.errors import AUTHOR_ERRORS, BatchyardError
from batchyard.messages import ModelState
from batchyard.policy import cache_policy
from batchyard.policy.cache_policy import CachePhase, CacheSlot
from batchyard.stage import metrics
from batchyard.tasks.loading import FetchedRevision

log = logging.getLogger(__name__)

LONGEST_BACKOFF_SECONDS = 30
DISPLACING_BACKOFF = 10
"""A load that put out another model and then failed waits this many times as long."""


class Resident(Protocol):
    @property
    def memory_bytes(self) -> int: ...
    def state(self) -> ModelState: ...
    def close(self) -> None: ...


R = TypeVar("R", bound=Resident)


@dataclass(eq=False)
class Entry(CacheSlot, Generic[R]):
    files: FetchedRevision | None = None
    resident: R | None = None
    measured: bool = False
    loads: int = 0
    asked: bool = False
    """By `/load`."""
    successor: bool = False
    displaced: bool = False
    """Some model has been put out for it since it last loaded."""
    error: str | None = None
    backoff: float = 0
    sheds_from: float = 0
    short_since: float | None = None
    """Of room on the disk."""

    @property
    def is_present(self) -> bool:
        return self.phase in (CachePhase.LOADING, CachePhase.LOADED)

    @property
    def is_errand(self) -> bool:
        """It should be loaded though no item waits for it."""
        return not self.is_present and (self.pinned or self.asked or (self.successor and not self.loads))

    def take_files(self, files: FetchedRevision, room: float) -> None:
        self.files, self.short_since = files, None
        if not self.revision.custom:
            self.nbytes = max(self.nbytes, files.memory_bytes)
        elif not self.measured:  # a guess, so it must not be what the model is refused for
            self.nbytes = int(max(min(files.memory_bytes, room), 0))

    def succeed(self, now: float) -> None:
        self.loads += 1
        self.load_seconds, self.used_at = now - self.phase_since, now
        metrics.of(self.revision.model).loaded(self.load_seconds)
        stay = cache_policy.FIRST_USE_SECONDS if self.asked else cache_policy.min_residency(self.load_seconds)
        self.error, self.backoff, self.kept_until = None, 0, now + stay
        self.served = self.asked = self.displaced = False

    def fail(self, why: str, error: BaseException | None, now: float) -> None:
        if why != self.error:
            trace = None if isinstance(error, BatchyardError) else error
            log.error("cannot load %s: %s", self.revision.model, why, exc_info=trace)
        metrics.of(self.revision.model).failed_loads.inc()
        self.error, self.asked = why, False
        self.measured = False  # a custom model's growth may have been another's
        self.backoff = min(max(1, 2 * self.backoff), LONGEST_BACKOFF_SECONDS)
        self.retry_at = now + self.backoff * (DISPLACING_BACKOFF if self.displaced else 1)

    def close_resident(self) -> None:
        resident, self.resident = self.resident, None
        try:
            if resident:
                resident.close()
        except AUTHOR_ERRORS:
            log.exception("close() of %s raised", self.revision.model)

    def release_files(self) -> None:
        """Its code goes too, so that the next load reads what its author has mended."""
        files, self.files = self.files, None
        if files:
            files.release()

    def state(self, now: float) -> ModelState:
        if self.resident and self.phase is CachePhase.LOADED:
            return replace(self.resident.state(), loads=self.loads)
        if self.error:  # it stands while the load is tried again, so that a status does not flicker
            return ModelState("failed", self.error, backing_off=now < self.retry_at, loads=self.loads)
        return ModelState(
            "cold" if self.phase in (CachePhase.COLD, CachePhase.CLOSING) else "loading", loads=self.loads
        )
