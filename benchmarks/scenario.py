"""Runs scenarios and prints their results.

A scenario is a module whose docstring describes its method, and whose `run(options)` returns its targets.
"""

import sys
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn, TypeVar

from batchyard.system.hardware import usable_cpus
from benchmarks.load import Sample, percentile

T = TypeVar("T")


@dataclass(frozen=True)
class ScenarioOptions:
    quick: bool

    def size(self, full: T, quick: T) -> T:
        """Return the value for a full run, or the one for `--quick`."""
        return quick if self.quick else full


@dataclass(frozen=True)
class Target:
    """A measured result, the goal for it, and whether that goal was met."""

    subject: str
    measured: str
    wanted: str
    met: bool

    def __str__(self) -> str:
        return f"{'met   ' if self.met else 'MISSED'} {self.subject}: {self.measured}; target {self.wanted}"


def parse_arguments(
    parser: ArgumentParser, scenarios: Mapping[str, ModuleType]
) -> tuple[dict[str, ModuleType], Namespace]:
    """Add the arguments that every benchmark has, and return the chosen scenarios and all the arguments."""
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(scenarios)}; or all")
    parser.add_argument("--quick", action="store_true", help="a trial of the scripts, too small to judge by")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.scenarios if name not in scenarios]:
        parser.error(f"there is no scenario {unknown[0]!r}: choose from {', '.join(scenarios)}")
    return {name: scenarios[name] for name in arguments.scenarios or scenarios}, arguments


def run_all(scenarios: Mapping[str, ModuleType], options: ScenarioOptions) -> NoReturn:
    """Run the scenarios, print a summary, and exit with status 1 if any target was missed."""
    targets = [target for name, module in scenarios.items() for target in _run(name, module, options)]
    print(f"\nOn {usable_cpus()} cores{', in a quick trial' if options.quick else ''}:", *targets, sep="\n")
    sys.exit(0 if all(target.met for target in targets) else 1)


def _run(name: str, module: ModuleType, options: ScenarioOptions) -> list[Target]:
    print(f"\n== {name}: {str(module.__doc__).splitlines()[0]}", flush=True)
    started = time.monotonic()
    try:
        targets: list[Target] = module.run(options)
    except Exception:  # One failed scenario must not stop the others.
        traceback.print_exc()
        targets = [Target(name, "the run failed", "a run to its end", met=False)]
    print(*targets, f"({time.monotonic() - started:.0f} s)", sep="\n", flush=True)
    return targets


def print_row(label: str, figures: str) -> None:
    print(f"  {label:38} {figures}", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


def latencies(samples: Sequence[Sample]) -> str:
    if not samples:
        return "no requests"
    p50, p99, longest = (ms(percentile(samples, rank)) for rank in (50, 99, 100))
    return f"p50 {p50}, p99 {p99}, max {longest}, of {len(samples):,}"


def alternating(pair: Sequence[T], number: int) -> Sequence[T]:
    """Return the order for a round. It is reversed in odd rounds, so that drift in speed favours nobody."""
    return pair[::-1] if number % 2 else pair
