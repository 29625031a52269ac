"""The base of the built-in models: networks from a checkpoint, run by whichever engine suits."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from batchyard.authoring import Context, Item, Model
from batchyard.engines import footprint, libraries
from batchyard.engines.interface import TRANSFORMERS_LOCK, Tensors
from batchyard.engines.selection import Plan, Selection
from batchyard.tasks.batching import LIMITS, collate, network_for, plan_calls, plan_fixed_calls


class NetworkModel(Model):
    """`engine`, `lanes` and `memory_bytes` change when `optimizing` ends in a switch."""

    networks: ClassVar[str]
    """The module that builds the networks. It is named, not imported, because it imports torch."""
    unused: ClassVar[tuple[str, ...]] = ()
    """The prefixes of weights that a checkpoint may hold for another task."""

    def __init__(self, plan: Plan, fixed_size: bool) -> None:
        super().__init__(Context(plan.recipe.path, plan.device))
        self._fixed_size = fixed_size
        self._selection = Selection(plan)

    @staticmethod
    def transformer(path: Path) -> Path:
        """The checkpoint's folder that transformers reads."""
        return path

    @classmethod
    def least_bytes(cls, plan: Plan) -> int:
        """What `memory_bytes` will be at least, or nearly."""
        if verdict := plan.kept():
            return plan.order.slot.size(verdict.networks)
        return footprint.least_bytes(cls.transformer(plan.recipe.path), plan.dtype, cls.unused)

    @classmethod
    def import_libraries(cls, plan: Plan) -> None:
        if plan.engine == "onnx" or plan.kept():
            libraries.read_onnxruntime()
            importlib.import_module("batchyard.engines.runtime")
            return
        libraries.link_torch()
        with TRANSFORMERS_LOCK:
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
    def lanes(self) -> int:
        """How many calls of `predict` may run at once."""
        return self._selection.engine.lanes

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        """Takes items that are all texts or all images."""
        engine, network = self._selection.engine, network_for(batch[0])
        answers: dict[int, Tensors] = {}
        limits = LIMITS[self.context.device]
        for call in plan_fixed_calls(batch) if self._fixed_size else plan_calls(batch, limits):
            outputs = engine.run(network, collate([batch[at] for at in call]))
            for row, at in enumerate(call):
                answers[at] = {name: tensor[row] for name, tensor in outputs.items()}
        return [answers[at] for at in range(len(batch))]

    def close(self) -> None:
        self._selection.close()
