"""Checks and pins the sources of a pool's drafts in the background, where a slow hub holds up nothing."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from batchyard.errors import BrokerUnavailable, describe
from batchyard.messages import Revision, SourceResolution
from batchyard.stage.models.cache import in_background

MAX_CONCURRENT_CHECKS = 4
"""For each kind of source."""
LONGEST_DELAY = 60.0


@dataclass
class _Check:
    draft: Revision
    due: float = 0
    delay: float = 1
    running: bool = False
    result: SourceResolution | None = None

    @property
    def scheme(self) -> str:
        return self.draft.source.partition(":")[0]


class SourceResolver:
    def __init__(
        self,
        check: Callable[[Revision], SourceResolution],
        on_change: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        start: Callable[[Callable[[], None]], None] = in_background,
    ) -> None:
        self._check, self._on_change, self._clock, self._start = check, on_change, clock, start
        self._checks: dict[str, _Check] = {}
        self._lock = threading.RLock()

    def follow(self, drafts: Collection[Revision]) -> None:
        """Starts what is due, and forgets every other draft. A failure stands until a later try succeeds."""
        with self._lock:
            self._checks = {draft.id: self._checks.get(draft.id) or _Check(draft) for draft in drafts}
            running = Counter(each.scheme for each in self._checks.values() if each.running)
            for scheme in {each.scheme for each in self._checks.values()}:
                for _ in range(MAX_CONCURRENT_CHECKS - running[scheme]):
                    if first := self._take(scheme):
                        self._start(partial(self._work_through, first))

    def results(self) -> dict[str, SourceResolution]:
        return {id: each.result for id, each in self._checks.items() if each.result}

    def _take(self, scheme: str) -> _Check | None:
        with self._lock:
            now = self._clock()
            due = (c for c in self._checks.values() if not c.running and c.due <= now and c.scheme == scheme)
            if check := min(due, key=lambda each: each.due, default=None):
                check.running = True
            return check

    def _work_through(self, check: _Check | None) -> None:
        while check:
            before = check.result
            try:
                check.result, check.due = self._check(check.draft), float("inf")
            except BrokerUnavailable:  # that says nothing of the source
                check.due = self._clock() + 1
            except Exception as error:
                check.result = SourceResolution(error=describe(error))
                check.due, check.delay = self._clock() + check.delay, min(2 * check.delay, LONGEST_DELAY)
            check.running = False
            if check.result != before:
                self._on_change()
            check = self._take(check.scheme)
