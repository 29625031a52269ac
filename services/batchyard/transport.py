"""Moves an item's tensors to the next stage: in shared memory where that works, else through Redis."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard.errors import ItemLost, ModelError
from batchyard.messages import ANYWHERE, Parcel, Stage, TensorLayout
from batchyard.shm import SharedFolder

log = logging.getLogger(__name__)

Tensors = dict[str, NDArray[Any]]

INLINE_BYTES = 2048
"""Up to here, a ride in the message costs less than a file."""
ALIGNMENT = 16
THROUGH_REDIS_BYTES = 256 * 2**20
"""A pool's budget without shared memory. Redis has other pools to hold, and all their inputs."""


def as_tensors(value: object, origin: str) -> Tensors:
    """Checks what an author's code returned. `origin` names that code in the error."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ModelError(f"{origin} must give a mapping of names to arrays, not {type(value).__name__}")
    tensors = {name: np.asarray(array) for name, array in value.items()}
    for name, array in tensors.items():
        if array.dtype.kind not in "biufcSU":
            raise ModelError(f"{origin} gave {name!r} as {array.dtype}: use numbers, booleans or strings")
    return tensors


@dataclass
class Allowance:
    """How much more shared memory a group may take. It is none if no reader shares our folder."""

    nbytes: int


class Transport:
    def __init__(self, folder: SharedFolder) -> None:
        self._folder = folder
        self._spilling = False

    @property
    def place(self) -> str:
        return self._folder.id

    def tend(self) -> None:
        self._folder.tend()

    def budget(self, size: int, *, neighbour: bool) -> int:
        """The most that this stage's tensors may take while they wait: half, since two stages send them."""
        return int(min(size, self._folder.capacity if neighbour else THROUGH_REDIS_BYTES)) // 2

    def send(self, item: str, to: Stage, tensors: Tensors, allowance: Allowance) -> tuple[Parcel, str]:
        """Returns the parcel, and the place that can open it."""
        layout, chunks, size = [], [], 0
        for name, array in tensors.items():
            layout.append(TensorLayout(name, array.dtype.str, array.shape, size))
            padding = -array.nbytes % ALIGNMENT
            chunks += [array.tobytes(), bytes(padding)]
            size += array.nbytes + padding
        if INLINE_BYTES < size <= allowance.nbytes and self._write(f"{item}.{to}", chunks):
            allowance.nbytes -= size
            return Parcel(layout, None), self.place
        return Parcel(layout, b"".join(chunks)), ANYWHERE

    def receive(self, item: str, at: Stage, parcel: Parcel) -> Tensors:
        """Opens a parcel, once. The arrays are read-only, and their memory is freed with them."""
        try:
            data = self._folder.take(f"{item}.{at}") if parcel.data is None else parcel.data
            return {each.name: _view(data, each) for each in parcel.layout}
        except (OSError, ValueError):  # the file is gone, or has been cut short
            raise ItemLost("its tensors were deleted from shared memory") from None

    def discard(self, item: str, at: Stage) -> None:
        self._folder.remove(f"{item}.{at}")

    def sweep(self, ended: Callable[[list[str]], set[str]]) -> None:
        """Removes the files of items that `ended` picks out, such as those whose deadline has passed."""
        owners = {name: name.partition(".")[0] for name in self._folder.names()}
        gone = ended(list(owners.values())) if owners else set()
        for name, item in owners.items():
            if item in gone:
                self._folder.remove(name)

    def _write(self, name: str, chunks: list[bytes]) -> bool:
        try:
            self._folder.write(name, chunks)
        except OSError as error:
            if not self._spilling:
                log.warning("cannot write to shared memory (%s): tensors go through Redis", error.strerror)
            self._spilling = True
        else:
            self._spilling = False
        return not self._spilling


def _view(data: Any, layout: TensorLayout) -> NDArray[Any]:
    return np.frombuffer(data, layout.dtype, math.prod(layout.shape), layout.offset).reshape(layout.shape)
