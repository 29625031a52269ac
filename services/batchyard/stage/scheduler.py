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

from batchyard.broker.stage_client import QueueSnapshot, StageClient
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import ANY_DOMAIN, Queue, QueueEntry, QueueHead, Revision, Stage
from batchyard.policy import backpressure, scheduler, stream_limits
from batchyard.policy.backpressure import Capacity, TensorQuota
from batchyard.policy.batches import GROUP_ITEMS, MovingAverages
from batchyard.policy.cache_policy import CacheLimits
from batchyard.policy.scheduler import Candidate, FairShareUsage
from batchyard.policy.stream_limits import StreamProgress
from batchyard.settings import Settings
from batchyard.stage import metrics
from batchyard.stage.heartbeat import PoolRevisions
from batchyard.stage.jobs import Job, Outcome, bytes_sent, timings_of
from batchyard.stage.models.entry import R
from batchyard.stage.models.manager import Steward, Stock
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks.loading import FetchedRevision
from batchyard.tensors.shm import ShmFolder
from batchyard.tensors.transport import ShmBudget, TensorTransport

log = logging.getLogger(__name__)

LOOK_AGAIN_SECONDS = 0.05
"""While items wait for a load, whose rules turn on time and on other replicas."""
DRAIN_SECONDS = 20
"""Well within the 30 s that a pod gets."""
SWITCH_SECONDS = 0.0002
"""A batch gives up the GIL at every operation. By default, a load would keep it for 5 ms each time."""

U = TypeVar("U", bound=StreamProgress)


@dataclass
class BatchLease(Generic[R]):
    """The queue whose turn it is, and what runs its items. Give it to `Station.end`, then to `hand_on`."""

    claim: int
    waiting: QueueHead
    model: str
    resident: R
    room: Capacity
    allowance: ShmBudget


