"""Which items run next. Pure: it sees tickets, and never a tensor, a clock or Redis."""

import itertools
import math
from collections.abc import Mapping, Sequence

from batchyard.messages import ANYWHERE, Queue, Report, Ticket, Waiting

Line = tuple[str, str]
"""A revision and a kind: what takes turns. Its items may wait in more than one place."""

GROUP_SECONDS = 0.05
GROUP_ITEMS = 256
GROUP_SIZE = 16 * 2**20
BATCH_SECONDS = 0.2


def line_of(queue: Queue) -> Line:
    return queue.revision, queue.kind


def can_run(report: Report, queue: Queue) -> bool:
    state = report.models.get(queue.revision)
    return state is not None and state.state == "loaded" and queue.place in (ANYWHERE, report.place)


def next_queue(queues: Sequence[Waiting], last_turn: Mapping[Line, int]) -> Waiting:
    """The line that has gone longest without a turn, so that a flood of one model starves no other."""
    return min(queues, key=lambda each: (last_turn.get(line_of(each.queue), -1), each.oldest))


def cut_group(tickets: Sequence[Ticket], item_seconds: float | None) -> list[Ticket]:
    """A worker's share: many cheap items in one go, but few costly ones, so that they spread over workers."""
    most = 1 if item_seconds is None else GROUP_SECONDS / max(item_seconds, GROUP_SECONDS / GROUP_ITEMS)
    group, size = [tickets[0]], tickets[0].size
    for ticket in tickets[1 : round(most)]:
        size += ticket.size
        if size > GROUP_SIZE:
            break
        group.append(ticket)
    return group


def cut_batch(tickets: Sequence[Ticket], max_size: int) -> list[Ticket]:
    """The oldest item, so that none starves, and those most like it in size."""
    oldest = max(tickets[0].size, 1)
    return sorted(tickets, key=lambda ticket: abs(math.log(max(ticket.size, 1) / oldest)))[:max_size]


def trim_to_time(batch: Sequence[Ticket], element_seconds: float | None) -> list[Ticket]:
    """The start of a batch that is over soon enough for those who wait behind it."""
    if element_seconds is None:
        return [batch[0]]
    totals = itertools.accumulate(ticket.size * element_seconds for ticket in batch)
    return list(batch[: max(1, sum(total <= BATCH_SECONDS for total in totals))])


class Pace:
    """Seconds for each unit of a line's work, as a moving average."""

    def __init__(self) -> None:
        self._seconds: dict[Line, float] = {}

    def of(self, queue: Queue) -> float | None:
        return self._seconds.get(line_of(queue))

    def record(self, queue: Queue, seconds: float, units: int) -> None:
        now, before = seconds / max(units, 1), self.of(queue)
        self._seconds[line_of(queue)] = now if before is None else 0.7 * before + 0.3 * now
