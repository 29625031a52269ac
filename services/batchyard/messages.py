"""Everything that passes between processes: typed, versioned by its tag, and never pickled.

A field with a default may be added under the same tag. Any other change takes a new tag.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from enum import IntEnum, StrEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from batchyard.errors import BatchyardError, ModelError, describe

ANYWHERE = "any"
"""The place of a queue that every replica reads. Any other place is a shared-memory folder's id."""

SOLITARY = "(alone)"
"""The kind of queue for items that were there at a death. Infer runs each with nothing beside it."""

CHUNKS = "(chunks)"
"""The kind of queue in which the chunks of streams wait for postprocess."""

TOKENS = "batchyard.tokens"
"""A built-in processor sets this key of `request.state` to the number of tokens that the model reads."""

TRUNCATED = "batchyard.truncated"
"""A built-in processor sets this key of `request.state` when it has cut an input short."""

STREAMS = 'this model streams: use generate_stream, generate, or /models/NAME with "stream": true'
"""Why such a model cannot answer with tensors."""

KILLED_FOR_MEMORY = "was killed for memory"
"""Part of the cause of such a death, by which the operator knows it."""

State = Literal["cold", "loading", "loaded", "failed"]


class Stage(StrEnum):
    PREPROCESS = "preprocess"
    INFER = "infer"
    POSTPROCESS = "postprocess"

    @property
    def following(self) -> "Stage | None":
        return _FOLLOWING.get(self)


_FOLLOWING = dict(itertools.pairwise(Stage))


class Priority(IntEnum):
    """In the order of service."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class Blame(StrEnum):
    """What the loss of an item says about that item."""

    NONE = "none"
    SUSPECT = "suspect"
    """It was one of those that a process held when it died."""
    KILLED = "killed"
    """It was all that a process was running when it died."""
    HUNG = "hung"
    """Its call, which ran it alone, would not end."""


class CustomCode(Struct, frozen=True):
    model: str
    processor: str
    """Empty for a model that takes and returns raw tensors."""
    options: dict[str, Any]


class Revision(Struct, frozen=True, tag="revision.1"):
    """All that the stages need in order to run one version of a model. It never changes."""

    id: str
    model: str
    pool: str
    source: str
    task: str | None
    engine: str
    precision: str
    max_batch: int
    custom: CustomCode | None
    max_wait: float = 0
    """How many seconds a batch may wait to fill."""
    fixed_size: bool = False
    trust_remote_code: bool = False

    @property
    def is_raw(self) -> bool:
        return self.custom is not None and not self.custom.processor


class Checked(Struct, frozen=True, omit_defaults=True):
    """What a pool found at a source: its name fixed to those very files, or why it cannot be served."""

    source: str = ""
    task: str | None = None
    embeds: tuple[str, ...] = ()
    """What it turns into vectors: `text`, `image`, both or neither."""
    error: str | None = None


class ServedModel(Struct, frozen=True, tag="model.1", omit_defaults=True):
    """A registry entry. Requests go to `revision`. While there is none they wait, or get the `error`."""

    name: str
    aliases: list[str]
    pool: str
    parameters: dict[str, Any]
    timeout: float
    revision: Revision | None
    error: str | None = None
    """Why the latest spec is not served."""
    pinned: bool = False
    task: str | None = None
    embeds: tuple[str, ...] = ()
    draft: Revision | None = None
    """A revision whose source its pool is asked to check."""
    successor: Revision | None = None
    """A revision that its pool is asked to load, and that takes over once it has."""
    max_queued: int | None = None
    """None when the spec leaves it to the gateway's default."""
    keys: tuple[str, ...] | None = None
    """The digests of its own keys. None when it names no Secret; empty when that is missing or empty."""

    @property
    def is_custom(self) -> bool:
        return self.revision is not None and self.revision.custom is not None

    @property
    def is_raw(self) -> bool:
        return self.revision is not None and self.revision.is_raw

    @property
    def revisions(self) -> list[Revision]:
        return [each for each in (self.revision, self.draft, self.successor) if each]


