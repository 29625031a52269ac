"""How tensors are described and carried."""

from msgspec import Struct

STREAMING_MODEL_ERROR = (
    'this model streams: use generate_stream, generate, or /models/NAME with "stream": true'
)
"""Why such a model cannot answer with tensors."""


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


class DeclaredTensor(Struct, frozen=True, array_like=True):
    """A tensor that a model declares."""

    name: str
    datatype: str
    shape: tuple[int, ...]


class Signature(Struct, frozen=True):
    inputs: tuple[DeclaredTensor, ...] = ()
    outputs: tuple[DeclaredTensor, ...] = ()
    streaming: bool = False


class TensorRef(Struct, array_like=True):
    """One item's tensors. Without `data`, they lie in the item's shared-memory file."""

    layout: list[TensorLayout]
    data: bytes | None
