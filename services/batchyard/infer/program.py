"""The infer program. Its loop schedules a batch, executes it, and commits the results."""

import contextlib
import math
import signal
import time
from collections import deque
from functools import partial
from typing import NamedTuple

from batchyard.engines.device_lock import own_time
from batchyard.errors import BrokerUnavailable
from batchyard.infer import device
from batchyard.infer.batching import BatchClaimer, turn_size
from batchyard.infer.device_time import share_batch_time
from batchyard.infer.model import LoadedModel
from batchyard.infer.slots import ExecutionSlot, ExecutionSlots
from batchyard.infer.streams import ActiveStream, StreamManager
from batchyard.infer.wakeup import RECONNECT_SECONDS, Wakeup
from batchyard.messages import Queue, QueueHead, Stage
from batchyard.policy import turns
from batchyard.policy.occupancy import Occupancy, Turn
from batchyard.settings import Settings
from batchyard.stage import metrics
from batchyard.stage.consumer import BatchGrant
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.runtime import StageRuntime
from batchyard.stage.scheduler import RETRY_SECONDS
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.stage.supervisor.process import ProcessSupervisor
from batchyard.tasks import loading

BUSY_POLL_SECONDS = 0.25
"""How often the queues are polled while every slot is busy, so that no load waits for a long batch to end."""


class ClaimedBatch(NamedTuple):
    """A batch that is ready to run in one call of its model."""

    grant: BatchGrant[LoadedModel]
    jobs: list[Job]
    concurrency: int
    waiting: int
    """How many items were queued that could have run in this batch."""

    @property
    def size(self) -> int:
        return sum(turn_size(self.grant.revision, job) for job in self.jobs)

    @property
    def defers_commit(self) -> bool:
        """Whether the main thread commits the batch, once it has started the next one on the only slot."""
        is_more_waiting = 0 < sum(job.count for job in self.jobs) < self.waiting
        return is_more_waiting and self.concurrency == 1 and not self.grant.revision.custom


