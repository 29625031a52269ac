"""How much of the room between two stages one model may fill with tensors."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.messages import ANY_DOMAIN, OtherDomains, Queue


class Capacity(NamedTuple):
    nbytes: float
    items: int


class TensorQuota:
    """Each model with tensors waiting gets an equal share, and one more is kept for the next to come.

    Those that came earlier may hold more than that, so it is never over half of what the others leave.
    Tensors that go through Redis count too, since it has no more room for a flood.
    """

    def __init__(self, ahead: Mapping[Queue, int], budget: int) -> None:
        self._ahead, self._budget = ahead, budget
        self._taken = Counter[str]()
        for queue, nbytes in ahead.items():
            self._taken[queue.revision] += nbytes

    def capacity(self, revision: str, item_bytes: float | None) -> Capacity:
        """How much more it may send. One that has none waiting may always send one."""
        taken = self._taken[revision]
        equal = self._budget / (len(self._taken.keys() | {revision}) + 1)
        free = min(equal, (self._budget - self._taken.total() + taken) / 2) - taken
        items = int(free / item_bytes) if item_bytes else sys.maxsize * (free > 0)
        return Capacity(free, max(items, 0 if taken else 1))

    def remaining_shm(self, place: str) -> int:
        """What is left of the budget in one shared-memory folder."""
        return self._budget - sum(
            nbytes for queue, nbytes in self._ahead.items() if queue.shm_domain == place
        )


SHALLOWEST = 4


class TensorRoute(NamedTuple):
    items: int
    """How many it may send."""
    is_local: bool
    """If not, they go through Redis."""


def choose_route(
    revision: str, batch: int, lengths: Mapping[Queue, int], neighbours: int, elsewhere: OtherDomains
) -> TensorRoute:
    """`lengths` are of the queues ahead: those of our place, and those that any replica reads."""
    if not neighbours or not elsewhere.total:
        return TensorRoute(sys.maxsize, bool(neighbours))
    ours = [(queue.shm_domain, length) for queue, length in lengths.items() if queue.revision == revision]
    in_redis = sum(length for place, length in ours if place == ANY_DOMAIN)
    here = sum(length for _, length in ours) - in_redis
    depth = max(2 * batch, SHALLOWEST)
    # A replica with no producer beside it gets whatever would not fit in our neighbours' next batches.
    room_here = neighbours * (batch if elsewhere.without_producer else depth) - here
    if room_here > 0:
        return TensorRoute(max(room_here, batch), True)
    room_in_redis = elsewhere.without_producer * depth - in_redis
    return TensorRoute(max(room_in_redis, batch) if room_in_redis > 0 else 0, False)
