"""Backpressure between stages: how many tensors a process may send to the next stage, and by which route.

Two limits apply. `TensorQuota` gives each model a fair share of the memory between the stages. `choose_route`
keeps each node's queue short when the next stage runs on several nodes. A queue for which either allows
nothing is not served until the next stage has caught up.
"""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.messages import ANY_DOMAIN, OtherDomains, Queue

MIN_QUEUE_DEPTH = 4


class Capacity(NamedTuple):
    """How much more a model may send to the next stage."""

    nbytes: float
    items: int


class TensorQuota:
    """Divides the memory between two stages fairly among the models, as of one snapshot.

    Each model with queued tensors gets an equal share, and one more share is kept for a newcomer. Models that
    came earlier may hold more than their share, so a model also gets at most half of what the others leave
    free. Tensors that go through Redis count too, because Redis has no more room for a flood than shared
    memory has.
    """

    def __init__(self, downstream_bytes: Mapping[Queue, int], budget: int) -> None:
        self._budget, self._total = budget, sum(downstream_bytes.values())
        self._queued_bytes, self._domain_bytes = Counter[str](), Counter[str]()
        for queue, nbytes in downstream_bytes.items():
            self._queued_bytes[queue.revision] += nbytes
            self._domain_bytes[queue.shm_domain] += nbytes

    def capacity(self, revision: str, item_bytes: float | None) -> Capacity:
        """Return how much more a revision may send. One with nothing queued may always send one item."""
        queued = self._queued_bytes[revision]
        equal_share = self._budget / (len(self._queued_bytes) + (revision not in self._queued_bytes) + 1)
        free = min(equal_share, (self._budget - self._total + queued) / 2) - queued
        items = int(free / item_bytes) if item_bytes else sys.maxsize * (free > 0)
        return Capacity(free, max(items, 0 if queued else 1))

    def remaining_shm(self, shm_domain: str) -> int:
        """Return the bytes of the budget that are still free in one shared-memory folder."""
        return self._budget - self._domain_bytes[shm_domain]


class TensorRoute(NamedTuple):
    """Where a process sends its next tensors, and how many items it may send there."""

    items: int
    is_local: bool
    """Whether the tensors go through shared memory. Otherwise they go through Redis."""


def choose_route(
    revision: str,
    max_batch: int,
    lengths: Mapping[Queue, int],
    local_receivers: int,
    other_domains: OtherDomains,
) -> TensorRoute:
    """Choose between shared memory and Redis for a revision's next tensors.

    A tensor in shared memory is tied to its node. So if the next stage runs on several nodes, the local queue
    is kept to about two batches for each receiver, and the backlog stays where any node can take it.

    `lengths` holds the lengths of the next stage's queues in this shm domain and in `ANY_DOMAIN`.
    """
    if not local_receivers or not other_domains.total:
        return TensorRoute(sys.maxsize, bool(local_receivers))
    ours = [(queue.shm_domain, length) for queue, length in lengths.items() if queue.revision == revision]
    in_redis = sum(length for shm_domain, length in ours if shm_domain == ANY_DOMAIN)
    in_shm = sum(length for _, length in ours) - in_redis
    depth = max(2 * max_batch, MIN_QUEUE_DEPTH)
    # If some replica has no producer in its shm domain, each local receiver gets only its next batch. The
    # rest goes through Redis, where that replica can take it.
    room_in_shm = local_receivers * (max_batch if other_domains.without_producer else depth) - in_shm
    if room_in_shm > 0:
        return TensorRoute(max(room_in_shm, max_batch), True)
    room_in_redis = other_domains.without_producer * depth - in_redis
    return TensorRoute(max(room_in_redis, max_batch) if room_in_redis > 0 else 0, False)
