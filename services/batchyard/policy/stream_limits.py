"""Batches that take many steps, as streams do: when another may begin, and when each may go on."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from batchyard.messages import CHUNKS, Queue, QueueHead
from batchyard.policy.scheduler import fair_share_key

MAX_CONCURRENT_BATCHES = 4
"""Of one line. Each more slows the others, so later items wait and then share one batch."""
BATCHING_DELAY_SECONDS = 0.05
"""How long new items wait for company, for each batch of their line that keeps the device busy meanwhile."""
FULL_STEPS, FEWEST_CHUNKS, MAX_CHUNK_BYTES = 2, 16, 32 * 2**20
"""What one model's streams may have waiting for postprocess. A new stream's first chunk waits behind them.

Replicas share that queue, so all must count alike: one with a lower bound would never get to go on.
"""


@dataclass(eq=False)
class StreamProgress:
    head: QueueHead
    """Its queue, as that stood when the batch was claimed."""
    items: int
    """Those that have not ended."""
    since: float
    """When its last step ended."""
    is_stepping: bool
    max_size: int
    safe_size: int
    """Less than `max_size` for a while after the model has run out of memory."""


U = TypeVar("U", bound=StreamProgress)


def admissible_items(underway: Sequence[StreamProgress], queue: Queue, max_size: int) -> int:
    """How many of a queue's items may begin. A model never holds more than it would in one batch."""
    ours = _of_line(underway, queue)
    most = min([max_size, *(each.safe_size for each in ours)])
    return 0 if len(ours) >= MAX_CONCURRENT_BATCHES else max(most - sum(each.items for each in ours), 0)


def batching_delay(underway: Sequence[StreamProgress], queue: Queue) -> float:
    return BATCHING_DELAY_SECONDS * len(_of_line(underway, queue))


def backpressured_revisions(
    underway: Sequence[StreamProgress], nbytes: Mapping[Queue, int], lengths: Mapping[Queue, int]
) -> set[str]:
    """The revisions whose chunks postprocess has fallen behind with."""
    most = {each.head.queue.revision: max(FULL_STEPS * each.max_size, FEWEST_CHUNKS) for each in underway}
    return {
        queue.revision
        for queue, length in lengths.items()
        if queue.kind == CHUNKS
        and (length >= most.get(queue.revision, math.inf) or nbytes[queue] >= MAX_CHUNK_BYTES)
    }


def runnable(underway: Sequence[U], jammed: Set[str]) -> list[U]:
    return [each for each in underway if not each.is_stepping and each.head.queue.revision not in jammed]


def _of_line(underway: Sequence[StreamProgress], queue: Queue) -> list[StreamProgress]:
    return [each for each in underway if fair_share_key(each.head.queue) == fair_share_key(queue)]
