"""A claimed item or block, and the outcomes with which it can leave a stage."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from batchyard.broker.stage_client import ClaimedItem, ForwardedItem
from batchyard.broker.stored_answers import MAX_INLINE_BYTES
from batchyard.errors import AUTHOR_ERRORS, BatchyardError, ModelError, TooLarge
from batchyard.messages import (
    ANY_DOMAIN,
    CHUNKS,
    QUARANTINE,
    TOKENS,
    TRUNCATED,
    Block,
    Failure,
    Queue,
    QueueEntry,
    Reply,
    Revision,
    Stage,
    StageTiming,
    StoredInput,
    WireTensor,
    chunk_id,
    count_items,
)
from batchyard.policy.blocks import MAX_TENSOR_BYTES, overrun_seconds
from batchyard.stage import metrics, spans
from batchyard.stage.json_values import from_json, to_json
from batchyard.telemetry import logs
from batchyard.tensors.arrays import PackedTensors, Tensors
from batchyard.tensors.transport import ShmBudget, TensorTransport, is_inline

log = logging.getLogger(__name__)

Outcome = ForwardedItem | Reply
"""An item either goes on to the next stage, or ends with an answer or an error for its gateway."""

MAX_MESSAGE_BYTES = 500 * 2**20
"""Redis accepts no value over 512 MiB, and would refuse the whole commit that contained one."""
MAX_BLOCK_ANSWER_BYTES = 16 * 2**20
"""A gateway copies the answers of a block as it decodes them, which it never does to a single answer."""


class BlockRefused(Exception):
    """A stage cannot run a block as a whole. The gateway then sends the block's items again singly."""


