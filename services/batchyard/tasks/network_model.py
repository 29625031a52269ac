"""The base of the built-in models: networks from a checkpoint, run by whichever engine suits."""

from collections.abc import Sequence
from typing import ClassVar

from batchyard.authoring import Context, Item, Model
from batchyard.engines.interface import Recipe, Tensors
from batchyard.engines.selection import EngineOptions, Selection
from batchyard.tasks.batching import LIMITS, collate, network_for, plan_calls


class NetworkModel(Model):
    """`context.options` holds the fields of `EngineOptions`.

    `engine`, `lanes` and `memory_bytes` change when `optimizing` ends in a switch.
    """

    networks: ClassVar[str]
    """The module that builds the networks. It is named, not imported, because it imports torch."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        recipe = Recipe(self.networks, context.path)
        self._selection = Selection(recipe, context.device, EngineOptions(**context.options))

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
        for call in plan_calls(batch, LIMITS[self.context.device]):
            outputs = engine.run(network, collate([batch[at] for at in call]))
            for row, at in enumerate(call):
                answers[at] = {name: tensor[row] for name, tensor in outputs.items()}
        return [answers[at] for at in range(len(batch))]

    def close(self) -> None:
        self._selection.close()
