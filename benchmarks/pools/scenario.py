"""What a scenario is given, and how it reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.load import Sample, percentile

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    quick: bool
    engine: str

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full


@dataclass(frozen=True)
class Target:
    subject: str
    measured: str
    wanted: str
    met: bool

    def __str__(self) -> str:
        return f"{'met   ' if self.met else 'MISSED'} {self.subject}: {self.measured}; target {self.wanted}"


def say(label: str, figures: str) -> None:
    print(f"  {label:38} {figures}", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


def latencies(samples: Sequence[Sample]) -> str:
    if not samples:
        return "no requests"
    p50, p99, longest = (ms(percentile(samples, rank)) for rank in (50, 99, 100))
    return f"p50 {p50}, p99 {p99}, max {longest}, of {len(samples):,}"


def in_turn(pair: Sequence[T], number: int) -> Sequence[T]:
    """The order for a round. It alternates, so that a machine whose speed drifts favours neither."""
    return pair[::-1] if number % 2 else pair
