"""Which faults a seed gives, and where in the traffic they fall."""

import itertools
import random
from dataclasses import dataclass
from enum import StrEnum

from batchyard.messages import Stage

SHORT_SECONDS, LONG_SECONDS = 2, 10
"""On either side of the time after which a silent process is given up."""
SHORTEST_STRETCH = 50
"""Of requests for each fault. Fewer would be answered before it had been aimed."""
AT_ONCE = 0.25
"""The share of the storm's faults that follow the last with no traffic in between."""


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
    action: FaultAction
    seconds: int = 0
    """Until the harness undoes it."""
    stage: Stage | None = None
    with_supervisor: bool = False

    def __str__(self) -> str:
        victim = f" {self.stage}{' and supervisor' * self.with_supervisor}" if self.stage else ""
        return f"{self.action}{victim}" + (f", {self.seconds} s" if self.seconds else "")


_VICTIMS = list(itertools.product(Stage, (False, True)))
KILLS = [FaultKind(FaultAction.KILL, 0, *victim) for victim in _VICTIMS]
KINDS = [
    *KILLS,
    *(
        FaultKind(FaultAction.FREEZE, seconds, *victim)
        for seconds in (SHORT_SECONDS, LONG_SECONDS)
        for victim in _VICTIMS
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
    """It strikes once this many requests have been sent."""
    request_range: range
    """Its own requests. None beyond them is sent before it has struck."""
    alone: bool
    """It strikes a whole stack, and the next waits until its stretch has been answered."""


def plan(seed: int, requests: int, faults: int) -> list[PlannedFault]:
    """Lone faults, which are timed, and then a storm in which they overlap.

    The storm's last round, with one of every kind, has the first call on `faults`. Its wipes come before the
    rest, or they would do the clearing up that the stack must do. The last stretch has no fault of its own.
    """
    draws = random.Random(seed)
    lone = [*KINDS, *KILLS][: max(faults - len(KINDS), 0)]
    draws.shuffle(lone)
    rounds = itertools.chain.from_iterable(draws.sample(KINDS, len(KINDS)) for _ in itertools.count())
    last_round = sorted(
        draws.sample(KINDS, min(faults, len(KINDS))), key=lambda kind: kind.action not in WIPES
    )
    storm = [*itertools.islice(rounds, faults - len(lone) - len(last_round)), *last_round]
    planned: list[PlannedFault] = []
    for number, kind in enumerate([*lone, *storm]):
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
    """The items that its victim was running, that Redis held, or whose files it deleted."""
