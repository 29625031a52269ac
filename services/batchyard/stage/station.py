"""One process's post in the pipeline: it takes turns among the queues, and hands results on."""

import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Self

from msgspec.structs import replace

from batchyard.broker.work import Onward, Snapshot, Work
from batchyard.errors import BrokerUnavailable, LoadError, SetupError
from batchyard.messages import Order, Report, Revision, Stage, Ticket, Waiting
from batchyard.policy import replicas, scheduler
from batchyard.policy.batches import GROUP_ITEMS, Averages
from batchyard.policy.replicas import Stance
from batchyard.policy.residency import Limits, Need
from batchyard.policy.scheduler import Candidate, Ledger
from batchyard.policy.shares import Shares
from batchyard.settings import Settings
from batchyard.shm import SharedFolder
from batchyard.stage.cache import Cache, R
from batchyard.stage.checker import Checker
from batchyard.stage.heartbeat import Heartbeat, Roster
from batchyard.stage.jobs import Job, Outcome
from batchyard.tasks import loading
from batchyard.transport import Allowance, Transport

log = logging.getLogger(__name__)

LOOK_AGAIN_SECONDS = 0.05
"""While items wait for a load, whose rules turn on time and on other replicas."""
SWITCH_SECONDS = 0.0002
"""A batch gives up the GIL at every operation. By default, a load would keep it for 5 ms each time."""


@dataclass
class Turn(Generic[R]):
    """The queue whose turn it is, and what runs its items. Every turn must be given to `Station.end`."""

    waiting: Waiting
    resident: R
    room: int
    """The most items that the model's share of the following stage has room for."""
    allowance: Allowance


