"""A loaded model, and how one batch of it runs."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from batchyard.authoring import Item, Model
from batchyard.errors import AUTHOR_ERRORS
from batchyard.infer.streaming_batch import Run
from batchyard.messages import ModelState
from batchyard.policy.batches import CostModel
from batchyard.settings import Settings
from batchyard.stage import metrics
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.models import memory
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks import loading
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.checked_model import CheckedModel
from batchyard.telemetry import logs

log = logging.getLogger(__name__)

Batch = list[tuple[Job, Item]]

CRAMPED_SECONDS = 60
"""How long batches stay short after one has run out of memory."""


class LoadedModel:
    def __init__(
        self,
        settings: Settings,
        fetched: loading.FetchedRevision,
        logbook: ActivityRecorder,
        make_room: Callable[[], bool],
    ) -> None:
        """`make_room` evicts some other model, and says whether it could."""
        started = time.monotonic()
        self.revision, self._logbook, self._make_room = fetched.revision, logbook, make_room
        self.costs: dict[str, CostModel] = defaultdict(CostModel)
        """By kind of input."""
        self._cramped = 0, -math.inf
        """The longest batch to try, and until when."""
        device = loading.choose_device(settings.device, self.revision.engine)
        self._model, growth = self._build(loading.model_factory(fetched, settings), device)
        self._checked = CheckedModel(self._model, self.revision)
        self._has_split = False
        self._network = self._model if isinstance(self._model, BuiltinModel) else None
        self._meter = metrics.of(self.revision.model)
        if self._network:
            self._network.on_tokens = self._meter.tokens
        reported = getattr(self._model, "memory_bytes", None)
        self._memory_bytes = max(growth if reported is None else int(reported), 0)
        log.info("loaded %s in %.1f s", self.revision.model, time.monotonic() - started)

    @property
    def memory_bytes(self) -> int:
        return self._network.memory_bytes if self._network else self._memory_bytes

    @property
    def concurrency(self) -> int:
        """How many batches may share the device with one of this model's, that one included."""
        return self._network.concurrency if self._network else 1

    @property
    def longest_batch(self) -> int:
        longest, until = self._cramped
        return longest if time.monotonic() < until else self.revision.max_batch

    def cost_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        """Return the sizes that `costs` counts. For a custom model, each item counts as one."""
        return sizes if self._network else [1] * len(sizes)

    def runs_in_steps(self, kind: str) -> bool:
        """Whether such items go to `begin`, and not to `run`."""
        return self._network.runs_in_steps(kind.split(",")) if self._network else self._checked.streaming

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        batch, refused = self._admit(jobs)
        return refused + self._predict(batch) if batch else refused

    def begin(self, jobs: Sequence[Job]) -> Run:
        return Run(self._checked, self._logbook, *self._admit(jobs), self._relieve)

    def state(self) -> ModelState:
        return ModelState(
            "loaded",
            engine=self._network.engine if self._network else None,
            optimizing=self._network.optimizing if self._network else False,
            memory_bytes=self.memory_bytes,
            signature=self._checked.signature if self.revision.custom else None,
        )

    def close(self) -> None:
        self._model.close()

    def _build(self, make: Callable[[], Model], device: str) -> tuple[Model, int]:
        """The model, and for a custom one how much the process grew by it."""
        in_use = partial(memory.in_use, device) if self.revision.custom else int
        while True:
            before = in_use()
            try:
                return make(), in_use() - before
            except AUTHOR_ERRORS as error:
                if not memory.is_out_of_memory(error) or not self._make_room():
                    raise
            memory.release_unused(collect=True)

    def _admit(self, jobs: Sequence[Job]) -> tuple[Batch, list[Outcome]]:
        batch, refused = Batch(), list[Outcome]()
        for job in jobs:
            try:
                batch.append((job, self._checked.item(job.tensors(), job.parameters(), packed=job.is_packed)))
            except AUTHOR_ERRORS as error:
                refused.append(job.fail(error))
        if batch:
            self._meter.batch(
                len(batch), self.revision.max_batch - len(batch) if self.revision.fixed_size else 0
            )
        return batch, refused

    def _predict(self, batch: Batch) -> list[Outcome]:
        if len(batch) > (step := self.longest_batch):
            return self._predict(batch[:step]) + self._predict(batch[step:])
        try:
            with self._logbook.calling([job for job, _ in batch]):
                return self._run_whole(batch)
        except AUTHOR_ERRORS as error:
            is_relieved = memory.is_out_of_memory(error) and self._relieve(len(batch))
            if not is_relieved and len(batch) == 1:
                return [batch[0][0].fail(error)]
            if not is_relieved:
                self._tell_of_split(error)
        # Only here has the traceback let go of the batch's memory.
        if not is_relieved:  # alone, only the items that caused it fail
            return [outcome for member in batch for outcome in self._predict([member])]
        memory.release_unused(collect=False)
        return self._predict(batch)

    def _tell_of_split(self, error: BaseException) -> None:
        """Once. A model that fails in every batch, and on no single item, would only seem slow."""
        if not self._has_split:
            self._has_split, name = True, self.revision.model
            log.warning("a batch of %s is run again singly", name, exc_info=error, extra=logs.QUOTES_INPUT)

    def _relieve(self, length: int) -> bool:
        """After a batch has run out of memory: shortens the next ones, or else evicts another model."""
        if length > 1 and not self.revision.fixed_size:
            self._cramped = length // 2, time.monotonic() + CRAMPED_SECONDS
        elif not self._make_room():
            return False
        log.warning("%s ran out of memory in a batch of %d", self.revision.model, length)
        return True

    def _run_whole(self, batch: Batch) -> list[Outcome]:
        started = time.perf_counter()
        results = self._checked.predict([item for _, item in batch])
        seconds = time.perf_counter() - started

        def forward(job: Job, result: object) -> Outcome:
            return job.forward(self._checked.outputs(result), seconds, len(batch))

        return [
            job.attempt(partial(forward, result=result))
            for (job, _), result in zip(batch, results, strict=True)
        ]