class Station(Generic[R]):
    def __init__(
        self,
        stage: Stage,
        settings: Settings,
        logbook: ActivityRecorder,
        build: Callable[[FetchedRevision], R],
        limits: Callable[[PoolRevisions], CacheLimits],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        assert settings.pool, "the supervisor has seen to that"
        self._stage, self._shm_size, self._logbook = stage, settings.shm_size, logbook
        self._transport = TensorTransport(ShmFolder(settings.shm_dir))
        self.work = StageClient(
            *settings.redis, settings.pool, stage, self._transport.shm_domain, logbook.process
        )
        self.steward = Steward(self.work, self._transport, logbook, settings, build, limits, on_change)
        self._ledger, self._item_bytes = FairShareUsage(), MovingAverages()
        self.look_again_at = math.inf
        """After `next_turn` has found nothing: when it might, though no bell has rung."""

    def __enter__(self) -> Self:
        sys.setswitchinterval(SWITCH_SECONDS)
        self.steward.heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.steward.heartbeat.stop()
        self.steward.cache.close()

    def look(self) -> tuple[QueueSnapshot, Stock]:
        """Starts the loads that waiting items need, and refuses the items of models that cannot be loaded."""
        snapshot = self.work.snapshot()
        if self.steward.is_leaving:
            snapshot = snapshot._replace(
                queues=[q for q in snapshot.queues if q.queue.shm_domain != ANY_DOMAIN]
            )
        self._logbook.looked()
        self._ledger.observe(snapshot.queues)
        stock = self.steward.provide_for(snapshot, self._ledger)
        for waiting, error in stock.hopeless:
            self._refuse(waiting, error)
        return snapshot, stock

    def next_turn(self, underway: Sequence[U] = ()) -> BatchLease[R] | U | None:
        """A queue's turn, or that of a batch `underway` to take its next step. None when nothing can run."""
        while True:
            snapshot, (ready, hopeless) = self.look()
            if self._logbook.has_suspect_load:  # apart, the next death shows which was at fault
                ready = [each for each in ready if not each[0].queue.is_quarantine]
            now, (rooms, jammed) = snapshot.now, self._look_ahead(snapshot, ready, underway)
            candidates = [
                self._candidate(waiting, revision, underway, now)
                for waiting, revision in ready
                if rooms[waiting.queue][0].items
                and stream_limits.admissible_items(underway, waiting.queue, revision.max_batch)
            ]
            steps = {
                self._ledger.step_candidate(run.head, run.since, now): run
                for run in stream_limits.runnable(underway, jammed)
            }
            if chosen := scheduler.choose([*candidates, *steps], now):
                if chosen in steps:
                    return steps[chosen]
                if turn := self._open_turn(chosen.head, *rooms[chosen.head.queue]):
                    return turn
            elif not hopeless:
                soon = now + LOOK_AGAIN_SECONDS if jammed or len(ready) < len(snapshot.queues) else math.inf
                self.look_again_at = min([soon, *map(scheduler.due_at, candidates)])
                return None

    def last_turns(
        self, underway: Callable[[], Sequence[U]] = tuple, pause: Callable[[float], None] = time.sleep
    ) -> Iterator[BatchLease[R] | U]:
        """After a signal to stop: those of batches under way, and of tensors that no other can reach."""
        self.steward.is_leaving = True
        self.steward.heartbeat.hurry()
        end = time.monotonic() + DRAIN_SECONDS
        with contextlib.suppress(BrokerUnavailable):  # whatever is left is found lost, and run again
            debt = self.work.drain()
            on_their_way = debt.incoming  # what is claimed later goes through Redis
            while (underway() or debt.has_queued or debt.incoming & on_their_way) and time.monotonic() < end:
                if turn := self.next_turn(underway()):
                    yield turn
                else:
                    pause(LOOK_AGAIN_SECONDS)
                debt = self.work.drain()

    def claim(
        self, turn: BatchLease[R], depth: int, cut: Callable[[list[QueueEntry]], list[QueueEntry]]
    ) -> list[Job]:
        """Claims what `cut` picks from the `depth` tickets in front. It may win fewer, or none."""
        self._ledger.mark_served(turn.waiting.queue, time.monotonic())
        try:
            tickets = cut(self.work.peek(turn.waiting, depth))[: turn.room.items]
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
            for item in self.work.commit(outcomes) if outcomes else ():
                if self._stage.next_stage:  # no caller waits for it any more
                    self._transport.discard(item, self._stage.next_stage)
            if untouched:
                self.work.requeue([job.item for job in untouched])
        except BrokerUnavailable as error:
            log.warning("%d items could not be handed on: %s", len(outcomes) + len(untouched), error)
        finally:
            self.work.close_claim(claim)

    def _open_turn(self, waiting: QueueHead, room: Capacity, allowance: ShmBudget) -> BatchLease[R] | None:
        """None if the model is on its way out of the cache."""
        cache, id = self.steward.cache, waiting.queue.revision
        if (revision := cache.revision(id)) and (resident := cache.acquire(id)):
            return BatchLease(self.work.open_claim(), waiting, revision.model, resident, room, allowance)
        return None

    def _candidate(
        self, waiting: QueueHead, revision: Revision, underway: Sequence[StreamProgress], now: float
    ) -> Candidate:
        if self._stage is not Stage.INFER:
            return self._ledger.candidate(waiting, GROUP_ITEMS, 0, now)
        if waiting.queue.is_quarantine:
            return self._ledger.candidate(waiting, 1, 0, now)
        if revision.max_wait and waiting.length < revision.max_batch:  # it may wait only as long as all can
            soonest = min(each.deadline for each in self.work.peek(waiting, revision.max_batch))
            waiting = replace(waiting, deadline=waiting.deadline + (soonest - waiting.front.deadline) / 1000)
        max_wait = max(revision.max_wait, stream_limits.batching_delay(underway, waiting.queue))
        return self._ledger.candidate(waiting, revision.max_batch, max_wait, now)

    def _look_ahead(
        self,
        snapshot: QueueSnapshot,
        ready: Sequence[tuple[QueueHead, Revision]],
        underway: Sequence[StreamProgress],
    ) -> tuple[dict[Queue, tuple[Capacity, ShmBudget]], Set[str]]:
        """The following stage's room for each queue, and the revisions whose streams must pause."""
        budget = self._transport.budget(self._shm_size, has_local_consumer=bool(snapshot.local_consumers))
        shares = TensorQuota(snapshot.downstream_bytes, budget)
        rooms = {each.queue: self._room(each, revision, snapshot, shares) for each, revision in ready}
        jammed = (
            stream_limits.backpressured_revisions(
                underway, snapshot.downstream_bytes, snapshot.downstream_lengths
            )
            if underway
            else set()
        )
        if full := jammed | {queue.revision for queue, (room, _) in rooms.items() if not room.items}:
            self.steward.note_held_up(full, snapshot.now)
        return rooms, jammed

    def _room(
        self, waiting: QueueHead, revision: Revision, snapshot: QueueSnapshot, shares: TensorQuota
    ) -> tuple[Capacity, ShmBudget]:
        nbytes, items = shares.capacity(revision.id, self._item_bytes.get(waiting.queue))
        elsewhere = self.steward.heartbeat.elsewhere
        outlet = backpressure.choose_route(
            revision.id, revision.max_batch, snapshot.downstream_lengths, snapshot.local_consumers, elsewhere
        )
        allowance = ShmBudget(shares.remaining_shm(self.work.shm_domain) if outlet.is_local else 0)
        return Capacity(nbytes, min(items, outlet.items)), allowance

    def _refuse(self, waiting: QueueHead, error: LoadError) -> None:
        claim, jobs = self.work.open_claim(), []
        try:
            jobs = self._claim(claim, waiting, self.work.peek(waiting, GROUP_ITEMS), ShmBudget(0))
        finally:
            self.hand_on(claim, [job.fail(error) for job in jobs])

    def _claim(
        self, claim: int, waiting: QueueHead, tickets: Sequence[QueueEntry], allowance: ShmBudget
    ) -> list[Job]:
        won = self.work.claim(claim, waiting.queue, tickets)
        sizes = {ticket.item: ticket.size for ticket in tickets}
        queue, revision = waiting.queue, self.steward.cache.revision(waiting.queue.revision)
        held_up = self.steward.is_held_up(queue.revision, time.monotonic())
        return [
            Job(each, sizes[each.item], self._stage, queue, self._transport, allowance, revision, held_up)
            for each in won
        ]
