"""Admission control: a gateway accepts only the requests that it has room for and can answer in time."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from batchyard.errors import Overloaded, TooLarge
from batchyard.messages import Priority

SAMPLE_SECONDS = 0.5
"""The shortest time over which a rate is measured."""
FORGET_SECONDS = 10
"""How long an idle model's measured rate is remembered."""
SATURATED_WAIT_SECONDS = 2
"""A wait of this long, or of a quarter of the request's timeout, shows that the model was saturated."""
QUEUE_SHARE = 0.7
"""The share of a request's timeout that the items ahead of it may take.

The rest is left for the request's own batch, and for errors in the estimate.
"""
MAX_RETRY_AFTER_SECONDS = 60


class RateSample(NamedTuple):
    """The rate at which a model answered items during one interval."""

    end: float
    seconds: float
    rate: float
    wait: float
    """The items' mean time in queues, or the timeout of a request that expired meanwhile if that is more."""


class MissStreak(NamedTuple):
    """A series of missed deadlines with no long gap. `first` and `last` are the times of its ends."""

    first: float
    last: float
    seconds: float
    """The timeout of the last request that missed its deadline."""


class AdmissionController:
    """Admits or refuses the requests for one model in one gateway.

    It counts the items in flight, and measures the rate at which the model answers them. A request is refused
    if the model's queue is full, or if the items ahead of it would take too much of its timeout. The second
    rule applies only once the model has been saturated, so light traffic never causes a refusal.

    Only the gateway's event loop may call it. Each `enter` must be matched by `leave`.
    """

    def __init__(self) -> None:
        self._in_flight = [0] * len(Priority)
        """The number of unanswered items of each priority."""
        self._samples: deque[RateSample] = deque(maxlen=10)
        self._longest_wait = 0.0
        """An upper bound on the samples' waits, which lets most requests skip reading the samples."""
        self._sample_start: float | None = None
        self._answers, self._total_wait = 0, 0.0
        self._misses = MissStreak(-math.inf, -math.inf, 0)

    def check(self, count: int, max_queued: int, priority: Priority, seconds: float, now: float) -> None:
        """Raise `TooLarge` or `Overloaded` to refuse a request of `count` items that has `seconds` left."""
        if count > max_queued:
            raise TooLarge(f"this model queues {max_queued} inputs (maxQueued), and the request has {count}")
        if sum(self._in_flight) + count > max_queued:
            raise self.queue_full_error(count, max_queued)
        if self._samples and not any(self._in_flight) and now - self._samples[-1].end > FORGET_SECONDS:
            self._samples.clear()
        ahead = sum(self._in_flight[: priority + 1])
        if ahead and (rate := self._capacity(seconds)):
            excess = max(ahead / rate - QUEUE_SHARE * seconds, (ahead + count) / rate - seconds)
            if excess > 0:
                raise Overloaded(
                    f"{ahead} inputs are ahead, and at {rate:.3g} a second that leaves too little of "
                    f"this request's {seconds:g} s: try again later",
                    _retry_after(min(excess, ahead / rate)),
                )

    def queue_full_error(self, count: int, max_queued: int) -> Overloaded:
        """Return the error for a full queue.

        Its retry time is long enough for a tenth of the queue to drain, since other callers want room too.
        """
        rate = self._latest_rate()
        return Overloaded(
            f"this model's queue of {max_queued} inputs (maxQueued) is full: try again later",
            _retry_after(max(count, max_queued / 10) / rate if rate else 0),
        )

    def head_start(self, seconds: float, now: float) -> float:
        """Return the seconds to add to a request's age in the queues, which is nearly always 0.

        A flood can arrive so fast that every item expires while it runs, and then no rate is ever measured.
        So while deadlines are being missed and there is no rate, the newest request goes first.
        """
        first, last, last_timeout = self._misses
        if now - last > SAMPLE_SECONDS or seconds > 2 * last_timeout or self._capacity(seconds):
            return 0
        return seconds + 2 * (now - first)

    def record_miss(self, seconds: float, now: float) -> None:
        """Record that a request with a timeout of `seconds` has missed its deadline."""
        is_streak = now - self._misses.last <= SAMPLE_SECONDS
        self._misses = MissStreak(self._misses.first if is_streak else now, now, seconds)

    def enter(self, count: int, priority: Priority) -> None:
        self._in_flight[priority] += count

    def leave(self, count: int, priority: Priority) -> None:
        self._in_flight[priority] -= count
        if not any(self._in_flight):
            self._sample_start = None  # Idle time says nothing about the model's rate.

    def record_answer(self, waited: float, now: float, count: int = 1) -> None:
        """Record the answer to `count` items that were each queued for `waited` seconds.

        A sample runs from one answer to another, so that it covers whole batches however slow they are.
        """
        if self._sample_start is not None and (seconds := now - self._sample_start) >= SAMPLE_SECONDS:
            wait = max(
                self._total_wait / self._answers,
                self._misses.seconds * (self._misses.last > self._sample_start),
            )
            self._samples.append(RateSample(now, seconds, self._answers / seconds, wait))
            self._longest_wait, self._sample_start = max(sample.wait for sample in self._samples), None
        if self._sample_start is None:
            self._sample_start, self._answers, self._total_wait = now, 0, 0.0
        self._answers += count
        self._total_wait += count * waited

    def _capacity(self, seconds: float) -> float | None:
        """Return the model's rate in items a second, or None if it has not been saturated lately.

        Without a standing queue, the measured rate is only the rate at which requests arrived.
        """
        if self._longest_wait < min(seconds / 4, SATURATED_WAIT_SECONDS):
            return None
        rates = [
            sample.rate
            for sample in self._samples
            if sample.wait >= min(seconds / 4, max(SATURATED_WAIT_SECONDS, 2 * sample.seconds))
        ]
        return max(statistics.median_high(rates), self._latest_rate()) if len(rates) > 1 else None

    def _latest_rate(self) -> float:
        return statistics.median_high([sample.rate for sample in self._samples][-3:] or [0.0])


def _retry_after(seconds: float) -> int:
    return min(max(math.ceil(seconds), 1), MAX_RETRY_AFTER_SECONDS)
