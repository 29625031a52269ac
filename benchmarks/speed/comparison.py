"""Compares servers in interleaved rounds, and finds each peer's best setting beforehand.

In a round, each contestant has one turn while the others are frozen. Ratios are taken within a round, so that
drift in the machine's speed cancels out.
"""

import hashlib
import json
import math
import signal
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field

import psutil

from batchyard.system.hardware import usable_cpus
from benchmarks.paths import BUILD_DIR, ROOT
from benchmarks.processes import signal_all
from benchmarks.scenario import ScenarioOptions, Target, alternating, print_row
from benchmarks.speed import contestants
from benchmarks.speed.contestants import Contestant, Peer, PeerSetting, TurnResult
from benchmarks.speed.workloads import Workload

WARM_SECONDS = 0.7
TUNING_SECONDS = 3
TUNED = BUILD_DIR / "tuned.json"
"""The rates of the peers' settings. Delete this file to try every setting again."""
GROUPS = "batchyard", "bare", "mosec-onnx", "torch-peers", "variants", "release"
"""The groups of contestants that `--only` can name. Batchyard on default settings always runs."""


@dataclass(frozen=True)
class ComparisonOptions(ScenarioOptions):
    rounds: int
    seconds: float
    only: Collection[str] | None = field(default=None, kw_only=True)
    """The groups of contestants that run beside Batchyard, or None for all of them."""

    def includes(self, group: str) -> bool:
        assert group in GROUPS
        return self.only is None or group in self.only


def start_tuned_peer(
    peer: Peer, workload: Workload, batches: Sequence[int]
) -> AbstractContextManager[Contestant]:
    """Start a peer with its fastest setting.

    Each batch size is tried with one worker for all the cores, and with a worker for each. The rates are
    cached.
    """
    counts = [1] if peer is contestants.BATCHER else sorted({1, min(usable_cpus(), 8)})
    known = json.loads(TUNED.read_text()) if TUNED.exists() else {}
    if known.get("for") != (setup := _tuning_key()):
        known = {"for": setup}
    keys = {
        PeerSetting(b, n): f"{workload.name}: {peer.name}, {PeerSetting(b, n)}"
        for n in counts
        for b in batches
    }
    for setting, key in keys.items():
        if key not in known:
            with contestants.start_peer(peer, setting, workload) as contestant:
                contestant.take_turn(WARM_SECONDS)
                known[key] = contestant.take_turn(TUNING_SECONDS).rate
            TUNED.write_text(json.dumps(known, indent=1))
            print_row(key, f"{known[key]:,.1f} requests/s")
    return contestants.start_peer(peer, max(keys, key=lambda setting: known[keys[setting]]), workload)


def _tuning_key() -> str:
    """Return what the best settings depend on. The boot time stands in for a change of hardware."""
    files = [*sorted(ROOT.glob("benchmarks/peers/*.*")), ROOT / "requirements.lock"]
    digest = hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()[:12]
    return f"{digest}, {usable_cpus()} cores, up since {psutil.boot_time() // 600:.0f}"


@contextmanager
def start_all(*starts: AbstractContextManager[Contestant]) -> Iterator[list[Contestant]]:
    """Start, warm up and freeze each contestant in turn, so that none pays for another's idle work."""
    with ExitStack() as running:
        started = []
        for start in starts:
            started.append(contestant := running.enter_context(start))
            contestant.take_turn(2 * WARM_SECONDS)
            running.callback(_resume, contestant)
            signal_all(signal.SIGSTOP, contestant.processes())
        yield started


@contextmanager
def thawed(contestant: Contestant) -> Iterator[None]:
    """Resume a frozen contestant and warm it up, and freeze it again after the block."""
    _resume(contestant)
    try:
        contestant.take_turn(WARM_SECONDS)
        yield
    finally:
        signal_all(signal.SIGSTOP, contestant.processes())


def _resume(contestant: Contestant) -> None:
    """Resume children before their parents, so that no supervisor sees its child hang."""
    signal_all(signal.SIGCONT, contestant.processes()[::-1])


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, str]:
    """Return the median of the rounds' ratios, and a description that includes their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    median = statistics.median(ratios)
    return median, f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def run_rounds(started: Sequence[Contestant], options: ComparisonOptions) -> "ComparisonResults":
    turns: dict[Contestant, list[TurnResult]] = {each: [] for each in started}
    for number in range(options.rounds):
        for contestant in alternating(started, number):
            with thawed(contestant):
                turns[contestant].append(contestant.take_turn(options.seconds))
        print_row(f"round {number + 1}", "  ".join(f"{each[-1].rate:,.1f}" for each in turns.values()))
    return ComparisonResults(turns)


@dataclass(frozen=True)
class ComparisonResults:
    """Every contestant's turns, in the order of the rounds."""

    turns: Mapping[Contestant, Sequence[TurnResult]]

    def of(self, name: str, measure: str = "rate") -> list[float]:
        """Return one field of a contestant's `TurnResult` for each round."""
        turns = next(turns for contestant, turns in self.turns.items() if contestant.name == name)
        return [getattr(turn, measure) for turn in turns]

    def median(self, name: str, measure: str = "rate") -> float:
        return statistics.median(self.of(name, measure))

    def fastest(self, peers: Sequence[Peer]) -> str:
        return max((each.name for each in peers), key=self.median)

    def at_least(
        self, wanted: float, other: str, subject: str = contestants.BATCHYARD, measure: str = "rate"
    ) -> Target:
        ratio, measured = self._ratio(subject, other, measure)
        return Target(self._title(subject, other, measure), measured, f"at least {wanted}", ratio >= wanted)

    def at_most(
        self, wanted: float, other: str, subject: str = contestants.BATCHYARD, measure: str = "p50"
    ) -> Target:
        ratio, measured = self._ratio(subject, other, measure)
        return Target(self._title(subject, other, measure), measured, f"at most {wanted}", ratio <= wanted)

    def _ratio(self, subject: str, other: str, measure: str) -> tuple[float, str]:
        if all(each.name != other for each in self.turns):
            return math.nan, "not measured"
        return median_ratio(self.of(subject, measure), self.of(other, measure))

    def _title(self, subject: str, other: str, measure: str) -> str:
        return f"{next(iter(self.turns)).workload.name}, {measure} of {subject} / {other}"
