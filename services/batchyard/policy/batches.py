"""Chooses which of a queue's items run together.

Infer runs a *batch* in one call of the model. A preprocess or postprocess worker claims a *group*, and runs
its items one by one. Both are kept short, because every other model waits until they end.

A queue's entry is one item or a block of them. A batch or a group takes a block whole, or not at all. `costs`
learns the times from which their lengths follow.
"""

import itertools
import math
from collections.abc import Container, Sequence

from batchyard.messages import Queue, QueueEntry, tenant_of

GROUP_SECONDS = 0.05
"""The time that a worker's group should take."""
GROUP_ITEMS = 256
"""The most items in a group."""
GROUP_SIZE = 16 * 2**20
"""The limit on the sum of the sizes of a group's items."""


def group_length(item_seconds: float | None, group_seconds: float = GROUP_SECONDS) -> int:
    """Return how many items a worker should claim, given what one takes, if that is known.

    Cheap items are claimed in hundreds. Costly ones are claimed a few at a time, so that they spread over the
    workers.
    """
    if item_seconds is None:
        return 1
    return max(1, round(group_seconds / max(item_seconds, group_seconds / GROUP_ITEMS)))


def select_group(entries: Sequence[QueueEntry]) -> list[QueueEntry]:
    """Return the entries at the front whose sizes fit in one group, and at least one."""
    return list(entries[: count_within([entry.size for entry in entries], GROUP_SIZE)])


def first_items(entries: Sequence[QueueEntry], max_items: int) -> Sequence[QueueEntry]:
    """Return the entries at the front that hold at most `max_items` items, and at least one entry."""
    return entries[: count_within([entry.count for entry in entries], max_items)]


def is_group_exhausted(
    seconds: float, sent: Sequence[int], room_bytes: float, group_seconds: float = GROUP_SECONDS
) -> bool:
    """Return whether a worker should requeue the rest of its group, whose length was only an estimate.

    It should if it has used twice the group's time, or if one more item would probably exceed `room_bytes`.
    `sent` holds the bytes of tensors that each finished item or block produced.
    """
    return seconds > 2 * group_seconds or (any(sent) and sum(sent) + sent[-1] > room_bytes)


def select_batch(
    entries: Sequence[QueueEntry], max_size: int, overtakers: Container[str] = ()
) -> list[QueueEntry]:
    """Return the front entry, so that no item starves, and then others by priority and closeness in size.

    Items of similar size need little padding. But the `overtakers`, which are ids, go first whatever their
    size, if the queue's own order would have put them in this batch. Fair queueing has moved those ahead of
    another request's backlog, and sorting by size must not put them behind it again.

    While several keys have entries, the queue's order is kept, because it is what gives each key its weight.
    """
    front, batch, room = _mean_size(entries[0]), list[QueueEntry](), max_size
    due = {entry.item for entry in first_items(entries, max_size) if entry.item in overtakers}
    has_several_keys = len({tenant_of(entry.item) for entry in entries}) > 1

    def rank(entry: QueueEntry) -> tuple[int, float]:
        if entry is entries[0]:  # A sibling's queue may have added entries of a higher priority.
            return -1, -1
        if has_several_keys or entry.item in due:
            return entry.priority, -1
        return entry.priority, abs(math.log(_mean_size(entry) / front))

    for entry in sorted(entries, key=rank):
        if entry.count <= room or not batch:
            batch.append(entry)
            if (room := room - entry.count) <= 0:
                break
    return batch


def _mean_size(entry: QueueEntry) -> float:
    return max(entry.size / entry.count, 1)


def count_within(sizes: Sequence[int], limit: float) -> int:
    """Return how many of the leading sizes sum to at most `limit`, and at least 1."""
    return max(1, sum(total <= limit for total in itertools.accumulate(sizes)))


class OvertakeDetector:
    """Finds the entries that have joined a queue ahead of others, by comparing two readings of its front."""

    def __init__(self) -> None:
        self._seen: dict[Queue, set[str]] = {}

    def overtakers(self, queue: Queue, entries: Sequence[QueueEntry]) -> set[str]:
        """Take note of a queue's front, and return the ids that are new and stand ahead of an old one."""
        ids = [entry.item for entry in entries]
        seen, self._seen[queue] = self._seen.get(queue, set()), set(ids)
        return set(itertools.dropwhile(lambda id: id not in seen, reversed(ids))) - seen

    def keep_only(self, revisions: Container[str]) -> None:
        self._seen = {queue: ids for queue, ids in self._seen.items() if queue.revision in revisions}
