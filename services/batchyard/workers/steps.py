"""What a worker does when it is told that work waits."""

import time
from collections.abc import Callable
from functools import partial

from batchyard.authoring import Request
from batchyard.messages import ModelState, Stage
from batchyard.policy import batches
from batchyard.policy.residency import Limits
from batchyard.settings import Settings
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.station import Station, Turn
from batchyard.tasks import loading
from batchyard.transport import as_tensors

MOST_PROCESSORS = 64


class ResidentProcessor:
    memory_bytes = 0

    def __init__(self, stage: Stage, fetched: loading.Fetched) -> None:
        self._processor = loading.load_processor(fetched)
        if stage is Stage.PREPROCESS:
            loading.warm(self._processor)

    def preprocess(self, job: Job, group: int) -> Outcome:
        started = time.perf_counter()
        request = Request(job.inputs(), job.parameters())
        tensors = as_tensors(self._processor.preprocess(request), "preprocess")
        return job.forward(tensors, time.perf_counter() - started, group, request.state)

    def postprocess(self, job: Job, group: int) -> Outcome:
        started = time.perf_counter()
        answer = self._processor.postprocess(Request(None, job.parameters(), job.state()), job.tensors())
        return job.answer(answer, time.perf_counter() - started, group)

    def state(self) -> ModelState:
        return ModelState("loaded")

    def close(self) -> None:
        pass


class Worker:
    def __init__(self, stage: Stage, settings: Settings) -> None:
        limits = Limits(models=settings.max_models or MOST_PROCESSORS)
        self.station = Station(stage, settings, partial(ResidentProcessor, stage), limits)
        self._step = (
            ResidentProcessor.preprocess if stage is Stage.PREPROCESS else ResidentProcessor.postprocess
        )
        self._item_seconds, self._size_seconds = batches.Averages(), batches.Averages()

    def drain(self, stopping: Callable[[], bool]) -> None:
        """Runs one group after another, until nothing that can run is left."""
        while not stopping() and (turn := self.station.next_turn()):
            self.station.hand_on(self._run_group(turn))

    def _run_group(self, turn: Turn[ResidentProcessor]) -> list[Outcome]:
        queue = turn.waiting.queue
        length = batches.group_length(self._item_seconds.of(queue))
        jobs = self.station.claim(turn, length, partial(batches.cut_group, pace=self._size_seconds.of(queue)))
        started = time.perf_counter()
        outcomes = [job.attempt(partial(self._step, turn.resident, group=len(jobs))) for job in jobs]
        seconds = time.perf_counter() - started
        if jobs:
            self._item_seconds.record(queue, seconds, len(jobs))
            self._size_seconds.record(queue, seconds, sum(job.size for job in jobs))
        self.station.end(turn, seconds, outcomes)
        return outcomes
