"""A loaded model, and how one batch of it runs."""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from batchyard.authoring import Item, Model, TensorSpec
from batchyard.errors import AUTHOR_ERRORS, BatchyardError, InvalidInput, ModelError
from batchyard.messages import ModelState
from batchyard.policy.batches import CostCurve
from batchyard.settings import Settings
from batchyard.stage import memory
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.logbook import Logbook
from batchyard.tasks import loading
from batchyard.tasks.network_model import NetworkModel
from batchyard.transport import Tensors, as_tensors

log = logging.getLogger(__name__)

Batch = list[tuple[Job, Item]]

CRAMPED_SECONDS = 60
"""How long batches stay short after one has run out of memory."""


class ResidentModel:
    def __init__(
        self, settings: Settings, fetched: loading.Fetched, logbook: Logbook, make_room: Callable[[], bool]
    ) -> None:
        """`make_room` evicts some other model, and says whether it could."""
        started = time.monotonic()
        self.revision, self._logbook, self._make_room = fetched.revision, logbook, make_room
        self.costs: dict[str, CostCurve] = defaultdict(CostCurve)
        """By kind of input."""
        self._cramped = sys.maxsize, 0.0
        """The longest batch to try, and until when."""
        device = loading.choose_device(settings.device, self.revision.engine)
        self._model, growth = self._build(loading.model_maker(fetched, settings), device)
        self._network = self._model if isinstance(self._model, NetworkModel) else None
        reported = getattr(self._model, "memory_bytes", None)
        self._memory_bytes = max(growth if reported is None else int(reported), 0)
        log.info("loaded %s in %.1f s", self.revision.model, time.monotonic() - started)

    @property
    def memory_bytes(self) -> int:
        return self._network.memory_bytes if self._network else self._memory_bytes

    @property
    def lanes(self) -> int:
        """How many batches may share the device with one of this model's, that one included."""
        return self._network.lanes if self._network else 1

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        batch = []
        for job in jobs:
            try:
                tensors = job.tensors()
                _check(tensors, self._model.inputs, "input", InvalidInput)
                batch.append((job, Item(tensors, job.parameters())))
            except AUTHOR_ERRORS as error:
                outcomes.append(job.fail(error))
        return outcomes + self._predict(batch) if batch else outcomes

    def state(self) -> ModelState:
        return ModelState(
            "loaded",
            engine=self._network.engine if self._network else None,
            optimizing=self._network.optimizing if self._network else False,
            memory_bytes=self.memory_bytes,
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
                if not memory.has_run_out(error) or not self._make_room():
                    raise
            memory.give_back(collect=True)

    def _predict(self, batch: Batch) -> list[Outcome]:
        longest, until = self._cramped
        step = longest if time.monotonic() < until else len(batch)
        if len(batch) > step:
            return self._predict(batch[:step]) + self._predict(batch[step:])
        try:
            with self._logbook.calling([job for job, _ in batch]):
                return self._run_whole(batch)
        except AUTHOR_ERRORS as error:
            can_shrink = len(batch) > 1 and not self.revision.fixed_size
            if is_full := memory.has_run_out(error) and (can_shrink or self._make_room()):
                log.warning("%s ran out of memory in a batch of %d", self.revision.model, len(batch))
            elif len(batch) == 1:
                return [batch[0][0].fail(error)]
        # Only here has the traceback let go of the batch's memory.
        if not is_full:  # alone, only the items that caused it fail
            return [outcome for member in batch for outcome in self._predict([member])]
        memory.give_back(collect=False)
        if can_shrink:
            self._cramped = len(batch) // 2, time.monotonic() + CRAMPED_SECONDS
        return self._predict(batch)

    def _run_whole(self, batch: Batch) -> list[Outcome]:
        started, items = time.perf_counter(), [item for _, item in batch]
        if self.revision.fixed_size:
            items += [
                Item(items[-1], items[-1].parameters) for _ in range(self.revision.max_batch - len(items))
            ]
        results = _one_each(self._model.predict(items), len(items))
        seconds = time.perf_counter() - started

        def forward(job: Job, result: object) -> Outcome:
            tensors = as_tensors(result, "predict")
            _check(tensors, self._model.outputs, "output", ModelError)
            return job.forward(tensors, seconds, len(batch))

        return [
            job.attempt(partial(forward, result=result))
            for (job, _), result in zip(batch, results, strict=False)
        ]


def _one_each(results: object, count: int) -> Sequence[object]:
    if not isinstance(results, Sequence):
        raise ModelError(f"predict must return a list, one mapping an item, not {type(results).__name__}")
    if len(results) != count:
        raise ModelError(f"predict returned {len(results)} results for a batch of {count}")
    return results


def _check(tensors: Tensors, specs: Sequence[TensorSpec], role: str, error: type[BatchyardError]) -> None:
    if specs and (names := sorted(spec.name for spec in specs)) != sorted(tensors):
        raise ModelError(f"the model declares the {role}s {names}, but got {sorted(tensors)}")
    for spec in specs:
        dtype, shape = tensors[spec.name].dtype, tensors[spec.name].shape
        if dtype != spec.dtype:
            raise ModelError(f"the {role} {spec.name!r} is {dtype}, but is declared as {spec.dtype}")
        sizes = zip(shape, spec.shape, strict=True)
        if len(shape) != len(spec.shape) or any(declared not in (-1, size) for size, declared in sizes):
            raise error(f"the {role} {spec.name!r} has shape {list(shape)}, but must be {list(spec.shape)}")
