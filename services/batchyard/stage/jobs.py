"""A claimed item, and the ways that it can leave a stage."""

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

LARGEST_BYTES = 500 * 2**20
"""Redis takes no value over 512 MiB, and would refuse the whole group with it."""


class Job:
    def __init__(
        self,
        claimed: ClaimedItem,
        size: int,
        stage: Stage,
        queue: Queue,
        transport: TensorTransport,
        allowance: ShmBudget,
        revision: Revision | None = None,
        held_up: bool = False,
    ):
        self.item, self._payload, self._waited, neighbours = claimed
        self.size, self.revision, self.timeout = size, queue.revision, self._payload.timeout
        self._held_up = held_up
        self._stage, self._transport, self._claimed_at = stage, transport, time.time()
        self._model, self._is_raw = (revision.model, revision.is_raw) if revision else ("", False)
        self._allowance = allowance if neighbours and not self._payload.inline else ShmBudget(0)

    @property
    def is_packed(self) -> bool:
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
        """Call once: it takes them out of shared memory."""
        assert self._payload.tensors, "only preprocess gets an item without tensors"
        return self._transport.receive(self.item, self._stage, self._payload.tensors)

    def forward(self, tensors: Tensors, seconds: float, group: int, state: object = None) -> ForwardedItem:
        if state is not None:
            self._payload = replace(self._payload, state=to_json(state, "request.state"))
        # Items can share a batch when their tensors have the same names: a model's texts, or its images.
        # Callers name a raw model's, and must not be able to add queues.
        kind = QUARANTINE if self._payload.alone else "" if self._is_raw else ",".join(sorted(tensors))
        onward = self._onward(self.item, kind, tensors, timings := self._timings(seconds, group))
        if onward.entry.nbytes > INLINE_BYTES:
            metrics.count_transfer(shared=onward.queue.shm_domain != ANY_DOMAIN)
        self._trace(timings[-1])
        return onward

    def linger(self) -> None:
        """Call if it will be held for many steps. Who shares our memory by their end is not known."""
        self._allowance = ShmBudget(0)

    def chunk(self, number: int, tensors: Tensors, seconds: float, group: int) -> ForwardedItem:
        """The first stands for the stream in its trace."""
        timings = self._timings(seconds, group)
        chunk = self._onward(chunk_id(self.item, number), CHUNKS, tensors, timings)
        if number == 0:
            self._trace(timings[-1])
            self._payload.trace = None
        copied = len(self._payload.parameters) + len(self._payload.state)
        return chunk._replace(entry=replace(chunk.entry, nbytes=chunk.entry.nbytes + copied))

    def answer(self, value: object, seconds: float, group: int, state: Mapping[str, Any]) -> Reply:
        packed = self._payload.packed
        text = msgspec.msgpack.encode(value) if packed else to_json(value, "what postprocess returns")
        _check_size(len(text), "an answer")
        timings, tokens = self._timings(seconds, group), int(state[TOKENS]) if TOKENS in state else 0
        self._trace(timings[-1])
        return Reply(self.item, text, timings=timings, truncated=TRUNCATED in state, tokens=tokens)

    def fail(self, error: BaseException) -> Reply:
        failure, timings = Failure.of(error), self._timings(max(time.time() - self._claimed_at, 0), 0)
        before = logs.request_id.set(self._payload.request)
        if isinstance(error, ModelError) or not isinstance(error, BatchyardError):
            log.error("%s raised", self._model, exc_info=error, extra=logs.QUOTES_INPUT)
        logs.request_id.reset(before)
        self._trace(timings[-1], failure.code)
        self._transport.discard(self.item, self._stage)
        return Reply(self.item, failure=failure, timings=timings)

    def attempt(self, step: Callable[["Job"], Outcome]) -> Outcome:
        """Whatever the step raises fails this item alone."""
        before = logs.request_id.set(self._payload.request)
        try:
            return step(self)
        except AUTHOR_ERRORS as error:
            return self.fail(error)
        finally:
            logs.request_id.reset(before)

    def _trace(self, timing: StageTiming, error: str | None = None) -> None:
        if self._payload.trace:
            spans.record(self._payload.trace, self._model, timing, self._claimed_at, error)

    def _onward(self, item: str, kind: str, tensors: Tensors, timings: list[StageTiming]) -> ForwardedItem:
        following = self._stage.next_stage
        assert following, "postprocess answers"
        parcel, place = self._transport.send(item, following, tensors, self._allowance)
        nbytes = len(parcel.data or b"") + len(self._payload.state)
        _check_size(nbytes, "tensors that do not fit in shared memory")
        payload = replace(self._payload, json=None, media=None, tensors=parcel, timings=timings)
        ticket = QueueEntry(
            item, sum(tensor.size for tensor in tensors.values()), size_of(parcel.layout, tensors)
        )
        return ForwardedItem(ticket, Queue(place, self.revision, kind), payload)

    def _timings(self, seconds: float, group: int) -> list[StageTiming]:
        shared = self._payload.tensors is not None and self._payload.tensors.data is None
        own = StageTiming(self._stage, self._waited, seconds * 1000, group, shared, self._held_up)
        return [*self._payload.timings, own]


def timings_of(outcomes: Iterable[Outcome]) -> list[StageTiming]:
    """This stage's, of those that it did not fail."""
    timings = []
    for outcome in outcomes:
        if isinstance(outcome, ForwardedItem):
            timings.append(outcome.payload.timings[-1])
        elif outcome.timings and not outcome.failure:
            timings.append(outcome.timings[-1])
    return timings


def bytes_sent(outcome: Outcome) -> int:
    return outcome.entry.nbytes if isinstance(outcome, ForwardedItem) else 0


def _check_size(nbytes: int, what: str) -> None:
    if nbytes > LARGEST_BYTES:
        raise ModelError(f"{what} may have {LARGEST_BYTES} bytes, and this item's have {nbytes}")


def _from_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MalformedRequest(f"the body is not valid JSON: {error}") from None


def to_json(value: object, origin: str) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_from_numpy)
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{origin} must be JSON: {error}") from None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds an instance of {type(value).__name__}")
    return value.tolist()
