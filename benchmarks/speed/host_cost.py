"""Measures the CPU time that a stack spends on each input, beside the time of the work that it cannot avoid.

Nothing is subtracted: the stack's figure includes its stand-in network, its supervisors and `serve` itself.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks import stack
from benchmarks.scenario import Target, alternating, print_row
from benchmarks.speed import comparison, reports
from benchmarks.speed.contestants import Contestant

RATE = "inputs a second"

Baseline = Callable[[], int]
"""A function that does some work in this process, and returns the number of inputs that it handled."""


@dataclass(frozen=True)
class CostResults:
    """The figures of each stack and baseline in each round. A cost is in CPU seconds for one input."""

    rounds: Mapping[str, Sequence[Mapping[str, float]]]

    def of(self, name: str, part: str = stack.TOTAL) -> list[float]:
        return [each[part] for each in self.rounds[name]]

    def at_most(self, wanted: float, title: str, subject: str, other: str, part: str = stack.TOTAL) -> Target:
        ratio, measured = comparison.median_ratio(self.of(subject, part), self.of(other, part))
        return Target(title, measured, f"at most {wanted}", ratio <= wanted)

    def show(self, unit: str) -> None:
        def cell(name: str, part: str) -> str:
            if part not in self.rounds[name][0]:
                return ""
            return reports.figure(statistics.median(self.of(name, part)) * (1 if part == RATE else 1e6))

        parts = list(next(iter(self.rounds.values()))[0])
        rows = ([name, *(cell(name, part) for part in parts)] for name in self.rounds)
        reports.table([f"CPU µs a {unit}", *parts], rows)


def run_rounds(
    stacks: Sequence[Contestant],
    inputs_per_request: int,
    baselines: Mapping[str, Baseline],
    options: comparison.ComparisonOptions,
) -> CostResults:
    """Give each frozen stack and each baseline one turn a round. A baseline's turn is a quarter as long."""
    by_name = {each.name: each for each in stacks}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in (*by_name, *baselines)}
    for number in range(options.rounds):
        for name in alternating(list(rounds), number):
            if name in baselines:
                rounds[name].append(_measure_baseline(baselines[name], options.seconds / 4))
            else:
                rounds[name].append(_measure_stack(by_name[name], inputs_per_request, options.seconds))
        totals = (f"{each[-1][stack.TOTAL] * 1e6:,.0f}" for each in rounds.values())
        print_row(f"round {number + 1}, CPU µs", "  ".join(totals))
    return CostResults(rounds)


def _measure_stack(contestant: Contestant, inputs_per_request: int, seconds: float) -> dict[str, float]:
    with comparison.thawed(contestant):
        before, started = stack.cpu_by_role(contestant.pid), time.perf_counter()
        inputs = len(contestant.send(seconds)) * inputs_per_request
        took, after = time.perf_counter() - started, stack.cpu_by_role(contestant.pid)
    return {role: (after[role] - before[role]) / inputs for role in after} | {RATE: inputs / took}


def _measure_baseline(work: Baseline, seconds: float) -> dict[str, float]:
    work()  # The caches are cold after another's turn.
    inputs, started = 0, time.process_time()
    while time.process_time() < started + seconds:
        inputs += work()
    return {stack.TOTAL: (time.process_time() - started) / inputs}
