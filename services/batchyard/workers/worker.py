"""What a worker does when it is told that work waits."""

import time
from collections.abc import Callable
from functools import partial

from batchyard.authoring import Request
from batchyard.errors import InvalidInput
from batchyard.messages import ModelState, Stage
from batchyard.policy import batches
from batchyard.policy.cache_policy import CacheLimits
from batchyard.settings import Settings
from batchyard.stage.heartbeat import PoolRevisions
from batchyard.stage.jobs import Job, Outcome, bytes_sent
from batchyard.stage.scheduler import BatchLease, Station
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks import loading
from batchyard.tensors.arrays import as_tensors

MOST_PROCESSORS = 64
LINGER_SECONDS = 2
"""How long a task stays to answer the bell itself. A new one for each group would cost more than its work."""


class LoadedProcessor:
    memory_bytes = 0

    def __init__(self, stage: Stage, fetched: loading.FetchedRevision) -> None:
        self._processor, self._is_raw = loading.load_processor(fetched), fetched.revision.is_raw
        if stage is Stage.PREPROCESS:
            loading.warm(self._processor)

    def preprocess(self, job: Job, group: int) -> Outcome:
        started = time.perf_counter()
        if job.is_packed and not self._is_raw:
            raise InvalidInput("the model has been given a processor, and takes raw tensors no longer")
        request = Request(job.inputs(), job.parameters())
        tensors = as_tensors(self._processor.preprocess(request), "preprocess")
        return job.forward(tensors, time.perf_counter() - started, group, request.state)

    def postprocess(self, job: Job, group: int) -> Outcome:
        started = time.perf_counter()
        request = Request(None, job.parameters(), job.state())
        answer = self._processor.postprocess(request, job.tensors())
        return job.answer(answer, time.perf_counter() - started, group, request.state)

    def state(self) -> ModelState:
        return ModelState("loaded")

    def close(self) -> None:
        pass


class Worker:
    def __init__(self, stage: Stage, settings: Settings, logbook: ActivityRecorder) -> None:
        def limits(roster: PoolRevisions) -> CacheLimits:
            return CacheLimits(models=settings.max_models or MOST_PROCESSORS + len(roster.pinned))

        self._logbook = logbook
        self.station = Station(stage, settings, logbook, partial(LoadedProcessor, stage), limits)
        self._step = LoadedProcessor.preprocess if stage is Stage.PREPROCESS else LoadedProcessor.postprocess
        self._pace = batches.MovingAverages()

    def drain(self, stopping: Callable[[], bool]) -> None:
        """Runs one group after another, until nothing has come for a while."""
        while not stopping():
            if turn := self.station.next_turn():
                self._take(turn)
            elif not self.station.work.wait_for_wakeup(LINGER_SECONDS):
                return

    def finish(self) -> None:
        for turn in self.station.last_turns():
            self._take(turn)

    def _take(self, turn: BatchLease[LoadedProcessor]) -> None:
        queue = turn.waiting.queue
        jobs = self.station.claim(turn, batches.group_length(self._pace.get(queue)), batches.select_group)
        outcomes, seconds = self._run(turn, jobs)
        if outcomes:
            self._pace.record(queue, seconds, len(outcomes))
        self.station.end(turn, seconds, outcomes)
        self.station.hand_on(turn.claim, outcomes, untouched=jobs[len(outcomes) :])

    def _run(self, turn: BatchLease[LoadedProcessor], jobs: list[Job]) -> tuple[list[Outcome], float]:
        started, outcomes, sent = time.perf_counter(), [], []
        for job in jobs:
            outcomes.append(job.attempt(partial(self._call, turn.resident, len(jobs))))
            sent.append(bytes_sent(outcomes[-1]))
            if batches.is_group_exhausted(time.perf_counter() - started, sent, turn.room.nbytes):
                break
        return outcomes, time.perf_counter() - started

    def _call(self, processor: LoadedProcessor, group: int, job: Job) -> Outcome:
        with self._logbook.calling([job]):
            return self._step(processor, job, group)
