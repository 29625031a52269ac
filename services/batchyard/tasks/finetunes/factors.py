"""Stacks the low-rank factors of a call's rows into the shared network's inputs."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from batchyard.engines.interface import Tensors
from batchyard.tasks.finetunes.tensor_files import Array

MAX_MIXED_RANK = 64
"""Rows with a higher rank get calls of their own, because every row is padded to its call's highest."""
MAX_CALL_BYTES = 256 * 2**20
"""The most bytes of factors in one call. Each row has its own copy, and a call may have thousands of rows."""


def input_names(number: int) -> tuple[str, str]:
    """Return the names of the inputs A and B for one of the encoder's Linear modules, by its number."""
    return f"lora_a_{number}", f"lora_b_{number}"


class Factors:
    """Holds a fine-tune's matrices A and B, by the number of the Linear module that adds `x @ A @ B`."""

    def __init__(self, pairs: Mapping[int, tuple[Array, Array]]) -> None:
        # Each has a first axis of one row, since `concatenate` is several times faster than `stack`.
        self.pairs = {number: (a[None], b[None]) for number, (a, b) in pairs.items()}
        self.ranks = tuple(sorted((number, len(b)) for number, (_, b) in pairs.items()))
        self.memory_bytes = sum(a.nbytes + b.nbytes for a, b in pairs.values())
        self.may_mix = all(rank <= MAX_MIXED_RANK for _, rank in self.ranks)


class FactorStacker:
    """Makes the inputs for an encoder whose Linear modules have the given input and output widths."""

    def __init__(self, sizes: Sequence[tuple[int, int]]) -> None:
        self._sizes = sizes
        self._names = [input_names(number) for number in range(len(sizes))]

    def stack(self, rows: Sequence[Factors], *, with_unused: bool) -> Tensors:
        """Return each module's factors for all rows, padded with zeros to the highest rank among them.

        A module that no row targets gets factors of rank 0 if `with_unused` is set, and else none.
        """
        inputs, count = Tensors(), len(rows)
        is_uniform = all(row.ranks == rows[0].ranks for row in rows)
        ranks = dict(rows[0].ranks) if is_uniform else _highest_ranks(rows)
        for number, (name_a, name_b) in enumerate(self._names):
            if is_uniform and number in ranks:
                all_a, all_b = zip(*[row.pairs[number] for row in rows], strict=True)
                inputs[name_a], inputs[name_b] = np.concatenate(all_a), np.concatenate(all_b)
            elif (rank := ranks.get(number, 0)) or with_unused:
                width_in, width_out = self._sizes[number]
                inputs[name_a] = a = np.zeros((count, width_in, rank), np.float32)
                inputs[name_b] = b = np.zeros((count, rank, width_out), np.float32)
                for at, row in enumerate(rows if rank else ()):
                    if pair := row.pairs.get(number):
                        own = pair[1].shape[1]
                        a[at, :, :own], b[at, :own] = pair[0][0], pair[1][0]
        return inputs


def within_memory(call: list[int], rows: Sequence[Factors]) -> Iterator[list[int]]:
    """Split a call, which holds indices into `rows`, so that no part has much over `MAX_CALL_BYTES`."""
    size = max(MAX_CALL_BYTES // max(1, *(rows[index].memory_bytes for index in call)), 1)
    return (call[start : start + size] for start in range(0, len(call), size))


def _highest_ranks(rows: Sequence[Factors]) -> dict[int, int]:
    return dict(sorted({pair for ranks in {row.ranks for row in rows} for pair in ranks}))
