"""One process's post in the pipeline: it takes turns among the queues, and hands results on."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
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
from batchyard.tasks import loading
from batchyard.transport import Transport

log = logging.getLogger(__name__)

STAND_BACK_SECONDS = 0.02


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
            report=lambda: Report(stage, settings.template, self._cache.states(), self._transport.place),
            follow=lambda current: self._cache.follow(current),
        )
        self._cache: Cache[R] = Cache(partial(self._load, load), settings.max_models, self._heartbeat.hurry)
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
        """None when nothing can run here. It starts the loads that waiting items need."""
        while True:
            queues, neighbour = self._work.snapshot(depth)
            ready, unready = [], []
            for each in queues:
                state = self._cache.want(each.queue.revision)
                if state.state == "loaded":
                    ready.append(each)
                else:
                    unready.append((each, state.error))
            if unready:
                self._pass_over(unready, idle=not ready)
            if not ready:
                return None
            waiting = scheduler.next_queue(ready, self._last_turn)
            if resident := self._cache.acquire(waiting.queue.revision):
                return Turn(waiting, resident, neighbour)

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

    def _load(self, load: Callable[[Revision], R], id: str) -> R:
        revision = self._work.revision(id)
        try:
            return load(revision)
        except BaseException:
            loading.unload(revision)  # so that the next try reads the code that its author has mended
            raise

    def _pass_over(self, unready: list[tuple[Waiting, str | None]], idle: bool) -> None:
        """Leaves items to a process that has their model. With none, those whose load failed are refused."""
        colleagues = self._work.colleagues()
        for waiting, error in unready:
            if any(scheduler.can_run(report, waiting.queue) for report in colleagues):
                if idle:  # we may have taken the call that was meant for it: ring again, and stand back
                    self._heartbeat.hurry()
                    time.sleep(STAND_BACK_SECONDS)
            elif error:
                refusal = LoadError(f"the model cannot be loaded: {error}")
                self._hand_on([job.fail(refusal) for job in self._claim(waiting, waiting.tickets, False)])

    def _claim(self, waiting: Waiting, tickets: Sequence[Ticket], neighbour: bool) -> list[Job]:
        self._last_turn[scheduler.line_of(waiting.queue)] = next(self._turns)
        won = self._work.claim(waiting.queue, tickets)
        return [Job(each, self._stage, waiting.queue, self._transport, neighbour) for each in won]

    def _hand_on(self, outcomes: Sequence[Outcome]) -> None:
        for item in self._work.advance(outcomes) if outcomes else ():
            if self._stage.following:
                self._transport.discard(item, self._stage.following)
