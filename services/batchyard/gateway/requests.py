"""The values that go into the inference service and come out of it, whatever the protocol."""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from batchyard.errors import DeadlineExceeded
from batchyard.messages import Priority, Reply, ServedModel
from batchyard.registry.keys import digest

ItemInput = msgspec.Raw | bytes
"""The input of one item: a JSON value that has not been parsed, or the bytes of a media file."""


class InferenceRequest(msgspec.Struct, frozen=True):
    """The inputs and parameters for a model. `parsing.limits` builds one within the size limits."""

    inputs: list[ItemInput]
    is_list: bool
    """Whether the caller sent a list, and so expects one. A list may hold a single input."""
    parameters: dict[str, Any]
    nbytes: int
    """An estimate of the memory that the request takes until it is answered."""
    is_packed: bool = False
    """Whether each input, and each answer, is a list of `WireTensor`s in MessagePack."""
    parameters_for: Callable[[ServedModel], dict[str, Any]] | None = None
    """Gives a candidate's `parameters`, if the protocol chose them by the serving revision's defaults."""
    is_inspection: bool = False
    """Whether it only asks about the model or its tokenizer. Such a request runs no network, so it is no
    evidence for a rollout, and cannot close a circuit breaker."""


class RequestOptions(msgspec.Struct, frozen=True):
    """How urgent a request is."""

    priority: Priority = Priority.NORMAL
    timeout: float = math.inf
    """The seconds that the caller will wait. This can only shorten the model's own timeout."""

    def timeout_for(self, model: ServedModel) -> float:
        return min(model.timeout, self.timeout)


DEFAULT_OPTIONS = RequestOptions()


class Caller:
    """The identity behind a request. Only the digest of the caller's API key is kept."""

    __slots__ = ("key_digest",)

    def __init__(self, key: bytes | None = None) -> None:
        self.key_digest = None if key is None else digest(key)


ANONYMOUS = Caller()


@dataclass(frozen=True)
class InferenceResult:
    replies: list[Reply]
    """One reply for each input, in the order of the inputs."""
    model: ServedModel
    """The model as the registry described it when the items were last sent."""

    @property
    def truncated(self) -> list[int]:
        """The positions of the inputs that were too long for the model, and were truncated."""
        return [position for position, reply in enumerate(self.replies) if reply.truncated]

    @property
    def answer_bytes(self) -> int:
        return sum([len(reply.answer) for reply in self.replies])

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)


T = TypeVar("T")
Render = Callable[[InferenceResult], Awaitable[T]]
"""A protocol's function that turns the answers into its response, or raises if they do not fit its form."""


class Deadline:
    """A moment `seconds` from now, and the errors that report that it has passed."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._at = seconds, time.monotonic() + seconds

    def remaining(self) -> float:
        return max(self._at - time.monotonic(), 0)

    def no_answer_error(self, reason: str | None) -> DeadlineExceeded:
        return DeadlineExceeded(f"no answer in {self.seconds:g} s" + (f": {reason}" if reason else ""))

    def unfinished_stream_error(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the stream had not ended after {self.seconds:g} s")
