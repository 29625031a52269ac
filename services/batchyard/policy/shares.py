"""How much of the room between two stages one model may fill with tensors."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.messages import Queue


class Room(NamedTuple):
    nbytes: float
    items: int


class Shares:
    """Each model with tensors waiting gets an equal share, and one more is kept for the next to come.

    Those that came earlier may hold more than that, so it is never over half of what the others leave.
    Tensors that go through Redis count too, since it has no more room for a flood.
    """

    def __init__(self, ahead: Mapping[Queue, int], budget: int) -> None:
        self._ahead, self._budget = ahead, budget
        self._taken = Counter[str]()
        for queue, nbytes in ahead.items():
            self._taken[queue.revision] += nbytes

    def room(self, revision: str, item_bytes: float | None) -> Room:
        """How much more it may send. One that has none waiting may always send one."""
        taken = self._taken[revision]
        equal = self._budget / (len(self._taken.keys() | {revision}) + 1)
        free = min(equal, (self._budget - self._taken.total() + taken) / 2) - taken
        items = int(free / item_bytes) if item_bytes else sys.maxsize * (free > 0)
        return Room(free, max(items, 0 if taken else 1))

    def unspent(self, place: str) -> int:
        """What is left of the budget in one shared-memory folder."""
        return self._budget - sum(nbytes for queue, nbytes in self._ahead.items() if queue.place == place)
