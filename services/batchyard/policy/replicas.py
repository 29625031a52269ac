"""Decides which replica loads a model, and when a new replica is ready.

Two replicas that hold different models have twice the cache of two that hold the same ones. So a replica
leaves a model to a peer that has it, until that peer falls behind. Every `reports` argument holds the reports
of one stage's processes.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto

from batchyard.messages import ANY_DOMAIN, LoadState, ModelState, ProcessReport, Queue, QueueHead

MAX_WAIT_SECONDS: dict[LoadState, float] = {"cold": 1, "loaded": 1, "loading": 30}
"""How long an item may wait for another replica, by the model's state in that replica."""


class LoadDecision(Enum):
    """What a process does about a queue whose model it has not loaded."""

    SKIP = auto()
    """Leave the queue to another replica."""
    LOAD_IF_ROOM = auto()
    """Load a second copy, if that evicts no model that is in use."""
    LOAD = auto()


class WarmupState(Enum):
    """How far a new process has got with loading the pinned models."""

    COLD = auto()
    NO_WORSE_THAN_PEERS = auto()
    """It has failed to load only models that no peer holds. Waiting for those would block every rollout."""
    WARM = auto()


def decide_load(head: QueueHead, process: str, reports: Sequence[ProcessReport], now: float) -> LoadDecision:
    """Decide whether `process` should load the model of a queue."""
    queue, waited = head.queue, now - head.since
    if holding := holders(queue, process, reports):
        max_wait = min(MAX_WAIT_SECONDS[report.models[queue.revision].state] for report in holding)
        return LoadDecision.LOAD_IF_ROOM if waited >= max_wait else LoadDecision.SKIP
    chosen = min(_readers(queue, reports), key=lambda report: _rank(report, queue.revision), default=None)
    is_ours = chosen is None or chosen.process == process or waited >= MAX_WAIT_SECONDS["cold"]
    return LoadDecision.LOAD if is_ours else LoadDecision.SKIP


def holders(queue: Queue, process: str, reports: Sequence[ProcessReport]) -> list[ProcessReport]:
    """Return the other processes that can read the queue, and have loaded its model or are loading it."""
    others = (report for report in _readers(queue, reports) if report.process != process)
    return [r for r in others if queue.revision in r.models and _is_held(r.models[queue.revision].state)]


def ready_peers(queue: Queue, process: str, reports: Sequence[ProcessReport]) -> list[ProcessReport]:
    """Return the other ready processes that can read the queue.

    A process that is still warming up leaves to them every queue whose model it has not loaded.
    """
    return [each for each in _readers(queue, reports) if each.accepts_work and each.process != process]


def warmup_state(
    pinned: Iterable[str],
    states: Mapping[str, ModelState],
    peer_reports: Callable[[], Sequence[ProcessReport]],
) -> WarmupState:
    """Return whether a new process could replace its peers, judged by the `pinned` revisions."""
    not_loaded = {
        id: states.get(id, ModelState("cold")) for id in pinned if not (id in states and states[id].loads)
    }
    if not not_loaded:
        return WarmupState.WARM
    if not all(state.error for state in not_loaded.values()):
        return WarmupState.COLD
    others = (state for report in peer_reports() for id, state in report.models.items() if id in not_loaded)
    return (
        WarmupState.COLD if any(_is_held(each.state) for each in others) else WarmupState.NO_WORSE_THAN_PEERS
    )


def _readers(queue: Queue, reports: Sequence[ProcessReport]) -> list[ProcessReport]:
    """Return the processes that read the queue. A draining one reads only the queues of its shm domain."""
    return [
        report
        for report in reports
        if queue.shm_domain == report.shm_domain
        or (queue.shm_domain == ANY_DOMAIN and not report.is_draining)
    ]


def _is_held(state: LoadState) -> bool:
    return state in ("loaded", "loading")


def _rank(report: ProcessReport, revision: str) -> tuple[bool, int, int]:
    """Return a sort key by which the ready replica with the fewest models comes first.

    Every replica computes the same order, so they agree without talking to each other.
    """
    holding = sum(_is_held(state.state) for id, state in report.models.items() if id != revision)
    return not report.accepts_work, holding, zlib.crc32(f"{report.process}{revision}".encode())
