"""Learns what a model's items and batches cost, so that no group or batch keeps other models waiting long."""

import threading
from collections.abc import Container, Sequence

from batchyard.messages import Queue
from batchyard.policy.batches import count_within
from batchyard.policy.scheduler import FairShareKey, fair_share_key

BATCH_SECONDS = 0.15
"""The time that a batch may take on top of the model's fixed cost."""
RELEARN_AFTER = 32
"""After this many trimmed batches, the costs are measured again."""


class MovingAverages:
    """Moving averages of a cost for each item, such as seconds or bytes, kept for each fair-share key."""

    def __init__(self) -> None:
        self._averages: dict[FairShareKey, float] = {}

    def get(self, queue: Queue) -> float | None:
        return self._averages.get(fair_share_key(queue))

    def record(self, queue: Queue, amount: float, units: int) -> None:
        latest, before = amount / max(units, 1), self.get(queue)
        self._averages[fair_share_key(queue)] = latest if before is None else 0.7 * before + 0.3 * latest

    def keep_only(self, revisions: Container[str]) -> None:
        self._averages = {key: average for key, average in self._averages.items() if key[0] in revisions}


class CostModel:
    """Learns what a model's batches cost, as a fixed time plus a marginal time for each unit of size.

    A batch may spend `BATCH_SECONDS` on top of the fixed time. A GPU's time is mostly fixed, and a shorter
    batch there would lower the rate without sparing anyone a wait. The marginal time is the slope from the
    baseline, which is the smallest batch seen, to recent larger batches. The baseline is measured again after
    `RELEARN_AFTER` trimmed batches, so that no wrong estimate lasts.

    The execution slots call `record`, and the infer loop calls the other methods.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest = 1, 0.0
        """The size and the seconds of the latest batch."""
        self._forget()

    def _forget(self) -> None:
        self._baseline: tuple[int, float] | None = None
        self._extra_size = self._extra_seconds = 0.0
        """Decaying sums of how far batches exceeded the baseline. Their ratio is the marginal time."""
        self._reach = 0.0
        """The largest size to try, which keeps a batch close to what has been measured."""
        self._trimmed = 0

    def fitting(self, sizes: Sequence[int]) -> int:
        """Return how many of the entries with these sizes make the next batch, which is at least one."""
        with self._lock:
            if self._trimmed >= RELEARN_AFTER:
                self._forget()
            count = count_within(sizes, self._limit())
            self._trimmed += count < len(sizes)
            return count

    def refuses_block(self, size: int) -> bool:
        """Return whether a block would take over twice a batch's time, so that its items must run singly.

        Blocks of one size show no marginal time, so the latest batch is evidence too. In that case the costs
        are then measured afresh, starting from one item.
        """
        with self._lock:
            latest_size, latest_seconds = self._latest
            seconds = latest_seconds * min(size / latest_size, 1)
            if self._extra_size:
                return max(seconds, size * self._extra_seconds / self._extra_size) > 2 * BATCH_SECONDS
            if seconds > 2 * BATCH_SECONDS:
                self._forget()
            return seconds > 2 * BATCH_SECONDS

    def _limit(self) -> float:
        if self._extra_seconds > 0:
            return min(self._reach, BATCH_SECONDS * self._extra_size / self._extra_seconds)
        return self._reach

    def record(self, size: int, seconds: float) -> None:
        size, seconds = max(size, 1), max(seconds, 1e-6)
        with self._lock:
            self._latest = size, seconds
            self._reach = max(self._reach, 2 * size, size * BATCH_SECONDS / seconds)
            (small, quick), (large, slow) = sorted([self._baseline or (size, seconds), (size, seconds)])
            if large >= 1.5 * small:  # Between closer sizes, the slope would be mostly noise.
                self._extra_size = self._extra_size / 2 + large - small
                self._extra_seconds = self._extra_seconds / 2 + max(slow - quick, 0)
            # A smaller batch is never really slower, so a slow first call leaves no trace.
            self._baseline = small, min(quick, slow)
