"""A batch that runs in many steps: a stream, or a long job that lets other models run between its parts."""

import logging
import time
import zlib
from collections import deque
from collections.abc import Callable, Generator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from batchyard.authoring import Item
from batchyard.broker.stage_client import ForwardedItem
from batchyard.engines.device_lock import call_on
from batchyard.errors import AUTHOR_ERRORS, ItemLost
from batchyard.messages import Blame, Failure, Reply
from batchyard.stage.jobs import Job, Outcome
from batchyard.stage.models import memory
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.tasks.checked_model import CheckedModel
from batchyard.telemetry import logs
from batchyard.tensors.arrays import Tensors, pack

log = logging.getLogger(__name__)

_DIVERGED = Failure.of(ItemLost("its batch failed, and run again alone it gave other chunks than were sent"))


@dataclass
class StepResult:
    """The chunks that one step produced, and the outcomes of the items that ended in it."""

    chunks: list[ForwardedItem] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)


@dataclass
class _ChunkDigest:
    """The count and the checksum of a sequence of chunks."""

    count: int = 0
    checksum: int = 0

    def add(self, tensors: Tensors) -> None:
        self.count += 1
        for piece in pack(tensors)[1]:
            self.checksum = zlib.crc32(piece, self.checksum)


@dataclass
class _BatchMember:
    """One item of a streaming batch."""

    job: Job
    item: Item
    sent: _ChunkDigest = field(default_factory=_ChunkDigest)
    regenerated: _ChunkDigest | None = None
    """The chunks that a retry has produced so far, until it has caught up with those that were sent."""
    is_finished: bool = False


class _PredictCall:
    """One call of the model's `predict` generator, which has a thread of its own.

    A generator may keep `torch.inference_mode()` or autocast open between steps. Those belong to a thread,
    so every step must run on the same one, whichever execution slot the step was given.
    """

    def __init__(self, model: CheckedModel, members: list[_BatchMember]) -> None:
        self.members, self.started_at = members, time.perf_counter()
        self.has_stepped = False
        self._steps: Generator[Sequence[object]] = model.steps([each.item for each in members])
        self._thread = ThreadPoolExecutor(1, "stream")

    @property
    def unfinished(self) -> list[_BatchMember]:
        return [each for each in self.members if not each.is_finished]

    def advance(self) -> Sequence[object] | None:
        """Run one step, and return its output for each member. Return None if the generator has ended."""
        self.has_stepped = True
        return call_on(self._thread, lambda: next(self._steps, None))

    def close(self) -> None:
        try:
            call_on(self._thread, self._steps.close)
        finally:
            self._thread.shutdown()


