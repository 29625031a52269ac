"""The interface that every model is written on, the built-in ones included."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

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
        self.ended = False
        """In a stream: whether `end` has been called or its caller has left. It then needs no more work."""

    def __missing__(self, name: str) -> NoReturn:
        error = KeyError(name)
        error.add_note(f"This item's tensors are {sorted(self)}.")
        raise error

    def end(self) -> None:
        """Ends this item's stream with the current step, while the rest of the batch goes on."""
        self.ended = True


@dataclass(frozen=True)
class TensorSpec:
    """The name, dtype (NumPy's, `bytes` or `str`) and shape of one item's tensor. -1 takes any size."""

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
    streaming: bool = False
    """Whether `predict` is a generator."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def predict(
        self, batch: Sequence[Item]
    ) -> Sequence[Mapping[str, ArrayLike]] | Iterator[Sequence[Mapping[str, ArrayLike] | None]]:
        """Returns one mapping of tensors for each item, in the same order.

        A streaming model yields such a list at each step, with `None` for an item that gets nothing.
        """
        raise NotImplementedError(f"{type(self).__name__} must define predict(self, batch)")

    def close(self) -> None:
        """Called once, when the model leaves the cache."""