class InferLoop:
    """The main loop of the infer process: schedule, execute, commit.

    The main thread schedules. Whenever an execution slot is free, `StageScheduler` chooses a queue, and
    `BatchClaimer` claims a batch from the front of that queue. Items are claimed as late as possible, so a
    batch holds whatever arrived while the device was busy. A batch that overruns its usual time stops holding
    its slot, and a quiet model may take a spare one: see `policy.occupancy`.

    The slot's thread then executes the batch and commits its results. The slot is freed between the two, so
    the main thread claims the next batch while this one is being committed.

    With a single slot, the device would stand idle during that commit. So if a built-in model has a backlog,
    the main thread starts the next batch first, and then commits the last. It never leaves results waiting
    while a custom model runs, because that may hold the GIL.

    A stream goes through the same three phases once for each step, and competes with the queues each time.
    """

    def __init__(self, settings: Settings, activity: ActivityRecorder) -> None:
        self._settings, self._activity = settings, activity
        self._is_stopping = False
        """The signal handler sets this, and Python runs that on the main thread."""
        self._wakeup = Wakeup()
        self._slots = ExecutionSlots(metrics.count_device_time, self._wakeup.set)
        limits, no_gpu = device.cache_limits(settings), device.why_no_gpu(settings)
        runtime = StageRuntime(Stage.INFER, settings, activity, self._load, limits, self._wakeup.set, no_gpu)
        self._runtime, self._client, self._models = runtime, runtime.client, runtime.models
        self._scheduler, self._consumer = runtime.scheduler, runtime.consumer
        self._uncommitted = deque[tuple[int, list[Outcome]]]()
        """The claims and outcomes that a slot has left for the main thread to commit."""
        self._streams = StreamManager(self._scheduler, self._consumer, self._models)
        self._claimer, self._history = BatchClaimer(runtime, self._streams), runtime.scheduler.history

    def run(self) -> None:
        """Serve until `stop` is called, and then finish the work that no other replica can do."""
        self._wakeup.listen(self._client)
        with self._runtime, contextlib.closing(self._streams), contextlib.ExitStack() as exits:
            exits.callback(self._commit_finished)
            exits.enter_context(self._slots)
            while not self._is_stopping:
                try:
                    self._step()
                except BrokerUnavailable:
                    self._commit_finished()
                    self._wakeup.wait(until=time.monotonic() + RECONNECT_SECONDS)
            self._drain()

    def stop(self) -> None:
        self._is_stopping = True
        self._wakeup.set()

    def _step(self) -> None:
        """Wait for a free slot, and start the next batch on it. If nothing can run, sleep until it might."""
        while not self._slots.wait_until(self._has_room, BUSY_POLL_SECONDS):
            self._commit_finished()  # A batch that had overrun may have ended beside the running one.
            self._scheduler.poll()
        self._wakeup.clear()  # Whatever arrives after this point ends the wait below.
        if self._is_stopping:
            return
        if not (work := self._start_next()):
            self._wakeup.wait(until=self._scheduler.retry_at)
        elif isinstance(work, ClaimedBatch) and work.grant.lone:
            self._wakeup.wait(until=math.inf)  # Nothing else was queued, and new work sends a notification.

    def _drain(self) -> None:
        self._scheduler.start_drain()
        with contextlib.suppress(BrokerUnavailable):  # Whatever is left will be found lost, and replayed.
            while not self._scheduler.is_drained(has_streams=bool(self._streams.active())):
                if not self._start_next():
                    self._wakeup.wait(until=time.monotonic() + RETRY_SECONDS)
                    self._wakeup.clear()

    # The main thread schedules.

    def _start_next(self) -> ClaimedBatch | ActiveStream | None:
        work = self._schedule()
        if work and not work.grant.revision.custom:
            self._start(work)
        self._commit_finished()
        if work and work.grant.revision.custom:
            self._start(work)
        return work

    def _commit_finished(self) -> None:
        while self._uncommitted:
            self._consumer.commit(*self._uncommitted.popleft())

    def _schedule(self) -> ClaimedBatch | ActiveStream | None:
        """Return a newly claimed batch, or a stream that should take a step, or None if nothing can run."""
        occupancy = self._slots.watch()
        may_start = partial(self._may_start, occupancy)
        choice = self._scheduler.choose(
            self._streams.active(), is_idle=occupancy.is_idle, may_start=may_start
        )
        if choice is None:
            return None
        grant = choice if isinstance(choice, BatchGrant) else choice.grant
        concurrency = grant.model.concurrency_for(grant.head.queue)
        if not self._wait_for_room(grant.head, concurrency, with_spare=not occupancy.has_room()):
            if choice is grant:
                self._scheduler.release(grant, 0, ())
                self._consumer.commit(grant.claim, ())
            self._wakeup.set()  # Choose again.
            return None
        if not isinstance(choice, BatchGrant):
            return choice
        waiting = sum(part.head.length for part in grant.parts)
        jobs = self._claimer.claim(grant)
        if jobs and grant.model.runs_in_steps(grant.head.queue.kind):
            return self._streams.open(grant, jobs)
        return ClaimedBatch(grant, jobs, concurrency, waiting)

    def _has_room(self, occupancy: Occupancy) -> bool:
        """Return whether a slot is free, or a spare one is and a quiet model may come for it."""
        return occupancy.has_room() or (
            occupancy.has_room(with_spare=True)
            and any(self._history.has_quiet_neighbour(turn.queue) for turn in occupancy.holding)
        )

    def _may_start(self, occupancy: Occupancy, head: QueueHead) -> bool:
        if occupancy.has_room():
            return not occupancy.is_blocked(head)
        return occupancy.has_spare_for(head) and any(
            self._history.is_quiet_beside(head.queue, turn.queue) for turn in occupancy.holding
        )

    def _wait_for_room(self, head: QueueHead, concurrency: int, *, with_spare: bool) -> bool:
        """Wait for the running batches that the chosen model does not allow beside it.

        Return False if one of them overruns meanwhile, so that this queue must be passed over after all.
        """
        occupancy = self._slots.wait_until(
            lambda each: each.is_blocked(head) or each.has_room(concurrency, with_spare=with_spare)
        )
        return occupancy is not None and not occupancy.is_blocked(head)

    def _start(self, work: ClaimedBatch | ActiveStream) -> None:
        if isinstance(work, ClaimedBatch):
            self._slots.start(
                self._turn(work.grant.head.queue, work.concurrency, work.size), self._run_batch, work
            )
        else:
            work.is_stepping = True
            queue = work.head.queue
            turn = self._turn(queue, work.grant.model.concurrency_for(queue), work.items)
            self._slots.start(turn, self._run_stream_step, work)

    def _turn(self, queue: Queue, concurrency: int, size: int) -> Turn:
        if not self._models.has_several_models:  # No neighbour waits, so the model stays on its thread.
            return Turn(queue, concurrency, math.inf)
        seconds = self._history.turns(queue).overrun_seconds(size)
        if queue.is_quarantine:
            seconds = max(seconds, turns.quarantine_seconds(self._activity.crashed_after))
        return Turn(queue, concurrency, time.monotonic() + seconds)

    # A slot's thread executes and commits.

    def _run_batch(self, slot: ExecutionSlot, batch: ClaimedBatch) -> None:
        with slot:
            outcomes = self._execute(batch)
            share_batch_time(slot.seconds, outcomes)
            if batch.defers_commit and not self._is_stopping:
                self._uncommitted.append((batch.grant.claim, outcomes))
                return
        self._consumer.commit(batch.grant.claim, outcomes)

    def _run_stream_step(self, slot: ExecutionSlot, stream: ActiveStream) -> None:
        with slot:
            items = stream.batch.unfinished
            result = self._streams.execute_step(stream)
            stream.time_shares.share(slot.seconds, items, [*result.chunks, *result.outcomes])
        try:
            self._streams.commit_step(stream, result)
        finally:
            self._wakeup.set()  # The stream can be scheduled again, or has left room for another.

    def _execute(self, batch: ClaimedBatch) -> list[Outcome]:
        """Run the model on a batch, record how long that took, and release the model."""
        grant, jobs = batch.grant, batch.jobs
        started, outcomes = own_time(), list[Outcome]()
        try:
            outcomes = grant.model.run(jobs, grant.models)
        except Exception as error:  # A bug in Batchyard itself must not leave the items unanswered.
            outcomes = [job.fail(error) for job in jobs]
        finally:
            seconds = own_time() - started
            if jobs:
                grant.model.record_cost(grant.head.queue.kind, jobs, seconds)
                self._history.turns(grant.head.queue).record(batch.size, seconds)
            self._scheduler.release(grant, seconds, outcomes)
        return outcomes

    # The cache's background threads load.

    def _load(self, fetched: loading.FetchedRevision) -> LoadedModel:
        def free_memory(tried_at: float) -> bool:
            return self._slots.wait_to_run_alone() or self._models.evict_for(fetched.revision.id, tried_at)

        return LoadedModel(self._settings, fetched, self._activity, free_memory)


def run(settings: Settings) -> None:
    """Run `batchyard infer`. The calling process becomes the supervisor, and its child runs the loop."""
    loop = InferLoop(settings, ProcessSupervisor(Stage.INFER, settings).fork())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.stop())
    loop.run()
