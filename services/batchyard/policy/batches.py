"""Which of a queue's items go together. No turn may take longer than a quiet model can afford to wait."""

import itertools
import math
from collections.abc import Sequence

from batchyard.messages import Queue, Ticket
from batchyard.policy.scheduler import Line, line_of

GROUP_SECONDS = 0.05
GROUP_ITEMS = 256
GROUP_SIZE = 16 * 2**20
BATCH_SECONDS = 0.15
STALE_SECONDS = 60


def group_length(item_seconds: float | None) -> int:
    """A worker's share: many cheap items in one go, but few costly ones, so that they spread over workers."""
    if item_seconds is None:
        return 1
    return max(1, round(GROUP_SECONDS / max(item_seconds, GROUP_SECONDS / GROUP_ITEMS)))


def cut_group(tickets: Sequence[Ticket]) -> list[Ticket]:
    return _within(tickets, GROUP_SIZE)


def is_spent(seconds: float, sent: Sequence[int], room_bytes: float) -> bool:
    """Whether to hand back the rest of a group, whose length was a guess from earlier items."""
    return seconds > 2 * GROUP_SECONDS or (any(sent) and sum(sent) + sent[-1] > room_bytes)


def cut_batch(tickets: Sequence[Ticket], max_size: int) -> list[Ticket]:
    """The front item, so that none starves, and then by priority those most like it in size."""
    front = max(tickets[0].size, 1)
    return sorted(tickets, key=lambda t: (t.priority, abs(math.log(max(t.size, 1) / front))))[:max_size]


def trim_to_time(batch: Sequence[Ticket], element_seconds: float | None) -> list[Ticket]:
    """For a model whose cost follows the size of its inputs: the start of a batch that is over soon."""
    if element_seconds is None:
        return [batch[0]]
    return _within(batch, BATCH_SECONDS / element_seconds if element_seconds else math.inf)


def _within(tickets: Sequence[Ticket], size: float) -> list[Ticket]:
    totals = itertools.accumulate(ticket.size for ticket in tickets)
    return list(tickets[: max(1, sum(total <= size for total in totals))])


class Averages:
    """So much for each unit of a line's work, as a moving average."""

    def __init__(self) -> None:
        self._by_line: dict[Line, float] = {}

    def of(self, queue: Queue) -> float | None:
        return self._by_line.get(line_of(queue))

    def record(self, queue: Queue, amount: float, units: int) -> None:
        now, before = amount / max(units, 1), self.of(queue)
        self._by_line[line_of(queue)] = now if before is None else 0.7 * before + 0.3 * now


class CostCurve:
    """How long batches of each length have taken, for a model of which nothing else is known.

    It may take as long for one item as for many, and then short batches would ruin it and help no one. So a
    batch may take `BATCH_SECONDS` longer than the quickest has.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, tuple[float, float]] = {}
        """By length, with when that was seen."""

    def record(self, length: int, seconds: float, now: float) -> None:
        quickest = min(self._seconds, key=self._seconds.__getitem__, default=None)
        # A batch that overran shows that the items have changed, so what shorter ones took says nothing.
        overran = quickest is not None and seconds > self._seconds[quickest][0] + BATCH_SECONDS
        self._seconds = {
            other: seen
            for other, seen in self._seconds.items()
            if other == quickest or (not overran and now - seen[1] < STALE_SECONDS)
        } | {length: (seconds, now)}

    def longest(self) -> int:
        took = {length: seconds for length, (seconds, _) in self._seconds.items()}
        if not took:
            return 1
        allowed = min(took.values()) + BATCH_SECONDS
        fits = max(length for length, seconds in took.items() if seconds <= allowed)
        if over := min((length for length in took if length > fits), default=None):
            return fits + int((over - fits) * (allowed - took[fits]) / (took[over] - took[fits]))
        first = min(took)
        if first == fits:  # one point shows no slope, so try a little more
            return max(fits + 1, int(fits * allowed / max(took[fits], 1e-6)))
        slope = (took[fits] - took[first]) / (fits - first)
        reach = fits + (allowed - took[fits]) / slope if slope > 0 else math.inf
        return int(max(min(reach, 2 * fits), fits * allowed / max(took[fits], 1e-6)))
