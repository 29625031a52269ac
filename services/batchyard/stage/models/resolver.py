"""Resolves the sources of a pool's draft revisions in the background."""

import heapq
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from batchyard.errors import BrokerUnavailable, describe
from batchyard.messages import Revision, SourceResolution
from batchyard.stage.models.cache import in_background

MAX_THREADS_PER_SCHEME = 4
"""Each scheme, such as `hf` or `s3`, has its own threads, so that a slow hub delays no other source."""
SLOW_SECONDS = 2
"""A check that has run for this long no longer counts against those threads, so the rest go past it."""
MAX_SLOW_CHECKS = 60
"""How many slow checks of one scheme may be passed. This bounds the threads that a silent server costs."""
HOLD_SECONDS_PER_DRAFT = 0.0005
"""How long results gather while more checks are due, for each draft of the backlog.

Every new report has the whole registry published and read again. Holding results for a time that grows with
the registry keeps the number of publications constant, and so the total work linear.
"""
MAX_BACKOFF_SECONDS = 60.0


@dataclass(eq=False)
class _Check:
    """One source to resolve, and the ids of the drafts that wait for its result."""

    draft: Revision
    ids: set[str] = field(default_factory=set)
    started_at: float | None = None
    backoff: float = 1
    result: SourceResolution | None = None


@dataclass
class _SchemeChecks:
    waiting: list[tuple[float, int, _Check]] = field(default_factory=list)
    """A heap of the checks, by when they are due and then by arrival."""
    running: set[_Check] = field(default_factory=set)

    def has_due(self, now: float) -> bool:
        while self.waiting and not self.waiting[0][2].ids:  # Its drafts have left the registry.
            heapq.heappop(self.waiting)
        return bool(self.waiting) and self.waiting[0][0] <= now

    def take(self, now: float) -> _Check | None:
        """Mark the most overdue check as running and return it, if one is due and a thread may run it."""
        ages = [now - (each.started_at or 0) for each in self.running if each.ids]
        slow = sum(age >= SLOW_SECONDS for age in ages)
        if len(ages) - min(slow, MAX_SLOW_CHECKS) >= MAX_THREADS_PER_SCHEME or not self.has_due(now):
            return None
        _, _, check = heapq.heappop(self.waiting)
        check.started_at = now
        self.running.add(check)
        return check


class SourceResolver:
    """Fixes each draft's source to one version, and detects its task.

    Preprocess workers do this for the operator, because only a pool has the credentials and the volumes.
    The results travel in the heartbeat. A failure is retried with exponential backoff, and is reported until
    a retry succeeds. Drafts with the same source and settings share one check, but never one that began
    before they arrived, because the source may have changed since.

    The heartbeat thread calls the public methods, and background threads do the resolving. One lock guards
    all of the state.
    """

    def __init__(
        self,
        resolve: Callable[[Revision], SourceResolution],
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        start: Callable[[Callable[[], None]], None] = in_background,
    ) -> None:
        self._resolve, self._on_change, self._clock, self._start = resolve, on_change, clock, start
        self._drafts: Collection[Revision] = ()
        self._checks: dict[str, _Check] = {}
        """The check of each draft, by the draft's id."""
        self._unstarted: dict[bytes, _Check] = {}
        """The checks that a new draft may join, by their `_check_key`."""
        self._schemes = defaultdict[str, _SchemeChecks](_SchemeChecks)
        self._arrivals = itertools.count()
        self._results: dict[str, SourceResolution] = {}
        self._held: set[_Check] = set()
        """The checks whose latest result is not in `_results` yet."""
        self._backlog, self._release_at = 0, math.inf
        self._lock = threading.RLock()

    def set_drafts(self, drafts: Collection[Revision]) -> None:
        """Start to resolve those of `drafts` that are due, and forget every draft that is not among them.

        Call this regularly, since some rules depend only on the time. It is cheap for the same collection.
        """
        with self._lock:
            if drafts is not self._drafts:
                self._follow(drafts)
            for scheme in list(self._schemes.values()):
                while check := scheme.take(self._clock()):
                    self._start(partial(self._resolve_while_due, scheme, check))
            self._release_if_due()

    def results(self) -> dict[str, SourceResolution]:
        """Return the latest result of each draft that has one, by the draft's id."""
        with self._lock:
            return dict(self._results)

    def _follow(self, drafts: Collection[Revision]) -> None:
        self._drafts = drafts
        for id in self._checks.keys() - {draft.id for draft in drafts}:
            self._checks.pop(id).ids.remove(id)
            self._results.pop(id, None)
        self._unstarted = {
            key: check for key, check in self._unstarted.items() if check.ids and check.started_at is None
        }
        for draft in drafts:
            if draft.id not in self._checks:
                if (key := _check_key(draft)) not in self._unstarted:
                    self._unstarted[key] = _Check(draft)
                    self._schedule(self._unstarted[key], -math.inf)
                check = self._checks[draft.id] = self._unstarted[key]
                check.ids.add(draft.id)
        # The registry stays as large while the checks dwindle, so the backlog is their peak.
        self._backlog = max(self._backlog, len(self._unstarted)) if self._unstarted else 0

    def _schedule(self, check: _Check, due_at: float) -> None:
        scheme = "+".join(source.partition(":")[0] for source in check.draft.sources)
        heapq.heappush(self._schemes[scheme].waiting, (due_at, next(self._arrivals), check))

    def _resolve_while_due(self, scheme: _SchemeChecks, check: _Check | None) -> None:
        """Run one check, and then others of the same scheme until none is due."""
        while check:
            result, delay = self._run(check)
            with self._lock:
                now = self._clock()
                scheme.running.remove(check)
                if delay < math.inf:
                    self._schedule(check, now + delay)
                if result != check.result:
                    check.result = result
                    self._held.add(check)
                    self._release_at = min(self._release_at, now + self._backlog * HOLD_SECONDS_PER_DRAFT)
                if self._held and not scheme.has_due(now):  # No further result is about to join these.
                    self._release_at = now
                self._release_if_due()
                check = scheme.take(now)

    def _run(self, check: _Check) -> tuple[SourceResolution | None, float]:
        """Resolve a source. Return the result, and how long to wait before the next attempt."""
        try:
            result = self._resolve(check.draft)
        except BrokerUnavailable:  # This says nothing about the source.
            return check.result, 1
        except Exception as error:
            result = SourceResolution(error=describe(error))
        if not result.error:
            return result, math.inf
        delay, check.backoff = check.backoff, min(2 * check.backoff, MAX_BACKOFF_SECONDS)
        return result, delay

    def _release_if_due(self) -> None:
        if self._clock() >= self._release_at:
            self._results |= {id: each.result for each in self._held if each.result for id in each.ids}
            self._held, self._release_at = set(), math.inf
            self._on_change()


def _check_key(draft: Revision) -> bytes:
    """Return the draft without the fields that its check does not read."""
    code = draft.custom and replace(draft.custom, options={})
    bare = replace(draft, id="", model="", max_batch=0, max_wait=0, fixed_size=False, custom=code)
    return msgspec.json.encode(bare, order="sorted")
