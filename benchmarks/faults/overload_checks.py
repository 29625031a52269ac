"""Compares the record of an overload with the targets."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.faults.outcomes import Outcome, examples
from benchmarks.scenario import Target, ms

TIMES_CAPACITY = 10
MIN_OFFERED = 0.98
MIN_USEFUL = 0.8
SLOWEST_REFUSAL_SECONDS = 0.05
MAX_GROWTH, MAX_GROWTH_BYTES = 0.02, 2 * 2**20
LONGEST_RETURN_SECONDS = 5
NORMAL_SECONDS = 3
"""How many seconds in a row must be normal for the model to count as recovered."""


# Python 3.11's asyncio takes the repr of a task's result, which would take minutes for this one.
@dataclass(frozen=True, repr=False)
class OverloadRecord:
    """The outcomes of the requests before, during and after an overload."""

    peak: float
    """The answers a second that the model can sustain."""
    deadline: float
    start: float
    seconds: float
    before: Sequence[Outcome]
    during: Sequence[Outcome]
    after: Sequence[Outcome]
    memory: Mapping[str, Sequence[int]]
    """Each role's resident bytes, at each second of the overload."""

    @property
    def end(self) -> float:
        return self.start + self.seconds


def check_answers(subject: str, record: OverloadRecord) -> Target:
    def is_acceptable(outcome: Outcome) -> bool:
        if outcome.status == 429:
            return outcome.retry_after.isdecimal()
        return outcome.status == 504 or outcome.is_right()

    bad = [each for each in (*record.before, *record.during, *record.after) if not is_acceptable(each)]
    wanted = "none but a right one, a 429 with Retry-After, or a 504"
    return Target(subject, f"{len(bad):,} other answers{examples(bad)}", wanted, not bad)


def check_offered_load(subject: str, record: OverloadRecord) -> Target:
    rate = sum(each.sent <= record.end for each in record.during) / record.seconds
    late = statistics.median(each.sent - each.due for each in record.during)
    measured = (
        f"offered {rate:,.0f} a second, {rate / record.peak:.1f} times the peak, a median {ms(late)} late"
    )
    return Target(
        subject, measured, f"{TIMES_CAPACITY} times", rate >= MIN_OFFERED * TIMES_CAPACITY * record.peak
    )


def check_throughput(subject: str, record: OverloadRecord) -> Target:
    """Check the rate of right, timely answers. Those that come after the overload has ended do not count."""
    timely = [
        each for each in record.during if each.answered <= record.end and each.latency <= record.deadline
    ]
    rate = sum(each.is_right() for each in timely) / record.seconds
    measured = f"{rate:.1f} useful answers a second, {rate / record.peak:.0%} of the peak's {record.peak:.1f}"
    return Target(subject, measured, f"over {MIN_USEFUL:.0%}", rate > MIN_USEFUL * record.peak)


def check_refusals(subject: str, record: OverloadRecord) -> Target:
    """Check that refusals are quick. A 504 counts as a refusal too, and is a slow one."""
    times = sorted(each.latency for each in record.during if each.status != 200) or [math.inf]
    median, p99 = statistics.median(times), times[len(times) * 99 // 100]
    measured = f"refusals take {median * 1000:,.1f} ms at the median, and {ms(p99)} at p99"
    return Target(
        subject, measured, f"a median under {ms(SLOWEST_REFUSAL_SECONDS)}", median < SLOWEST_REFUSAL_SECONDS
    )


def check_memory(subject: str, record: OverloadRecord) -> Target:
    """Check that the peak memory in the overload's last third is hardly above that in its middle third."""
    figures, met = [], True
    for name, sizes in record.memory.items():
        third = len(sizes) // 3
        earlier, last = max(sizes[third:-third]), max(sizes[-third:])
        figures.append(f"{name} {last / 2**20:,.0f} MiB ({(last - earlier) / 2**20:+.1f})")
        met &= last - earlier <= max(MAX_GROWTH * earlier, MAX_GROWTH_BYTES)
    wanted = f"each grows at most {MAX_GROWTH:.0%} or {MAX_GROWTH_BYTES // 2**20} MiB in the last third"
    return Target(subject, ", ".join(figures), wanted, met)


def check_return_to_normal(subject: str, record: OverloadRecord) -> Target:
    """Check how soon latency recovers after the queue has drained.

    A second is normal if all its requests are answered, at a median of at most 1.5 times the usual one.
    """
    usual = statistics.median(each.latency for each in record.before)
    drained = max(record.end, *(each.answered for each in record.during))

    def is_normal(start: float) -> bool:
        own = [each for each in record.after if start <= each.due < start + 1]
        answered = bool(own) and all(each.status == 200 for each in own)
        return answered and statistics.median(each.latency for each in own) <= 1.5 * usual

    delays = (tenths / 10 for tenths in range(int(10 * (max(each.due for each in record.after) - drained))))
    normal = (d for d in delays if all(is_normal(drained + d + second) for second in range(NORMAL_SECONDS)))
    delay = next(normal, math.inf)
    measured = (
        f"drained in {drained - record.end:.1f} s, and back to the usual {ms(usual)} {delay:.1f} s later"
    )
    return Target(subject, measured, f"within {LONGEST_RETURN_SECONDS} s", delay <= LONGEST_RETURN_SECONDS)


FIGURE_CHECKS = check_offered_load, check_throughput, check_refusals, check_memory, check_return_to_normal
