"""Limits on streaming batches: when a new one may start, and when a running one may take its next step."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from batchyard.messages import CHUNKS, Queue, QueueHead
from batchyard.policy.scheduler import fair_share_key

MAX_CONCURRENT_BATCHES = 4
"""The most streaming batches of one fair-share key.

Each extra batch slows the others, so later items wait and then share one batch.
"""
BATCHING_DELAY_SECONDS = 0.05
"""How long a new stream waits for others to batch with, for each of its model's batches that is running."""
FULL_STEPS = 2
"""A model's streams pause when this many full batches of chunks wait for postprocess."""
FEWEST_CHUNKS = 16
"""They do not pause for fewer chunks than this, however small the batch size."""
MAX_CHUNK_BYTES = 32 * 2**20
"""They also pause when the waiting chunks take this many bytes."""


@dataclass(eq=False)
class StreamingBatchProgress:
    """What the scheduler needs to know about a running streaming batch."""

    head: QueueHead
    """The batch's queue, as it was when the batch was claimed."""
    items: int
    """The number of the batch's items that have not ended."""
    since: float
    """When the batch's last step ended."""
    is_stepping: bool
    max_size: int
    safe_size: int
    """The current limit on the batch size. It drops below `max_size` after running out of memory."""


Batch = TypeVar("Batch", bound=StreamingBatchProgress)


def admissible_items(running: Sequence[StreamingBatchProgress], queue: Queue, max_size: int) -> int:
    """Return how many of a queue's items may start, so that a model has at most `max_size` in progress."""
    same_key = _with_same_key(running, queue)
    limit = min([max_size, *(each.safe_size for each in same_key)])
    return (
        0 if len(same_key) >= MAX_CONCURRENT_BATCHES else max(limit - sum(each.items for each in same_key), 0)
    )


def batching_delay(running: Sequence[StreamingBatchProgress], queue: Queue) -> float:
    """Return how long a queue's new streams wait for others to batch with."""
    return BATCHING_DELAY_SECONDS * len(_with_same_key(running, queue))


def backpressured_revisions(
    running: Sequence[StreamingBatchProgress], nbytes: Mapping[Queue, int], lengths: Mapping[Queue, int]
) -> set[str]:
    """Return the revisions whose streams must pause, because postprocess is behind with their chunks.

    The limit keeps a new stream's first chunk from waiting behind a long queue. It depends on `max_size`, and
    not on a batch's actual size, because replicas share the queue: one with a lower limit would never get to
    continue.
    """
    limit = {each.head.queue.revision: max(FULL_STEPS * each.max_size, FEWEST_CHUNKS) for each in running}
    return {
        queue.revision
        for queue, length in lengths.items()
        if queue.kind == CHUNKS
        and (length >= limit.get(queue.revision, math.inf) or nbytes[queue] >= MAX_CHUNK_BYTES)
    }


def runnable(running: Sequence[Batch], backpressured: Set[str]) -> list[Batch]:
    """Return the batches that can take a step now."""
    return [
        each for each in running if not each.is_stepping and each.head.queue.revision not in backpressured
    ]


def _with_same_key(running: Sequence[StreamingBatchProgress], queue: Queue) -> list[StreamingBatchProgress]:
    return [each for each in running if fair_share_key(each.head.queue) == fair_share_key(queue)]
