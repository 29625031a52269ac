"""Which replica loads a model. Two that hold different models have twice the room of two that do not."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto

from batchyard.messages import ANY_DOMAIN, LoadState, ModelState, ProcessReport, Queue, QueueHead

BEHIND_SECONDS: dict[LoadState, float] = {"cold": 1, "loaded": 1, "loading": 30}
"""How long an item may wait on another replica, by how the model stands there."""


class LoadDecision(Enum):
    SKIP = auto()
    LOAD_IF_ROOM = auto()
    """Load it too, if that puts out no model that is in use."""
    LOAD = auto()


class WarmupState(Enum):
    COLD = auto()
    NO_WORSE_THAN_PEERS = auto()
    """It has failed to load only what no other holds. To wait for that would jam every rollout."""
    WARM = auto()


def decide_load(
    waiting: QueueHead, process: str, reports: Sequence[ProcessReport], now: float
) -> LoadDecision:
    """What a process does about a queue whose model it lacks. `reports` are its stage's."""
    queue, waited = waiting.queue, now - waiting.since
    if held := holders(queue, process, reports):
        patience = min(BEHIND_SECONDS[report.models[queue.revision].state] for report in held)
        return LoadDecision.LOAD_IF_ROOM if waited >= patience else LoadDecision.SKIP
    chosen = min(_readers(queue, reports), key=lambda report: _rank(report, queue.revision), default=None)
    is_ours = chosen is None or chosen.process == process or waited >= BEHIND_SECONDS["cold"]
    return LoadDecision.LOAD if is_ours else LoadDecision.SKIP


def holders(queue: Queue, process: str, reports: Sequence[ProcessReport]) -> list[ProcessReport]:
    """The other processes that can run the queue's items, or soon will."""
    others = (report for report in _readers(queue, reports) if report.process != process)
    return [r for r in others if queue.revision in r.models and _is_held(r.models[queue.revision].state)]


def ready_peers(queue: Queue, process: str, reports: Sequence[ProcessReport]) -> list[ProcessReport]:
    """The other processes that can read the queue and are ready. One that is not leaves them the rest."""
    return [each for each in _readers(queue, reports) if each.takes_more and each.process != process]


def warmup_state(
    pinned: Iterable[str], states: Mapping[str, ModelState], colleagues: Callable[[], Sequence[ProcessReport]]
) -> WarmupState:
    """How far a new process could stand in for the others of its stage."""
    lacking = {
        id: states.get(id, ModelState("cold")) for id in pinned if not (id in states and states[id].loads)
    }
    if not lacking:
        return WarmupState.WARM
    if not all(state.error for state in lacking.values()):
        return WarmupState.COLD
    others = (state for report in colleagues() for id, state in report.models.items() if id in lacking)
    return (
        WarmupState.COLD if any(_is_held(each.state) for each in others) else WarmupState.NO_WORSE_THAN_PEERS
    )


def _readers(queue: Queue, reports: Sequence[ProcessReport]) -> list[ProcessReport]:
    """One that is leaving reads only what is at its place."""
    return [
        report
        for report in reports
        if queue.shm_domain == report.place or (queue.shm_domain == ANY_DOMAIN and not report.is_leaving)
    ]


def _is_held(state: LoadState) -> bool:
    return state in ("loaded", "loading")


def _rank(report: ProcessReport, revision: str) -> tuple[bool, int, int]:
    """The emptiest that is ready. Every replica works out the same order, so they need not talk."""
    held = sum(_is_held(state.state) for id, state in report.models.items() if id != revision)
    return not report.takes_more, held, zlib.crc32(f"{report.process}{revision}".encode())
