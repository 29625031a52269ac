"""Holds the command line's options for the pool scenarios."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.scenario import ScenarioOptions


@dataclass(frozen=True)
class PoolOptions(ScenarioOptions):
    engine: str
    cases: Sequence[str]
    """The cases of `noisy` to run."""
    adapters: int
    rounds: int
    seconds: float
    """The length of each server's turn in a round of the fine-tune scenarios."""
    short_texts: bool
