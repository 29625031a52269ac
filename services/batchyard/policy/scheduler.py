"""Which of the loaded models' queues is served next."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from batchyard.messages import Priority, Queue, QueueHead

OVERDUE_SECONDS = 2.0
"""A queue that has gone unserved this long goes before every one that has not."""
HEAD_START_SECONDS = 0.25
"""What any queue is credited with, and a full batch twice: the wait that filling a batch is worth."""
MEMORY_SECONDS = 1.0
"""How soon the time that a line has used is forgiven."""
TRIFLE_SECONDS = 0.02
"""Use that is too little to count."""
URGENT_SECONDS = 1.0
WEIGHTS: dict[int, float] = {Priority.HIGH: 4, Priority.NORMAL: 1, Priority.LOW: 0.25}

FairShareKey = tuple[str, str]
"""A revision and a kind: a model's texts, say. Its items may wait in more than one place."""


def fair_share_key(queue: Queue) -> FairShareKey:
    return queue.revision, queue.kind


@dataclass(frozen=True, eq=False)
class Candidate:
    head: QueueHead
    max_size: int
    max_wait: float
    unserved_since: float
    used: float
    """The seconds of work that its line has had lately."""


def choose(candidates: Sequence[Candidate], now: float) -> Candidate | None:
    """None when every batch is still waiting to fill."""
    return max(
        (each for each in candidates if due_at(each) <= now), key=lambda c: score(c, now), default=None
    )


def due_at(candidate: Candidate) -> float:
    """When a batch stops waiting to fill. It never spends more than half of an item's time on that."""
    waiting = candidate.head
    if (
        not candidate.max_wait
        or waiting.length >= candidate.max_size
        or waiting.front.priority == Priority.HIGH
    ):
        return -math.inf
    return min(waiting.since + candidate.max_wait, (waiting.since + waiting.deadline) / 2)


def score(candidate: Candidate, now: float) -> tuple[float, float]:
    """Waiting over recent use. So a quiet model goes before a flood, and two floods share the time.

    What is bounded is the time since a queue was served. A bound on the age of items would turn into first
    come, first served under overload, when all are old.
    """
    waiting, waited = candidate.head, max(now - candidate.unserved_since, 0)
    fullness = min(waiting.length / candidate.max_size, 1)
    weight = WEIGHTS[waiting.front.priority] * (4 if waiting.deadline - now < URGENT_SECONDS else 1)
    merit = weight * (waited + HEAD_START_SECONDS * (1 + fullness)) / (candidate.used + TRIFLE_SECONDS)
    return (waited if waited >= OVERDUE_SECONDS else 0), merit


class FairShareUsage:
    """What one process remembers of its turns."""

    def __init__(self) -> None:
        self._unserved_since: dict[Queue, float] = {}
        self._served_at: dict[Queue, float] = {}
        self._used: dict[FairShareKey, tuple[float, float]] = {}

    def observe(self, queues: Collection[QueueHead]) -> None:
        """Call with each snapshot. A queue's wait goes on, whichever item comes to its front."""
        before, served = self._unserved_since, self._served_at
        self._unserved_since = {
            each.queue: before.get(each.queue, max(each.since, served.get(each.queue, -math.inf)))
            for each in queues
        }
        self._served_at = {}

    def unserved_since(self, queue: Queue) -> float:
        return self._unserved_since[queue]

    def candidate(self, waiting: QueueHead, max_size: int, max_wait: float, now: float) -> Candidate:
        used = self._use(fair_share_key(waiting.queue), now)
        return Candidate(waiting, max_size, max_wait, self._unserved_since[waiting.queue], used)

    def step_candidate(self, claimed: QueueHead, since: float, now: float) -> Candidate:
        """The next step of a batch under way. Those of one line take turns, whatever their lengths."""
        used = self._use(fair_share_key(claimed.queue), now)
        return Candidate(replace(claimed, length=0, deadline=math.inf), 1, 0, since, used)

    def mark_served(self, queue: Queue, now: float) -> None:
        self._unserved_since.pop(queue, None)
        self._served_at[queue] = now

    def charge(self, queue: Queue, seconds: float, now: float) -> None:
        """Any thread may call this one."""
        self._used[fair_share_key(queue)] = self._use(fair_share_key(queue), now) + seconds, now

    def _use(self, line: FairShareKey, now: float) -> float:
        seconds, then = self._used.get(line, (0, now))
        return seconds * math.exp(min(then - now, 0) / MEMORY_SECONDS)
