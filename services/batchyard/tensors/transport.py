"""Moves an item's tensors to the next stage: in shared memory where that works, else through Redis."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from batchyard.errors import ItemLost
from batchyard.messages import ANY_DOMAIN, Stage, TensorRef
from batchyard.tensors.arrays import Tensors, pack, unpack
from batchyard.tensors.shm import ShmFolder

log = logging.getLogger(__name__)

INLINE_BYTES = 2048
"""Up to here, a ride in the message costs less than a file."""
THROUGH_REDIS_BYTES = 256 * 2**20
"""A pool's budget without shared memory. Redis has other pools to hold, and all their inputs."""


@dataclass
class ShmBudget:
    """How much more shared memory a group may take. It is none if no reader shares our folder."""

    nbytes: int


class TensorTransport:
    def __init__(self, folder: ShmFolder) -> None:
        self._folder = folder
        self._spilling = False

    @property
    def shm_domain(self) -> str:
        return self._folder.id

    def ensure_folder(self) -> None:
        self._folder.ensure_exists()

    def budget(self, size: int, *, has_local_consumer: bool) -> int:
        """The most that this stage's tensors may take while they wait: half, since two stages send them."""
        return int(min(size, self._folder.capacity if has_local_consumer else THROUGH_REDIS_BYTES)) // 2

    def send(self, item: str, to: Stage, tensors: Tensors, allowance: ShmBudget) -> tuple[TensorRef, str]:
        """Returns the parcel, and the place that can open it."""
        layout, chunks = pack(tensors)
        size = sum(map(len, chunks))
        if INLINE_BYTES < size <= allowance.nbytes and self._write(f"{item}.{to}", chunks):
            allowance.nbytes -= size
            return TensorRef(layout, None), self.shm_domain
        return TensorRef(layout, b"".join(chunks)), ANY_DOMAIN

    def receive(self, item: str, at: Stage, parcel: TensorRef) -> Tensors:
        """Opens a parcel, once. The arrays are read-only, and their memory is freed with them."""
        try:
            data = self._folder.take(f"{item}.{at}") if parcel.data is None else parcel.data
            return unpack(parcel.layout, data)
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
