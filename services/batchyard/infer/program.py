"""The infer loop: whenever the device has room, cut the next batch and start it."""

import signal
import threading
import time
from functools import partial

from batchyard.errors import BrokerUnavailable
from batchyard.infer.lanes import Lanes
from batchyard.infer.resident import ResidentModel
from batchyard.messages import Stage, Ticket
from batchyard.settings import Settings
from batchyard.stage import scheduler
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.station import Station, Turn

DEPTH = 1024
"""How far into a queue the scheduler looks for items of like size. No batch is larger."""


class Infer:
    def __init__(self, settings: Settings) -> None:
        self._station = Station(Stage.INFER, settings, partial(ResidentModel, settings))
        self._lanes = Lanes()
        self._pace = scheduler.Pace()

    def run(self, stopping: threading.Event) -> None:
        with self._station, self._lanes:
            while not stopping.is_set():
                try:
                    self._step()
                except BrokerUnavailable:  # the heartbeat logs it
                    stopping.wait(0.5)

    def _step(self) -> None:
        self._lanes.wait_for_room()
        turn = self._station.next_turn(DEPTH)
        if turn is None:
            return self._station.wait()
        lanes = turn.resident.lanes
        self._lanes.wait_for_room(lanes)
        tickets = self._cut(turn)
        jobs = self._station.claim(turn, tickets)
        return self._lanes.start(
            lanes, partial(self._compute, turn, tickets, jobs), partial(self._station.finish, turn)
        )

    def _cut(self, turn: Turn[ResidentModel]) -> list[Ticket]:
        batch = scheduler.cut_batch(turn.waiting.tickets, turn.resident.max_batch)
        if turn.resident.costs_by_size:
            return scheduler.trim_to_time(batch, self._pace.of(turn.waiting.queue))
        return batch

    def _compute(self, turn: Turn[ResidentModel], tickets: list[Ticket], jobs: list[Job]) -> list[Outcome]:
        started = time.perf_counter()
        outcomes = turn.resident.run(jobs)
        if jobs:
            elements = sum(ticket.size for ticket in tickets) * len(jobs) // len(tickets)
            self._pace.record(turn.waiting.queue, time.perf_counter() - started, elements)
        return outcomes


def run(settings: Settings) -> None:
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    Infer(settings).run(stopping)
