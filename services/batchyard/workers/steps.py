"""What a worker does when it is told that work waits."""

import time
from collections.abc import Callable
from functools import partial

from batchyard.authoring import Request
from batchyard.messages import ModelState, Revision, Stage
from batchyard.settings import Settings
from batchyard.stage import scheduler
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.station import Station
from batchyard.tasks import loading
from batchyard.transport import as_tensors


class ResidentProcessor:
    def __init__(self, stage: Stage, settings: Settings, revision: Revision) -> None:
        self._revision = revision
        self._loaded = loading.load_processor(revision, settings)
        self._processor = self._loaded.instance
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
        return ModelState("loaded", task=self._loaded.task, embeds=self._loaded.embeds)

    def close(self) -> None:
        loading.unload(self._revision)


class Worker:
    def __init__(self, stage: Stage, settings: Settings) -> None:
        self.station = Station(stage, settings, partial(ResidentProcessor, stage, settings))
        self._step = (
            ResidentProcessor.preprocess if stage is Stage.PREPROCESS else ResidentProcessor.postprocess
        )
        self._pace = scheduler.Pace()

    def drain(self, stopping: Callable[[], bool]) -> None:
        """Runs one group after another, until nothing that can run is left."""
        while not stopping() and (turn := self.station.next_turn(scheduler.GROUP_ITEMS)):
            queue = turn.waiting.queue
            jobs = self.station.claim(turn, scheduler.cut_group(turn.waiting.tickets, self._pace.of(queue)))
            started = time.perf_counter()
            outcomes = [job.attempt(partial(self._step, turn.resident, group=len(jobs))) for job in jobs]
            if jobs:
                self._pace.record(queue, time.perf_counter() - started, len(jobs))
            self.station.finish(turn, outcomes)
