"""Checks tensors against the `inputs` or `outputs` that a model declares."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.authoring import TensorSpec
from batchyard.errors import BatchyardError, InvalidInput, LoadError, ModelError
from batchyard.messages import DeclaredTensor
from batchyard.tasks.custom.raw import UNNAMED, datatype_of
from batchyard.tensors.arrays import Tensors, object_array
from batchyard.tensors.datatypes import BYTES

_ITEM_COUNT_HINT = ' for each item. A list as "inputs" counts items, and so does a first dimension on /v2'


class DeclaredTensors:
    """A model's declared inputs, or its declared outputs. If it declares none, any tensors pass."""

    def __init__(self, specs: Any, role: str) -> None:
        """`role` is `input` or `output`. Raises LoadError if the specs are not valid."""
        self._role = role
        if not isinstance(specs, Sequence) or not all(isinstance(spec, TensorSpec) for spec in specs):
            raise LoadError(f"the model's {role}s must be a list of batchyard.TensorSpec")
        self._specs = {spec.name: self._read(spec) for spec in specs}
        if len(self._specs) < len(specs):
            raise LoadError(f"two of the model's {role}s have the same name")

    @property
    def descriptions(self) -> tuple[DeclaredTensor, ...]:
        """The tensors as the model's signature shows them to callers."""
        return tuple(
            DeclaredTensor(name, BYTES if _is_text(dtype) else datatype_of(dtype) or str(dtype), shape)
            for name, (dtype, shape) in self._specs.items()
        )

    def check(self, tensors: Tensors, *, from_caller: bool = False) -> Tensors:
        """Check the tensors, and return them with bytes and strings converted to their declared form.

        A wrong name or dtype is blamed on whoever made the tensors: the caller if `from_caller`, and
        otherwise the model's code. An input's wrong shape is always blamed on the caller, because it follows
        from the request.
        """
        if not self._specs:
            return tensors
        role, error = self._role, InvalidInput if from_caller else ModelError
        if self._specs.keys() != tensors.keys():
            given = str(sorted(tensors))[:200]
            raise error(f"the model declares the {role}s {sorted(self._specs)}, but got {given}")
        checked = {}
        for name, (dtype, shape) in self._specs.items():
            checked[name] = array = self._typed(name, tensors[name], dtype, error)
            sizes = zip(array.shape, shape, strict=True)
            if array.ndim != len(shape) or any(declared not in (-1, size) for size, declared in sizes):
                fault = f"the {role} {name!r} has shape {list(array.shape)}, but must be {list(shape)}"
                if from_caller and array.ndim < len(shape):
                    fault += _ITEM_COUNT_HINT
                raise (InvalidInput if role == "input" else ModelError)(fault)
        return checked

    def cast(self, tensors: Tensors) -> Tensors:
        """Convert tensors that came as plain JSON, which has no dtypes, to their declared dtypes."""
        if UNNAMED in tensors:
            if len(self._specs) != 1:
                count, name = len(self._specs) or "no", next(iter(self._specs), "NAME")
                example = f'{{"inputs": {{"{name}": […]}}}}'
                raise InvalidInput(f"the model declares {count} inputs, so name them: send {example}")
            tensors = dict.fromkeys(self._specs, tensors[UNNAMED])
        return {
            name: _cast(name, array, *self._specs[name]) if name in self._specs else array
            for name, array in tensors.items()
        }

    def _read(self, spec: TensorSpec) -> tuple[np.dtype[Any], tuple[int, ...]]:
        what = f"the {self._role} {spec.name!r}"
        try:
            dtype = np.dtype(spec.dtype)
        except (TypeError, ValueError):
            raise LoadError(
                f"{what} is declared as {spec.dtype!r}: use a NumPy dtype, bytes or str"
            ) from None
        with suppress(TypeError):
            shape = tuple(map(operator.index, spec.shape))
            if all(size >= -1 for size in shape):
                return dtype, shape
        raise LoadError(f"{what} has the shape {spec.shape!r}: give a list of sizes, with -1 for any size")

    def _typed(
        self, name: str, array: NDArray[Any], dtype: np.dtype[Any], error: type[BatchyardError]
    ) -> NDArray[Any]:
        if array.dtype == dtype:
            return array
        if not (_is_text(dtype) and array.dtype.kind in "SUVO" and not array.dtype.names):
            found = "bytes" if array.dtype.kind == "O" else array.dtype
            declared = dtype.name if _is_text(dtype) else dtype
            raise error(f"the {self._role} {name!r} is {found}, but is declared as {declared}")
        values = array.ravel().tolist()
        try:
            if dtype.kind == "U":
                return object_array([v.decode() if isinstance(v, bytes) else v for v in values], array.shape)
            return object_array([v.encode() if isinstance(v, str) else v for v in values], array.shape)
        except UnicodeError:
            raise error(f"the {self._role} {name!r} is not UTF-8 text") from None


def _is_text(dtype: np.dtype[Any]) -> bool:
    """Return whether the dtype is `bytes`, `str` or `object`, which hold strings of any length."""
    return dtype.kind == "O" or (dtype.kind in "SU" and not dtype.itemsize)


def _cast(name: str, array: NDArray[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if not array.ndim and shape in ((1,), (-1,)):
        array = array.reshape(1)
    if not array.size and _is_text(dtype):
        return object_array([], array.shape)
    if array.dtype.kind not in "biuf" or dtype.kind not in "biufc":
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if not (np.isfinite(cast) if dtype.kind in "fc" else cast == array).all():
        raise InvalidInput(f"the input {name!r} has a value that {dtype} cannot hold")
    cast.flags.writeable = False
    return cast
