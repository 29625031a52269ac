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
    StageTiming,
    chunk_id,
    read_chunk_id,
)
from batchyard.messages.models import CustomCode, Revision, ServedModel, SourceResolution
from batchyard.messages.queues import (
    ANY_DOMAIN,
    CHUNKS,
    QUARANTINE,
    Priority,
    Queue,
    QueueEntry,
    QueueHead,
    Stage,
)
from batchyard.messages.reports import (
    KILLED_FOR_MEMORY,
    ItemCounts,
    LoadCommand,
    LoadState,
    ModelState,
    OtherDomains,
    PoolSnapshot,
    ProcessReport,
    loaded_in,
    states_of,
)
from batchyard.messages.stats import GatewayStats, RequestStats, StageTotals
from batchyard.messages.tensors import (
    STREAMING_MODEL_ERROR,
    DeclaredTensor,
    Signature,
    TensorLayout,
    TensorRef,
    WireTensor,
)

__all__ = [
    "ANY_DOMAIN",
    "CHUNKS",
    "KILLED_FOR_MEMORY",
    "QUARANTINE",
    "STREAMING_MODEL_ERROR",
    "TOKENS",
    "TRUNCATED",
    "Blame",
    "CustomCode",
    "DeclaredTensor",
    "Failure",
    "GatewayStats",
    "ItemCounts",
    "LoadCommand",
    "LoadState",
    "ModelState",
    "OtherDomains",
    "Payload",
    "PoolSnapshot",
    "Priority",
    "ProcessReport",
    "Queue",
    "QueueEntry",
    "QueueHead",
    "Reply",
    "RequestStats",
    "Revision",
    "ServedModel",
    "Signature",
    "SourceResolution",
    "Stage",
    "StageTiming",
    "StageTotals",
    "TensorLayout",
    "TensorRef",
    "WireTensor",
    "chunk_id",
    "loaded_in",
    "read_chunk_id",
    "states_of",
]
