"""A claimed item, and the three ways that it can leave a stage."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from batchyard.broker.work import Claimed, Onward
from batchyard.errors import AUTHOR_ERRORS, BatchyardError, MalformedRequest, ModelError
from batchyard.messages import SOLITARY, Failure, Queue, Reply, Stage, Ticket, Timing
from batchyard.transport import Allowance, Tensors, Transport

log = logging.getLogger(__name__)

Outcome = Onward | Reply

LARGEST_BYTES = 500 * 2**20
"""Redis takes no value over 512 MiB, and would refuse the whole group with it."""


class Job:
    def __init__(
        self,
        claimed: Claimed,
        size: int,
        stage: Stage,
        queue: Queue,
        transport: Transport,
        allowance: Allowance,
    ):
        self.item, self._payload, self._waited, neighbours = claimed
        self.size, self.revision, self.timeout = size, queue.revision, self._payload.timeout
        self._stage, self._transport = stage, transport
        self._allowance = allowance if neighbours and not self._payload.inline else Allowance(0)

    def inputs(self) -> Any:
        return self._payload.media if self._payload.json is None else _from_json(self._payload.json)

    def parameters(self) -> Any:
        return _from_json(self._payload.parameters)

    def state(self) -> Any:
        return _from_json(self._payload.state)

    def tensors(self) -> Tensors:
        """Call once: it takes them out of shared memory."""
        assert self._payload.tensors, "only preprocess gets an item without tensors"
        return self._transport.receive(self.item, self._stage, self._payload.tensors)

    def forward(self, tensors: Tensors, seconds: float, group: int, state: object = None) -> Onward:
        following = self._stage.following
        assert following, "postprocess answers"
        text = self._payload.state if state is None else _to_json(state, "request.state")
        parcel, place = self._transport.send(self.item, following, tensors, self._allowance)
        _check_size(len(parcel.data or b"") + len(text), "tensors that do not fit in shared memory")
        timings = self._timings(seconds, group)
        payload = replace(self._payload, json=None, media=None, state=text, tensors=parcel, timings=timings)
        # Items can share a batch when their tensors have the same names: a model's texts, or its images.
        kind = SOLITARY if payload.alone else ",".join(sorted(tensors))
        queue = Queue(place, self.revision, kind)
        elements = sum(tensor.size for tensor in tensors.values())
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        return Onward(Ticket(self.item, elements, nbytes), queue, payload)

    def answer(self, value: object, seconds: float, group: int, truncated: bool) -> Reply:
        text = _to_json(value, "what postprocess returns")
        _check_size(len(text), "an answer")
        return Reply(self.item, text, timings=self._timings(seconds, group), truncated=truncated)

    def fail(self, error: BaseException) -> Reply:
        if not isinstance(error, BatchyardError):
            log.error("the model raised", exc_info=error)
        self._transport.discard(self.item, self._stage)
        return Reply(self.item, failure=Failure.of(error))

    def attempt(self, step: Callable[["Job"], Outcome]) -> Outcome:
        """Whatever the step raises fails this item alone."""
        try:
            return step(self)
        except AUTHOR_ERRORS as error:
            return self.fail(error)

    def _timings(self, seconds: float, group: int) -> list[Timing]:
        shared = self._payload.tensors is not None and self._payload.tensors.data is None
        return [*self._payload.timings, Timing(self._stage, self._waited, seconds * 1000, group, shared)]


def bytes_sent(outcome: Outcome) -> int:
    return outcome.ticket.nbytes if isinstance(outcome, Onward) else 0


def _check_size(nbytes: int, what: str) -> None:
    if nbytes > LARGEST_BYTES:
        raise ModelError(f"{what} may have {LARGEST_BYTES} bytes, and this item's have {nbytes}")


def _from_json(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MalformedRequest(f"the body is not valid JSON: {error}") from None


def _to_json(value: object, origin: str) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_from_numpy)
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{origin} must be JSON: {error}") from None


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds an instance of {type(value).__name__}")
    return value.tolist()
