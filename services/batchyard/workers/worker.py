"""The loop of a preprocess or postprocess worker: schedule a group of items, execute it, and commit it."""

import contextlib
import threading
import time
from functools import partial

from batchyard.errors import BrokerUnavailable
from batchyard.messages import Stage
from batchyard.policy import batches, turns
from batchyard.policy.cache_entries import CacheLimits
from batchyard.settings import Settings
from batchyard.stage.consumer import BatchGrant
from batchyard.stage.jobs import Job, Outcome, bytes_sent
from batchyard.stage.runtime import StageRuntime
from batchyard.stage.scheduler import RETRY_SECONDS
from batchyard.stage.state import PoolRevisions
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.workers.processor import LoadedProcessor
from batchyard.workers.transfers import ClaimedGroup, GroupTransfers

MAX_UNPINNED_PROCESSORS = 64
"""How many processors a worker caches beside the pinned ones, unless the pool sets its own limit.

The fine-tunes of one base share a tokenizer, and count as one.
"""
IDLE_SECONDS = 2
"""How long a Celery task waits for more work before it ends. A task for each group would cost too much."""


def build_runtime(
    stage: Stage, settings: Settings, activity: ActivityRecorder
) -> StageRuntime[LoadedProcessor]:
    def cache_limits(revisions: PoolRevisions) -> CacheLimits:
        return CacheLimits(models=settings.max_models or MAX_UNPINNED_PROCESSORS + len(revisions.pinned))

    return StageRuntime(stage, settings, activity, partial(LoadedProcessor, stage), cache_limits)


class Worker:
    """Runs a processor on groups of items, always on the main thread.

    A group is a worker's batch. Its items are claimed and committed together, to save round trips to Redis,
    but each item or block is processed by itself, so an exception fails only its own request. A group is
    sized to take about 50 ms, and what has not been started after 100 ms goes back to the queue. While a
    quiet model is active, a busy model's groups are much shorter.
    """

    def __init__(
        self, stage: Stage, runtime: StageRuntime[LoadedProcessor], activity: ActivityRecorder
    ) -> None:
        self._client, self._scheduler, self._consumer = runtime.client, runtime.scheduler, runtime.consumer
        self._stage, self._state, self._activity = stage, runtime.state, activity
        self._history = runtime.scheduler.history
        self._transfers = GroupTransfers(runtime.consumer, runtime.client)

    def run_until_idle(self, stopping: threading.Event) -> None:
        """Run one group after another, until no work has come for a while or `stopping` is set."""
        try:
            while not stopping.is_set():
                if not self._step() and not self._client.wait_for_wakeup(IDLE_SECONDS):
                    return
        finally:
            self._finish_transfer()

    def drain(self) -> None:
        """After SIGTERM, finish the items whose tensors are in this node's shared memory."""
        self._scheduler.start_drain()
        with contextlib.suppress(BrokerUnavailable):  # Whatever is left will be found lost, and replayed.
            while not self._is_drained():
                if not self._step():
                    time.sleep(RETRY_SECONDS)

    def _is_drained(self) -> bool:
        self._finish_transfer()  # A commit may still return unstarted items to this node's queue.
        return self._scheduler.is_drained()

    def _finish_transfer(self) -> None:
        if group := self._transfers.collect():
            self._run(group)

    def _step(self) -> bool:
        """Schedule, execute and commit one group. Return whether to take another snapshot at once."""
        if self._transfers.has_ended:
            self._finish_transfer()
        busy = self._transfers.busy_revision
        grant = self._scheduler.choose(is_idle=not busy, may_start=lambda head: head.queue.revision != busy)
        if not grant:  # If the transfer has ended meanwhile, the snapshot may have cleared its notification.
            return self._transfers.has_ended
        if group := self._transfers.read(self._claim_group(grant)):
            self._run(group)
        return not grant.lone

    def _claim_group(self, grant: BatchGrant[LoadedProcessor]) -> ClaimedGroup:
        is_short = self._history.has_quiet_neighbour(grant.head.queue)
        seconds = turns.SHORT_TURN_SECONDS if is_short else batches.GROUP_SECONDS
        length = batches.group_length(self._history.item_seconds(grant.head.queue), seconds)
        entries = batches.first_items(self._consumer.peek(grant, length), length)
        jobs = self._scheduler.claim(grant, batches.select_group(entries))
        for job in jobs:
            job.short_turn |= is_short
        return ClaimedGroup(grant, jobs, seconds)

    def _run(self, group: ClaimedGroup) -> None:
        grant, outcomes = group.grant, self._execute(*group)
        self._transfers.commit(grant.revision.id, grant.claim, outcomes, group.jobs[len(outcomes) :])

    def _execute(
        self, grant: BatchGrant[LoadedProcessor], jobs: list[Job], group_seconds: float
    ) -> list[Outcome]:
        """Process jobs until the time or the next stage's room is used up, and release the processor."""
        started, outcomes, sent = time.perf_counter(), [], []
        group_size, processors = sum(job.count for job in jobs), grant.models
        for job in jobs:
            outcomes.append(
                job.run_or_fail(partial(self._process_one, processors[job.revision_id], group_size))
            )
            sent.append(bytes_sent(outcomes[-1]))
            seconds = time.perf_counter() - started
            if batches.is_group_exhausted(seconds, sent, grant.capacity.nbytes, group_seconds):
                break
        self._scheduler.release(grant, time.perf_counter() - started, outcomes)
        return outcomes

    def _process_one(self, processor: LoadedProcessor, group_size: int, job: Job) -> Outcome:
        with self._activity.calling([job]):
            started = time.perf_counter()
            if self._stage is Stage.PREPROCESS:
                processor.preprocess(job, for_older_stages=self._state.has_older_stages)
            else:
                processor.postprocess(job)
            return job.finish(time.perf_counter() - started, group_size)