class Job:
    """An item or a block that this process has claimed: it decodes the inputs, and builds the `Outcome`.

    The stage adds a result for each item in order, with `add_tensors` or `add_answer`, and then calls
    `finish`. Each result is copied as it is added, because a model's code may reuse its memory for the next.
    `fail` ends the job at any point, and with it the request, so a block's other items need no result.

    An outcome carries this stage's timing. Building one may write tensors to shared memory, but nothing
    reaches Redis until `QueueConsumer` commits it. One thread uses a job at a time.
    """

    def __init__(
        self,
        claimed: ClaimedItem,
        size: int,
        stage: Stage,
        queue: Queue,
        transport: TensorTransport,
        shm_budget: ShmBudget,
        revision: Revision | None = None,
        backpressured: bool = False,
    ):
        self.item_id, self._payload, self._waited_ms, local_receivers = claimed
        self.size, self.revision_id, self.timeout = size, queue.revision, self._payload.timeout
        self._backpressured = backpressured
        self.short_turn = bool(self._payload.block and self._payload.block.short_turn)
        """Whether this stage or an earlier one kept the turn short. A block's reply tells its gateway."""
        self._stage, self._transport, self._claimed_at = stage, transport, time.time()
        self._model, self._is_raw = (revision.model, revision.is_raw) if revision else ("", False)
        self._shm_budget = shm_budget if local_receivers and not self._payload.inline else ShmBudget(0)
        self.count = count_items(self.item_id)
        self._tensors, self._kind, self._answers = PackedTensors(), "", list[Reply]()
        self._answer_bytes = 0
        block = self._payload.block
        self._states = block.states if block and block.states else [self._payload.state] * self.count

    @property
    def is_packed(self) -> bool:
        """Whether the caller sent raw tensors, and expects raw tensors back."""
        return self._payload.packed

    @property
    def finished_items(self) -> int:
        return len(self._answers or self._tensors.counts)

    @property
    def overrun_seconds(self) -> float:
        return overrun_seconds(self._payload.timings, self.count)

    @property
    def stored_input(self) -> StoredInput | None:
        """The input that must be read from Redis, and given to `restore_input`, before the job can run."""
        return self._payload.stored

    def restore_input(self, data: bytes) -> None:
        payload, stored = self._payload, self._payload.stored
        assert stored
        payload.parameters, payload.stored = stored.parameters, None
        payload.json, payload.media = (data, None) if stored.is_json else (None, data)

    def inputs(self, at: int) -> Any:
        """Return the input of the item with this index."""
        payload = self._payload
        if payload.packed:
            packed = payload.block.inputs[at] if payload.block else payload.media
            return msgspec.msgpack.decode(packed or b"", type=list[WireTensor])
        text = payload.block.inputs[at] if payload.block else payload.json
        return payload.media if text is None else from_json(text)

    def parameters(self) -> Any:
        """Return a new copy of the parameters, which all items of a block share."""
        return from_json((self._payload.block or self._payload).parameters)

    def state(self, at: int) -> Any:
        return from_json(self._states[at])

    def tensors(self) -> list[Tensors]:
        """Return each item's tensors. This works only once, since it unlinks their shared file."""
        ref, block = self._payload.tensors, self._payload.block
        assert ref, "only preprocess gets an item without tensors"
        return self._transport.receive(self.item_id, self._stage, ref, block.tensor_counts if block else ())

    def add_tensors(self, tensors: Tensors, state: object = None) -> None:
        """Add the next item's tensors for the next stage. Preprocess also gives the item's `state`."""
        # The kind selects the next queue. Items can share a batch when their tensors have the same names,
        # as a model's texts do. A raw model has one kind, or its callers could add queues by naming tensors.
        kind = QUARANTINE if self._payload.alone else "" if self._is_raw else ",".join(sorted(tensors))
        at = self.finished_items
        if at and kind != self._kind:
            raise BlockRefused("its items have tensors of different names")
        if state is not None:
            self._states[at] = to_json(state, "request.state")
        self._kind = kind
        self._tensors.add(tensors)
        if self.count > 1 and self._tensors.nbytes > MAX_TENSOR_BYTES:
            raise BlockRefused("its tensors are too large")

    def add_answer(self, value: object, state: Mapping[str, Any]) -> None:
        """Add what postprocess has returned for the next item."""
        packed = self._payload.packed
        body = msgspec.msgpack.encode(value) if packed else to_json(value, "what postprocess returns")
        limit = min(self._payload.max_answer_bytes or MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES)
        if len(body) > limit:
            raise TooLarge(f"an answer may have {limit} bytes, and this input's has {len(body)}")
        self._answer_bytes += len(body)
        if self.count > 1 and self._answer_bytes > MAX_BLOCK_ANSWER_BYTES:
            raise BlockRefused("its answers are too large")
        tokens = int(state[TOKENS]) if TOKENS in state else 0
        self._answers.append(Reply("", body, truncated=TRUNCATED in state, tokens=tokens))

    def finish(self, seconds: float, batch_size: int) -> Outcome:
        """Build the outcome that takes the results to the next stage, or to the gateway."""
        assert self.finished_items == self.count, "every item needs a result"
        timings = self._timings(seconds, batch_size)
        whole = timings[-1]
        if self.count > 1 and self._stage is not Stage.INFER:  # A worker's timing is for one item.
            timings[-1] = replace(whole, work=whole.work / self.count)
        outcome = self._reply(timings) if self._answers else self._forward(timings)
        if self.short_turn and self.count > 1:
            carrier = outcome if isinstance(outcome, Reply) else outcome.payload.block
            assert carrier, "several items travel as a block"
            carrier.short_turn = True
        self._trace(whole)
        return outcome

    def avoid_shared_memory(self) -> None:
        """Send all output through Redis. A stream needs this, since it may outlast its local receiver."""
        self._shm_budget = ShmBudget(0)

    def chunk(self, number: int, tensors: Tensors, seconds: float, batch_size: int) -> ForwardedItem:
        """Build one chunk of a stream as an item of its own. Only the first chunk is traced."""
        timings = self._timings(seconds, batch_size)
        chunk = self._send_tensors(chunk_id(self.item_id, number), CHUNKS, PackedTensors(tensors), timings)
        if number == 0:
            self._trace(timings[-1])
            self._payload.trace = None
        # Every chunk carries a copy of the parameters and the state, so backpressure must count them too.
        copied = len(self._payload.parameters) + len(self._payload.state)
        return chunk._replace(entry=replace(chunk.entry, nbytes=chunk.entry.nbytes + copied))

    def fail(self, error: BaseException, at: int | None = None) -> Reply:
        """Build the reply that carries an error to the gateway. Log the error if the model is at fault.

        The error belongs to the item with the index `at`, or else to the first that has no result yet. If it
        belongs to none, a block is refused, and its items will each meet the error again if it lasts.
        """
        failure, timings = Failure.of(error), self._timings(max(time.time() - self._claimed_at, 0), 0)
        at = self.finished_items if at is None else at
        is_refusal = self.count > 1 and (isinstance(error, BlockRefused) or at == self.count)
        token = logs.request_id.set(self._payload.request)
        if is_refusal:
            log.debug("a block of %s is split: %s", self._model, failure.message, extra=logs.QUOTES_INPUT)
        elif isinstance(error, ModelError) or not isinstance(error, BatchyardError):
            extra = logs.of_revision(self.revision_id) | logs.QUOTES_INPUT
            log.error("%s raised", self._model, exc_info=error, extra=extra)
        logs.request_id.reset(token)
        self._trace(timings[-1], None if is_refusal else failure.code)
        self._transport.discard(self.item_id, self._stage)
        failed_at = None if is_refusal else min(at, self.count - 1)
        used = self._payload.device_seconds
        return Reply(self.item_id, failure=failure, timings=timings, failed_at=failed_at, device_seconds=used)

    def run_or_fail(self, work: Callable[["Job"], Outcome]) -> Outcome:
        """Run `work` with this job's request id in the logs. An exception fails only this job."""
        token = logs.request_id.set(self._payload.request)
        try:
            return work(self)
        except AUTHOR_ERRORS as error:
            return self.fail(error)
        finally:
            logs.request_id.reset(token)

    def _trace(self, timing: StageTiming, error: str | None = None) -> None:
        if self._payload.trace:
            spans.record(self._payload.trace, self._model, self.revision_id, timing, self._claimed_at, error)

    def _reply(self, timings: list[StageTiming]) -> Reply:
        used = self._payload.device_seconds
        if self.count > 1:
            reply = Reply(self.item_id, timings=timings, answers=self._answers, device_seconds=used)
        else:
            reply = replace(self._answers[0], item=self.item_id, timings=timings, device_seconds=used)
        # A gateway of release 0.1.0 states no limit, and cannot fetch a stored answer.
        if self._payload.max_answer_bytes and self._answer_bytes > MAX_INLINE_BYTES:
            reply.stored_bytes = self._answer_bytes  # The consumer stores the answer as it commits.
        return reply

    def _forward(self, timings: list[StageTiming]) -> ForwardedItem:
        forwarded = self._send_tensors(self.item_id, self._kind, self._tensors, timings)
        if not is_inline(self._tensors):
            metrics.count_transfer(self.count, shared=forwarded.queue.shm_domain != ANY_DOMAIN)
        self._tensors.pieces.clear()  # A job lives until its whole group is committed.
        return forwarded

    def _send_tensors(
        self, item: str, kind: str, tensors: PackedTensors, timings: list[StageTiming]
    ) -> ForwardedItem:
        next_stage = self._stage.next_stage
        assert next_stage, "postprocess answers, and forwards nothing"
        ref, shm_domain = self._transport.send(item, next_stage, tensors, self._shm_budget)
        nbytes = len(ref.data or b"") + sum(map(len, self._states))
        _check_size(nbytes, "tensors that do not fit in shared memory")
        payload = replace(self._payload, json=None, media=None, tensors=ref, timings=timings)
        if payload.block:
            payload.block = Block(payload.block.parameters, states=self._states, tensor_counts=tensors.counts)
        else:
            (payload.state,) = self._states
        entry = QueueEntry(item, tensors.elements, tensors.nbytes)
        return ForwardedItem(entry, Queue(shm_domain, self.revision_id, kind), payload)

    def _timings(self, seconds: float, batch_size: int) -> list[StageTiming]:
        """Return the timings of the earlier stages, followed by this stage's."""
        via_shm = self._payload.tensors is not None and self._payload.tensors.data is None
        own = StageTiming(
            self._stage, self._waited_ms, seconds * 1000, batch_size, via_shm, self._backpressured
        )
        return [*self._payload.timings, own]


def timings_of(outcomes: Iterable[Outcome]) -> list[StageTiming]:
    """Return this stage's timing of each item that has not failed."""
    timings = []
    for outcome in outcomes:
        if isinstance(outcome, ForwardedItem):
            timings += outcome.payload.timings[-1:] * outcome.entry.count
        elif not outcome.failure:
            timings += outcome.timings[-1:] * count_items(outcome.item)
    return timings


def item_of(outcome: Outcome) -> str:
    return outcome.entry.item if isinstance(outcome, ForwardedItem) else outcome.item


def items_in(outcomes: Iterable[Outcome]) -> int:
    return sum(count_items(item_of(each)) for each in outcomes)


def bytes_sent(outcome: Outcome) -> int:
    """Return the size of the tensors that an outcome adds to the next stage's queue."""
    return outcome.entry.nbytes if isinstance(outcome, ForwardedItem) else 0


def _check_size(nbytes: int, what: str) -> None:
    if nbytes > MAX_MESSAGE_BYTES:
        raise ModelError(f"{what} may have {MAX_MESSAGE_BYTES} bytes, and this item's have {nbytes}")
