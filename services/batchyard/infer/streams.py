"""Keeps the batches that are under way, gives each step a lane, and sends on what it gave."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from batchyard.engines.device_lock import own_time
from batchyard.errors import BrokerUnavailable
from batchyard.infer.model import LoadedModel
from batchyard.infer.slots import ExecutionSlots
from batchyard.infer.streaming_batch import Run, Step
from batchyard.messages import read_chunk_id
from batchyard.policy.stream_limits import StreamProgress
from batchyard.stage import metrics
from batchyard.stage.jobs import Job, timings_of
from batchyard.stage.scheduler import BatchLease, Station

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Running(StreamProgress):
    """It keeps its turn open, and so its model loaded, until it is over."""

    turn: BatchLease[LoadedModel]
    run: Run


class Runner:
    def __init__(
        self, station: Station[LoadedModel], lanes: ExecutionSlots, on_change: Callable[[], None]
    ) -> None:
        self._station, self._lanes, self._on_change = station, lanes, on_change
        self._running: list[Running] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for running in self.underway():
            running.run.close()

    def underway(self) -> list[Running]:
        return self._running.copy()

    def begin(self, turn: BatchLease[LoadedModel], jobs: Sequence[Job]) -> None:
        model = turn.resident
        sizes = model.revision.max_batch, model.longest_batch
        running = Running(turn.waiting, len(jobs), time.monotonic(), True, *sizes, turn, model.begin(jobs))
        self._running.append(running)
        self._station.steward.cache.count_streams(turn.waiting.queue.revision, 1)
        self.step(running)

    def step(self, running: Running) -> None:
        running.is_stepping = True
        lanes = 1 if running.head.queue.is_quarantine else running.turn.resident.concurrency
        self._lanes.wait_for_room(lanes)
        self._lanes.start(lanes, partial(self._compute, running), partial(self._publish, running))

    def _compute(self, running: Running) -> Step:
        started = own_time()
        try:
            return running.run.step()
        except Exception:  # a fault of our own, which must not leave the batch under way for good
            log.exception("a batch was lost")
            running.run.close()
            return Step()
        finally:
            self._station.charge(running.turn, own_time() - started)

    def _publish(self, running: Running, step: Step) -> None:
        """Each step opens a new claim. An old one that stayed open would hide the loss of later ones."""
        work, turn, run = self._station.work, running.turn, running.run
        firsts = [each for each in step.chunks if read_chunk_id(each.entry.item)[1] == 0]
        if timings := timings_of([*firsts, *step.ends]):  # a stream counts once, as its first chunk
            metrics.of(turn.model).passed_on(timings)
        before, turn.claim = turn.claim, work.open_claim()
        try:
            run.drop(work.emit_chunks(turn.claim, run.items, step.chunks))
            if step.ends:
                work.commit(step.ends)
        except BrokerUnavailable as error:  # their gateways will hear that they are lost
            log.warning("%d streams could not be handed on: %s", len(run.items) + len(step.ends), error)
            run.drop(set(run.items))
        finally:
            work.close_claim(before)
            self._rest(running)

    def _rest(self, running: Running) -> None:
        if running.run.is_over:
            self._running.remove(running)
            self._station.steward.cache.count_streams(running.head.queue.revision, -1)
            self._station.end(running.turn, 0, ())
            self._station.work.close_claim(running.turn.claim)
        else:
            running.items, running.since = len(running.run.items), time.monotonic()
            running.safe_size, running.is_stepping = running.turn.resident.longest_batch, False
        self._on_change()
