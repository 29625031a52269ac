"""Claims items from a stage's queues in Redis, and commits their results."""

import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from batchyard.broker.stage_client import ClaimedItem, ForwardedItem, LoneClaim, StageClient
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import Queue, QueueEntry, QueueHead, Reply, Revision
from batchyard.policy.backpressure import Capacity
from batchyard.policy.batches import GROUP_ITEMS, first_items
from batchyard.policy.siblings import take_turns
from batchyard.stage.jobs import BlockRefused, Job, Outcome
from batchyard.stage.models.entry import M
from batchyard.stage.state import SharedState
from batchyard.tensors.transport import ShmBudget, TensorTransport

log = logging.getLogger(__name__)


@dataclass(eq=False)
class BatchGrant(Generic[M]):
    """The right to run one batch, which `StageScheduler.choose` grants.

    The batch comes from one queue. If that is a fine-tune's, its `siblings` may fill it up from theirs.

    The grant keeps its model from being evicted until `StageScheduler.release`, and its claim open until
    `QueueConsumer.commit`. The holder must call both, even if it claimed no item. One thread uses a grant at
    a time: the main thread until the batch starts, and then the thread that runs the batch.
    """

    head: QueueHead
    revision: Revision
    model: M
    claim: int
    """The number under which Redis records the items that are claimed with this grant."""
    capacity: Capacity
    """How much the batch may send to the next stage."""
    shm_budget: ShmBudget
    lone: ClaimedItem | None = None
    """The batch's only entry, if the snapshot has claimed it already.

    Nothing else was waiting then, and the process is still notified of new work. So after this batch it can
    wait for a notification without another snapshot.
    """
    siblings: list["BatchGrant[M]"] = field(default_factory=list)
    """The grants of the other queues in the batch, under the same claim. They are released with this one."""
    offered: dict[str, QueueEntry] = field(default_factory=dict)
    """The entries that `QueueConsumer.peek` found in this grant's own queue, by id."""

    @property
    def parts(self) -> list["BatchGrant[M]"]:
        return [self, *self.siblings]

    @property
    def models(self) -> dict[str, M]:
        """The model of each revision in the batch, by the revision's id."""
        return {each.revision.id: each.model for each in self.parts}


