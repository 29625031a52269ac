"""The infer loop: whenever the device has room, cut the next batch and start it."""

import signal
import threading
import time
from collections.abc import Sequence
from functools import partial

from batchyard.engines.device_lock import own_time
from batchyard.errors import BrokerUnavailable
from batchyard.infer import device
from batchyard.infer.model import LoadedModel
from batchyard.infer.slots import ExecutionSlots
from batchyard.infer.streams import Runner, Running
from batchyard.infer.wakeup import RECONNECT_SECONDS, Wakeup
from batchyard.messages import QueueEntry, Stage
from batchyard.policy import batches, stream_limits
from batchyard.settings import Settings
from batchyard.stage import metrics
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.scheduler import BatchLease, Station
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.stage.supervisor.process import ProcessSupervisor
from batchyard.tasks import loading

DEPTH = 8
"""How many batches' length into a queue we look for items of like size."""
LONG_BATCH_SECONDS = 0.25
"""How often we look at the queues while a batch runs, so that no load waits for its end."""


class Infer:
    def __init__(self, settings: Settings, logbook: ActivityRecorder) -> None:
        self._alarm, self._lanes = Wakeup(), ExecutionSlots(metrics.count_device_time)
        self._settings, self._logbook, self._stopping = settings, logbook, False
        self._station = Station(
            Stage.INFER, settings, logbook, self._build, device.cache_limits(settings), self._alarm.sound
        )
        self._runner = Runner(self._station, self._lanes, self._alarm.sound)
        self._station.steward.no_gpu = device.why_no_gpu(settings)

    def stop(self) -> None:
        self._stopping = True
        self._alarm.sound()

    def run(self) -> None:
        threading.Thread(
            target=self._alarm.relay, args=(self._station.work,), name="bell", daemon=True
        ).start()
        with self._station, self._runner, self._lanes:
            while not self._stopping:
                try:
                    self._step()
                except BrokerUnavailable:
                    self._alarm.wait(time.monotonic() + RECONNECT_SECONDS)
            for turn in self._station.last_turns(self._runner.underway, self._alarm.pause):
                self._start(turn)

    def _step(self) -> None:
        """Waits for room on the device, asks the scheduler whose turn it is, and starts that."""
        while not self._lanes.wait_for_room(seconds=LONG_BATCH_SECONDS):
            self._station.look()
        self._alarm.reset()
        if self._stopping:
            return
        if turn := self._station.next_turn(self._runner.underway()):
            self._start(turn)
        else:
            self._alarm.wait(self._station.look_again_at)

    def _start(self, turn: BatchLease[LoadedModel] | Running) -> None:
        if isinstance(turn, Running):
            self._runner.step(turn)
        else:
            self._start_batch(turn)

    def _start_batch(self, turn: BatchLease[LoadedModel]) -> None:
        """Claims it, and has a lane compute it and hand it on."""
        model, queue = turn.resident, turn.waiting.queue
        lanes = 1 if queue.is_quarantine else model.concurrency
        self._lanes.wait_for_room(lanes)
        jobs = self._station.claim(turn, DEPTH * model.revision.max_batch, partial(self._cut, turn))
        if jobs and model.runs_in_steps(queue.kind):
            self._runner.begin(turn, jobs)
        else:
            hand_on = partial(self._station.hand_on, turn.claim)
            self._lanes.start(lanes, partial(self._compute, turn, jobs), hand_on)

    def _cut(self, turn: BatchLease[LoadedModel], tickets: Sequence[QueueEntry]) -> list[QueueEntry]:
        model, queue = turn.resident, turn.waiting.queue
        if queue.is_quarantine:
            return [tickets[0]]
        batch = batches.select_batch(tickets, model.revision.max_batch)
        if model.runs_in_steps(queue.kind):  # others get their turns between its steps
            room = stream_limits.admissible_items(self._runner.underway(), queue, model.revision.max_batch)
            return batch[: min(room, model.longest_batch)]
        if model.revision.fixed_size:  # a shorter one would take as long
            return batch
        if model.revision.custom and not self._station.steward.heartbeat.roster.is_shared:
            return batch
        sizes = model.cost_sizes([ticket.size for ticket in batch])
        return batch[: model.costs[queue.kind].fitting(sizes)]

    def _compute(self, turn: BatchLease[LoadedModel], jobs: list[Job]) -> list[Outcome]:
        started, outcomes = own_time(), list[Outcome]()
        try:
            outcomes = turn.resident.run(jobs)
        except Exception as error:  # a fault of our own, which must not strand the batch
            outcomes = [job.fail(error) for job in jobs]
        finally:
            model, seconds = turn.resident, own_time() - started
            if jobs:
                size = sum(model.cost_sizes([job.size for job in jobs]))
                model.costs[turn.waiting.queue.kind].record(size, seconds)
            self._station.end(turn, seconds, outcomes)
        return outcomes

    def _build(self, fetched: loading.FetchedRevision) -> LoadedModel:
        make_room = partial(self._station.steward.cache.evict_for, fetched.revision.id)
        return LoadedModel(self._settings, fetched, self._logbook, make_room)


def run(settings: Settings) -> None:
    infer = Infer(settings, ProcessSupervisor(Stage.INFER, settings).fork())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: infer.stop())
    infer.run()
