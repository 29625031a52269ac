"""A processor that is loaded in a worker, and how it runs one item or one block."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batchyard.authoring import Request
from batchyard.errors import InvalidInput
from batchyard.messages import ModelState, Stage
from batchyard.stage.jobs import BlockRefused, Job
from batchyard.stage.json_values import encode_vector
from batchyard.tasks import loading
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tensors.arrays import Tensors, as_tensors


class LoadedProcessor:
    """A model's processor, as a worker's cache holds it. The cache limits only their number.

    `preprocess` and `postprocess` add a result to the job for each of its items. A built-in processor may
    take a block in one call. If it declines or raises, the items run one at a time, as a custom processor's
    always do, so that an error names its item.
    """

    memory_bytes = 0

    def __init__(self, stage: Stage, fetched: loading.FetchedRevision) -> None:
        self._processor, self._is_raw = loading.load_processor(fetched), fetched.revision.is_raw
        self.base = fetched.base
        self._builtin = self._processor if isinstance(self._processor, BuiltinProcessor) else None
        if stage is Stage.PREPROCESS:
            loading.warm(self._processor)
        fetched.release_if_read()

    def preprocess(self, job: Job, *, for_older_stages: bool) -> None:
        if job.is_packed and not self._is_raw:
            raise InvalidInput("the model has been given a processor, and takes raw tensors no longer")
        for request, result in self._preprocess_block(job) or self._preprocess_singly(job):
            tensors = as_tensors(result, "preprocess")
            if for_older_stages and self._builtin:
                tensors = self._builtin.for_older_stages(tensors)
            job.add_tensors(tensors, request.state)

    def postprocess(self, job: Job) -> None:
        outputs = job.tensors()
        answers = self._postprocess_block(job, outputs) or self._postprocess_singly(job, outputs)
        for request, answer in answers:
            job.add_answer(encode_vector(answer) if self._builtin else answer, request.state)

    def state(self) -> ModelState:
        return ModelState("loaded")

    def close(self) -> None:
        pass

    def _preprocess_block(self, job: Job) -> list[tuple[Request, Mapping[str, Any]]] | None:
        if self._builtin and job.count > 1:
            with contextlib.suppress(Exception):
                parameters = job.parameters()
                requests = [Request(job.inputs(at), parameters) for at in range(job.count)]
                if results := self._builtin.preprocess_block(requests):
                    return list(zip(requests, results, strict=True))
        return None

    def _preprocess_singly(self, job: Job) -> Iterator[tuple[Request, Mapping[str, Any]]]:
        for at in _indices_in_time(job):
            request = Request(job.inputs(at), job.parameters())
            yield request, self._processor.preprocess(request)

    def _postprocess_block(self, job: Job, outputs: Sequence[Tensors]) -> list[tuple[Request, Any]] | None:
        if self._builtin and job.count > 1:
            with contextlib.suppress(Exception):
                parameters = job.parameters()
                if answers := self._builtin.postprocess_block(parameters, outputs):
                    requests = (Request(None, parameters, job.state(at)) for at in range(job.count))
                    return list(zip(requests, answers, strict=True))
        return None

    def _postprocess_singly(self, job: Job, outputs: Sequence[Tensors]) -> Iterator[tuple[Request, Any]]:
        for at in _indices_in_time(job):
            request = Request(None, job.parameters(), job.state(at))
            yield request, self._processor.postprocess(request, outputs[at])


def _indices_in_time(job: Job) -> Iterator[int]:
    """Yield the index of each item, and refuse a block that turns out to keep other models waiting."""
    deadline = time.perf_counter() + job.overrun_seconds
    for at in range(job.count):
        if at and time.perf_counter() > deadline:
            raise BlockRefused("its items take too long")
        yield at
