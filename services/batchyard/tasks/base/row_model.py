"""The base class of the models that split their items into rows, and run a long item in steps."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from batchyard.authoring import Item
from batchyard.engines.interface import Tensors
from batchyard.tasks.base.batching import LENGTHS, READY_ANSWER, CallLimits, Rows, cost, split_rows
from batchyard.tasks.base.model import BuiltinModel


class RowModel(BuiltinModel):
    """Runs an item of several rows through `steps`, so that other work can go between its calls."""

    limits: CallLimits

    def run(self, rows: Rows) -> list[Tensors]:
        """Return each row's outputs."""
        raise NotImplementedError

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        if READY_ANSWER in batch[0]:
            return list(map(dict, batch))
        if not self.runs_in_steps(batch[0]):
            return self.run(batch)
        answers = {
            index: each for step in self.steps(batch) for index, each in enumerate(step) if each is not None
        }
        return [answers[index] for index in range(len(batch))]

    def runs_in_steps(self, names: Collection[str]) -> bool:
        return LENGTHS in names

    def steps(self, batch: Sequence[Item]) -> Iterator[list[Tensors | None]]:
        """Do about one call's work at each step, on the shortest items first."""
        rows = [split_rows(item) for item in batch]
        costs = [[cost(row, self.limits) for row in each] for each in rows]
        order = sorted(range(len(batch)), key=lambda index: sum(costs[index]))
        waiting = deque(
            (index, row)
            for index in order
            for row in sorted(range(len(rows[index])), key=costs[index].__getitem__)
        )
        done: list[dict[int, Tensors]] = [{} for _ in batch]
        while waiting:
            part, spent = [], 0
            while waiting and spent < self.limits.tokens:
                index, row = waiting.popleft()
                if not batch[index].ended:
                    part.append((index, row))
                    spent += costs[index][row]
            step: list[Tensors | None] = [None] * len(batch)
            results = self.run_rows([rows[index][row] for index, row in part])
            for (index, row), outputs in zip(part, results, strict=True):
                done[index][row] = outputs
                if len(done[index]) == len(rows[index]):
                    step[index] = self.join(batch[index], [done[index][row] for row in sorted(done[index])])
            yield step

    def run_rows(self, rows: Rows) -> list[Tensors]:
        """Run one step's rows. There may be none, if their callers have all left."""
        return self.run(rows) if rows else []

    def join(self, item: Item, rows: Sequence[Tensors]) -> Tensors:
        """Combine the outputs of one item's rows, which are in their original order."""
        return {name: np.vstack([row[name] for row in rows]) for name in rows[0]}
