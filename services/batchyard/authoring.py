"""The interface on which every model is written, including the built-in ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Context:
    """The argument of a model's or a processor's constructor."""

    path: Path
    """The folder that holds the source's files."""
    device: str = "cpu"
    """The device to run on, `cpu` or `cuda`. A processor always gets `cpu`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The resource's `custom.options`. Callers cannot set these."""


@dataclass
class Request:
    """One input of one caller, as a processor sees it."""

    inputs: Any
    """The input, as a JSON value or as bytes.

    It is None in `postprocess`, so put whatever that method needs in `state`.
    """
    parameters: dict[str, Any] = field(default_factory=dict)
    """The caller's parameters, merged over the resource's defaults."""
    state: dict[str, Any] = field(default_factory=dict)
    """JSON values that `preprocess` leaves for `postprocess`."""


class Item(dict[str, "NDArray[Any]"]):
    """One member of a batch. It maps names to read-only tensors, and has its caller's `parameters`."""

    def __init__(self, tensors: Mapping[str, NDArray[Any]], parameters: dict[str, Any] | None = None) -> None:
        super().__init__(tensors)
        self.parameters = parameters or {}
        self.ended = False
        """Whether this item's stream needs no more work, because `end` was called or its caller left."""

    def __missing__(self, name: str) -> NoReturn:
        error = KeyError(name)
        error.add_note(f"This item's tensors are {sorted(self)}.")
        raise error

    def end(self) -> None:
        """End this item's stream with the current step, while the rest of the batch continues."""
        self.ended = True


@dataclass(frozen=True)
class TensorSpec:
    """The name, dtype and shape of one item's tensor.

    The dtype is a NumPy name, `bytes` or `str`. A dimension of -1 accepts any size.
    """

    name: str
    dtype: str
    shape: Sequence[int]


class Processor:
    """Turns a request into tensors, and the model's output tensors into an answer.

    It runs in the preprocess and postprocess workers, on one item at a time. Each worker builds its own
    instance, so pass data from one method to the other in `request.state`.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        raise NotImplementedError(f"{type(self).__name__} must define preprocess(self, request)")

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define postprocess(self, request, outputs)")


class Model:
    """Holds the weights, and runs batches in the infer process, one batch at a time.

    A model may also have the attribute `memory_bytes`, which then replaces the cache's estimate of its size.
    """

    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    streaming: bool = False
    """Whether `predict` is a generator."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def predict(
        self, batch: Sequence[Item]
    ) -> Sequence[Mapping[str, ArrayLike]] | Iterator[Sequence[Mapping[str, ArrayLike] | None]]:
        """Return one mapping of tensors for each item, in the same order.

        A streaming model yields such a list at each step, with None for an item that gets nothing in that
        step.
        """
        raise NotImplementedError(f"{type(self).__name__} must define predict(self, batch)")

    def close(self) -> None:
        """Release what the model holds. It is called once, when the model is evicted from the cache."""
