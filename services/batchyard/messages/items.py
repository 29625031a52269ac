"""An item on its way out, and the reply on its way back."""

from enum import StrEnum

from msgspec import Struct, field

from batchyard.errors import BatchyardError, ModelError, describe
from batchyard.messages.queues import Stage
from batchyard.messages.tensors import TensorRef

TOKENS = "batchyard.tokens"
"""A built-in processor sets this key of `request.state` to the number of tokens that the model reads."""

TRUNCATED = "batchyard.truncated"
"""A built-in processor sets this key of `request.state` when it has cut an input short."""


class Blame(StrEnum):
    """What the loss of an item says about that item."""

    NONE = "none"
    SUSPECT = "suspect"
    """It was one of those that a process held when it died."""
    KILLED = "killed"
    """It was all that a process was running when it died."""
    HUNG = "hung"
    """Its call, which ran it alone, would not end."""


class StageTiming(Struct, array_like=True):
    """What one stage spent on an item, in milliseconds."""

    stage: Stage
    wait: float
    work: float
    batch_size: int
    """Zero in the stage that it failed in."""
    shared_memory: bool
    backpressured: bool = False
    """It was left waiting because the following stage had no room."""


class Payload(Struct, tag="payload.1", omit_defaults=True):
    """What an item carries from stage to stage. `parameters`, `json` and `state` are JSON text."""

    parameters: bytes
    json: bytes | None = None
    media: bytes | None = None
    state: bytes = b"{}"
    tensors: TensorRef | None = None
    timings: list[StageTiming] = field(default_factory=list)
    timeout: float = 120
    """Its model's, from which follows how long one call may take."""
    alone: bool = False
    """It shares no batch."""
    inline: bool = False
    """Its tensors go through Redis."""
    packed: bool = False
    """Its `media` is a list of `WireTensor`s, and its answer is to be one."""
    request: str = ""
    """Its request's id, for the logs."""
    trace: str | None = None
    """The `traceparent` under which the stages record their spans."""


class Failure(Struct, frozen=True):
    status: int
    code: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = error if isinstance(error, BatchyardError) else ModelError
        return cls(kind.status, kind.code, describe(error))

    def as_error(self, prefix: str = "") -> BatchyardError:
        error = BatchyardError(prefix + self.message)
        error.status, error.code = self.status, self.code
        return error


class Reply(Struct, tag="reply.1", omit_defaults=True):
    """The end of an item, or of one of its chunks: its answer as JSON text, or its failure."""

    item: str
    answer: bytes = b""
    failure: Failure | None = None
    timings: list[StageTiming] = field(default_factory=list)
    truncated: bool = False
    blame: Blame = Blame.NONE
    """With the failure `item_lost`, which ends only this attempt."""
    tokens: int = 0
    chunks: int | None = None
    """At the end of a stream: how many came before. Their replies may yet be on their way."""


def chunk_id(item: str, number: int) -> str:
    """From infer on, a chunk is an item of its own."""
    return f"{item}_{number:08x}"


def read_chunk_id(id: str) -> tuple[str, int | None]:
    item, _, number = id.partition("_")
    return item, int(number, 16) if number else None