class QueueConsumer:
    """Moves items out of this stage's queues, and their results into the next queue or to the gateway.

    The main thread claims, and any thread may commit. The consumer has no state of its own.

    No claimed item is ever stranded. Each is held in Redis under a claim number, and a heartbeat reports as
    lost any item whose claim is older than every open one. The gateway then replays it. So when
    Redis is unreachable, a commit only logs the failure and closes its claim.
    """

    def __init__(self, client: StageClient, transport: TensorTransport, state: SharedState) -> None:
        self._client, self._transport, self._state = client, transport, state

    def peek(self, grant: BatchGrant[M], depth: int) -> list[QueueEntry]:
        """Return up to `depth` entries from the front of the grant's queues, which take turns.

        Return none if Redis is unreachable.
        """
        parts = grant.parts[:depth]
        try:
            fronts = [self._client.peek(part.head, math.ceil(depth / len(parts))) for part in parts]
        except BrokerUnavailable:
            return []
        for part, entries in zip(parts, fronts, strict=True):
            part.offered = {entry.item: entry for entry in entries}
        return take_turns(fronts)[:depth]

    def claim(self, grant: BatchGrant[M], entries: Sequence[QueueEntry]) -> list[Job]:
        """Claim as many of the entries that `peek` returned as the next stage has room for, in order.

        The result may be shorter than that, or empty, because another replica may have claimed them first.
        """
        part_of = {item: part for part in grant.parts for item in part.offered}
        chosen = defaultdict[BatchGrant[M], list[QueueEntry]](list)
        for entry in entries:
            chosen[part_of[entry.item]].append(entry)
        wanted = {part.head.queue: first_items(own, part.capacity.items) for part, own in chosen.items()}
        if not wanted:
            return []
        try:
            claimed = [grant.lone] if grant.lone else self._client.claim_from(grant.claim, wanted)
        except BrokerUnavailable:
            return []
        found, jobs = {each.item: each for each in claimed}, []
        for entry in entries:
            if item := found.get(entry.item):
                part = part_of[entry.item]
                jobs.append(self._build_job(item, entry, part.head.queue, grant.shm_budget, part.revision))
        return jobs

    def read_inputs(self, jobs: Sequence[Job]) -> list[Job]:
        """Read the jobs' stored inputs, and return the jobs that can run.

        A job whose input cannot be read is left out. Unless it was cancelled, it is found lost and replayed.
        """
        with contextlib.suppress(BrokerUnavailable):
            for job in jobs:
                stored = job.stored_input
                if stored and (data := self._client.bodies.read_input(job.item_id, stored)):
                    job.restore_input(data)
        return [job for job in jobs if not job.stored_input]

    def requeue_lone(self, lone: LoneClaim) -> None:
        """Return an entry that a snapshot has claimed to its queue, and close the claim."""
        try:
            self._client.requeue([lone.item.item])
        finally:
            self._client.close_claim(lone.number)

    def commit(self, claim: int, outcomes: Sequence[Outcome], unstarted: Sequence[Job] = ()) -> None:
        """Send the outcomes on, put the `unstarted` jobs back in their queue, and close the claim."""
        try:
            outcomes = [self._store_if_large(each) for each in outcomes]
            abandoned = self._client.commit(outcomes) if outcomes else ()
            for item in abandoned:  # No caller waits for these, so no stage will read their tensors.
                if next_stage := self._client.stage.next_stage:
                    self._transport.discard(item, next_stage)
            if abandoned and not self._client.stage.next_stage:
                self._client.answers.discard(abandoned)
            if unstarted:
                self._client.requeue([job.item_id for job in unstarted])
        except BrokerUnavailable as error:
            log.warning("%d items could not be committed: %s", len(outcomes) + len(unstarted), error)
        finally:
            self._client.close_claim(claim)

    def commit_step(
        self,
        grant: BatchGrant[M],
        unfinished: Sequence[str],
        chunks: Sequence[ForwardedItem],
        outcomes: Sequence[Outcome],
    ) -> set[str]:
        """Commit one step of a streaming batch, and return the `unfinished` items that it no longer holds.

        The unfinished items move to a new claim. Lost items are only found under claims that are older than
        every open one, so a claim that stayed open for a whole stream would hide the losses of later batches.
        """
        previous, grant.claim = grant.claim, self._client.open_claim()
        try:
            dropped = self._client.emit_chunks(grant.claim, unfinished, chunks)
            if outcomes:
                self._client.commit(outcomes)
            return dropped
        except BrokerUnavailable as error:
            log.warning("%d streams could not be committed: %s", len(unfinished) + len(outcomes), error)
            return set(unfinished)
        finally:
            self._client.close_claim(previous)

    def refuse(self, blocks: Sequence[Job], why: str) -> None:
        """Return claimed blocks to their gateways to be split. Their claim stays open."""
        with contextlib.suppress(BrokerUnavailable):  # They will be found lost once the claim has closed.
            self._client.commit([job.fail(BlockRefused(why)) for job in blocks])

    def reject(self, head: QueueHead, revision: Revision | None, error: LoadError) -> None:
        """Fail the items at the front of a queue whose model cannot be loaded."""
        claim, jobs = self._client.open_claim(), []
        try:
            entries = {entry.item: entry for entry in self._client.peek(head, GROUP_ITEMS)}
            claimed = self._client.claim(claim, head.queue, list(entries.values()))
            jobs = [self._build_job(c, entries[c.item], head.queue, ShmBudget(0), revision) for c in claimed]
        finally:
            self.commit(claim, [job.fail(error) for job in jobs])

    def _store_if_large(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Reply) and outcome.stored_bytes:
            return self._client.answers.store(outcome)
        return outcome

    def _build_job(
        self,
        claimed: ClaimedItem,
        entry: QueueEntry,
        queue: Queue,
        shm_budget: ShmBudget,
        revision: Revision | None,
    ) -> Job:
        stage = self._client.stage
        backpressured = self._state.is_backpressured(queue.revision, time.monotonic())
        return Job(claimed, entry.size, stage, queue, self._transport, shm_budget, revision, backpressured)
