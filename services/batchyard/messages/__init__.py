"""The typed messages that Batchyard's processes exchange through Redis. Nothing is pickled.

The registry (`models.py`) is encoded as JSON, because it holds users' JSON. All else is MessagePack. Old and
new pods run side by side during an upgrade, so the encoding is a contract:

- A top-level message has an explicit tag with a version, such as `reply.1`. No class name is encoded.
- A struct is encoded as a map, so its field names are fixed. An `array_like` struct is encoded as an array,
  so the order of its fields is fixed and their names are not.
- A field with a default may be added under the same tag. Any other change needs a new tag.

`tests/broker/test_encoding.py` holds the released bytes of every message.
"""

from batchyard.messages.breakers import Breaker, CrashRecord, FatalCall, OpenBreaker, Strike
from batchyard.messages.items import (
    TOKENS,
    TRUNCATED,
    Blame,
    Block,
    Failure,
    Payload,
    Reply,
    StageTiming,
    chunk_id,
    read_chunk_id,
)
from batchyard.messages.models import (
    FILE_TASKS,
    TABULAR,
    TENSOR,
    CustomCode,
    Quota,
    Revision,
    ServedModel,
    SourceResolution,
    split_config_map,
)
from batchyard.messages.queues import (
    ANY_DOMAIN,
    CHUNKS,
    QUARANTINE,
    Priority,
    Queue,
    QueueEntry,
    QueueHead,
    Stage,
    block_id,
    count_items,
    tenant_of,
    tenant_suffix,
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
    SharedBase,
    loaded_in,
    states_of,
)
from batchyard.messages.stats import GatewayStats, RequestStats, StageTotals
from batchyard.messages.tensors import (
    PREDICT,
    PROBABILITIES,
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
    "FILE_TASKS",
    "KILLED_FOR_MEMORY",
    "PREDICT",
    "PROBABILITIES",
    "QUARANTINE",
    "STREAMING_MODEL_ERROR",
    "TABULAR",
    "TENSOR",
    "TOKENS",
    "TRUNCATED",
    "Blame",
    "Block",
    "Breaker",
    "CrashRecord",
    "CustomCode",
    "DeclaredTensor",
    "Failure",
    "FatalCall",
    "GatewayStats",
    "ItemCounts",
    "LoadCommand",
    "LoadState",
    "ModelState",
    "OpenBreaker",
    "OtherDomains",
    "Payload",
    "PoolSnapshot",
    "Priority",
    "ProcessReport",
    "Queue",
    "QueueEntry",
    "QueueHead",
    "Quota",
    "Reply",
    "RequestStats",
    "Revision",
    "ServedModel",
    "SharedBase",
    "Signature",
    "SourceResolution",
    "Stage",
    "StageTiming",
    "StageTotals",
    "Strike",
    "TensorLayout",
    "TensorRef",
    "WireTensor",
    "block_id",
    "chunk_id",
    "count_items",
    "loaded_in",
    "read_chunk_id",
    "split_config_map",
    "states_of",
    "tenant_of",
    "tenant_suffix",
]
