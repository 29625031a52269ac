"""What the records of an overload come to."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.faults.outcomes import Outcome, examples
from benchmarks.scenario import Target, ms

TIMES_CAPACITY = 10
LEAST_OFFERED = 0.98
LEAST_USEFUL = 0.8
SLOWEST_REFUSAL_SECONDS = 0.05
MOST_GROWTH, MOST_GROWTH_BYTES = 0.02, 2 * 2**20
LONGEST_RETURN_SECONDS = 5
NORMAL_SECONDS = 3
"""So many in a row must be normal."""


@dataclass(frozen=True)
class OverloadRecord:
    peak: float
    """Answers a second."""
    deadline: float
    start: float
    seconds: float
    before: Sequence[Outcome]
    during: Sequence[Outcome]
    after: Sequence[Outcome]
    memory: Mapping[str, Sequence[int]]
    """Resident bytes, each second of the flood."""

    @property
    def end(self) -> float:
        return self.start + self.seconds


def check_answers(subject: str, flood: OverloadRecord) -> Target:
    def is_proper(outcome: Outcome) -> bool:
        if outcome.status == 429:
            return outcome.retry_after.isdecimal()
        return outcome.status == 504 or outcome.is_right()

    bad = [each for each in (*flood.before, *flood.during, *flood.after) if not is_proper(each)]
    wanted = "none but a right one, a 429 with Retry-After, or a 504"
    return Target(subject, f"{len(bad):,} other answers{examples(bad)}", wanted, not bad)


def check_offered_load(subject: str, flood: OverloadRecord) -> Target:
    rate = sum(each.sent <= flood.end for each in flood.during) / flood.seconds
    late = statistics.median(each.sent - each.due for each in flood.during)
    measured = (
        f"offered {rate:,.0f} a second, {rate / flood.peak:.1f} times the peak, a median {ms(late)} late"
    )
    return Target(
        subject, measured, f"{TIMES_CAPACITY} times", rate >= LEAST_OFFERED * TIMES_CAPACITY * flood.peak
    )


def check_throughput(subject: str, flood: OverloadRecord) -> Target:
    """What is answered only once the flood is over does not count."""
    timely = [each for each in flood.during if each.answered <= flood.end and each.latency <= flood.deadline]
    rate = sum(each.is_right() for each in timely) / flood.seconds
    measured = f"{rate:.1f} useful answers a second, {rate / flood.peak:.0%} of the peak's {flood.peak:.1f}"
    return Target(subject, measured, f"over {LEAST_USEFUL:.0%}", rate > LEAST_USEFUL * flood.peak)


def check_refusals(subject: str, flood: OverloadRecord) -> Target:
    """A 504 is a refusal too, and a slow one."""
    times = sorted(each.latency for each in flood.during if each.status != 200) or [math.inf]
    median, p99 = statistics.median(times), times[len(times) * 99 // 100]
    measured = f"refusals take {median * 1000:,.1f} ms at the median, and {ms(p99)} at p99"
    return Target(
        subject, measured, f"a median under {ms(SLOWEST_REFUSAL_SECONDS)}", median < SLOWEST_REFUSAL_SECONDS
    )


def check_memory(subject: str, flood: OverloadRecord) -> Target:
    """The most in the last third of the flood, against the most in the middle third."""
    figures, met = [], True
    for name, sizes in flood.memory.items():
        third = len(sizes) // 3
        earlier, last = max(sizes[third:-third]), max(sizes[-third:])
        figures.append(f"{name} {last / 2**20:,.0f} MiB ({(last - earlier) / 2**20:+.1f})")
        met &= last - earlier <= max(MOST_GROWTH * earlier, MOST_GROWTH_BYTES)
    wanted = f"each grows at most {MOST_GROWTH:.0%} or {MOST_GROWTH_BYTES // 2**20} MiB in the last third"
    return Target(subject, ", ".join(figures), wanted, met)


def check_return_to_normal(subject: str, flood: OverloadRecord) -> Target:
    """A second is normal if all its requests are answered, at a median within half again of the usual."""
    usual = statistics.median(each.latency for each in flood.before)
    drained = max(flood.end, *(each.answered for each in flood.during))

    def is_normal(start: float) -> bool:
        own = [each for each in flood.after if start <= each.due < start + 1]
        answered = bool(own) and all(each.status == 200 for each in own)
        return answered and statistics.median(each.latency for each in own) <= 1.5 * usual

    delays = (tenths / 10 for tenths in range(int(10 * (max(each.due for each in flood.after) - drained))))
    normal = (d for d in delays if all(is_normal(drained + d + second) for second in range(NORMAL_SECONDS)))
    delay = next(normal, math.inf)
    measured = (
        f"drained in {drained - flood.end:.1f} s, and back to the usual {ms(usual)} {delay:.1f} s later"
    )
    return Target(subject, measured, f"within {LONGEST_RETURN_SECONDS} s", delay <= LONGEST_RETURN_SECONDS)


FIGURE_CHECKS = check_offered_load, check_throughput, check_refusals, check_memory, check_return_to_normal
