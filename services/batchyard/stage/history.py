"""What a stage process has learnt from the batches that it has run."""

import threading
import time
from collections.abc import Callable, Container, Sequence

from batchyard.messages import Queue, QueueEntry
from batchyard.policy.batches import OvertakeDetector
from batchyard.policy.costs import MovingAverages
from batchyard.policy.scheduler import FairShareKey, FairShareUsage, fair_share_key
from batchyard.policy.siblings import SiblingUsage
from batchyard.policy.turns import TurnHistory


class ServiceHistory:
    """Holds all that the scheduler remembers about each revision, so that `keep_only` can forget it together.

    The fine-tunes of one base have the same costs, so those are remembered under the base's id.

    Any thread may call it, and one lock guards every change. The main thread reads the usage and the averages
    without the lock, because a value that is a moment old affects only one choice.
    """

    def __init__(self, base_of: Callable[[str], str | None]) -> None:
        self._lock = threading.Lock()
        self.usage = FairShareUsage()
        self.siblings = SiblingUsage(self.usage, base_of)
        self._item_seconds, self._item_bytes = MovingAverages(), MovingAverages()
        self._turns: dict[FairShareKey, TurnHistory] = {}
        self._overtaking = OvertakeDetector()
        self.successors: Container[str] = ()
        """The ids of the updates under test. No model's turns are shortened for them, which costs it rate."""

    def charge(self, queue: Queue, seconds: float) -> None:
        with self._lock:
            self.siblings.charge(queue, seconds, time.monotonic())

    def record_items(self, queue: Queue, items: int, seconds: float, nbytes: int) -> None:
        shared = self.siblings.base_queue(queue)
        with self._lock:
            self._item_seconds.record(shared, seconds, items)
            self._item_bytes.record(shared, nbytes, items)

    def item_seconds(self, queue: Queue) -> float | None:
        return self._item_seconds.get(self.siblings.base_queue(queue))

    def item_bytes(self, queue: Queue) -> float | None:
        """Return the bytes of tensors that an item sends to the next stage, if that is known."""
        return self._item_bytes.get(self.siblings.base_queue(queue))

    def has_quiet_neighbour(self, queue: Queue) -> bool:
        with self._lock:
            return self.siblings.has_quiet_neighbour(queue, time.monotonic(), self.successors)

    def is_quiet_beside(self, queue: Queue, busy: Queue) -> bool:
        with self._lock:
            return self.siblings.is_quiet_beside(queue, busy, time.monotonic())

    def turns(self, queue: Queue) -> TurnHistory:
        with self._lock:
            if (key := fair_share_key(self.siblings.base_queue(queue))) not in self._turns:
                self._turns[key] = TurnHistory()
            return self._turns[key]

    def overtakers(self, queue: Queue, entries: Sequence[QueueEntry]) -> set[str]:
        with self._lock:
            return self._overtaking.overtakers(queue, entries)

    def keep_only(self, revisions: Container[str]) -> None:
        """Forget every other revision and base."""
        with self._lock:
            for each in (self.siblings, self._item_seconds, self._item_bytes, self._overtaking):
                each.keep_only(revisions)
            self._turns = {key: turns for key, turns in self._turns.items() if key[0] in revisions}
