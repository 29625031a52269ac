"""The interface that every model is written on, the built-in ones included."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Context:
    """What a model or processor is built from."""

    path: Path
    """The folder that holds the source's files."""
    device: str = "cpu"
    """`cpu` or `cuda`. Always `cpu` for a processor."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The resource's `custom.options`. Callers cannot set these."""


@dataclass
class Request:
    """One input of one caller."""

    inputs: Any
    """A JSON value, or bytes. `None` in `postprocess`: put what that needs in `state`."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """The caller's parameters, over the resource's defaults."""
    state: dict[str, Any] = field(default_factory=dict)
    """JSON, carried from `preprocess` to `postprocess`."""


class Item(dict[str, "NDArray[Any]"]):
    """One member of a batch: its read-only tensors by name, and its caller's `parameters`."""

    def __init__(self, tensors: Mapping[str, NDArray[Any]], parameters: dict[str, Any] | None = None) -> None:
        super().__init__(tensors)
        self.parameters = parameters or {}


@dataclass(frozen=True)
class TensorSpec:
    """The name, NumPy dtype and shape of one item's tensor. A dimension of -1 takes any size."""

    name: str
    dtype: str
    shape: Sequence[int]


class Processor:
    """Turns a request into tensors, and tensors into an answer. Runs in the workers, an item at a time."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        raise NotImplementedError(f"{type(self).__name__} must define preprocess(self, request)")

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define postprocess(self, request, outputs)")


class Model:
    """Holds the weights and runs batches, one at a time, in the infer process."""

    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()

    def __init__(self, context: Context) -> None:
        self.context = context

    def predict(self, batch: Sequence[Item]) -> Sequence[Mapping[str, ArrayLike]]:
        """Returns one mapping of tensors for each item, in the same order."""
        raise NotImplementedError(f"{type(self).__name__} must define predict(self, batch)")

    def close(self) -> None:
        """Called once, when the model leaves the cache."""
