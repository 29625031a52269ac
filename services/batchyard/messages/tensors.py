"""Descriptions of tensors, and the forms in which tensors travel."""

from msgspec import UNSET, Struct, UnsetType

STREAMING_MODEL_ERROR = (
    'this model streams: use generate_stream, generate, ModelStreamInfer, or /models/NAME with "stream": true'
)
"""The error message for a caller who asks a streaming model for tensors."""

PREDICT, PROBABILITIES = "predict", "predict_proba"
"""The names of a tabular model's outputs on /v2, which are also MLServer's."""


class TensorLayout(Struct, array_like=True):
    """Where one tensor lies in an item's packed bytes, and how to read it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    encoded: int = 0
    """The length in bytes of an array of Python bytes or strings, which is stored as a MessagePack list.

    It is 0 for any other array.
    """


class WireTensor(Struct, array_like=True):
    """A tensor in the Open Inference Protocol's binary form: little-endian, with length-prefixed strings."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: bytes


class DeclaredTensor(Struct, frozen=True, array_like=True):
    """An input or output that a custom model or a model file declares."""

    name: str
    datatype: str
    shape: tuple[int, ...]


class Signature(Struct, frozen=True):
    """The inputs and outputs that a custom model or a model file declares, and whether it streams."""

    inputs: tuple[DeclaredTensor, ...] = ()
    outputs: tuple[DeclaredTensor, ...] = ()
    streaming: bool = False
    is_whole: bool | UnsetType = UNSET
    """Whether a request's tensors are one item, and the shapes are theirs. Otherwise each row is an item."""


class TensorRef(Struct, array_like=True):
    """One item's tensors. Their bytes are in `data`, or in the item's shared-memory file if that is None."""

    layout: list[TensorLayout]
    data: bytes | None
