"""What the infer process has learnt about the time and the memory that a model's batches need."""

import math
import threading
import time
from collections import defaultdict
from weakref import WeakValueDictionary

from batchyard.messages import SharedBase
from batchyard.policy.costs import CostModel

REDUCED_BATCH_SECONDS = 60
"""How long batches stay smaller after one has run out of memory."""


class BatchCosts:
    """The cost models and the largest safe batch of one model, or of all fine-tunes of one base.

    Any thread may call it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_kind = defaultdict[str, CostModel](CostModel)
        self._reduced_size, self._reduced_until = 0, -math.inf

    def of_kind(self, kind: str) -> CostModel:
        with self._lock:
            return self._by_kind[kind]

    def safe_size(self, max_size: int) -> int:
        """Return the largest batch to try, which is below `max_size` for a while after `reduce_to`."""
        with self._lock:
            return min(self._reduced_size, max_size) if time.monotonic() < self._reduced_until else max_size

    def reduce_to(self, size: int) -> None:
        with self._lock:
            self._reduced_size, self._reduced_until = size, time.monotonic() + REDUCED_BATCH_SECONDS


_by_base = WeakValueDictionary[str, BatchCosts]()


def costs_for(base: SharedBase | None) -> BatchCosts:
    """Return the costs that the fine-tunes of a base have in common, or new ones if there is no base."""
    return _by_base.setdefault(base.id, BatchCosts()) if base else BatchCosts()
