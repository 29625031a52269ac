"""A model that is loaded in the infer process, and how it runs one batch."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from msgspec.structs import replace

from batchyard.authoring import Item, Model
from batchyard.engines.device_choice import choose_device
from batchyard.errors import AUTHOR_ERRORS
from batchyard.infer.batch_costs import costs_for
from batchyard.infer.streaming_batch import StreamingBatch
from batchyard.messages import ModelState, Queue, QueueEntry, SharedBase
from batchyard.settings import Settings
from batchyard.stage import metrics
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.models import memory
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks import loading
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.checked_model import CheckedModel
from batchyard.tasks.files.base import FileModel
from batchyard.telemetry import logs

log = logging.getLogger(__name__)

_Batch = list[tuple[Job, Item]]

QUIET_LOAD_SECONDS = 0.25
"""A fine-tune that loads in less time is logged only at the debug level, since there may be thousands."""


class LoadedModel:
    """A built-in or custom model, wrapped so that a failure costs as few items as possible.

    `run` joins the items of all its jobs in one batch, and returns one outcome for each job. If a batch
    raises, its items are retried singly, and only the jobs of those that raise again fail. If it runs out of
    memory, it is retried in halves; when it cannot be made smaller, another model is evicted. A
    fine-tune's batch may hold the jobs of its siblings too.

    A background thread loads and closes the model, the main thread asks it how large a batch should be, and
    the execution slots run it, several at once if its concurrency allows. What it learns from its batches
    is in `BatchCosts`, which has its own lock.
    """

    def __init__(
        self,
        settings: Settings,
        fetched: loading.FetchedRevision,
        activity: ActivityRecorder,
        free_memory: Callable[[float], bool],
    ) -> None:
        """Load the model.

        `free_memory` is given the time at which a failed call or load began. It waits for other calls or
        evicts a model, and returns whether to try again.
        """
        started = time.monotonic()
        self.revision, self._activity, self._free_memory = fetched.revision, activity, free_memory
        self._base, self._costs = fetched.base, costs_for(fetched.base)
        self._has_logged_retry = False
        device = choose_device(settings.device, self.revision.engine)
        self._model, growth = self._build(loading.model_factory(fetched, settings), device)
        self._checked = CheckedModel(self._model, self.revision)
        self._builtin = self._model if isinstance(self._model, BuiltinModel) else None
        self._metrics = metrics.of(self.revision.model)
        if self._builtin:
            self._builtin.on_tokens = self._metrics.record_tokens
        reported = getattr(self._model, "memory_bytes", None)
        self._memory_bytes = max(growth if reported is None else int(reported), 0)
        self._engine_reason = fetched.task.reason if fetched.task else None
        if isinstance(self._model, FileModel):
            self._engine_reason = self._model.remark
        seconds = time.monotonic() - started
        level = logging.DEBUG if self._base and seconds < QUIET_LOAD_SECONDS else logging.INFO
        log.log(level, "loaded %s in %.1f s", self.revision.model, seconds)
        if self._builtin:
            because = f": {self._engine_reason}" if self._engine_reason else ""
            log.log(level, "%s runs on the %s engine%s", self.revision.model, self._builtin.engine, because)

    @property
    def memory_bytes(self) -> int:
        return self._builtin.memory_bytes if self._builtin else self._memory_bytes

    @property
    def base(self) -> SharedBase | None:
        """The base that the model shares with its siblings, with the memory that it takes now."""
        if self._base and self._builtin and self._base.memory_bytes != self._builtin.shared_bytes:
            self._base = replace(self._base, memory_bytes=self._builtin.shared_bytes)
        return self._base

    @property
    def safe_batch_size(self) -> int:
        """The largest batch to try. It is below the maximum for a while after memory has run out."""
        return self._costs.safe_size(self.revision.max_batch)

    def concurrency_for(self, queue: Queue) -> int:
        """Return how many batches may use the device at once while one from this queue runs.

        No other batch runs beside a quarantined item, so that a crash can be blamed on it.
        """
        return self._builtin.concurrency if self._builtin and not queue.is_quarantine else 1

    def runs_in_steps(self, kind: str) -> bool:
        """Return whether items of this kind go to `open_stream`, and not to `run`."""
        return self._builtin.runs_in_steps(kind.split(",")) if self._builtin else self._checked.streaming

    def entries_within_time_budget(self, kind: str, entries: Sequence[QueueEntry]) -> int:
        """Return how many of the entries can run without making other models wait too long."""
        return self._costs.of_kind(kind).fitting([self._cost_units(each) for each in entries])

    def refuses_block(self, kind: str, block: Job) -> bool:
        return self._costs.of_kind(kind).refuses_block(self._cost_units(block))

    def record_cost(self, kind: str, jobs: Sequence[Job], seconds: float) -> None:
        self._costs.of_kind(kind).record(sum(map(self._cost_units, jobs)), seconds)

    def run(self, jobs: Sequence[Job], models: Mapping[str, Self]) -> list[Outcome]:
        """Run the jobs in one batch. `models` has this model and its siblings, by their revisions' ids."""
        batch, rejected = self._read_inputs(jobs, models)
        outcomes = dict[Job, Outcome]()
        self._predict_with_retries(batch, outcomes)
        return [*rejected, *outcomes.values()]

    def open_stream(self, jobs: Sequence[Job]) -> StreamingBatch:
        batch, rejected = self._read_inputs(jobs, {self.revision.id: self})
        return StreamingBatch(self._checked, self._activity, batch, rejected, self._recover_memory)

    def state(self) -> ModelState:
        return ModelState(
            "loaded",
            engine=self._builtin.engine if self._builtin else None,
            engine_reason=self._engine_reason,
            optimizing=self._builtin.optimizing if self._builtin else False,
            faster_precisions=self._builtin.faster_precisions if self._builtin else (),
            memory_bytes=self.memory_bytes,
            signature=self._checked.signature if self.revision.custom or self.revision.is_file else None,
            base=self.base,
        )

    def close(self) -> None:
        self._model.close()

    def _build(self, factory: Callable[[], Model], device: str) -> tuple[Model, int]:
        """Build the model, and evict others for as long as it runs out of memory.

        Return the model and, if it is a custom one, the bytes by which it grew the process.
        """

        def in_use() -> int:
            return memory.in_use(device) if self.revision.custom else 0

        while True:
            before, tried_at = in_use(), time.monotonic()
            try:
                return factory(), in_use() - before
            except AUTHOR_ERRORS as error:
                if not memory.is_out_of_memory(error) or not self._free_memory(tried_at):
                    raise
            memory.release_unused(collect=True)

    def _cost_units(self, work: QueueEntry | Job) -> int:
        """Return what the cost model counts: tensor elements, such as tokens, if built in, and else items."""
        return work.size if self._builtin else work.count

    def _read_inputs(self, jobs: Sequence[Job], models: Mapping[str, Self]) -> tuple[_Batch, list[Outcome]]:
        """Read and check each job's tensors. Return the items of the valid jobs, and the others' failures."""
        batch, rejected = _Batch(), list[Outcome]()
        for job in jobs:
            items, checked = _Batch(), models[job.revision_id]._checked
            try:
                for tensors in job.tensors():
                    items.append((job, checked.item(tensors, job.parameters(), packed=job.is_packed)))
                batch += items
            except AUTHOR_ERRORS as error:
                rejected.append(job.fail(error, at=len(items)))
        fillers = self.revision.max_batch - len(batch) if self.revision.fixed_size else 0
        for revision in {job.revision_id for job, _ in batch}:
            models[revision]._metrics.record_batch(len(batch), fillers)
        return batch, rejected

    def _predict_with_retries(self, batch: _Batch, outcomes: dict[Job, Outcome]) -> None:
        """Run the items in order, and add each job to `outcomes` when it has finished or failed."""
        if not (batch := [(job, item) for job, item in batch if job not in outcomes]):
            return
        if len(batch) > (size := self.safe_batch_size):
            parts = [batch[:size], batch[size:]]
        else:
            parts = self._predict_or_split(batch, outcomes)
        for part in parts:
            self._predict_with_retries(part, outcomes)

    def _predict_or_split(self, batch: _Batch, outcomes: dict[Job, Outcome]) -> list[_Batch]:
        """Make one call of the model. If it raises, return the batches to run in its place."""
        tried_at = time.monotonic()
        try:
            with self._activity.calling([job for job, _ in batch], base=self._base):
                self._predict(batch, outcomes)
            return []
        except AUTHOR_ERRORS as error:
            if not (memory.is_out_of_memory(error) and self._recover_memory(len(batch), tried_at)):
                if len(batch) == 1:
                    outcomes[batch[0][0]] = batch[0][0].fail(error)
                    return []
                self._log_first_retry(error)
                return [[member] for member in batch]
        # This comes after the `except` block, because its traceback keeps the batch's memory in use.
        memory.release_unused(collect=False)
        return [batch]

    def _predict(self, batch: _Batch, outcomes: dict[Job, Outcome]) -> None:
        started = time.perf_counter()
        results = self._checked.predict([item for _, item in batch])
        seconds = time.perf_counter() - started
        for (job, _), result in zip(batch, results, strict=True):
            if job in outcomes:
                continue
            try:
                job.add_tensors(self._checked.outputs(result))
                if job.finished_items == job.count:
                    outcomes[job] = job.finish(seconds, len(batch))
            except AUTHOR_ERRORS as error:
                outcomes[job] = job.fail(error)

    def _log_first_retry(self, error: BaseException) -> None:
        """Warn once, since a model that fails on every batch and on no single item would only seem slow."""
        if not self._has_logged_retry:
            self._has_logged_retry = True
            message = "a batch of %s failed, so its items are retried singly"
            extra = logs.of_revision(self.revision.id) | logs.QUOTES_INPUT
            log.warning(message, self.revision.model, exc_info=error, extra=extra)

    def _recover_memory(self, batch_size: int, tried_at: float) -> bool:
        """Halve the batch size, or else free some memory. Return False if neither is possible."""
        if batch_size > 1 and not self.revision.fixed_size:
            self._costs.reduce_to(batch_size // 2)
        elif not self._free_memory(tried_at):
            return False
        log.warning("%s ran out of memory in a batch of %d", self.revision.model, batch_size)
        return True
