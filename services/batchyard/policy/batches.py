"""Which of a queue's items go together. No turn may take longer than a quiet model can afford to wait."""

import itertools
import math
import threading
from collections.abc import Sequence

from batchyard.messages import Queue, QueueEntry
from batchyard.policy.scheduler import FairShareKey, fair_share_key

GROUP_SECONDS = 0.05
GROUP_ITEMS = 256
GROUP_SIZE = 16 * 2**20
BATCH_SECONDS = 0.15
RELEARN_AFTER = 32
"""How many batches may be trimmed on the strength of one baseline."""


def group_length(item_seconds: float | None) -> int:
    """A worker's share: many cheap items in one go, but few costly ones, so that they spread over workers."""
    if item_seconds is None:
        return 1
    return max(1, round(GROUP_SECONDS / max(item_seconds, GROUP_SECONDS / GROUP_ITEMS)))


def select_group(tickets: Sequence[QueueEntry]) -> list[QueueEntry]:
    return list(tickets[: _count_within([ticket.size for ticket in tickets], GROUP_SIZE)])


def is_group_exhausted(seconds: float, sent: Sequence[int], room_bytes: float) -> bool:
    """Whether to hand back the rest of a group, whose length was a guess from earlier items."""
    return seconds > 2 * GROUP_SECONDS or (any(sent) and sum(sent) + sent[-1] > room_bytes)


def select_batch(tickets: Sequence[QueueEntry], max_size: int) -> list[QueueEntry]:
    """The front item, so that none starves, and then by priority those most like it in size."""
    front = max(tickets[0].size, 1)
    return sorted(tickets, key=lambda t: (t.priority, abs(math.log(max(t.size, 1) / front))))[:max_size]


def _count_within(sizes: Sequence[int], most: float) -> int:
    return max(1, sum(total <= most for total in itertools.accumulate(sizes)))


class MovingAverages:
    """So much for each unit of a line's work, as a moving average."""

    def __init__(self) -> None:
        self._by_line: dict[FairShareKey, float] = {}

    def get(self, queue: Queue) -> float | None:
        return self._by_line.get(fair_share_key(queue))

    def record(self, queue: Queue, amount: float, units: int) -> None:
        now, before = amount / max(units, 1), self.get(queue)
        self._by_line[fair_share_key(queue)] = now if before is None else 0.7 * before + 0.3 * now


class CostModel:
    """Learns what a model's batches cost, as a fixed time plus a marginal time for each unit of size.

    A batch may spend `BATCH_SECONDS` on top of the fixed time. A GPU's time is mostly fixed, and a shorter
    batch there would lower the rate without sparing anyone a wait. The marginal time is the slope from the
    baseline, which is the smallest batch seen, to recent larger batches. The baseline is measured again after
    `RELEARN_AFTER` trimmed batches, so that no wrong estimate lasts.

    The infer loop calls `fitting`, and the execution slots call `record`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self._baseline: tuple[int, float] | None = None
        self._extra_size = self._extra_seconds = 0.0
        """Decaying sums of how far batches exceeded the baseline. Their ratio is the marginal time."""
        self._reach = 0.0
        """The largest size to try, which keeps a batch close to what has been measured."""
        self._trimmed = 0

    def fitting(self, sizes: Sequence[int]) -> int:
        """Return how many of the items with these sizes make the next batch, which is at least one."""
        with self._lock:
            if self._trimmed >= RELEARN_AFTER:
                self._forget()
            most = self._reach
            if self._extra_seconds > 0:
                most = min(most, BATCH_SECONDS * self._extra_size / self._extra_seconds)
            count = _count_within(sizes, most)
            self._trimmed += count < len(sizes)
            return count

    def record(self, size: int, seconds: float) -> None:
        size, seconds = max(size, 1), max(seconds, 1e-6)
        with self._lock:
            self._reach = max(self._reach, 2 * size, size * BATCH_SECONDS / seconds)
            (small, quick), (large, slow) = sorted([self._baseline or (size, seconds), (size, seconds)])
            if large >= 1.5 * small:  # between closer sizes, the slope would be mostly noise
                self._extra_size = self._extra_size / 2 + large - small
                self._extra_seconds = self._extra_seconds / 2 + max(slow - quick, 0)
            # A smaller batch is never really slower, so a slow first call leaves no trace.
            self._baseline = small, min(quick, slow)