class Station(Generic[R]):
    def __init__(
        self,
        stage: Stage,
        settings: Settings,
        build: Callable[[loading.Fetched], R],
        limits: Limits,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        if settings.pool is None:
            raise SetupError("BATCHYARD_POOL is not set: it names the pool that this process works for")
        try:
            folder = SharedFolder(settings.shm_dir)
        except OSError as error:
            raise SetupError(f"cannot use {settings.shm_dir} for shared memory: {error.strerror}") from None
        self._stage, self._template, self._transport = stage, settings.template, Transport(folder)
        self._budget = min(settings.shm_size, folder.capacity()) // 2  # two stages write there
        self.work = Work(*settings.redis, settings.pool, stage, folder.id)
        self._heartbeat = Heartbeat(self.work, self._transport, settings.pool, self._report, self._follow)

        def changed() -> None:
            self._heartbeat.hurry()
            on_change()

        reading = {"settings": settings, "read_files": self.work.files}
        fetch = partial(loading.fetch, **reading, weights=stage is Stage.INFER)  # type: ignore[arg-type]
        self.cache: Cache[R] = Cache(fetch, build, limits, changed)
        self._checker = Checker(partial(loading.check, **reading), self._heartbeat.hurry)  # type: ignore[arg-type]
        self._ledger, self._item_bytes = Ledger(), Averages()
        self._colleagues: tuple[float, list[Report]] = -math.inf, []
        self.look_again_at = math.inf
        """After `next_turn` has found nothing: when it might, though no bell has rung."""

    def __enter__(self) -> Self:
        sys.setswitchinterval(SWITCH_SECONDS)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.stop()
        self.cache.close()

    @property
    def is_shared(self) -> bool:
        return self._heartbeat.roster.is_shared

    def next_turn(self) -> Turn[R] | None:
        """None when nothing can run here. It starts the loads that waiting items need."""
        while True:
            snapshot = self._look()
            revisions, refused = self._provide_for(snapshot)
            shares = Shares(snapshot.ahead, self._budget)
            ready = [each for each in snapshot.queues if self.cache.is_ready(each.queue.revision)]
            candidates = [
                self._candidate(each, revisions[each.queue.revision], snapshot.now)
                for each in ready
                if each.queue.revision in revisions and self._room(each, shares)
            ]
            if chosen := scheduler.choose(candidates, snapshot.now):
                if resident := self.cache.acquire(chosen.waiting.queue.revision):
                    allowance = Allowance(shares.unspent(self._transport.place) if snapshot.neighbour else 0)
                    return Turn(chosen.waiting, resident, self._room(chosen.waiting, shares), allowance)
            elif not refused:
                soon = snapshot.now + LOOK_AGAIN_SECONDS if len(ready) < len(snapshot.queues) else math.inf
                self.look_again_at = min([soon, *map(scheduler.due, candidates)])
                return None

    def claim(self, turn: Turn[R], depth: int, cut: Callable[[list[Ticket]], list[Ticket]]) -> list[Job]:
        """Claims what `cut` picks from the `depth` tickets in front. It may win fewer, or none."""
        self._ledger.serve(turn.waiting.queue, time.monotonic())
        try:
            tickets = cut(self.work.tickets(turn.waiting, depth))[: turn.room]
            return self._claim(turn.waiting, tickets, turn.allowance)
        except BrokerUnavailable:
            return []

    def end(self, turn: Turn[R], seconds: float, outcomes: Sequence[Outcome]) -> None:
        """Call when the work is done. The turn lets go of its resident, which may then be evicted."""
        queue = turn.waiting.queue
        self._ledger.charge(queue, seconds, time.monotonic())
        if sent := [each.ticket.nbytes for each in outcomes if isinstance(each, Onward)]:
            self._item_bytes.record(queue, sum(sent), len(sent))
        del turn.resident
        self.cache.release(queue.revision)

    def hand_on(self, outcomes: Sequence[Outcome]) -> None:
        try:
            abandoned = self.work.advance(outcomes) if outcomes else []
        except BrokerUnavailable as error:
            return log.warning("%d results could not be handed on: %s", len(outcomes), error)
        for item in abandoned:
            if self._stage.following:
                self._transport.discard(item, self._stage.following)
        return None

    def _look(self) -> Snapshot:
        snapshot = self.work.snapshot()
        self._ledger.see(snapshot.queues)
        if snapshot.has_orders or snapshot.version not in (None, self._heartbeat.roster.version):
            self._heartbeat.hurry()
        return snapshot

    def _provide_for(self, snapshot: Snapshot) -> tuple[dict[str, Revision], bool]:
        """Tells the cache what waits, and refuses what cannot be loaded. Says also whether it refused any."""
        revisions: dict[str, Revision] = {}
        needs: dict[str, Need] = {}
        refused = False
        for waiting in snapshot.queues:
            id = waiting.queue.revision
            try:
                revision = self.cache.revision(id) or self.work.revision(id)
                if why := self.cache.refusal(id):
                    raise LoadError(why)
            except LoadError as error:
                refused |= self._refuse(waiting, error, snapshot.now)
                continue
            if (stance := self._stance(waiting, snapshot.now)) is not Stance.LEAVE:
                items = waiting.length * scheduler.WEIGHTS[waiting.front.priority]
                need = Need(self._ledger.unserved_since(waiting.queue), items, stance is Stance.LOAD)
                revisions[id], needs[id] = revision, need + needs[id] if id in needs else need
        self.cache.expect(revisions.values(), needs)
        return revisions, refused

    def _stance(self, waiting: Waiting, now: float) -> Stance:
        """Every worker loads what it sees, since processors are small."""
        if self._stage is not Stage.INFER or not self.cache.is_cold(waiting.queue.revision):
            return Stance.LOAD
        return replicas.stance(waiting, self.work.process, self._reports(now), now)

    def _refuse(self, waiting: Waiting, error: LoadError, now: float) -> bool:
        """Leaves the items to a process that has their model, if there is one."""
        if replicas.holders(waiting.queue, self.work.process, self._reports(now)):
            return False
        jobs = self._claim(waiting, self.work.tickets(waiting, GROUP_ITEMS), Allowance(0))
        self.hand_on([job.fail(LoadError(f"the model cannot be loaded: {error}")) for job in jobs])
        return True

    def _reports(self, now: float) -> list[Report]:
        if now - self._colleagues[0] >= LOOK_AGAIN_SECONDS:
            self._colleagues = now, self.work.colleagues()
        return self._colleagues[1]

    def _room(self, waiting: Waiting, shares: Shares) -> int:
        return shares.room(waiting.queue.revision, self._item_bytes.of(waiting.queue))

    def _candidate(self, waiting: Waiting, revision: Revision, now: float) -> Candidate:
        if self._stage is not Stage.INFER:
            return self._ledger.candidate(waiting, GROUP_ITEMS, 0, now)
        if revision.max_wait and waiting.length < revision.max_batch:  # it may wait only as long as all can
            soonest = min(each.deadline for each in self.work.tickets(waiting, revision.max_batch))
            waiting = replace(waiting, deadline=waiting.deadline + (soonest - waiting.front.deadline) / 1000)
        return self._ledger.candidate(waiting, revision.max_batch, revision.max_wait, now)

    def _claim(self, waiting: Waiting, tickets: Sequence[Ticket], allowance: Allowance) -> list[Job]:
        won = self.work.claim(waiting.queue, tickets)
        sizes = {ticket.item: ticket.size for ticket in tickets}
        return [Job(c, sizes[c.item], self._stage, waiting.queue, self._transport, allowance) for c in won]

    def _report(self) -> Report:
        place, process = self._transport.place, self.work.process
        return Report(
            self._stage, self._template, self.cache.states(), place, process, self._checker.results()
        )

    def _follow(self, roster: Roster, orders: Sequence[Order]) -> None:
        if self._stage is Stage.PREPROCESS:
            self._checker.follow(roster.drafts)
        self.cache.follow(roster.revisions, roster.pinned, roster.successors)
        for order in orders:
            if revision := roster.revisions.get(order.revision):
                self.cache.order(revision, load=order.load)
