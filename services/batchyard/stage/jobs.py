"""A claimed item, and the outcomes with which it can leave a stage."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from batchyard.broker.stage_client import ClaimedItem, ForwardedItem
from batchyard.errors import AUTHOR_ERRORS, BatchyardError, MalformedRequest, ModelError
from batchyard.messages import (
    ANY_DOMAIN,
    CHUNKS,
    QUARANTINE,
    TOKENS,
    TRUNCATED,
    Failure,
    Queue,
    QueueEntry,
    Reply,
    Revision,
    Stage,
    StageTiming,
    WireTensor,
    chunk_id,
)
from batchyard.stage import metrics, spans
from batchyard.telemetry import logs
from batchyard.tensors.arrays import Tensors, size_of
from batchyard.tensors.transport import INLINE_BYTES, ShmBudget, TensorTransport

log = logging.getLogger(__name__)

Outcome = ForwardedItem | Reply
"""An item either goes on to the next stage, or ends with an answer or an error for its gateway."""

MAX_MESSAGE_BYTES = 500 * 2**20
"""Redis accepts no value over 512 MiB, and would refuse the whole commit that contained one."""


class Job:
    """One item that this process has claimed: it decodes the item's input, and builds its `Outcome`.

    `to_next_stage`, `chunk`, `answer` and `fail` each build an outcome, and add this stage's timing to it.
    They may write tensors to shared memory, but nothing reaches Redis until `QueueConsumer` commits the
    outcome. One thread uses a job at a time.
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
        self._stage, self._transport, self._claimed_at = stage, transport, time.time()
        self._model, self._is_raw = (revision.model, revision.is_raw) if revision else ("", False)
        self._shm_budget = shm_budget if local_receivers and not self._payload.inline else ShmBudget(0)

    @property
    def is_packed(self) -> bool:
        """Whether the caller sent raw tensors, and expects raw tensors back."""
        return self._payload.packed

    def inputs(self) -> Any:
        if self._payload.packed:
            return msgspec.msgpack.decode(self._payload.media or b"", type=list[WireTensor])
        return self._payload.media if self._payload.json is None else _from_json(self._payload.json)

    def parameters(self) -> Any:
        return _from_json(self._payload.parameters)

    def state(self) -> Any:
        return _from_json(self._payload.state)

    def tensors(self) -> Tensors:
        """Return the previous stage's tensors. This works only once, since it unlinks their shared file."""
        assert self._payload.tensors, "only preprocess gets an item without tensors"
        return self._transport.receive(self.item_id, self._stage, self._payload.tensors)

    def to_next_stage(
        self, tensors: Tensors, seconds: float, batch_size: int, state: object = None
    ) -> ForwardedItem:
        """Build the outcome that takes this item's tensors to the next stage."""
        if state is not None:
            self._payload = replace(self._payload, state=to_json(state, "request.state"))
        # The kind selects the next queue. Items can share a batch when their tensors have the same names,
        # as a model's texts do. A raw model has one kind, or its callers could add queues by naming tensors.
        kind = QUARANTINE if self._payload.alone else "" if self._is_raw else ",".join(sorted(tensors))
        timings = self._timings(seconds, batch_size)
        forwarded = self._send_tensors(self.item_id, kind, tensors, timings)
        if forwarded.entry.nbytes > INLINE_BYTES:
            metrics.count_transfer(shared=forwarded.queue.shm_domain != ANY_DOMAIN)
        self._trace(timings[-1])
        return forwarded

    def avoid_shared_memory(self) -> None:
        """Send all output through Redis. A stream needs this, since it may outlast its local receiver."""
        self._shm_budget = ShmBudget(0)

    def chunk(self, number: int, tensors: Tensors, seconds: float, batch_size: int) -> ForwardedItem:
        """Build one chunk of a stream as an item of its own. Only the first chunk is traced."""
        timings = self._timings(seconds, batch_size)
        chunk = self._send_tensors(chunk_id(self.item_id, number), CHUNKS, tensors, timings)
        if number == 0:
            self._trace(timings[-1])
            self._payload.trace = None
        # Every chunk carries a copy of the parameters and the state, so backpressure must count them too.
        copied = len(self._payload.parameters) + len(self._payload.state)
        return chunk._replace(entry=replace(chunk.entry, nbytes=chunk.entry.nbytes + copied))

    def answer(self, value: object, seconds: float, batch_size: int, state: Mapping[str, Any]) -> Reply:
        """Build the reply that carries the result of postprocess to the gateway."""
        packed = self._payload.packed
        body = msgspec.msgpack.encode(value) if packed else to_json(value, "what postprocess returns")
        _check_size(len(body), "an answer")
        timings, tokens = self._timings(seconds, batch_size), int(state[TOKENS]) if TOKENS in state else 0
        self._trace(timings[-1])
        return Reply(self.item_id, body, timings=timings, truncated=TRUNCATED in state, tokens=tokens)

    def fail(self, error: BaseException) -> Reply:
        """Build the reply that carries an error to the gateway. Log the error if the model is at fault."""
        failure, timings = Failure.of(error), self._timings(max(time.time() - self._claimed_at, 0), 0)
        token = logs.request_id.set(self._payload.request)
        if isinstance(error, ModelError) or not isinstance(error, BatchyardError):
            log.error("%s raised", self._model, exc_info=error, extra=logs.QUOTES_INPUT)
        logs.request_id.reset(token)
        self._trace(timings[-1], failure.code)
        self._transport.discard(self.item_id, self._stage)
        return Reply(self.item_id, failure=failure, timings=timings)

    def run_or_fail(self, work: Callable[["Job"], Outcome]) -> Outcome:
        """Run `work` with this item's request id in the logs. An exception fails only this item."""
        token = logs.request_id.set(self._payload.request)
        try:
            return work(self)
        except AUTHOR_ERRORS as error:
            return self.fail(error)
        finally:
            logs.request_id.reset(token)

    def _trace(self, timing: StageTiming, error: str | None = None) -> None:
        if self._payload.trace:
            spans.record(self._payload.trace, self._model, timing, self._claimed_at, error)

    def _send_tensors(
        self, item: str, kind: str, tensors: Tensors, timings: list[StageTiming]
    ) -> ForwardedItem:
        next_stage = self._stage.next_stage
        assert next_stage, "postprocess answers, and forwards nothing"
        ref, shm_domain = self._transport.send(item, next_stage, tensors, self._shm_budget)
        nbytes = len(ref.data or b"") + len(self._payload.state)
        _check_size(nbytes, "tensors that do not fit in shared memory")
        payload = replace(self._payload, json=None, media=None, tensors=ref, timings=timings)
        entry = QueueEntry(
            item, sum(tensor.size for tensor in tensors.values()), size_of(ref.layout, tensors)
        )
        return ForwardedItem(entry, Queue(shm_domain, self.revision_id, kind), payload)

    def _timings(self, seconds: float, batch_size: int) -> list[StageTiming]:
        """Return the timings of the earlier stages, followed by this stage's."""
        via_shm = self._payload.tensors is not None and self._payload.tensors.data is None
        own = StageTiming(
            self._stage, self._waited_ms, seconds * 1000, batch_size, via_shm, self._backpressured
        )
        return [*self._payload.timings, own]


def timings_of(outcomes: Iterable[Outcome]) -> list[StageTiming]:
    """Return this stage's timing of each outcome that is not a failure."""
    timings = []
    for outcome in outcomes:
        if isinstance(outcome, ForwardedItem):
            timings.append(outcome.payload.timings[-1])
        elif outcome.timings and not outcome.failure:
            timings.append(outcome.timings[-1])
    return timings


def bytes_sent(outcome: Outcome) -> int:
    """Return the size of the tensors that an outcome adds to the next stage's queue."""
    return outcome.entry.nbytes if isinstance(outcome, ForwardedItem) else 0


def to_json(value: object, origin: str) -> bytes:
    """Encode a value that may contain arrays. `origin` names the value in the error, if there is one."""
    try:
        return msgspec.json.encode(value, enc_hook=_from_numpy)
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{origin} must be JSON: {error}") from None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds an instance of {type(value).__name__}")
    return value.tolist()


def _from_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MalformedRequest(f"the body is not valid JSON: {error}") from None


def _check_size(nbytes: int, what: str) -> None:
    if nbytes > MAX_MESSAGE_BYTES:
        raise ModelError(f"{what} may have {MAX_MESSAGE_BYTES} bytes, and this item's have {nbytes}")
