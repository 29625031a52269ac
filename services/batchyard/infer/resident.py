"""A loaded model, and how one batch of it runs."""

import logging
import time
from collections.abc import Sequence
from functools import partial

from batchyard.authoring import Item, TensorSpec
from batchyard.errors import AUTHOR_ERRORS, BatchyardError, InvalidInput, ModelError
from batchyard.messages import ModelState, Revision
from batchyard.settings import Settings
from batchyard.stage.jobs import Job, Outcome
from batchyard.tasks import loading
from batchyard.tasks.network_model import NetworkModel
from batchyard.transport import Tensors, as_tensors

log = logging.getLogger(__name__)


class ResidentModel:
    def __init__(self, settings: Settings, revision: Revision) -> None:
        started = time.monotonic()
        self._revision = revision
        self._loaded = loading.load_model(revision, settings)
        self._model = self._loaded.instance
        self._network = self._model if isinstance(self._model, NetworkModel) else None
        reported = getattr(self._model, "memory_bytes", None)
        self._memory_bytes = None if reported is None else int(reported)
        self.max_batch = revision.max_batch
        self.costs_by_size = self._network is not None
        """A custom model may take as long for one item as for many, and then small batches would ruin it."""
        log.info("loaded %s in %.1f s", revision.model, time.monotonic() - started)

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
            task=self._loaded.task,
            embeds=self._loaded.embeds,
            engine=self._network.engine if self._network else None,
            optimizing=self._network.optimizing if self._network else False,
            memory_bytes=self._network.memory_bytes if self._network else self._memory_bytes,
        )

    def close(self) -> None:
        try:
            self._model.close()
        finally:
            loading.unload(self._revision)

    def _predict(self, batch: list[tuple[Job, Item]]) -> list[Outcome]:
        started = time.perf_counter()
        try:
            results = _one_each(self._model.predict([item for _, item in batch]), len(batch))
        except AUTHOR_ERRORS as error:
            if len(batch) == 1:
                return [batch[0][0].fail(error)]
            # Alone, only the items that caused it fail.
            return [outcome for member in batch for outcome in self._predict([member])]
        seconds = time.perf_counter() - started

        def forward(job: Job, result: object) -> Outcome:
            tensors = as_tensors(result, "predict")
            _check(tensors, self._model.outputs, "output", ModelError)
            return job.forward(tensors, seconds, len(batch))

        return [
            job.attempt(partial(forward, result=result))
            for (job, _), result in zip(batch, results, strict=True)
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
