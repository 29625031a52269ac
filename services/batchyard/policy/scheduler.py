"""Chooses the queue that a process serves next, by fair share.

A queue's score is its waiting time divided by the recent usage of its revision and kind. So a quiet model
goes before a flood, and two floods share the time equally.
"""

import itertools
import math
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from batchyard.messages import Priority, Queue, QueueHead

OVERDUE_SECONDS = 2.0
"""A queue that has waited this long is overdue. Overdue queues go first, so that none starves."""
BASE_WAIT_SECONDS = 0.25
"""The waiting time that every queue is credited with. A queue with a full batch gets twice as much."""
USAGE_DECAY_SECONDS = 1.0
"""The time constant with which past usage is forgotten."""
MIN_USAGE_SECONDS = 0.02
"""This is added to every queue's usage, so that tiny amounts of usage make no difference."""
URGENT_SECONDS = 1.0
"""A queue whose front item is this close to its deadline has four times its usual weight."""
QUIET_SHARE = 1 / 3
"""A model is quiet beside another if its usage is at most this share of the other's."""
QUIET_ACTIVE_SECONDS = 10.0
"""A quiet model counts as active for this long after its last turn."""
MAX_NEIGHBOURS = 16
"""A quiet model is looked for among this many keys, which were served last."""
WEIGHTS: dict[int, float] = {Priority.HIGH: 4, Priority.NORMAL: 1, Priority.LOW: 0.25}

FairShareKey = tuple[str, str]
"""A revision and a kind of queue, such as one model's texts. Usage is shared across shm domains."""


def fair_share_key(queue: Queue) -> FairShareKey:
    return queue.revision, queue.kind


@dataclass(frozen=True, eq=False)
class QueueCandidate:
    """A queue that could be served now, with everything that its score depends on."""

    head: QueueHead
    max_size: int
    max_wait: float
    unserved_since: float
    used: float
    """The seconds of work that the queue's fair-share key has had recently."""


def choose(candidates: Sequence[QueueCandidate], now: float) -> QueueCandidate | None:
    """Return the due candidate with the best score, or None if every batch is still waiting to fill."""
    return max(
        (each for each in candidates if fill_deadline(each) <= now), key=lambda c: score(c, now), default=None
    )


def fill_deadline(candidate: QueueCandidate) -> float:
    """Return when a batch stops waiting to fill. It never waits for more than half of an item's time."""
    head = candidate.head
    if not candidate.max_wait or head.length >= candidate.max_size or head.front.priority == Priority.HIGH:
        return -math.inf
    return min(head.since + candidate.max_wait, (head.since + head.deadline) / 2)


def score(candidate: QueueCandidate, now: float) -> tuple[float, float]:
    """Return a sort key by which the greatest candidate is served first.

    Being overdue depends on how long the queue has had items without service, and not on their age. Under
    overload all items are old, so a bound on their age would turn into first come, first served.
    """
    head, waited = candidate.head, max(now - candidate.unserved_since, 0)
    fullness = min(head.length / candidate.max_size, 1)
    weight = WEIGHTS[head.front.priority] * (4 if head.deadline - now < URGENT_SECONDS else 1)
    merit = weight * (waited + BASE_WAIT_SECONDS * (1 + fullness)) / (candidate.used + MIN_USAGE_SECONDS)
    return (waited if waited >= OVERDUE_SECONDS else 0), merit


class FairShareUsage:
    """Remembers when one process last served each queue, and the recent usage of each revision and kind.

    It turns queues into `QueueCandidate`s for `choose`. Only the scheduling thread may call it, except for
    `charge`, which the threads that run batches call. It has no lock, so the caller must keep each `charge`
    apart from the other calls that read usage.
    """

    def __init__(self) -> None:
        self._unserved_since: dict[Queue, float] = {}
        self._served_at: dict[Queue, float] = {}
        self._usage: dict[FairShareKey, tuple[float, float]] = {}
        """Each key's usage in seconds, and the time at which that was correct. The latest is last."""

    def observe(self, queues: Collection[QueueHead]) -> None:
        """Take note of a new snapshot. A queue's wait continues, whichever item comes to its front."""
        before, served = self._unserved_since, self._served_at
        self._unserved_since = {
            each.queue: before.get(each.queue, max(each.since, served.get(each.queue, -math.inf)))
            for each in queues
        }
        self._served_at = {}

    def unserved_since(self, queue: Queue) -> float:
        return self._unserved_since[queue]

    def candidate(self, head: QueueHead, max_size: int, max_wait: float, now: float) -> QueueCandidate:
        used = self.recent_usage(head.queue, now)
        return QueueCandidate(head, max_size, max_wait, self._unserved_since[head.queue], used)

    def step_candidate(self, claimed: QueueHead, since: float, now: float) -> QueueCandidate:
        """Return the candidate for the next step of a streaming batch, whose last step ended at `since`.

        The batch's length and deadline are ignored, so that the streaming batches of one model take turns.
        """
        used = self.recent_usage(claimed.queue, now)
        return QueueCandidate(replace(claimed, length=0, deadline=math.inf), 1, 0, since, used)

    def mark_served(self, queue: Queue, now: float) -> None:
        """Restart a queue's waiting time."""
        self._unserved_since.pop(queue, None)
        self._served_at[queue] = now

    def charge(self, queue: Queue, seconds: float, now: float) -> None:
        """Add `seconds` of work to the usage of a queue's key. Any thread may call this method."""
        key = fair_share_key(queue)
        used = self.recent_usage(queue, now) + seconds
        self._usage.pop(key, None)
        self._usage[key] = used, now

    def has_quiet_neighbour(self, queue: Queue, now: float, ignored: Container[str] = ()) -> bool:
        """Return whether another revision has been served lately, and is quiet beside this queue.

        The neighbour is judged by its usage at its last turn, so a flood does not become quiet by ending.
        The `ignored` revisions are no neighbours.
        """
        limit = QUIET_SHARE * self.recent_usage(queue, now)
        return any(
            revision != queue.revision
            and revision not in ignored
            and used <= limit
            and now - then < QUIET_ACTIVE_SECONDS
            for (revision, _), (used, then) in itertools.islice(reversed(self._usage.items()), MAX_NEIGHBOURS)
        )

    def is_quiet_beside(self, queue: Queue, busy: Queue, now: float) -> bool:
        used, busy_used = (self.recent_usage(each, now) for each in (queue, busy))
        return queue.revision != busy.revision and used <= QUIET_SHARE * busy_used

    def keep_only(self, revisions: Container[str]) -> None:
        """Forget the usage of every other revision."""
        self._usage = {key: usage for key, usage in self._usage.items() if key[0] in revisions}

    def recent_usage(self, queue: Queue, now: float) -> float:
        seconds, then = self._usage.get(fair_share_key(queue), (0, now))
        return seconds * math.exp(min(then - now, 0) / USAGE_DECAY_SECONDS)
