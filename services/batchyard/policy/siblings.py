"""Decides which fine-tunes share a batch, and keeps them from hurting each other or other models.

*Siblings* are the revisions that share one base. Each has its own queues and its own fair share. But together
they can fill a device while each of them uses almost nothing, so other models judge them by their sum.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

from batchyard.messages import Queue
from batchyard.policy import scheduler
from batchyard.policy.scheduler import FairShareUsage, QueueCandidate

BUSY_SECONDS = 0.1
"""The recent usage above which a fine-tune counts as busy.

Below it, the difference between two siblings is only which of them happened to be called last.
"""

T = TypeVar("T")


class SiblingUsage:
    """Adds the usage of each base to that of each revision, and chooses by both.

    It follows the locking rules of the `FairShareUsage` that it is given.
    """

    def __init__(self, own: FairShareUsage, base_of: Callable[[str], str | None]) -> None:
        """`base_of` returns the id of the base that a revision shares, or None if it shares none."""
        self._own, self._base_of = own, base_of
        self._by_base = FairShareUsage()
        """The same usage, with all siblings under their base's id."""

    def base_queue(self, queue: Queue) -> Queue:
        """Return the name under which what a queue has in common with its siblings is remembered."""
        base = self._base_of(queue.revision)
        return Queue(queue.shm_domain, base, queue.kind) if base else queue

    def charge(self, queue: Queue, seconds: float, now: float) -> None:
        self._own.charge(queue, seconds, now)
        self._by_base.charge(self.base_queue(queue), seconds, now)

    def has_quiet_neighbour(self, queue: Queue, now: float, ignored: Container[str] = ()) -> bool:
        """Return whether another model is active and quiet beside this one, or beside it and its siblings."""
        if self._by_base.has_quiet_neighbour(shared := self.base_queue(queue), now, ignored):
            return True
        return (
            shared != queue
            and self._is_busy(queue, now)
            and self._own.has_quiet_neighbour(queue, now, ignored)
        )

    def is_quiet_beside(self, queue: Queue, busy: Queue, now: float) -> bool:
        shared, busy_shared = self.base_queue(queue), self.base_queue(busy)
        if shared.revision != busy_shared.revision:
            return self._by_base.is_quiet_beside(shared, busy_shared, now)
        return self._is_busy(busy, now) and self._own.is_quiet_beside(queue, busy, now)

    def choose(self, candidates: Sequence[QueueCandidate], now: float) -> QueueCandidate | None:
        """Return the candidate with the best score, unless it is a fine-tune that must give way.

        It gives way to a model that is quiet beside it and its siblings together, while they are busy. That
        holds even if it is overdue, since hundreds of queues that share a flood always are. None of them
        starves, because they stop being busy within seconds if they are not served.
        """
        best = scheduler.choose(candidates, now)
        if not best or not (base := self._base_of(best.head.queue.revision)):
            return best
        if self._by_base.recent_usage(self.base_queue(best.head.queue), now) <= BUSY_SECONDS:
            return best
        quiet = [
            each
            for each in candidates
            if self._base_of(each.head.queue.revision) != base
            and self.is_quiet_beside(each.head.queue, best.head.queue, now)
        ]
        return scheduler.choose(quiet, now) or best

    def companions(
        self, winner: QueueCandidate, candidates: Iterable[QueueCandidate], now: float
    ) -> list[QueueCandidate]:
        """Return the siblings' queues that may fill the winner's batch, the most deserving first.

        A busy sibling does not join a quiet one, which would then wait for a whole batch of the other's.
        """
        queue = winner.head.queue
        if queue.is_quarantine or not (base := self._base_of(queue.revision)):
            return []
        found = [
            each
            for each in candidates
            if each is not winner
            and (each.head.queue.kind, each.max_size) == (queue.kind, winner.max_size)
            and self._base_of(each.head.queue.revision) == base
            and not (each.used > BUSY_SECONDS and winner.used <= scheduler.QUIET_SHARE * each.used)
        ]
        return sorted(found, key=lambda each: scheduler.score(each, now), reverse=True)

    def keep_only(self, ids: Container[str]) -> None:
        """Forget the usage of every other revision and base."""
        self._own.keep_only(ids)
        self._by_base.keep_only(ids)

    def _is_busy(self, queue: Queue, now: float) -> bool:
        return self._own.recent_usage(queue, now) > BUSY_SECONDS


def take_turns(queues: Iterable[Sequence[T]]) -> list[T]:
    """Merge the entries of several queues: the first of each, then the second of each, and so on."""
    return [each for row in itertools.zip_longest(*queues) for each in row if each is not None]
