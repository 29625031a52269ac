"""Chooses the queue that a stage process serves next."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from batchyard.broker.stage_client import LoneClaim, QueueSnapshot, StageClient
from batchyard.messages import ANY_DOMAIN, Queue, QueueEntry, QueueHead, Revision, Stage
from batchyard.policy import backpressure, scheduler, stream_limits
from batchyard.policy.backpressure import Capacity, TensorQuota
from batchyard.policy.batches import GROUP_ITEMS
from batchyard.policy.scheduler import QueueCandidate
from batchyard.policy.stream_limits import StreamingBatchProgress
from batchyard.stage import metrics
from batchyard.stage.consumer import BatchGrant, QueueConsumer
from batchyard.stage.history import ServiceHistory
from batchyard.stage.jobs import Job, Outcome, bytes_sent, item_of, items_in, timings_of
from batchyard.stage.models.entry import M
from batchyard.stage.models.manager import ModelManager, ServableQueues
from batchyard.stage.state import SharedState
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tensors.transport import ShmBudget, TensorTransport

RETRY_SECONDS = 0.05
"""How often the queues are polled while work waits for something that sends no notification.

Examples are a load that depends on the time or on another replica, and a stream that is backpressured.
"""
DRAIN_SECONDS = 20
"""How long a process may go on working after SIGTERM. Kubernetes gives a pod 30 s."""
MAX_RECENT_REVISIONS = 16
"""A snapshot may claim a lone entry only for this many revisions, which the process has served last."""
FORGET_SECONDS = 10
"""How often deleted revisions are forgotten again, since a batch may end after its model has been deleted."""

S = TypeVar("S", bound=StreamingBatchProgress)


class _OutputLimits(NamedTuple):
    """How much a batch may send to the next stage, and how much of that may go through shared memory."""

    capacity: Capacity
    shm_budget: ShmBudget


class StageScheduler(Generic[M]):
    """Decides what a stage process runs next: a batch from one of its queues, or a step of an open stream.

    There is one queue for each revision, kind of input and shm domain. `choose` reads the head of each, and
    narrows them down:

    1. It keeps the queues whose model is loaded. `ModelManager` starts loads for the others.
    2. It skips a queue whose output the next stage has no room for. This is the pipeline's backpressure.
    3. It skips a queue whose batch is still waiting to fill, or whose model has too many streams open.
    4. It scores the rest, and the open streams, with `policy.scheduler`: a long wait raises the score, and
       time that its revision and kind have recently used lowers it. The highest score wins, unless some
       queue has waited for 2 s.
    5. If the winner is a fine-tune, it adds the queues of those siblings that may share the batch.

    The caller then picks the batch's items from the granted queues, and claims them with `claim`.

    A lone request leaves nothing to choose. If its revision was served recently, the snapshot claims it, and
    `choose` grants it at once.

    The main thread calls every method but `charge` and `release`, which the thread that ran a batch calls.
    Those two change only `history`, which has its own lock.
    """

    def __init__(
        self,
        client: StageClient,
        transport: TensorTransport,
        shm_size: int,
        state: SharedState,
        activity: ActivityRecorder,
        models: ModelManager[M],
        consumer: QueueConsumer,
    ) -> None:
        self._client, self._transport, self._shm_size = client, transport, shm_size
        self._state, self._activity, self._models, self._consumer = state, activity, models, consumer
        self.history = ServiceHistory(models.base_of)
        self._usage = self.history.usage
        self._known_revisions, self._forget_at = state.revisions, 0.0
        self._recent_revisions: dict[str, None] = {}
        """The revisions last served whose batches never wait to fill, as an ordered set."""
        self._drain_deadline = math.inf
        self._expected_items: set[str] | None = None
        """The items that the previous stage was already sending here when the drain began."""
        self.retry_at = math.inf
        """After `choose` has returned None, when to call it again even if no notification has come."""

    def choose(
        self,
        streams: Sequence[S] = (),
        *,
        is_idle: bool = True,
        may_start: Callable[[QueueHead], bool] = lambda _: True,
    ) -> BatchGrant[M] | S | None:
        """Return a grant for the queue to serve, or the stream to advance, or None if nothing can run now.

        `is_idle` says that no batch is running, so that one of any model could start at once. Otherwise
        `may_start` says which queues and streams the running batches leave room for.
        """
        may_claim = is_idle and not streams and not self._state.is_draining
        while True:
            snapshot, (ready, unloadable) = self.poll(self._recent_revisions if may_claim else ())
            if snapshot.lone:
                if grant := self._grant_lone(snapshot.lone, snapshot):
                    return grant
                continue
            ready = [(head, revision) for head, revision in ready if may_start(head)]
            now, (limits, paused) = snapshot.now, self._apply_backpressure(snapshot, ready, streams)
            batches = [
                self._candidate(head, revision, streams, now)
                for head, revision in ready
                if limits[head.queue].capacity.items
                and stream_limits.admissible_items(streams, head.queue, revision.max_batch)
            ]
            runnable = stream_limits.runnable(streams, paused)
            steps = {
                self._usage.step_candidate(stream.head, stream.since, now): stream
                for stream in runnable
                if may_start(stream.head)
            }
            if winner := self.history.siblings.choose([*batches, *steps], now):
                if winner in steps:
                    return steps[winner]
                if grant := self._grant_batch(winner.head, limits[winner.head.queue]):
                    self._add_siblings(grant, self.history.siblings.companions(winner, batches, now), limits)
                    return grant
            elif not unloadable:  # Otherwise poll again, since those queues may hold more items to reject.
                must_poll = paused or runnable or len(ready) < len(snapshot.queues)
                next_poll = now + RETRY_SECONDS if must_poll else math.inf
                self.retry_at = min([next_poll, *map(scheduler.fill_deadline, batches)])
                return None

    def poll(self, claim_lone_of: Collection[str] = ()) -> tuple[QueueSnapshot, ServableQueues]:
        """Read the queues, start the loads that they need, and reject items whose model cannot be loaded."""
        snapshot = self._client.snapshot(claim_lone_of)
        if self._state.is_draining:  # Other replicas can serve the queues that are not tied to this node.
            local = [head for head in snapshot.queues if head.queue.shm_domain != ANY_DOMAIN]
            snapshot = snapshot._replace(queues=local)
        self._activity.record_poll()
        if snapshot.has_commands or snapshot.registry_version not in (None, self._state.revisions.version):
            self._state.heartbeat_due.set()  # The heartbeat fetches commands and the registry.
        self._usage.observe(snapshot.queues)
        self._forget_deleted(snapshot.now)
        queues = self._models.load_for(snapshot, self._usage)
        for head, revision, error in queues.unloadable:
            self._consumer.reject(head, revision, error)
        return snapshot, queues

    def claim(self, grant: BatchGrant[M], entries: Sequence[QueueEntry]) -> list[Job]:
        """Claim entries that `QueueConsumer.peek` has returned, and restart the waiting time of their queues.

        The siblings that have no job in the batch leave the grant, and keep their waiting time.
        """
        now, recent, revision = time.monotonic(), self._recent_revisions, grant.revision
        jobs = self._consumer.claim(grant, entries)
        self.keep_siblings(grant, jobs)
        for part in grant.parts:
            self._usage.mark_served(part.head.queue, now)
        recent.pop(revision.id, None)
        if not revision.max_wait or self._client.stage is not Stage.INFER:
            recent[revision.id] = None
        if len(recent) > MAX_RECENT_REVISIONS:
            del recent[next(iter(recent))]
        return jobs

    def keep_siblings(self, grant: BatchGrant[M], jobs: Sequence[Job]) -> None:
        """Release the grant's siblings, except those that one of the jobs belongs to."""
        items, siblings, grant.siblings = {job.item_id for job in jobs}, grant.siblings, []
        for sibling in siblings:
            if items.isdisjoint(sibling.offered):
                self._models.release(sibling.revision.id)
            else:
                grant.siblings.append(sibling)

    def charge(self, grant: BatchGrant[M], seconds: float) -> None:
        """Count time that was spent under a grant against its queue's fair share."""
        self.history.charge(grant.head.queue, seconds)
        metrics.of(grant.revision.model).busy.inc(seconds)

    def release(self, grant: BatchGrant[M], seconds: float, outcomes: Sequence[Outcome]) -> None:
        """Record a finished batch, and allow its models to be evicted. Time is charged by items' sizes."""
        if outcomes:
            nbytes = sum(map(bytes_sent, outcomes))
            self.history.record_items(grant.head.queue, items_in(outcomes), seconds, nbytes)
        by_item = {item_of(each): each for each in outcomes}
        finished = {part: [item for item in part.offered if item in by_item] for part in grant.parts}
        sizes = {part: sum(part.offered[id].size or 1 for id in items) for part, items in finished.items()}
        total = sum(sizes.values())
        for part, items in finished.items():
            self.charge(part, seconds * sizes[part] / total if total else seconds / len(finished))
            if items:
                metrics.of(part.revision.model).record_items(timings_of(by_item[id] for id in items))
            del part.model  # The grant lives on until the commit, and must not keep the weights in memory.
            self._models.release(part.revision.id)

    def start_drain(self) -> None:
        """After SIGTERM, limit `choose` to open streams, and to items whose tensors are on this node."""
        self._state.is_draining = True
        self._state.heartbeat_due.set()
        self._drain_deadline = time.monotonic() + DRAIN_SECONDS

    def is_drained(self, *, has_streams: bool = False) -> bool:
        """Return whether the process may exit: no work is left that only it can do, or its time is up.

        The first call also tells the previous stage to stop sending tensors through shared memory.
        """
        status = self._client.drain()
        if self._expected_items is None:
            self._expected_items = status.incoming
        has_work = has_streams or status.has_queued or status.incoming & self._expected_items
        return not has_work or time.monotonic() >= self._drain_deadline

    def _forget_deleted(self, now: float) -> None:
        """Forget the revisions that are no longer in the registry, and note which ones are successors."""
        revisions = self._state.revisions
        if revisions.version is not None and (
            revisions is not self._known_revisions or now >= self._forget_at
        ):
            self._known_revisions, self._forget_at = revisions, now + FORGET_SECONDS
            bases = filter(None, map(self._models.base_of, revisions.loadable))
            self.history.successors = {each.id for each in revisions.successors}
            self.history.keep_only({*revisions.loadable, *bases})
            self._recent_revisions = {id: None for id in self._recent_revisions if id in revisions.loadable}

    def _grant_batch(self, head: QueueHead, limits: _OutputLimits) -> BatchGrant[M] | None:
        """Return None if the queue's model has begun to be evicted since the poll."""
        if acquired := self._models.acquire(head.queue.revision):
            return BatchGrant(head, *acquired, self._client.open_claim(), *limits)
        return None

    def _add_siblings(
        self,
        grant: BatchGrant[M],
        companions: Sequence[QueueCandidate],
        limits: Mapping[Queue, _OutputLimits],
    ) -> None:
        """Add the companions' queues to the grant. A batch of a fixed size holds one model's items."""
        for head in (each.head for each in companions[:GROUP_ITEMS] if not grant.revision.fixed_size):
            if acquired := self._models.acquire(head.queue.revision):
                if acquired[0].fixed_size:
                    self._models.release(head.queue.revision)
                else:
                    grant.siblings.append(BatchGrant(head, *acquired, grant.claim, *limits[head.queue]))

    def _grant_lone(self, lone: LoneClaim, snapshot: QueueSnapshot) -> BatchGrant[M] | None:
        """Put the entry back in its queue, and return None, if its model has since been evicted."""
        if not (acquired := self._models.acquire(lone.head.queue.revision)):
            self._recent_revisions.pop(lone.head.queue.revision, None)
            self._consumer.requeue_lone(lone)
            return None
        limits = self._output_limits(lone.head, acquired[0], snapshot, self._tensor_quota(snapshot), {})
        return BatchGrant(lone.head, *acquired, lone.number, *limits, lone.item)

    def _candidate(
        self, head: QueueHead, revision: Revision, streams: Sequence[StreamingBatchProgress], now: float
    ) -> QueueCandidate:
        """Describe a queue to the policy: how large its batch may be, and how long it may wait to fill."""
        if self._client.stage is not Stage.INFER:
            return self._usage.candidate(head, GROUP_ITEMS, 0, now)
        if head.queue.is_quarantine:
            return self._usage.candidate(head, 1, 0, now)
        if revision.max_wait and head.length < revision.max_batch:
            # The earliest deadline in the batch bounds its wait, and that need not be the front item's.
            earliest = min(entry.deadline for entry in self._client.peek(head, revision.max_batch))
            head = replace(head, deadline=head.deadline + (earliest - head.front.deadline) / 1000)
        max_wait = max(revision.max_wait, stream_limits.batching_delay(streams, head.queue))
        return self._usage.candidate(head, revision.max_batch, max_wait, now)

    def _apply_backpressure(
        self,
        snapshot: QueueSnapshot,
        ready: Sequence[tuple[QueueHead, Revision]],
        streams: Sequence[StreamingBatchProgress],
    ) -> tuple[dict[Queue, _OutputLimits], Set[str]]:
        """Return what each queue may send to the next stage, and the revisions whose streams must pause."""
        nbytes, lengths = snapshot.downstream_bytes, snapshot.downstream_lengths
        quota = self._tensor_quota(snapshot)
        own_lengths = defaultdict[str, dict[Queue, int]](dict)
        for queue, length in lengths.items():
            own_lengths[queue.revision][queue] = length
        limits = {
            head.queue: self._output_limits(head, revision, snapshot, quota, own_lengths[revision.id])
            for head, revision in ready
        }
        paused = stream_limits.backpressured_revisions(streams, nbytes, lengths) if streams else set()
        if blocked := paused | {queue.revision for queue, each in limits.items() if not each.capacity.items}:
            self._state.mark_backpressured(blocked, snapshot.now)
        return limits, paused

    def _tensor_quota(self, snapshot: QueueSnapshot) -> TensorQuota:
        budget = self._transport.budget(self._shm_size, has_local_receiver=bool(snapshot.local_receivers))
        return TensorQuota(snapshot.downstream_bytes, budget)

    def _output_limits(
        self,
        head: QueueHead,
        revision: Revision,
        snapshot: QueueSnapshot,
        quota: TensorQuota,
        lengths: Mapping[Queue, int],
    ) -> _OutputLimits:
        """`lengths` are those of the revision's own queues in the next stage."""
        nbytes, items = quota.capacity(revision.id, self.history.item_bytes(head.queue))
        route = backpressure.choose_route(
            revision.id,
            revision.max_batch,
            lengths,
            snapshot.local_receivers,
            self._state.other_domains,
        )
        shm_budget = ShmBudget(quota.remaining_shm(self._client.shm_domain) if route.is_local else 0)
        return _OutputLimits(Capacity(nbytes, min(items, route.items)), shm_budget)
