"""Makes arrays of what an author's code returns, and lays arrays out as bytes and back."""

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
    """Checks what an author's code returned. `origin` names that code in the error."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ModelError(f"{origin} must give a mapping of names to arrays, not {type(value).__name__}")
    tensors = {}
    for name, given in value.items():
        try:
            array = np.asarray(given)
        except (TypeError, ValueError, RuntimeError) as error:  # ragged, or a tensor that is still on its GPU
            raise ModelError(f"{origin} gave {name!r}, which is no array: {describe(error)}") from None
        tensors[name] = array if array.dtype.kind in "biufcmM" else _whole(array, given)
        if not _can_travel(tensors[name]):
            raise ModelError(
                f"{origin} gave {name!r} as {array.dtype}: use numbers, booleans, bytes or strings"
            )
    return tensors


def _whole(array: NDArray[Any], given: Any) -> NDArray[Any]:
    """NumPy's own strings lose the NULs at their ends."""
    if array.dtype.kind == "T":
        return array.astype(object)
    if array.dtype.kind not in "SU" or isinstance(given, np.ndarray):
        return array
    exact = np.array(given, object)
    if not any(isinstance(each, bytes | str) and each[-1:] in (b"\0", "\0") for each in exact.flat):
        return array
    return np.asarray(np.void(given)) if isinstance(given, bytes) else exact


def _can_travel(array: NDArray[Any]) -> bool:
    if array.dtype.kind == "O":
        return all(isinstance(each, bytes | str) for each in array.flat)
    return array.dtype.kind != "V" or (issubclass(array.dtype.type, np.void) and not array.dtype.hasobject)


def object_array(values: Sequence[object], shape: Sequence[int]) -> NDArray[np.object_]:
    array = np.empty(len(values), object)
    array[:] = values
    array.flags.writeable = False
    return array.reshape(shape)


def pack(tensors: Tensors) -> tuple[list[TensorLayout], list[bytes]]:
    """The layout, and the pieces that make the bytes."""
    layout, pieces, size = [], [], 0
    for name, array in tensors.items():
        dtype = array.dtype
        piece = msgspec.msgpack.encode(list(map(_plain, array.flat))) if dtype.hasobject else array.tobytes()
        text = repr(npy.dtype_to_descr(dtype)) if dtype.names else dtype.str
        layout.append(TensorLayout(name, text, array.shape, size, len(piece) if dtype.hasobject else 0))
        padding = -len(piece) % ALIGNMENT
        pieces += [piece, bytes(padding)]
        size += len(piece) + padding
    return layout, pieces


def _plain(string: bytes | str) -> bytes | str:
    """Not of a subclass, as NumPy's own are."""
    return bytes(string) if isinstance(string, bytes) else str(string)


def unpack(layout: Sequence[TensorLayout], data: Any) -> Tensors:
    """Read-only views. Raises ValueError if the bytes are too few."""
    return {each.name: _view(data, each) for each in layout}


def size_of(layout: Sequence[TensorLayout], tensors: Tensors) -> int:
    return sum(each.encoded or tensors[each.name].nbytes for each in layout)


def _view(data: Any, layout: TensorLayout) -> NDArray[Any]:
    if layout.encoded:
        return object_array(
            msgspec.msgpack.decode(data[layout.offset : layout.offset + layout.encoded]), layout.shape
        )
    has_fields = layout.dtype.startswith("[")
    dtype = npy.descr_to_dtype(ast.literal_eval(layout.dtype)) if has_fields else layout.dtype
    return np.frombuffer(data, dtype, math.prod(layout.shape), layout.offset).reshape(layout.shape)
