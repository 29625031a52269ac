"""Converts what an author's code returns to NumPy arrays, and packs arrays into bytes and back."""

import ast
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from batchyard.errors import ModelError, describe
from batchyard.messages import TensorLayout

Tensors = dict[str, NDArray[Any]]

ALIGNMENT = 16


def as_tensors(value: object, origin: str) -> Tensors:
    """Convert what an author's code returned, or raise a `ModelError` that names that code as `origin`."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ModelError(f"{origin} must give a mapping of names to arrays, not {type(value).__name__}")
    tensors = {}
    for name, given in value.items():
        try:
            array = np.asarray(given)
        except (TypeError, ValueError, RuntimeError) as error:  # It is ragged, or is still on a GPU.
            raise ModelError(f"{origin} gave {name!r}, which is no array: {describe(error)}") from None
        tensors[name] = array if array.dtype.kind in "biufcmM" else _keep_trailing_nuls(array, given)
        if not _is_packable(tensors[name]):
            raise ModelError(
                f"{origin} gave {name!r} as {array.dtype}: use numbers, booleans, bytes or strings"
            )
    return tensors


def _keep_trailing_nuls(array: NDArray[Any], given: Any) -> NDArray[Any]:
    """Return strings in a dtype that keeps trailing NULs, which NumPy's fixed-width dtypes drop."""
    if array.dtype.kind == "T":
        return array.astype(object)
    if array.dtype.kind not in "SU" or isinstance(given, np.ndarray):
        return array
    exact = np.array(given, object)
    if not any(isinstance(each, bytes | str) and each[-1:] in (b"\0", "\0") for each in exact.flat):
        return array
    return np.asarray(np.void(given)) if isinstance(given, bytes) else exact


def _is_packable(array: NDArray[Any]) -> bool:
    if array.dtype.kind == "O":
        return all(isinstance(each, bytes | str) for each in array.flat)
    return array.dtype.kind != "V" or (issubclass(array.dtype.type, np.void) and not array.dtype.hasobject)


def object_array(values: Sequence[object], shape: Sequence[int]) -> NDArray[np.object_]:
    """Return a read-only array that holds these Python objects."""
    array = np.empty(len(values), object)
    array[:] = values
    array.flags.writeable = False
    return array.reshape(shape)


class PackedTensors:
    """Copies of the tensors of one item, or of each item of a block, laid out in one buffer."""

    def __init__(self, *items: Tensors) -> None:
        self.layout, self.pieces = list[TensorLayout](), list[bytes]()
        self.counts: list[int] = []
        """The number of tensors in each item."""
        self.elements = self.nbytes = self.padded_bytes = 0
        for tensors in items:
            self.add(tensors)

    def add(self, tensors: Tensors) -> None:
        layout, pieces = pack(tensors, self.padded_bytes)
        self.layout += layout
        self.pieces += pieces
        self.counts.append(len(layout))
        self.padded_bytes += sum(map(len, pieces))
        for each, array in zip(layout, tensors.values(), strict=True):
            self.elements += array.size
            self.nbytes += each.encoded or array.nbytes


def pack(tensors: Tensors, offset: int = 0) -> tuple[list[TensorLayout], list[bytes]]:
    """Return the layout of the tensors, and the pieces to concatenate into their bytes from `offset` on."""
    layout, pieces, size = [], [], offset
    for name, array in tensors.items():
        dtype = array.dtype
        piece = (
            msgspec.msgpack.encode(list(map(_to_builtin, array.flat))) if dtype.hasobject else array.tobytes()
        )
        text = repr(npy.dtype_to_descr(dtype)) if dtype.names else dtype.str
        layout.append(TensorLayout(name, text, array.shape, size, len(piece) if dtype.hasobject else 0))
        padding = -len(piece) % ALIGNMENT
        pieces += [piece, bytes(padding)]
        size += len(piece) + padding
    return layout, pieces


def _to_builtin(string: bytes | str) -> bytes | str:
    """Convert a subclass of `bytes` or `str`, such as NumPy's, to the built-in type that msgspec encodes."""
    return bytes(string) if isinstance(string, bytes) else str(string)


def unpack(layout: Sequence[TensorLayout], data: Any) -> Tensors:
    """Return read-only views of packed tensors. Raise `ValueError` if `data` is too short."""
    return {each.name: _view(data, each) for each in layout}


def _view(data: Any, layout: TensorLayout) -> NDArray[Any]:
    if layout.encoded:
        return object_array(
            msgspec.msgpack.decode(data[layout.offset : layout.offset + layout.encoded]), layout.shape
        )
    has_fields = layout.dtype.startswith("[")
    dtype = npy.descr_to_dtype(ast.literal_eval(layout.dtype)) if has_fields else layout.dtype
    return np.frombuffer(data, dtype, math.prod(layout.shape), layout.offset).reshape(layout.shape)
