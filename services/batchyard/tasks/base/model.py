"""What the infer stage may ask of any model that Batchyard itself implements."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar

from batchyard.authoring import Context, Item, Model
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import ModelError


class BuiltinModel(Model):
    """A model for which the user writes no code.

    A `NetworkModel` is on the fast path, and a `LibraryModel` is on the library path. The infer process calls
    a model from up to `concurrency` threads at once.
    """

    networks: ClassVar[str] = ""
    """The name of the module whose `load` builds the networks, and whose `samples` gives inputs for them.

    It is a name so that torch is imported only when it is needed, and so that another process can export it.
    It is empty for a model that runs on none of our engines.
    """
    takes_onnx_weights: ClassVar[bool] = False
    """Whether it can serve a checkpoint whose only weights are an ONNX graph."""

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(Context(engine_config.recipe.path, engine_config.device))
        self.faster_precisions: tuple[str, ...] = ()
        self.on_tokens: Callable[[int, int], None] = lambda real, padding: None
        """This is called with the number of real tokens and of padding tokens in each call on texts."""

    @classmethod
    def engine_for(cls, requested: str) -> str:
        """Return the engine to use for a spec's `engine`. Raises LoadError if this task cannot run on it."""
        raise NotImplementedError

    @classmethod
    def min_memory_bytes(cls, engine_config: EngineConfig) -> int:
        """Return an approximate lower bound on `memory_bytes`, without loading the model."""
        raise NotImplementedError

    @classmethod
    def import_libraries(cls, engine_config: EngineConfig) -> None:
        """Import the libraries that loading needs, so that their memory is not counted as the model's."""
        raise NotImplementedError

    @property
    def engine(self) -> str:
        """The name of what runs the model, as `GET /models` shows it."""
        raise NotImplementedError

    @property
    def memory_bytes(self) -> int:
        raise NotImplementedError

    @property
    def optimizing(self) -> bool:
        """Whether a faster engine is being built."""
        return False

    @property
    def concurrency(self) -> int:
        """How many calls of `predict` may run at once."""
        return 1

    @property
    def shared_bytes(self) -> int:
        """The memory of the base that the model shares with other fine-tunes, beside `memory_bytes`."""
        return 0

    def item(self, tensors: Tensors, parameters: dict[str, Any]) -> Item:
        """Return the item that `predict` takes for one input's tensors."""
        return Item(tensors, parameters)

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        """Return each item's outputs. All items must have tensors of the same names."""
        raise NotImplementedError

    def runs_in_steps(self, names: Collection[str]) -> bool:
        """Return whether items with these tensors may be long jobs, which infer runs through `steps`."""
        return False

    def steps(self, batch: Sequence[Item]) -> Iterator[list[Tensors | None]]:
        """Do a little work at each step. Yield the outputs of the items that it finished, and else None."""
        raise NotImplementedError


def not_finite_error(precision: str) -> ModelError:
    advice = "set precision to bfloat16 or float32" if precision == "float16" else "check its weights"
    return ModelError(f"the model's output for this input is NaN or infinite in {precision}: {advice}")
