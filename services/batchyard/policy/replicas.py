"""Which replica loads a model. Two that hold different models have twice the room of two that do not."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto

from batchyard.messages import ANYWHERE, ModelState, Queue, Report, State, Waiting

BEHIND_SECONDS: dict[State, float] = {"cold": 1, "loaded": 1, "loading": 30}
"""How long an item may wait on another replica, by how the model stands there."""


class Stance(Enum):
    LEAVE = auto()
    HELP = auto()
    """Load it too, if that puts out no model that is in use."""
    LOAD = auto()


class Warmth(Enum):
    COLD = auto()
    NO_WORSE = auto()
    """It has failed to load only what no other holds. To wait for that would jam every rollout."""
    WARM = auto()


def stance(waiting: Waiting, process: str, reports: Sequence[Report], now: float) -> Stance:
    """What a process does about a queue whose model it lacks. `reports` are its stage's."""
    queue, waited = waiting.queue, now - waiting.since
    if held := holders(queue, process, reports):
        patience = min(BEHIND_SECONDS[report.models[queue.revision].state] for report in held)
        return Stance.HELP if waited >= patience else Stance.LEAVE
    chosen = min(_readers(queue, reports), key=lambda report: _rank(report, queue.revision), default=None)
    is_ours = chosen is None or chosen.process == process or waited >= BEHIND_SECONDS["cold"]
    return Stance.LOAD if is_ours else Stance.LEAVE


def holders(queue: Queue, process: str, reports: Sequence[Report]) -> list[Report]:
    """The other processes that can run the queue's items, or soon will."""
    others = (report for report in _readers(queue, reports) if report.process != process)
    return [r for r in others if queue.revision in r.models and _is_held(r.models[queue.revision].state)]


def stand_ins(queue: Queue, process: str, reports: Sequence[Report]) -> list[Report]:
    """The other processes that can read the queue and are ready. One that is not leaves them the rest."""
    return [each for each in _readers(queue, reports) if each.takes_more and each.process != process]


def warmth(
    pinned: Iterable[str], states: Mapping[str, ModelState], colleagues: Callable[[], Sequence[Report]]
) -> Warmth:
    """How far a new process could stand in for the others of its stage."""
    lacking = {
        id: states.get(id, ModelState("cold")) for id in pinned if not (id in states and states[id].loads)
    }
    if not lacking:
        return Warmth.WARM
    if not all(state.error for state in lacking.values()):
        return Warmth.COLD
    others = (state for report in colleagues() for id, state in report.models.items() if id in lacking)
    return Warmth.COLD if any(_is_held(each.state) for each in others) else Warmth.NO_WORSE


def _readers(queue: Queue, reports: Sequence[Report]) -> list[Report]:
    """One that is leaving reads only what is at its place."""
    return [
        report
        for report in reports
        if queue.place == report.place or (queue.place == ANYWHERE and not report.is_leaving)
    ]


def _is_held(state: State) -> bool:
    return state in ("loaded", "loading")


def _rank(report: Report, revision: str) -> tuple[bool, int, int]:
    """The emptiest that is ready. Every replica works out the same order, so they need not talk."""
    held = sum(_is_held(state.state) for id, state in report.models.items() if id != revision)
    return not report.takes_more, held, zlib.crc32(f"{report.process}{revision}".encode())
