"""Moves an item's tensors to the next stage: through shared memory where possible, or else through Redis."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from batchyard.errors import ItemLost
from batchyard.messages import ANY_DOMAIN, Stage, TensorRef
from batchyard.tensors.arrays import PackedTensors, Tensors, unpack
from batchyard.tensors.shm import ShmFolder

log = logging.getLogger(__name__)

INLINE_BYTES = 2048
"""An item's tensors of up to this size always travel in the message, which costs less than a file."""
INLINE_BLOCK_BYTES = 16 * 2**10
"""A block of such items travels in the message up to this size."""
THROUGH_REDIS_BYTES = 256 * 2**20
"""A pool's tensor budget without shared memory. Redis must also hold other pools and all inputs."""


@dataclass
class ShmBudget:
    """The bytes of shared memory that a batch may still use. It is 0 if no receiver shares this folder."""

    nbytes: int


def is_inline(tensors: PackedTensors) -> bool:
    return tensors.padded_bytes <= min(INLINE_BYTES * len(tensors.counts), INLINE_BLOCK_BYTES)


class TensorTransport:
    """Sends and receives the tensors of one stage process. Any thread may call it.

    Sending never fails for lack of shared memory: tensors that are small, over budget or cannot be written go
    inside the message instead. A file is named after its item and the stage that will read it.
    """

    def __init__(self, folder: ShmFolder) -> None:
        self._folder = folder
        self._is_write_failing = False

    @property
    def shm_domain(self) -> str:
        return self._folder.id

    def ensure_folder(self) -> None:
        self._folder.ensure_exists()

    def budget(self, size: int, *, has_local_receiver: bool) -> int:
        """Return the most bytes that this stage's queued tensors may take.

        It is half of the pool's `size`, because two stages send tensors.
        """
        return int(min(size, self._folder.capacity if has_local_receiver else THROUGH_REDIS_BYTES)) // 2

    def send(
        self, item: str, to: Stage, tensors: PackedTensors, shm_budget: ShmBudget
    ) -> tuple[TensorRef, str]:
        """Return a reference to the tensors, and the shm domain that can read it."""
        size, name = tensors.padded_bytes, f"{item}.{to}"
        if not is_inline(tensors) and size <= shm_budget.nbytes and self._write(name, tensors.pieces):
            shm_budget.nbytes -= size
            return TensorRef(tensors.layout, None), self.shm_domain
        return TensorRef(tensors.layout, b"".join(tensors.pieces)), ANY_DOMAIN

    def receive(self, item: str, at: Stage, ref: TensorRef, counts: Sequence[int] = ()) -> list[Tensors]:
        """Return each item's tensors as read-only arrays, or raise `ItemLost`. A file is received only once.

        For a block, `counts` holds the number of tensors in each item.
        """
        bounds = itertools.accumulate(counts or [len(ref.layout)], initial=0)
        try:
            data = self._folder.take(f"{item}.{at}") if ref.data is None else ref.data
            return [unpack(ref.layout[start:end], data) for start, end in itertools.pairwise(bounds)]
        except (OSError, ValueError):  # The file is gone, or has been truncated.
            raise ItemLost("its tensors were deleted from shared memory") from None

    def discard(self, item: str, at: Stage) -> None:
        """Remove the file of an item whose tensors will never be received."""
        self._folder.remove(f"{item}.{at}")

    def sweep(self, find_finished: Callable[[list[str]], set[str]]) -> None:
        """Remove the files of the items that `find_finished` selects, such as those that have expired."""
        owners = {name: name.partition(".")[0] for name in self._folder.names()}
        finished = find_finished(list(owners.values())) if owners else set()
        for name, item in owners.items():
            if item in finished:
                self._folder.remove(name)

    def _write(self, name: str, chunks: list[bytes]) -> bool:
        try:
            self._folder.write(name, chunks)
        except OSError as error:
            if not self._is_write_failing:
                log.warning("cannot write to shared memory (%s): tensors go through Redis", error.strerror)
            self._is_write_failing = True
        else:
            self._is_write_failing = False
        return not self._is_write_failing
