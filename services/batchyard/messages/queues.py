"""The stages, and how items wait for them."""

import itertools
from enum import IntEnum, StrEnum

from msgspec import Struct

ANY_DOMAIN = "any"
"""The place of a queue that every replica reads. Any other place is a shared-memory folder's id."""

QUARANTINE = "(alone)"
"""The kind of queue for items that were there at a death. Infer runs each with nothing beside it."""

CHUNKS = "(chunks)"
"""The kind of queue in which the chunks of streams wait for postprocess."""


class Stage(StrEnum):
    PREPROCESS = "preprocess"
    INFER = "infer"
    POSTPROCESS = "postprocess"

    @property
    def next_stage(self) -> "Stage | None":
        return _FOLLOWING.get(self)


_FOLLOWING = dict(itertools.pairwise(Stage))


class Priority(IntEnum):
    """In the order of service."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class QueueEntry(Struct, frozen=True):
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

    shm_domain: str
    revision: str
    kind: str

    @property
    def is_quarantine(self) -> bool:
        return self.kind == QUARANTINE


class QueueHead(Struct, frozen=True):
    """A queue that holds something. Times are on the clock of the process that looked."""

    queue: Queue
    length: int
    front: QueueEntry
    since: float
    """When the front item reached this stage."""
    deadline: float
