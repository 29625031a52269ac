"""One process's post in the pipeline: it takes turns among the queues, and hands results on."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from msgspec.structs import replace

from batchyard.broker.work import Snapshot, Work
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import ANYWHERE, Queue, Revision, Stage, Ticket, Waiting
from batchyard.policy import outlets, runs, scheduler
from batchyard.policy.batches import GROUP_ITEMS, Averages
from batchyard.policy.residency import Limits
from batchyard.policy.runs import Underway
from batchyard.policy.scheduler import Candidate, Ledger
from batchyard.policy.shares import Room, Shares
from batchyard.settings import Settings
from batchyard.shm import SharedFolder
from batchyard.stage import metrics
from batchyard.stage.heartbeat import PoolRevisions
from batchyard.stage.jobs import Job, Outcome, bytes_sent, timings_of
from batchyard.stage.models.entry import R
from batchyard.stage.models.manager import Steward, Stock
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks.loading import FetchedRevision
from batchyard.transport import Allowance, Transport

log = logging.getLogger(__name__)

LOOK_AGAIN_SECONDS = 0.05
"""While items wait for a load, whose rules turn on time and on other replicas."""
DRAIN_SECONDS = 20
"""Well within the 30 s that a pod gets."""
SWITCH_SECONDS = 0.0002
"""A batch gives up the GIL at every operation. By default, a load would keep it for 5 ms each time."""

U = TypeVar("U", bound=Underway)


@dataclass
class BatchLease(Generic[R]):
    """The queue whose turn it is, and what runs its items. Give it to `Station.end`, then to `hand_on`."""

    claim: int
    waiting: Waiting
    model: str
    resident: R
    room: Room
    allowance: Allowance


class Station(Generic[R]):
    def __init__(
        self,
        stage: Stage,
        settings: Settings,
        logbook: ActivityRecorder,
        build: Callable[[FetchedRevision], R],
        limits: Callable[[PoolRevisions], Limits],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        assert settings.pool, "the supervisor has seen to that"
        self._stage, self._shm_size, self._logbook = stage, settings.shm_size, logbook
        self._transport = Transport(SharedFolder(settings.shm_dir))
        self.work = Work(*settings.redis, settings.pool, stage, self._transport.place, logbook.process)
        self.steward = Steward(self.work, self._transport, logbook, settings, build, limits, on_change)
        self._ledger, self._item_bytes = Ledger(), Averages()
        self.look_again_at = math.inf
        """After `next_turn` has found nothing: when it might, though no bell has rung."""

    def __enter__(self) -> Self:
        sys.setswitchinterval(SWITCH_SECONDS)
        self.steward.heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.steward.heartbeat.stop()
        self.steward.cache.close()

    def look(self) -> tuple[Snapshot, Stock]:
        """Starts the loads that waiting items need, and refuses the items of models that cannot be loaded."""
        snapshot = self.work.snapshot()
        if self.steward.is_leaving:
            snapshot = snapshot._replace(queues=[q for q in snapshot.queues if q.queue.place != ANYWHERE])
        self._logbook.looked()
        self._ledger.see(snapshot.queues)
        stock = self.steward.provide_for(snapshot, self._ledger)
        for waiting, error in stock.hopeless:
            self._refuse(waiting, error)
        return snapshot, stock

    def next_turn(self, underway: Sequence[U] = ()) -> BatchLease[R] | U | None:
        """A queue's turn, or that of a batch `underway` to take its next step. None when nothing can run."""
        while True:
            snapshot, (ready, hopeless) = self.look()
            if self._logbook.has_suspect_load:  # apart, the next death shows which was at fault
                ready = [each for each in ready if not each[0].queue.is_solitary]
            now, (rooms, jammed) = snapshot.now, self._look_ahead(snapshot, ready, underway)
            candidates = [
                self._candidate(waiting, revision, underway, now)
                for waiting, revision in ready
                if rooms[waiting.queue][0].items and runs.room(underway, waiting.queue, revision.max_batch)
            ]
            steps = {
                self._ledger.step(run.waiting, run.since, now): run for run in runs.able(underway, jammed)
            }
            if chosen := scheduler.choose([*candidates, *steps], now):
                if chosen in steps:
                    return steps[chosen]
                if turn := self._open_turn(chosen.waiting, *rooms[chosen.waiting.queue]):
                    return turn
            elif not hopeless:
                soon = now + LOOK_AGAIN_SECONDS if jammed or len(ready) < len(snapshot.queues) else math.inf
                self.look_again_at = min([soon, *map(scheduler.due, candidates)])
                return None

    def last_turns(
        self, underway: Callable[[], Sequence[U]] = tuple, pause: Callable[[float], None] = time.sleep
    ) -> Iterator[BatchLease[R] | U]:
        """After a signal to stop: those of batches under way, and of tensors that no other can reach."""
        self.steward.is_leaving = True
        self.steward.heartbeat.hurry()
        end = time.monotonic() + DRAIN_SECONDS
        with contextlib.suppress(BrokerUnavailable):  # whatever is left is found lost, and run again
            debt = self.work.retire()
            on_their_way = debt.may_come  # what is claimed later goes through Redis
            while (underway() or debt.are_waiting or debt.may_come & on_their_way) and time.monotonic() < end:
                if turn := self.next_turn(underway()):
                    yield turn
                else:
                    pause(LOOK_AGAIN_SECONDS)
                debt = self.work.retire()

    def claim(
        self, turn: BatchLease[R], depth: int, cut: Callable[[list[Ticket]], list[Ticket]]
    ) -> list[Job]:
        """Claims what `cut` picks from the `depth` tickets in front. It may win fewer, or none."""
        self._ledger.serve(turn.waiting.queue, time.monotonic())
        try:
            tickets = cut(self.work.tickets(turn.waiting, depth))[: turn.room.items]
            return self._claim(turn.claim, turn.waiting, tickets, turn.allowance)
        except BrokerUnavailable:
            return []

    def charge(self, turn: BatchLease[R], seconds: float) -> None:
        self._ledger.charge(turn.waiting.queue, seconds, time.monotonic())
        metrics.of(turn.model).busy.inc(seconds)

    def end(self, turn: BatchLease[R], seconds: float, outcomes: Sequence[Outcome]) -> None:
        """Call when the work is done. The turn lets go of its resident, which may then be evicted."""
        queue = turn.waiting.queue
        self.charge(turn, seconds)
        if outcomes:
            self._item_bytes.record(queue, sum(map(bytes_sent, outcomes)), len(outcomes))
            metrics.of(turn.model).passed_on(timings_of(outcomes))
        del turn.resident
        self.steward.cache.release(queue.revision)

    def hand_on(self, claim: int, outcomes: Sequence[Outcome], untouched: Sequence[Job] = ()) -> None:
        """What Redis does not get now is found lost, and run again."""
        try:
            for item in self.work.advance(outcomes) if outcomes else ():
                if self._stage.following:  # no caller waits for it any more
                    self._transport.discard(item, self._stage.following)
            if untouched:
                self.work.put_back([job.item for job in untouched])
        except BrokerUnavailable as error:
            log.warning("%d items could not be handed on: %s", len(outcomes) + len(untouched), error)
        finally:
            self.work.close_claim(claim)

    def _open_turn(self, waiting: Waiting, room: Room, allowance: Allowance) -> BatchLease[R] | None:
        """None if the model is on its way out of the cache."""
        cache, id = self.steward.cache, waiting.queue.revision
        if (revision := cache.revision(id)) and (resident := cache.acquire(id)):
            return BatchLease(self.work.open_claim(), waiting, revision.model, resident, room, allowance)
        return None

    def _candidate(
        self, waiting: Waiting, revision: Revision, underway: Sequence[Underway], now: float
    ) -> Candidate:
        if self._stage is not Stage.INFER:
            return self._ledger.candidate(waiting, GROUP_ITEMS, 0, now)
        if waiting.queue.is_solitary:
            return self._ledger.candidate(waiting, 1, 0, now)
        if revision.max_wait and waiting.length < revision.max_batch:  # it may wait only as long as all can
            soonest = min(each.deadline for each in self.work.tickets(waiting, revision.max_batch))
            waiting = replace(waiting, deadline=waiting.deadline + (soonest - waiting.front.deadline) / 1000)
        max_wait = max(revision.max_wait, runs.gathering_seconds(underway, waiting.queue))
        return self._ledger.candidate(waiting, revision.max_batch, max_wait, now)

    def _look_ahead(
        self, snapshot: Snapshot, ready: Sequence[tuple[Waiting, Revision]], underway: Sequence[Underway]
    ) -> tuple[dict[Queue, tuple[Room, Allowance]], Set[str]]:
        """The following stage's room for each queue, and the revisions whose streams must pause."""
        budget = self._transport.budget(self._shm_size, neighbour=bool(snapshot.neighbours))
        shares = Shares(snapshot.ahead, budget)
        rooms = {each.queue: self._room(each, revision, snapshot, shares) for each, revision in ready}
        jammed = runs.jammed(underway, snapshot.ahead, snapshot.lengths_ahead) if underway else set()
        if full := jammed | {queue.revision for queue, (room, _) in rooms.items() if not room.items}:
            self.steward.note_held_up(full, snapshot.now)
        return rooms, jammed

    def _room(
        self, waiting: Waiting, revision: Revision, snapshot: Snapshot, shares: Shares
    ) -> tuple[Room, Allowance]:
        nbytes, items = shares.room(revision.id, self._item_bytes.of(waiting.queue))
        elsewhere = self.steward.heartbeat.elsewhere
        outlet = outlets.choose(
            revision.id, revision.max_batch, snapshot.lengths_ahead, snapshot.neighbours, elsewhere
        )
        allowance = Allowance(shares.unspent(self.work.place) if outlet.is_local else 0)
        return Room(nbytes, min(items, outlet.items)), allowance

    def _refuse(self, waiting: Waiting, error: LoadError) -> None:
        claim, jobs = self.work.open_claim(), []
        try:
            jobs = self._claim(claim, waiting, self.work.tickets(waiting, GROUP_ITEMS), Allowance(0))
        finally:
            self.hand_on(claim, [job.fail(error) for job in jobs])

    def _claim(
        self, claim: int, waiting: Waiting, tickets: Sequence[Ticket], allowance: Allowance
    ) -> list[Job]:
        won = self.work.claim(claim, waiting.queue, tickets)
        sizes = {ticket.item: ticket.size for ticket in tickets}
        queue, revision = waiting.queue, self.steward.cache.revision(waiting.queue.revision)
        held_up = self.steward.is_held_up(queue.revision, time.monotonic())
        return [
            Job(each, sizes[each.item], self._stage, queue, self._transport, allowance, revision, held_up)
            for each in won
        ]
