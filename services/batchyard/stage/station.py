"""One process's post in the pipeline: it takes turns among the queues, and hands results on."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Self

from batchyard.broker.work import Work
from batchyard.errors import BrokerUnavailable, LoadError, SetupError
from batchyard.messages import Report, Revision, Stage, Ticket, Waiting
from batchyard.settings import Settings
from batchyard.shm import SharedFolder
from batchyard.stage import scheduler
from batchyard.stage.cache import Cache, R
from batchyard.stage.heartbeat import Heartbeat
from batchyard.stage.jobs import Job, Outcome
from batchyard.transport import Transport

log = logging.getLogger(__name__)


@dataclass
class Turn(Generic[R]):
    """The queue whose turn it is, and what runs its items. Every turn must be given to `Station.finish`."""

    waiting: Waiting
    resident: R
    neighbour: bool


class Station(Generic[R]):
    def __init__(self, stage: Stage, settings: Settings, load: Callable[[Revision], R]) -> None:
        if settings.pool is None:
            raise SetupError("BATCHYARD_POOL is not set: it names the pool that this process works for")
        try:
            self._transport = Transport(SharedFolder(settings.shm_dir))
        except OSError as error:
            raise SetupError(f"cannot use {settings.shm_dir} for shared memory: {error.strerror}") from None
        self._stage = stage
        self._work = Work(*settings.redis, settings.pool, stage, self._transport.place)
        self._heartbeat = Heartbeat(
            self._work,
            self._transport,
            settings.pool,
            report=lambda: Report(stage, settings.template, self._cache.states()),
            follow=lambda current: self._cache.follow(current),
        )
        self._cache: Cache[R] = Cache(
            lambda id: load(self._work.revision(id)), settings.max_models, self._heartbeat.hurry
        )
        self._turns = itertools.count()
        self._last_turn: dict[scheduler.Line, int] = {}
        self.bells, self.wait = self._work.bells, self._work.wait

    def __enter__(self) -> Self:
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.stop()
        self._cache.close()

    def next_turn(self, depth: int) -> Turn[R] | None:
        """None when nothing can run. On the way it starts loads, and refuses the items of failed ones."""
        while True:
            queues, neighbour = self._work.snapshot(depth)
            if not (ready := [each for each in queues if self._cache.want(each.queue.revision)]):
                return None
            waiting = scheduler.next_queue(ready, self._last_turn)
            try:
                if resident := self._cache.acquire(waiting.queue.revision):
                    return Turn(waiting, resident, neighbour)
            except LoadError as error:
                refusal = LoadError(f"the model cannot be loaded: {error}")
                self._hand_on([job.fail(refusal) for job in self._claim(waiting, waiting.tickets, False)])

    def claim(self, turn: Turn[R], tickets: Sequence[Ticket]) -> list[Job]:
        """May win fewer than it asks for, or none."""
        try:
            return self._claim(turn.waiting, tickets, turn.neighbour)
        except BrokerUnavailable:
            return []

    def finish(self, turn: Turn[R], outcomes: Sequence[Outcome]) -> None:
        try:
            self._hand_on(outcomes)
        except BrokerUnavailable as error:
            log.warning("%d results could not be handed on: %s", len(outcomes), error)
        finally:
            self._cache.release(turn.waiting.queue.revision)

    def _claim(self, waiting: Waiting, tickets: Sequence[Ticket], neighbour: bool) -> list[Job]:
        self._last_turn[scheduler.line_of(waiting.queue)] = next(self._turns)
        won = self._work.claim(waiting.queue, tickets)
        return [Job(each, self._stage, waiting.queue, self._transport, neighbour) for each in won]

    def _hand_on(self, outcomes: Sequence[Outcome]) -> None:
        for item in self._work.advance(outcomes) if outcomes else ():
            if self._stage.following:
                self._transport.discard(item, self._stage.following)
