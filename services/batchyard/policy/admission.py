"""Which requests a gateway takes: those that it has room for, and that can be answered in time."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from batchyard.errors import Overloaded, TooLarge
from batchyard.messages import Priority

SPAN_SECONDS = 0.5
"""The least time over which a rate is measured."""
MEMORY_SECONDS = 10
"""How long a model that is idle is judged by what it did before."""
QUEUED_SECONDS = 2
"""Items that waited this long, or a quarter of the time in question, show that the model was the limit."""
MARGIN = 0.7
"""Of a request's time, for the items ahead of it. The rest is for its own batch, and for error."""
LONGEST_RETRY_SECONDS = 60


class RateSample(NamedTuple):
    end: float
    seconds: float
    rate: float
    wait: float
    """What its items spent in queues, on average; or the time of one that ran out meanwhile."""


class MissStreak(NamedTuple):
    """A run of requests whose deadlines passed."""

    first: float
    last: float
    seconds: float
    """What the last one had."""


class AdmissionController:
    """One model's items in one gateway, and the rate at which they have been answered."""

    def __init__(self) -> None:
        self._open = [0] * len(Priority)
        self._spans: deque[RateSample] = deque(maxlen=10)
        self._longest_wait = 0.0
        """No span's is longer. It spares nearly every request a look at them all."""
        self._began: float | None = None
        self._answers, self._waits = 0, 0.0
        self._misses = MissStreak(-math.inf, -math.inf, 0)

    def check(self, count: int, most: int, priority: Priority, seconds: float, now: float) -> None:
        """Raises if a request of `count` items, with `seconds` to live, is to be refused."""
        if count > most:
            raise TooLarge(f"this model queues {most} inputs (maxQueued), and the request has {count}")
        if sum(self._open) + count > most:
            raise self.queue_full_error(count, most)
        if self._spans and not any(self._open) and now - self._spans[-1].end > MEMORY_SECONDS:
            self._spans.clear()
        ahead = sum(self._open[: priority + 1])
        if ahead and (rate := self._capacity(seconds)):
            excess = max(ahead / rate - MARGIN * seconds, (ahead + count) / rate - seconds)
            if excess > 0:
                raise Overloaded(
                    f"{ahead} inputs are ahead, and at {rate:.3g} a second that leaves too little of "
                    f"this request's {seconds:g} s: try again later",
                    _retry_after(min(excess, ahead / rate)),
                )

    def queue_full_error(self, count: int, most: int) -> Overloaded:
        """It asks for a wait that frees a tenth of the queue, since others are waiting for room too."""
        rate = self._latest_rate()
        return Overloaded(
            f"this model's queue of {most} inputs (maxQueued) is full: try again later",
            _retry_after(max(count, most / 10) / rate if rate else 0),
        )

    def head_start(self, seconds: float, now: float) -> float:
        """How much older than it is a request should count in the queues. Nearly always, nothing.

        A flood can come so fast that every item expires while it runs, and then no rate is ever measured.
        So while deadlines are being missed and there is no rate, the newest request goes first.
        """
        first, last, had = self._misses
        if now - last > SPAN_SECONDS or seconds > 2 * had or self._capacity(seconds):
            return 0
        return seconds + 2 * (now - first)

    def record_miss(self, seconds: float, now: float) -> None:
        is_a_run = now - self._misses.last <= SPAN_SECONDS
        self._misses = MissStreak(self._misses.first if is_a_run else now, now, seconds)

    def enter(self, count: int, priority: Priority) -> None:
        self._open[priority] += count

    def leave(self, count: int, priority: Priority) -> None:
        self._open[priority] -= count
        if not any(self._open):
            self._began = None  # idleness says nothing of the model

    def record_answer(self, waited: float, now: float) -> None:
        """A span runs from one answer to another, so that it holds whole batches however slow they are."""
        if self._began is not None and (seconds := now - self._began) >= SPAN_SECONDS:
            wait = max(self._waits / self._answers, self._misses.seconds * (self._misses.last > self._began))
            self._spans.append(RateSample(now, seconds, self._answers / seconds, wait))
            self._longest_wait, self._began = max(span.wait for span in self._spans), None
        if self._began is None:
            self._began, self._answers, self._waits = now, 0, 0.0
        self._answers += 1
        self._waits += waited

    def _capacity(self, seconds: float) -> float | None:
        """None without a recent standing queue: until then, the rate is only that at which callers came."""
        if self._longest_wait < min(seconds / 4, QUEUED_SECONDS):
            return None
        rates = [
            span.rate
            for span in self._spans
            if span.wait >= min(seconds / 4, max(QUEUED_SECONDS, 2 * span.seconds))
        ]
        return max(statistics.median_high(rates), self._latest_rate()) if len(rates) > 1 else None

    def _latest_rate(self) -> float:
        return statistics.median_high([span.rate for span in self._spans][-3:] or [0.0])


def _retry_after(seconds: float) -> int:
    return min(max(math.ceil(seconds), 1), LONGEST_RETRY_SECONDS)
