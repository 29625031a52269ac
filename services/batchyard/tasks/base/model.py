"""The base of the built-in models: networks from a checkpoint, run by whichever engine suits."""

import importlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from batchyard.authoring import Context, Item, Model
from batchyard.engines import footprint, libraries
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig, EngineSelector
from batchyard.errors import LoadError, ModelError
from batchyard.tasks.base.batching import (
    CALL_LIMITS,
    LENGTHS,
    Rows,
    collate,
    cost,
    network_for,
    plan_calls,
    plan_fixed_calls,
    split_rows,
)


class BuiltinModel(Model):
    """`engine`, `concurrency` and `memory_bytes` change when `optimizing` ends in a switch."""

    networks: ClassVar[str]
    """The module that builds the networks. It is named, not imported, because it imports torch."""
    unused: ClassVar[tuple[str, ...]] = ()
    """The prefixes of weights that a checkpoint may hold for another task."""
    is_exportable: ClassVar[bool] = True

    def __init__(self, plan: EngineConfig, fixed_size: bool) -> None:
        super().__init__(Context(plan.recipe.path, plan.device))
        self._fixed_size, self.limits = fixed_size, CALL_LIMITS[plan.device]
        self._selection = EngineSelector(plan)
        self.on_tokens: Callable[[int, int], None] = lambda real, padding: None
        """Hears of each call on texts."""

    @staticmethod
    def transformer(path: Path) -> Path:
        """The checkpoint's folder that transformers reads."""
        return path

    @classmethod
    def engine_for(cls, asked: str) -> str:
        """What a spec's `engine` means for this task. Raises LoadError if it cannot be had."""
        if asked in ("onnx", "compile") and not cls.is_exportable:
            what = "onnx engine, which precision int8 needs too" if asked == "onnx" else "compile engine"
            raise LoadError(f"this task does not run on the {what}: use engine auto or torch")
        return asked if cls.is_exportable else "torch"

    @classmethod
    def least_bytes(cls, plan: EngineConfig) -> int:
        """What `memory_bytes` will be at least, or nearly."""
        if export := plan.usable_export():
            return plan.export_request.export_folder.size(export.networks)
        return footprint.least_bytes(cls.transformer(plan.recipe.path), plan.dtype, cls.unused)

    @classmethod
    def import_libraries(cls, plan: EngineConfig) -> None:
        """Those that the load will need, so that their memory is not taken for the model's."""
        if plan.engine == "onnx" or plan.usable_export():
            libraries.read_onnxruntime()
            importlib.import_module("batchyard.engines.onnx.runtime")
            return
        libraries.link_torch()
        with libraries.using_transformers():
            from batchyard.tasks.networks.pretrained import import_architecture

            importlib.import_module(cls.networks)
            import_architecture(cls.transformer(plan.recipe.path))

    @property
    def engine(self) -> str:
        return self._selection.engine.name

    @property
    def optimizing(self) -> bool:
        return self._selection.optimizing

    @property
    def memory_bytes(self) -> int:
        return self._selection.engine.memory_bytes

    @property
    def concurrency(self) -> int:
        """How many calls of `predict` may run at once."""
        return self._selection.engine.concurrency

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        """Takes items whose tensors have the same names."""
        if not self.runs_in_steps(batch[0]):
            return self.run(batch)
        answers = {at: each for step in self.steps(batch) for at, each in enumerate(step) if each is not None}
        return [answers[at] for at in range(len(batch))]

    def runs_in_steps(self, names: Collection[str]) -> bool:
        """Whether items with these tensors may be long jobs, which infer runs through `steps`."""
        return LENGTHS in names

    def steps(self, batch: Sequence[Item]) -> Iterator[list[Tensors | None]]:
        """Does about one call's work at a time, short items first, and gives each answer when it is whole."""
        rows = [split_rows(item) for item in batch]
        costs = [[cost(row, self.limits) for row in each] for each in rows]
        order = sorted(range(len(batch)), key=lambda at: sum(costs[at]))
        waiting = deque(
            (at, row) for at in order for row in sorted(range(len(rows[at])), key=costs[at].__getitem__)
        )
        done: list[dict[int, Tensors]] = [{} for _ in batch]
        while waiting:
            part, spent = [], 0
            while waiting and spent < self.limits.tokens:
                at, row = waiting.popleft()
                if not batch[at].ended:
                    part.append((at, row))
                    spent += costs[at][row]
            step: list[Tensors | None] = [None] * len(batch)
            results = self.run_rows([rows[at][row] for at, row in part])
            for (at, row), outputs in zip(part, results, strict=True):
                done[at][row] = outputs
                if len(done[at]) == len(rows[at]):
                    step[at] = self.join(batch[at], [done[at][row] for row in sorted(done[at])])
            yield step

    def run_rows(self, rows: Rows) -> list[Tensors]:
        """One step's rows, of which there may be none."""
        return self.run(rows) if rows else []

    def join(self, item: Item, rows: Sequence[Tensors]) -> Tensors:
        """One item's answer, from those of its rows."""
        return {name: np.vstack([row[name] for row in rows]) for name in rows[0]}

    def run(self, rows: Rows) -> list[Tensors]:
        """Takes rows that are all for one network."""
        network = network_for(rows[0])
        if self._fixed_size:
            calls = plan_fixed_calls(rows, may_pad=self.limits.padding > 0)
        else:
            calls = plan_calls(rows, self.limits)
        answers: dict[int, Tensors] = {}
        for call in calls:
            inputs = collate([rows[at] for at in call])
            if network == "text":
                real = sum(len(rows[at]["input_ids"]) for at in set(call))
                self.on_tokens(real, inputs["input_ids"].size - real)
            outputs = self.run_network(network, inputs)
            for row, at in enumerate(call):
                answers[at] = {name: tensor[row] for name, tensor in outputs.items()}
        return [answers[at] for at in range(len(rows))]

    def run_network(self, network: str, inputs: Tensors) -> Tensors:
        """Make one call. Raises ModelError if an output is NaN or infinite."""
        outputs = self._selection.engine.run(network, inputs)
        if all(np.isfinite(each).all() for each in outputs.values()):
            return outputs
        precision = self._selection.precision
        advice = "set precision to bfloat16 or float32" if precision == "float16" else "check its weights"
        raise ModelError(f"the model's output for this input is NaN or infinite in {precision}: {advice}")

    def close(self) -> None:
        self._selection.close()
