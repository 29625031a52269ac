"""Decides how long a model's turn on the device may last.

A *turn* is one batch, or one step of a stream. While a quiet model is active, a busy model's turns are made
as short as its costs allow. And a turn that *overruns*, by taking far longer than is usual for its model,
stops keeping other models waiting.
"""

import itertools
import statistics
import threading
from collections import deque
from collections.abc import Sequence

from batchyard.policy.costs import BATCH_SECONDS

SHORT_TURN_SECONDS = 0.006
"""The time that a short turn aims for. A worker's group takes this long, and no batch is cut to less."""
MAX_RATE_LOSS = 0.15
"""The share of a model's rate that short turns may cost it."""
MIN_SAVING = 0.25
"""A batch is shortened only if that saves this share of its time."""
SCHEDULING_SECONDS = 0.001
"""What each turn costs outside the model, to be scheduled, claimed and committed."""
REMEASURE_AFTER = 500
"""After this many short turns in a row, one runs in full, so that no wrong estimate lasts."""
KEPT_SAMPLES, TRUSTED_SAMPLES = 8, 3
"""How many turns of each size are remembered, and how many of them show that a time was no accident."""
CHANGE_FACTOR = 3
"""The costs have changed if several turns in a row miss their expected time by this factor."""

OVERRUN_FACTOR = 4
"""A turn overruns once it has taken this many times its usual time."""
MIN_OVERRUN_SECONDS = 1.0
"""No turn overruns sooner than this. A turn whose usual time is unknown, such as the first, overruns then."""
MIN_QUARANTINE_SECONDS = 2.0
"""A quarantined item has the process to itself for at least this long."""


class TurnHistory:
    """The sizes and times of the recent turns of one revision and kind. Any thread may use it.

    Turns are kept by the power of two of their size, so a long run of short turns does not erase what full
    ones cost. `policy.costs.CostModel` cannot serve here, because it often starts again with a few long
    batches, each of which a quiet model would have to wait for.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples: dict[int, deque[tuple[int, float]]] = {}
        self._costs: tuple[float, float] | None = None
        """The fixed time of a turn and the marginal time of a unit of size, as last estimated."""
        self._surprises: list[tuple[int, float]] = []
        """The latest turns in a row that did not fit those costs."""
        self._shortened = 0

    def record(self, size: int, seconds: float) -> None:
        latest = [(max(size, 1), seconds)]
        with self._lock:
            self._surprises = self._surprises + latest if self._is_surprising(*latest[0]) else []
            if len(self._surprises) >= TRUSTED_SAMPLES:  # What was measured before no longer holds.
                latest, self._surprises, self._samples, self._costs = self._surprises, [], {}, None
            for sample in latest:
                self._samples.setdefault(sample[0].bit_length(), deque(maxlen=KEPT_SAMPLES)).append(sample)

    def short_turn_length(self, sizes: Sequence[int]) -> int:
        """Return how many of a batch's entries, which have these sizes, run while a quiet model is active.

        That is the fewest that keep most of the rate of a batch of ordinary length. So a model whose time is
        all marginal runs one item, and one whose time is mostly fixed keeps its batch.
        """
        with self._lock:
            self._costs = self._estimate_costs()
            if not self._costs:
                return 1 if self._needs_small_turn(sizes[0]) else len(sizes)
            fixed, marginal = self._costs
            totals = list(itertools.accumulate(max(size, 1) for size in sizes))
            totals = [total for total in totals if marginal * total <= BATCH_SECONDS] or totals[:1]
            times = [SCHEDULING_SECONDS + fixed + marginal * total for total in totals]
            lowest_rate = (1 - MAX_RATE_LOSS) * totals[-1] / times[-1]
            count = max(
                next(at + 1 for at, total in enumerate(totals) if total / times[at] >= lowest_rate),
                sum(seconds <= SHORT_TURN_SECONDS for seconds in times),
            )
            if times[count - 1] > (1 - MIN_SAVING) * times[-1]:
                count = len(totals)
            if count == len(sizes) or self._shortened >= REMEASURE_AFTER:
                self._shortened = 0
                return len(sizes)
            self._shortened += 1
            return count

    def overrun_seconds(self, size: int) -> float:
        """Return the time after which a turn of this size overruns."""
        size = max(size, 1)
        with self._lock:
            # One turn shows nothing usual, since it may have been a first call that compiled.
            if not (known := [power for power, each in self._samples.items() if len(each) > 1]):
                return MIN_OVERRUN_SECONDS
            nearest = min(known, key=lambda power: abs(power - size.bit_length()))
            times = [seconds * max(size / measured, 1) for measured, seconds in self._samples[nearest]]
        return max(OVERRUN_FACTOR * statistics.median_low(times), MIN_OVERRUN_SECONDS)

    def _is_surprising(self, size: int, seconds: float) -> bool:
        if not self._costs:
            return False
        expected = max(self._costs[0] + self._costs[1] * size, SHORT_TURN_SECONDS)
        return not 1 / CHANGE_FACTOR < max(seconds, SHORT_TURN_SECONDS) / expected < CHANGE_FACTOR

    def _needs_small_turn(self, size: int) -> bool:
        """Return whether only larger turns have been measured, so that one of this size would help."""
        is_measured = any(len(each) >= TRUSTED_SAMPLES for each in self._samples.values())
        return is_measured and max(size, 1).bit_length() < min(self._samples)

    def _estimate_costs(self) -> tuple[float, float] | None:
        """Return the fixed and the marginal time, if turns of different sizes have been measured.

        They are the line from the smallest turns to the largest. Each end is the fastest turn of its size,
        since a stall or a busy machine only ever adds time.
        """
        trusted = [power for power, each in self._samples.items() if len(each) >= TRUSTED_SAMPLES]
        if not trusted:
            return None
        (small, quick), (large, slow) = (
            min(self._samples[power], key=lambda sample: sample[1] / sample[0])
            for power in (min(self._samples), max(trusted))
        )
        if large < 1.5 * small:  # Between closer sizes, the slope would be mostly noise.
            return None
        quick = min(quick, slow)  # A smaller turn is never really slower, though a first call may be.
        marginal = min((slow - quick) / (large - small), slow / large)
        return slow - marginal * large, marginal


def quarantine_seconds(crashed_after: float) -> float:
    """Return the time after which a quarantined item overruns.

    A crash is blamed on an item only if nothing else was running. So the item stays alone for well over
    `crashed_after`, which is how far into a call the last process crashed. A hang needs no such care, because
    the supervisor sees which call it was.
    """
    return max(MIN_QUARANTINE_SECONDS, 2 * crashed_after)
