"""Selects the entries of infer's next batch from the front of a queue."""

from collections.abc import Sequence

from batchyard.infer.model import LoadedModel
from batchyard.infer.streams import StreamManager
from batchyard.messages import QueueEntry, Revision
from batchyard.policy import batches, stream_limits
from batchyard.stage.consumer import BatchGrant
from batchyard.stage.jobs import Job
from batchyard.stage.runtime import StageRuntime

LOOKAHEAD_BATCHES = 8
"""How far into a queue, counted in full batches, to look for items of a similar size."""


def turn_size(revision: Revision, work: QueueEntry | Job) -> int:
    """Return the size that a turn's time depends on: items for a custom model, and else tensor elements."""
    return work.count if revision.custom else work.size


class BatchClaimer:
    """Claims a batch from the queues that the scheduler has granted. Only the main thread uses it."""

    def __init__(self, runtime: StageRuntime[LoadedModel], streams: StreamManager) -> None:
        self._consumer, self._models, self._streams = runtime.consumer, runtime.models, streams
        self._scheduler, self._history = runtime.scheduler, runtime.scheduler.history

    def claim(self, grant: BatchGrant[LoadedModel]) -> list[Job]:
        if grant.model.runs_in_steps(grant.head.queue.kind):  # A streaming batch belongs to one model.
            self._scheduler.keep_siblings(grant, ())
        is_full = grant.head.front.count >= grant.revision.max_batch
        entries = self._consumer.peek(grant, 1 if is_full else LOOKAHEAD_BATCHES * grant.revision.max_batch)
        is_short = self._history.has_quiet_neighbour(grant.head.queue)
        jobs = self._scheduler.claim(grant, self._select(grant, entries, is_short))
        for job in jobs:
            job.short_turn |= is_short and self._has_time_budget(grant.revision)
        return self._refuse_unfit_blocks(grant, jobs)

    def _select(
        self, grant: BatchGrant[LoadedModel], entries: list[QueueEntry], is_short: bool
    ) -> Sequence[QueueEntry]:
        """Return the front entry, and others by priority and closeness in size, as many as should run."""
        model, revision, queue = grant.model, grant.revision, grant.head.queue
        if queue.is_quarantine or not entries:  # A suspected poison item runs alone.
            return entries[:1]
        batch = batches.select_batch(entries, revision.max_batch, self._history.overtakers(queue, entries))
        if model.runs_in_steps(queue.kind):  # Other work runs between its steps, so only memory limits it.
            admissible = stream_limits.admissible_items(self._streams.active(), queue, revision.max_batch)
            return batches.first_items(batch, min(admissible, model.safe_batch_size))
        if self._has_time_budget(revision):
            if is_short:
                sizes = [turn_size(revision, entry) for entry in batch]
                batch = batch[: self._history.turns(queue).short_turn_length(sizes)]
            batch = batch[: model.entries_within_time_budget(queue.kind, batch)]
        return batch

    def _has_time_budget(self, revision: Revision) -> bool:
        """Return whether the revision's batches are kept short, so that other models need not wait long.

        A batch that is padded to full size would take as long if it were shorter. A custom model that has the
        pool to itself gets the batches that its author asked for.
        """
        return not revision.fixed_size and (not revision.custom or self._models.has_several_models)

    def _refuse_unfit_blocks(self, grant: BatchGrant[LoadedModel], jobs: list[Job]) -> list[Job]:
        """Refuse the blocks whose items must run in steps or in several batches, and return the rest."""
        model, kind, blocks = grant.model, grant.head.queue.kind, [job for job in jobs if job.count > 1]
        if blocks and not model.runs_in_steps(kind):
            is_limited = self._has_time_budget(grant.revision)
            blocks = [job for job in blocks if is_limited and model.refuses_block(kind, job)]
        self._consumer.refuse(blocks, "its items cannot run in one batch")
        return [job for job in jobs if job not in blocks]
