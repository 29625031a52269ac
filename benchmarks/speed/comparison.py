"""Finds each peer's best setting, and runs servers in interleaved rounds, each frozen while another runs."""

import hashlib
import json
import math
import signal
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import psutil

from batchyard.system.hardware import usable_cpus
from benchmarks.paths import BUILD_DIR, ROOT
from benchmarks.processes import frozen, signal_all
from benchmarks.scenario import ScenarioOptions, Target, alternating, print_row
from benchmarks.speed import contestants
from benchmarks.speed.contestants import Entrant, Peer, Setting, Turn
from benchmarks.speed.workloads import Workload

WARM_SECONDS = 0.7
TUNING_SECONDS = 3
TUNED = BUILD_DIR / "tuned.json"
"""Delete it to try every setting again."""


@dataclass(frozen=True)
class RaceOptions(ScenarioOptions):
    rounds: int
    seconds: float


def at_its_best(peer: Peer, workload: Workload, batches: Sequence[int]) -> AbstractContextManager[Entrant]:
    """Each batch size is tried with one worker on all the cores, and with one on each. The rates are kept."""
    counts = [1] if peer is contestants.BATCHER else sorted({1, min(usable_cpus(), 8)})
    known = json.loads(TUNED.read_text()) if TUNED.exists() else {}
    if known.get("for") != (setup := _setup()):
        known = {"for": setup}
    keys = {Setting(b, n): f"{workload.name}: {peer.name}, {Setting(b, n)}" for n in counts for b in batches}
    for setting, key in keys.items():
        if key not in known:
            with contestants.peer(peer, setting, workload) as entrant:
                entrant.take_turn(WARM_SECONDS)
                known[key] = entrant.take_turn(TUNING_SECONDS).rate
            TUNED.write_text(json.dumps(known, indent=1))
            print_row(key, f"{known[key]:,.1f} requests/s")
    return contestants.peer(peer, max(keys, key=lambda setting: known[keys[setting]]), workload)


def _setup() -> str:
    """What the best settings depend on. A start of the machine stands for a change of its hardware."""
    files = [*sorted(ROOT.glob("benchmarks/peers/*.*")), ROOT / "requirements.lock"]
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()[:12]
    return f"{digest}, {usable_cpus()} cores, up since {psutil.boot_time() // 600:.0f}"


@contextmanager
def lined_up(*starts: AbstractContextManager[Entrant]) -> Iterator[list[Entrant]]:
    """Each is frozen once it has started, so that none pays for another's upkeep."""
    with ExitStack() as running:
        field = []
        for start in starts:
            field.append(entrant := running.enter_context(start))
            entrant.take_turn(2 * WARM_SECONDS)
            running.enter_context(frozen(entrant.processes()))
        yield field


@contextmanager
def awake(entrant: Entrant) -> Iterator[None]:
    signal_all(signal.SIGCONT, entrant.processes()[::-1])
    try:
        entrant.take_turn(WARM_SECONDS)
        yield
    finally:
        signal_all(signal.SIGSTOP, entrant.processes())


def race(field: Sequence[Entrant], options: RaceOptions) -> "Results":
    turns: dict[Entrant, list[Turn]] = {each: [] for each in field}
    for number in range(options.rounds):
        for entrant in alternating(field, number):
            with awake(entrant):
                turns[entrant].append(entrant.take_turn(options.seconds))
        print_row(f"round {number + 1}", "  ".join(f"{each[-1].rate:,.1f}" for each in turns.values()))
    return Results(turns)


@dataclass(frozen=True)
class Results:
    turns: Mapping[Entrant, Sequence[Turn]]

    def of(self, name: str, measure: str = "rate") -> list[float]:
        """One of `Turn`'s fields, round by round."""
        turns = next(turns for entrant, turns in self.turns.items() if entrant.name == name)
        return [getattr(turn, measure) for turn in turns]

    def median(self, name: str, measure: str = "rate") -> float:
        return statistics.median(self.of(name, measure))

    def fastest(self, peers: Sequence[Peer]) -> str:
        return max((each.name for each in peers), key=self.median)

    def at_least(
        self, wanted: float, other: str, subject: str = contestants.OURS, measure: str = "rate"
    ) -> Target:
        ratio, measured = self._ratio(subject, other, measure)
        return Target(self._title(subject, other, measure), measured, f"at least {wanted}", ratio >= wanted)

    def at_most(
        self, wanted: float, other: str, subject: str = contestants.OURS, measure: str = "p50"
    ) -> Target:
        ratio, measured = self._ratio(subject, other, measure)
        return Target(self._title(subject, other, measure), measured, f"at most {wanted}", ratio <= wanted)

    def _ratio(self, subject: str, other: str, measure: str) -> tuple[float, str]:
        """Round by round, so that the machine's drift cancels."""
        if all(each.name != other for each in self.turns):
            return math.nan, "not measured"
        ratios = [a / b for a, b in zip(self.of(subject, measure), self.of(other, measure), strict=True)]
        median = statistics.median(ratios)
        return median, f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    def _title(self, subject: str, other: str, measure: str) -> str:
        return f"{next(iter(self.turns)).workload.name}, {measure} of {subject} / {other}"