class StreamingBatch:
    """Advances a model's generator one step at a time, and turns what it yields into chunks and outcomes.

    The batch starts as one call of `predict`. If that raises, each unfinished item is retried in a call of
    its own, so that only the item at fault fails. A retry starts from the beginning. The chunks that the
    caller already has are not sent again but compared, and the item is reported lost if they differ.

    The retries advance in rotation. After the batch has run out of memory they run one after another
    instead, since together they would need as much memory as the batch did.

    One thread uses a batch at a time, which `StreamManager` ensures.
    """

    def __init__(
        self,
        model: CheckedModel,
        activity: ActivityRecorder,
        batch: Sequence[tuple[Job, Item]],
        rejected: list[Outcome],
        recover_memory: Callable[[int, float], bool],
    ) -> None:
        """`rejected` are the outcomes of the jobs with invalid inputs, which the first step returns.

        `recover_memory` is given the size of a call that ran out of memory, and the time at which its step
        began. It returns whether to retry the call.
        """
        self._model, self._activity, self._recover_memory = model, activity, recover_memory
        self._ran_out_of_memory = False
        self._result = StepResult(outcomes=rejected)
        self._members = [_BatchMember(job, item) for job, item in batch]
        self._calls = deque([_PredictCall(model, self._members)] if batch else [])
        for job, _ in batch:
            job.avoid_shared_memory()

    @property
    def unfinished(self) -> list[str]:
        """The ids of the items that have not ended."""
        return [each.job.item_id for each in self._members if not each.is_finished]

    @property
    def is_finished(self) -> bool:
        return not self._calls

    def drop(self, items: Set[str]) -> None:
        """End these items with no outcome, because they have been cancelled or lost."""
        for member in self._members:
            if member.job.item_id in items:
                member.is_finished = member.item.ended = True

    def step(self) -> StepResult:
        if self._calls:
            call = self._calls.popleft()
            if call.unfinished and self._advance(call) and call.unfinished:
                self._calls.insert(0 if self._ran_out_of_memory else len(self._calls), call)
            else:
                self._close_call(call)
        result, self._result = self._result, StepResult()
        return result

    def close(self) -> None:
        while self._calls:
            self._close_call(self._calls.pop())

    def _advance(self, call: _PredictCall) -> bool:
        """Run one step of a call. Return False if the call has ended or raised."""
        tried_at = time.monotonic()
        try:
            with self._activity.calling([each.job for each in call.members], is_later_step=call.has_stepped):
                outputs = call.advance()
                self._handle_step(call, outputs)  # Reading an output may run the author's code too.
        except AUTHOR_ERRORS as error:
            self._retry_singly(call, error, tried_at)
            return False
        return outputs is not None

    def _handle_step(self, call: _PredictCall, outputs: Sequence[object] | None) -> None:
        for index, member in enumerate(call.members):
            # An output of None means that the item has no chunk in this step, and not that it has ended.
            if not member.is_finished and outputs is not None and outputs[index] is not None:
                self._handle_output(member, outputs[index], call)
            if not member.is_finished and (outputs is None or member.item.ended):
                self._end_stream(member)

    def _handle_output(self, member: _BatchMember, output: object, call: _PredictCall) -> None:
        job, seconds, batch_size = member.job, time.perf_counter() - call.started_at, len(call.members)
        try:
            tensors = self._model.outputs(output)
            if not self._model.streaming:  # Such a model yields one output, which is its whole result.
                job.add_tensors(tensors)
                self._finish(member, job.finish(seconds, batch_size))
            elif member.regenerated is None:
                self._result.chunks.append(job.chunk(member.sent.count, tensors, seconds, batch_size))
                member.sent.add(tensors)
            else:
                self._catch_up(member, member.regenerated, tensors)
        except AUTHOR_ERRORS as error:
            self._finish(member, job.fail(error))

    def _catch_up(self, member: _BatchMember, regenerated: _ChunkDigest, tensors: Tensors) -> None:
        """Count a chunk that was sent before the retry. After the last one, the checksums must match."""
        regenerated.add(tensors)
        if regenerated == member.sent:
            member.regenerated = None
        elif regenerated.count == member.sent.count:
            self._end_stream(member)

    def _retry_singly(self, call: _PredictCall, error: BaseException, tried_at: float) -> None:
        """Give each item of a failed call a call of its own, or fail the item if it already had one."""
        is_out_of_memory = memory.is_out_of_memory(error)
        has_recovered = is_out_of_memory and self._recover_memory(len(call.members), tried_at)
        self._ran_out_of_memory |= is_out_of_memory
        if len(call.members) == 1 and not has_recovered:
            self._finish(call.members[0], call.members[0].job.fail(error))
            return
        log.warning(
            "a stream's batch failed, so its items are retried singly",
            exc_info=error,
            extra=logs.QUOTES_INPUT,
        )
        for member in call.unfinished:
            member.item = Item(member.item, member.job.parameters())
            member.regenerated = _ChunkDigest() if member.sent.count else None
            self._calls.append(_PredictCall(self._model, [member]))

    def _end_stream(self, member: _BatchMember) -> None:
        """End an item's stream, with an error if a retry has not reproduced the chunks that were sent."""
        reply = Reply(member.job.item_id)
        if member.regenerated:
            reply = replace(reply, failure=_DIVERGED, blame=Blame.SUSPECT)
        self._finish(member, reply)

    def _finish(self, member: _BatchMember, outcome: Outcome) -> None:
        member.is_finished = member.item.ended = True
        if self._model.streaming and isinstance(outcome, Reply):
            outcome = replace(outcome, chunks=member.sent.count)  # The gateway waits for this many chunks.
        self._result.outcomes.append(outcome)

    def _close_call(self, call: _PredictCall) -> None:
        try:
            with self._activity.calling([each.job for each in call.members], is_later_step=True):
                call.close()
        except AUTHOR_ERRORS:
            log.exception("predict raised as its stream was closed", extra=logs.QUOTES_INPUT)
