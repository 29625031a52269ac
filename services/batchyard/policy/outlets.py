"""Where a process sends its tensors when the following stage runs on several nodes.

A tensor in shared memory is tied to its node. So the queue there is kept short, and the backlog stays
where any node can take it.
"""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from batchyard.messages import ANYWHERE, Elsewhere, Queue

SHALLOWEST = 4


class Outlet(NamedTuple):
    items: int
    """How many it may send."""
    is_local: bool
    """If not, they go through Redis."""


def choose(
    revision: str, batch: int, lengths: Mapping[Queue, int], neighbours: int, elsewhere: Elsewhere
) -> Outlet:
    """`lengths` are of the queues ahead: those of our place, and those that any replica reads."""
    if not neighbours or not elsewhere.places:
        return Outlet(sys.maxsize, bool(neighbours))
    ours = [(queue.place, length) for queue, length in lengths.items() if queue.revision == revision]
    in_redis = sum(length for place, length in ours if place == ANYWHERE)
    here = sum(length for _, length in ours) - in_redis
    depth = max(2 * batch, SHALLOWEST)
    # A replica with no producer beside it gets whatever would not fit in our neighbours' next batches.
    room_here = neighbours * (batch if elsewhere.unfed else depth) - here
    if room_here > 0:
        return Outlet(max(room_here, batch), True)
    room_in_redis = elsewhere.unfed * depth - in_redis
    return Outlet(max(room_in_redis, batch) if room_in_redis > 0 else 0, False)
