"""Everything that passes between processes: typed, versioned by its tag, and never pickled.

A field with a default may be added under the same tag. Any other change takes a new tag.
"""

from batchyard.messages.items import (
    TOKENS,
    TRUNCATED,
    Blame,
    Failure,
    Payload,
    Reply,
    Timing,
    chunk_id,
    read_chunk_id,
)
from batchyard.messages.models import Checked, CustomCode, Revision, ServedModel
from batchyard.messages.queues import ANYWHERE, CHUNKS, SOLITARY, Priority, Queue, Stage, Ticket, Waiting
from batchyard.messages.reports import (
    KILLED_FOR_MEMORY,
    Count,
    Elsewhere,
    ModelState,
    Order,
    Report,
    State,
    Survey,
    loaded_in,
    states_of,
)
from batchyard.messages.tallies import StageSums, Tallies, Tally
from batchyard.messages.tensors import STREAMS, Parcel, Port, Signature, TensorLayout, WireTensor

__all__ = [
    "ANYWHERE",
    "CHUNKS",
    "KILLED_FOR_MEMORY",
    "SOLITARY",
    "STREAMS",
    "TOKENS",
    "TRUNCATED",
    "Blame",
    "Checked",
    "Count",
    "CustomCode",
    "Elsewhere",
    "Failure",
    "ModelState",
    "Order",
    "Parcel",
    "Payload",
    "Port",
    "Priority",
    "Queue",
    "Reply",
    "Report",
    "Revision",
    "ServedModel",
    "Signature",
    "Stage",
    "StageSums",
    "State",
    "Survey",
    "Tallies",
    "Tally",
    "TensorLayout",
    "Ticket",
    "Timing",
    "Waiting",
    "WireTensor",
    "chunk_id",
    "loaded_in",
    "read_chunk_id",
    "states_of",
]
