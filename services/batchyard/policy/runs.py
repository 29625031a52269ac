"""Batches that take many steps, as streams do: when another may begin, and when each may go on."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from batchyard.messages import CHUNKS, Queue, Waiting
from batchyard.policy.scheduler import line_of

MOST_AT_ONCE = 4
"""Of one line. Each more slows the others, so later items wait and then share one batch."""
GATHER_SECONDS = 0.05
"""How long new items wait for company, for each batch of their line that keeps the device busy meanwhile."""
FULL_STEPS, FEWEST_CHUNKS, MOST_CHUNK_BYTES = 2, 16, 32 * 2**20
"""What one model's streams may have waiting for postprocess. A new stream's first chunk waits behind them.

Replicas share that queue, so all must count alike: one with a lower bound would never get to go on.
"""


@dataclass(eq=False)
class Underway:
    waiting: Waiting
    """Its queue, as that stood when the batch was claimed."""
    items: int
    """Those that have not ended."""
    since: float
    """When its last step ended."""
    is_stepping: bool
    max_size: int
    fitting: int
    """Less than `max_size` for a while after the model has run out of memory."""


U = TypeVar("U", bound=Underway)


def room(underway: Sequence[Underway], queue: Queue, max_size: int) -> int:
    """How many of a queue's items may begin. A model never holds more than it would in one batch."""
    ours = _of_line(underway, queue)
    most = min([max_size, *(each.fitting for each in ours)])
    return 0 if len(ours) >= MOST_AT_ONCE else max(most - sum(each.items for each in ours), 0)


def gathering_seconds(underway: Sequence[Underway], queue: Queue) -> float:
    return GATHER_SECONDS * len(_of_line(underway, queue))


def jammed(
    underway: Sequence[Underway], nbytes: Mapping[Queue, int], lengths: Mapping[Queue, int]
) -> set[str]:
    """The revisions whose chunks postprocess has fallen behind with."""
    most = {each.waiting.queue.revision: max(FULL_STEPS * each.max_size, FEWEST_CHUNKS) for each in underway}
    return {
        queue.revision
        for queue, length in lengths.items()
        if queue.kind == CHUNKS
        and (length >= most.get(queue.revision, math.inf) or nbytes[queue] >= MOST_CHUNK_BYTES)
    }


def able(underway: Sequence[U], jammed: Set[str]) -> list[U]:
    return [each for each in underway if not each.is_stepping and each.waiting.queue.revision not in jammed]


def _of_line(underway: Sequence[Underway], queue: Queue) -> list[Underway]:
    return [each for each in underway if line_of(each.waiting.queue) == line_of(queue)]
