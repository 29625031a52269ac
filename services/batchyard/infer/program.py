"""The infer loop: whenever the device has room, cut the next batch and start it."""

import contextlib
import logging
import math
import queue
import signal
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from batchyard.broker.work import Work
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.infer.lanes import Lanes
from batchyard.infer.resident import ResidentModel
from batchyard.infer.runner import Runner, Running
from batchyard.messages import Stage, Ticket
from batchyard.policy import batches, runs
from batchyard.policy.residency import Limits
from batchyard.settings import Settings
from batchyard.stage import memory, metrics
from batchyard.stage.heartbeat import Roster
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.keeper import Keeper
from batchyard.stage.logbook import Logbook
from batchyard.stage.station import Station, Turn
from batchyard.tasks import loading

log = logging.getLogger(__name__)

DEPTH = 8
"""How many batches' length into a queue we look for items of like size."""
LONG_BATCH_SECONDS = 0.25
"""How often we look at the queues while a batch runs, so that no load waits for its end."""
RECONNECT_SECONDS = 0.5


class Alarm:
    """Wakes the loop. It is a queue, since that is safe to use from a signal handler."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()

    def sound(self) -> None:
        self._calls.put(None)

    def reset(self) -> None:
        while not self._calls.empty():
            self._calls.get()

    def wait(self, until: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=None if until == math.inf else max(until - time.monotonic(), 0))

    def pause(self, seconds: float) -> None:
        self.wait(time.monotonic() + seconds)
        self.reset()

    def relay(self, work: Work) -> None:
        """Passes on the bell. The loop does not block on it, because Redis times out up to 0.1 s late."""
        while True:
            try:
                if work.wait():
                    self.sound()
            except BrokerUnavailable:  # the heartbeat logs it
                time.sleep(RECONNECT_SECONDS)


class Infer:
    def __init__(self, settings: Settings, logbook: Logbook) -> None:
        self._alarm, self._lanes, self._pace = Alarm(), Lanes(metrics.count_device_time), batches.Averages()
        self._settings, self._logbook, self._stopping = settings, logbook, False
        self._station = Station(
            Stage.INFER, settings, logbook, self._build, _limits(settings), self._alarm.sound
        )
        self._runner = Runner(self._station, self._lanes, self._alarm.sound)
        self._station.steward.no_gpu = _no_gpu(settings)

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
        while not self._lanes.wait_for_room(seconds=LONG_BATCH_SECONDS):
            self._station.look()
        self._alarm.reset()
        if self._stopping:
            return None
        turn = self._station.next_turn(self._runner.underway())
        if turn is None:
            return self._alarm.wait(self._station.look_again_at)
        return self._start(turn)

    def _start(self, turn: Turn[ResidentModel] | Running) -> None:
        if isinstance(turn, Running):
            return self._runner.step(turn)
        lanes = 1 if turn.waiting.queue.is_solitary else turn.resident.lanes
        self._lanes.wait_for_room(lanes)
        jobs = self._station.claim(turn, DEPTH * turn.resident.revision.max_batch, partial(self._cut, turn))
        if jobs and turn.resident.takes_steps(turn.waiting.queue.kind):
            return self._runner.begin(turn, jobs)
        publish = partial(self._station.hand_on, turn.claim)
        return self._lanes.start(lanes, partial(self._compute, turn, jobs), publish)

    def _cut(self, turn: Turn[ResidentModel], tickets: Sequence[Ticket]) -> list[Ticket]:
        if turn.waiting.queue.is_solitary:
            return [tickets[0]]
        model = turn.resident
        batch = batches.cut_batch(tickets, model.revision.max_batch)
        if model.takes_steps(turn.waiting.queue.kind):  # others get their turns between its steps
            room = runs.room(self._runner.underway(), turn.waiting.queue, model.revision.max_batch)
            return batch[: min(room, model.longest_batch)]
        if model.revision.fixed_size:  # a shorter one would take as long
            return batch
        if model.revision.custom is None:
            return batches.trim_to_time(batch, self._pace.of(turn.waiting.queue))
        return (
            batch[: model.costs[turn.waiting.queue.kind].longest()]
            if self._station.steward.heartbeat.roster.is_shared
            else batch
        )

    def _compute(self, turn: Turn[ResidentModel], jobs: list[Job]) -> list[Outcome]:
        started, outcomes = time.monotonic(), list[Outcome]()
        try:
            outcomes = turn.resident.run(jobs)
        except Exception as error:  # a fault of our own, which must not strand the batch
            outcomes = [job.fail(error) for job in jobs]
        finally:
            queue, now = turn.waiting.queue, time.monotonic()
            if jobs and turn.resident.revision.custom:
                turn.resident.costs[queue.kind].record(len(jobs), now - started, now)
            elif jobs:
                self._pace.record(queue, now - started, sum(job.size for job in jobs))
            self._station.end(turn, now - started, outcomes)
        return outcomes

    def _build(self, fetched: loading.Fetched) -> ResidentModel:
        make_room = partial(self._station.steward.cache.shed, fetched.revision.id)
        return ResidentModel(self._settings, fetched, self._logbook, make_room)


def _no_gpu(settings: Settings) -> str | None:
    """Found out at the start, since a pool may have nothing to load for a long while."""
    try:
        if settings.device == "cuda":
            loading.choose_device(settings.device, "auto")
    except LoadError as error:
        log.error("%s, so no model will be loaded", error)
        return str(error)
    return None


def _limits(settings: Settings) -> Callable[[Roster], Limits]:
    """By default, a model that has the pool to itself may take whatever it can get."""
    alone = shared = Limits(settings.max_models or math.inf, settings.max_memory or math.inf)
    if not settings.max_memory:
        with contextlib.suppress(LoadError):  # there is no GPU, which each load will say
            shared = Limits(alone.models, memory.for_models(loading.choose_device(settings.device, "auto")))
    return lambda roster: shared if roster.is_shared else alone


def run(settings: Settings) -> None:
    infer = Infer(settings, Keeper(Stage.INFER, settings).fork())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: infer.stop())
    infer.run()
