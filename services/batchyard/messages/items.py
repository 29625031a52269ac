"""An item on its way through the stages, and the reply that returns to its gateway.

An item is one input of a request: a request with a list of 32 texts becomes 32 items. Cheap items of one
request may travel together as a block, which has one id, one `Payload` and one `Reply`.
"""

from enum import StrEnum

from msgspec import Struct, field

from batchyard.errors import BatchyardError, ModelError, describe
from batchyard.messages.breakers import FatalCall
from batchyard.messages.queues import Stage
from batchyard.messages.tensors import TensorRef

TOKENS = "batchyard.tokens"
"""A built-in processor sets this key of `request.state` to the number of tokens that the model reads."""

TRUNCATED = "batchyard.truncated"
"""A built-in processor sets this key of `request.state` when it has truncated an input."""


class Blame(StrEnum):
    """How likely it is that a lost item caused its own loss. `policy.poison` acts on it."""

    NONE = "none"
    """Nothing suggests that the item was at fault."""
    SUSPECT = "suspect"
    """A process had claimed the item when it died, and the cause of the death is unknown."""
    CRASHED = "killed"
    """The item was the only thing that a process was running when it died, or that raised a fatal error."""
    HUNG = "hung"
    """A call that ran only this item exceeded its time limit."""


class StageTiming(Struct, array_like=True):
    """The time that an item spent in one stage."""

    stage: Stage
    wait: float
    """The milliseconds for which the item was queued."""
    work: float
    """The milliseconds for which the stage worked on the item, or on its batch."""
    batch_size: int
    """The number of items that ran together, or 0 if the item failed in this stage."""
    shared_memory: bool
    """Whether the item's tensors reached this stage through shared memory."""
    backpressured: bool = False
    """Whether the item was left in the queue because the next stage had no room."""


class Block(Struct, omit_defaults=True):
    """The part of a block's payload that differs from a single item's.

    The payload's own `parameters` are empty. A stage of release 0.1.0 cannot parse that, so it fails the
    block before it calls any model code, and the gateway sends the items again one by one.
    """

    parameters: bytes
    inputs: list[bytes] = field(default_factory=list)
    """Each item's input, until preprocess has read it: JSON text, or `WireTensor`s if it is `packed`."""
    states: list[bytes] = field(default_factory=list)
    """Each item's `state`, from then on."""
    tensor_counts: list[int] = field(default_factory=list)
    """How many of the payload's tensors belong to each item."""
    short_turn: bool = False
    """Whether a stage was keeping this model's turns short, because a quiet model was active."""


class StoredInput(Struct):
    """What a payload holds in place of a large input, which Redis keeps in pieces beside it.

    As with a `Block`, the payload's own `parameters` are empty, so a stage of release 0.1.0 fails the item
    before it calls any model code. The gateway then sends it again with the input in the payload.
    """

    parameters: bytes
    pieces: int
    is_json: bool


class Payload(Struct, tag="payload.1", omit_defaults=True):
    """The data that an item carries from stage to stage. `parameters`, `json` and `state` are JSON text.

    The input is in `json` or `media` until preprocess replaces it with `tensors`.
    """

    parameters: bytes
    json: bytes | None = None
    media: bytes | None = None
    state: bytes = b"{}"
    tensors: TensorRef | None = None
    timings: list[StageTiming] = field(default_factory=list)
    timeout: float = 120
    """The model's timeout in seconds, from which the watchdog derives the time limit of one call."""
    alone: bool = False
    """Whether the item is quarantined as a possible poison item, so that it shares no batch."""
    inline: bool = False
    """Whether the item's tensors must go through Redis, and never through shared memory."""
    packed: bool = False
    """Whether `media` is an encoded list of `WireTensor`s. The answer is then such a list too."""
    request: str = ""
    """The id of the item's request, for the logs."""
    trace: str | None = None
    """The `traceparent` under which the stages record their spans."""
    block: Block | None = None
    """This is set if the payload is a block's. `tensors` then holds every item's, in order."""
    device_seconds: float = 0
    """The share of the device's busy time that the item, block or chunk has used. Infer sets it."""
    max_answer_bytes: int = 0
    """The largest answer that the gateway takes. If it is 0, that gateway cannot fetch a stored answer."""
    stored: StoredInput | None = None
    """This is set in place of `json` or `media`, until preprocess has read the input's pieces."""


class Failure(Struct, frozen=True):
    """An error in a form that can travel from a stage to a gateway."""

    status: int
    code: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Convert an exception. One that is not a `BatchyardError` counts as the model's error."""
        kind = error if isinstance(error, BatchyardError) else ModelError
        return cls(kind.status, kind.code, describe(error))

    def as_error(self, prefix: str = "") -> BatchyardError:
        error = BatchyardError(prefix + self.message)
        error.status, error.code = self.status, self.code
        return error


class Reply(Struct, tag="reply.1", omit_defaults=True):
    """The result of an item, a block or one chunk of a stream: an answer as JSON text, or a failure."""

    item: str
    answer: bytes = b""
    failure: Failure | None = None
    timings: list[StageTiming] = field(default_factory=list)
    truncated: bool = False
    blame: Blame = Blame.NONE
    """The item's part in its loss. It comes with the failure `item_lost`, which ends only one attempt."""
    tokens: int = 0
    chunks: int | None = None
    """The number of chunks in a stream, set in its last reply. Some of them may not have arrived yet."""
    answers: list["Reply"] = field(default_factory=list)
    """The answer to each item of a block, in order."""
    failed_at: int | None = None
    """The index of the item that `failure` belongs to. Without it, the gateway splits a block."""
    fatal_call: FatalCall | None = None
    """A supervisor's notice to the circuit breakers. Its reply names no `item`, so 0.1.0 ignores it."""
    device_seconds: float = 0
    """The item's or block's share of the device's busy time. A stream reports it since its last chunk."""
    short_turn: bool = False
    """The same as in the `Block` that this answers. The gateway then makes smaller blocks."""
    stored_bytes: int = 0
    """The size of `answer` or of the encoded `answers`, if they are too large to travel in the reply."""


def chunk_id(item: str, number: int) -> str:
    """Return the id of a stream's chunk, which travels as an item of its own after infer."""
    return f"{item}_{number:08x}"


def read_chunk_id(id: str) -> tuple[str, int | None]:
    """Split an id into the parent item's id and the chunk's number, which is None for a plain item."""
    item, _, number = id.partition("_")
    return item, int(number, 16) if number else None
