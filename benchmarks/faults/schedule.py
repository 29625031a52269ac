"""Plans which faults a seed gives, and where in the traffic they fall."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum

from batchyard.messages import Stage

SHORT_SECONDS, LONG_SECONDS = 2, 10
"""The lengths of a freeze. One is shorter than a process's lease, and the other is longer."""
MIN_REQUESTS_PER_FAULT = 50
"""The fewest requests for each fault. Fewer would all be answered before the fault found a target."""
AT_ONCE = 0.25
"""The share of the overlapping faults that follow the previous one with no traffic in between."""


class FaultAction(StrEnum):
    KILL = "SIGKILL"
    FREEZE = "SIGSTOP"
    RESTART_REDIS = "Redis killed, and back empty"
    FREEZE_REDIS = "Redis frozen"
    FLUSH_REDIS = "Redis flushed"
    CUT_CONNECTIONS = "Redis's connections cut"
    DELETE_TENSORS = "tensor files deleted"
    EMPTY_FOLDER = "shared-memory folder emptied"


WIPES = (
    FaultAction.RESTART_REDIS,
    FaultAction.FLUSH_REDIS,
    FaultAction.DELETE_TENSORS,
    FaultAction.EMPTY_FOLDER,
)


@dataclass(frozen=True)
class FaultKind:
    """An action, with its duration and, for a signal, its target."""

    action: FaultAction
    seconds: int = 0
    """How long the fault lasts before the injector undoes it."""
    stage: Stage | None = None
    with_supervisor: bool = False

    def __str__(self) -> str:
        target = f" {self.stage}{' and supervisor' * self.with_supervisor}" if self.stage else ""
        return f"{self.action}{target}" + (f", {self.seconds} s" if self.seconds else "")


_TARGETS = list(itertools.product(Stage, (False, True)))
KILLS = [FaultKind(FaultAction.KILL, 0, *target) for target in _TARGETS]
KINDS = [
    *KILLS,
    *(
        FaultKind(FaultAction.FREEZE, seconds, *target)
        for seconds in (SHORT_SECONDS, LONG_SECONDS)
        for target in _TARGETS
    ),
    FaultKind(FaultAction.RESTART_REDIS, SHORT_SECONDS),
    FaultKind(FaultAction.FREEZE_REDIS, SHORT_SECONDS),
    FaultKind(FaultAction.FREEZE_REDIS, LONG_SECONDS),
    FaultKind(FaultAction.FLUSH_REDIS),
    FaultKind(FaultAction.CUT_CONNECTIONS),
    FaultKind(FaultAction.DELETE_TENSORS),
    FaultKind(FaultAction.EMPTY_FOLDER),
]


@dataclass(frozen=True)
class PlannedFault:
    kind: FaultKind
    at: int
    """The fault is injected once this many requests have been sent."""
    request_range: range
    """The requests that belong to this fault. No later one is sent until it has been injected."""
    alone: bool
    """Whether the fault waits for a healthy stack, and the next waits until its requests are answered."""


def plan(seed: int, requests: int, faults: int) -> list[PlannedFault]:
    """Return faults that happen alone and are timed, followed by faults that overlap.

    If there are too few `faults` for both, the last round of overlapping ones, with one of every kind, is
    kept. In that round the wipes come first, or they would do the cleanup that the stack itself must do. The
    last range of requests has no fault of its own.
    """
    draws = random.Random(seed)
    lone = [*KINDS, *KILLS][: max(faults - len(KINDS), 0)]
    draws.shuffle(lone)
    rounds = itertools.chain.from_iterable(draws.sample(KINDS, len(KINDS)) for _ in itertools.count())
    last_round = sorted(
        draws.sample(KINDS, min(faults, len(KINDS))), key=lambda kind: kind.action not in WIPES
    )
    overlapping = [*itertools.islice(rounds, faults - len(lone) - len(last_round)), *last_round]
    planned: list[PlannedFault] = []
    for number, kind in enumerate([*lone, *overlapping]):
        request_range = range(requests * number // (faults + 1), requests * (number + 1) // (faults + 1))
        at_once = number > len(lone) and draws.random() < AT_ONCE
        at = planned[-1].at if at_once else request_range[int(len(request_range) * draws.uniform(0.1, 0.4))]
        planned.append(PlannedFault(kind, at, request_range, alone=number < len(lone)))
    return planned


@dataclass(frozen=True)
class InjectedFault:
    """A fault that has happened."""

    fault: PlannedFault
    time: float
    hit: int
    """How many items the target process was running, Redis held, or lost their tensor files."""
    blocks: int = 0
    """How many blocks Redis held when the fault was due, or 0 if another fault had taken Redis away."""