class TensorLayout(Struct, array_like=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    encoded: int = 0
    """For an array of Python's bytes or strings, which lies there as a list: the length of that."""


class WireTensor(Struct, array_like=True):
    """As the Open Inference Protocol has it in binary: little-endian, with a length before each string."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: bytes


class Port(Struct, frozen=True, array_like=True):
    """A tensor that a model declares."""

    name: str
    datatype: str
    shape: tuple[int, ...]


class Signature(Struct, frozen=True):
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    streaming: bool = False


class Parcel(Struct, array_like=True):
    """One item's tensors. Without `data`, they lie in the item's shared-memory file."""

    layout: list[TensorLayout]
    data: bytes | None


class Timing(Struct, array_like=True):
    """What one stage spent on an item, in milliseconds."""

    stage: Stage
    wait: float
    work: float
    group: int
    """Zero in the stage that it failed in."""
    shared_memory: bool


class Payload(Struct, tag="payload.1", omit_defaults=True):
    """What an item carries from stage to stage. `parameters`, `json` and `state` are JSON text."""

    parameters: bytes
    json: bytes | None = None
    media: bytes | None = None
    state: bytes = b"{}"
    tensors: Parcel | None = None
    timings: list[Timing] = field(default_factory=list)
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
    timings: list[Timing] = field(default_factory=list)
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


class Ticket(Struct, frozen=True):
    """An item's entry in a queue."""

    item: str
    size: int
    """Bytes before preprocess, and tensor elements after."""
    nbytes: int = 0
    """What its tensors take."""
    priority: int = Priority.NORMAL
    deadline: int = 0
    """In milliseconds, on Redis's clock."""


class Queue(Struct, frozen=True):
    """One sorted set of a stage: items of one revision and one kind, that one place can read."""

    place: str
    revision: str
    kind: str

    @property
    def is_solitary(self) -> bool:
        return self.kind == SOLITARY


class Waiting(Struct, frozen=True):
    """A queue that holds something. Times are on the clock of the process that looked."""

    queue: Queue
    length: int
    front: Ticket
    since: float
    """When the front item reached this stage."""
    deadline: float


class Order(Struct, frozen=True, tag="order.1"):
    """What `/load` or `/unload` asks of each process of a pool."""

    revision: str
    load: bool


class ModelState(Struct, frozen=True, omit_defaults=True):
    """How one revision stands in one process."""

    state: State
    error: str | None = None
    backing_off: bool = False
    """The last load failed, and the next may not start yet."""
    loads: int = 0
    engine: str | None = None
    optimizing: bool = False
    memory_bytes: int | None = None
    signature: Signature | None = None
    """Of a custom model."""


class Report(Struct, tag="report.1"):
    """A stage process's heartbeat. `template` tells the pods of one rollout from those of the last."""

    stage: Stage
    template: str
    models: dict[str, ModelState]
    place: str = ANYWHERE
    process: str = ""
    checked: dict[str, Checked] = field(default_factory=dict)
    """By the id of the draft."""
    claims: frozenset[str] = frozenset()
    """Those that it can read sources from."""
    takes_more: bool = True
    """From when it is ready until it is told to stop."""
    is_leaving: bool = False
    held_up: frozenset[str] = frozenset()
    """The revisions whose items it passes over, because the following stage has no room for them."""
    no_gpu: str | None = None
    """Why it lacks the GPU that it was told to use."""
    last_death: str | None = None
    """What ended the process that it replaces."""


class Elsewhere(Struct, frozen=True):
    """The other places at which the following stage takes tensors."""

    places: int = 0
    unfed: int = 0
    """Those of them that have no process of this stage."""


def states_of(revision: str, reports: Iterable[Report]) -> list[tuple[Stage, ModelState]]:
    """How a revision stands in each process that knows of it."""
    return [(each.stage, each.models[revision]) for each in reports if revision in each.models]


def loaded_in(revision: str, reports: Iterable[Report]) -> dict[Stage, ModelState]:
    """The stages in which some process has loaded it."""
    return {stage: state for stage, state in states_of(revision, reports) if state.state == "loaded"}


class Count(Struct, frozen=True):
    """The items of one stage: those in its queues, and those that a process has claimed."""

    waiting: int = 0
    held: int = 0


class Survey(NamedTuple):
    """How a pool stands."""

    counts: dict[Stage, Count]
    """Read from the queues and claims themselves, so they cannot drift."""
    waiting: dict[Stage, Counter[str]]
    """The items in each stage's queues, by revision."""
    reports: list[Report]
    """The last heartbeat of each live process."""
    last_call: bytes | None = None
    """It changes with each request and each order to load, and lasts a few seconds."""
    shared_bytes: int = 0
    """Of the tensors that wait in shared memory."""

    def queued(self, revision: str) -> int:
        return sum(each[revision] for each in self.waiting.values())


class StageSums(Struct, array_like=True):
    """Of the fields of many `Timing`s."""

    wait: float = 0
    work: float = 0
    group: int = 0


class Tally(Struct, array_like=True):
    """The requests for one model that ended within some time."""

    answers: int = 0
    errors: int = 0
    latencies: dict[int, int] = field(default_factory=dict)
    """How many answers fell into each bucket of `policy.traffic`."""
    timed: int = 0
    """The answers that `stages` are the sums of."""
    stages: list[StageSums] = field(default_factory=lambda: [StageSums() for _ in Stage])


class Tallies(Struct, tag="tallies.1"):
    """What one gateway saw in one second."""

    id: str
    """So that two equal ones are two members of a set."""
    by_model: dict[str, Tally]
