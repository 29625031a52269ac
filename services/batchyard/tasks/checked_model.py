"""Checks that a model keeps to the `Model` interface, and tells its author exactly where it does not."""

import inspect
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from batchyard.authoring import Item, Model
from batchyard.errors import InvalidInput, ModelError
from batchyard.messages import STREAMING_MODEL_ERROR, Revision, Signature
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.custom.declared import DeclaredTensors
from batchyard.tasks.files.base import FileModel
from batchyard.tensors.arrays import Tensors, as_tensors


class CheckedModel:
    """Wraps a loaded model, and checks what goes into it and what comes out.

    It checks tensors against the model's declared `inputs` and `outputs`, pads a batch if the revision has a
    fixed size, and makes sure that there is one result for each item. A caller's mistake raises InvalidInput,
    and the author's raises ModelError. It has no state that changes, so it is as thread-safe as its model.
    """

    def __init__(self, model: Model, revision: Revision) -> None:
        """Raises LoadError if the model's declared tensors are not valid."""
        self._model, self._revision = model, revision
        self._inputs = DeclaredTensors(model.inputs or (), "input")
        self._outputs = DeclaredTensors(model.outputs or (), "output")
        self.streaming = bool(model.streaming)
        declared = Signature(self._inputs.descriptions, self._outputs.descriptions, self.streaming)
        self.signature = model.signature if isinstance(model, FileModel) else declared

    def item(self, tensors: Tensors, parameters: dict[str, Any], *, packed: bool = False) -> Item:
        """Check one item's tensors. `packed` means that the caller sent typed tensors."""
        if isinstance(self._model, FileModel):
            return self._model.accept(tensors, parameters, packed)
        is_raw = self._revision.is_raw
        if packed and self.streaming:
            raise InvalidInput(STREAMING_MODEL_ERROR)
        if is_raw and not packed:
            tensors = self._inputs.cast(tensors)
        make = self._model.item if isinstance(self._model, BuiltinModel) else Item
        return make(self._inputs.check(tensors, from_caller=is_raw), parameters)

    def predict(self, items: Sequence[Item]) -> Sequence[object]:
        """Return one unchecked result for each item. Pass each of them to `outputs`.

        A fine-tune also takes the items of any sibling that shares its base, if its `item` made them.
        """
        batch = self._pad_batch(items)
        results = self._call(batch)
        if isinstance(results, Iterator):
            raise ModelError("predict is a generator: set streaming = True on the model, or return a list")
        return _check_one_per_item(results, len(batch), "return")[: len(items)]

    def steps(self, items: Sequence[Item]) -> Generator[Sequence[object]]:
        """Yield one result, or None, for each item at each step. The model first runs in the first step."""
        # A built-in model splits a batch itself, so padding the batch would not fix the size of its calls.
        if isinstance(self._model, BuiltinModel):
            yield from self._model.steps(items)
            return
        batch = self._pad_batch(items)
        steps = self._call(batch)
        if not isinstance(steps, Iterator):
            kind = type(steps).__name__
            raise ModelError(f"the model sets streaming = True, so predict must yield, not return {kind}")
        try:
            for step in steps:
                yield _check_one_per_item(step, len(batch), "yield")[: len(items)]
        finally:
            if isinstance(steps, Generator):
                steps.close()

    def outputs(self, result: object) -> Tensors:
        """Turn one item's result into tensors, and check them against the declared outputs."""
        if isinstance(result, ModelError):  # One row of a mixed batch has failed, and the others have not.
            raise result
        return self._outputs.check(as_tensors(result, "predict"))

    def _pad_batch(self, items: Sequence[Item]) -> list[Item]:
        """Fill the batch with copies of its last item, if the revision has `fixedSize`."""
        missing = self._revision.max_batch - len(items) if self._revision.fixed_size else 0
        return [*items, *(Item(items[-1], items[-1].parameters) for _ in range(missing))]

    def _call(self, batch: Sequence[Item]) -> object:
        results: object = self._model.predict(batch)
        if inspect.iscoroutine(results) or inspect.isasyncgen(results):
            if inspect.iscoroutine(results):
                results.close()
            raise ModelError("predict is async: make it a plain function, since it has a thread to itself")
        return results


def _check_one_per_item(results: object, count: int, verb: str) -> Sequence[object]:
    if not isinstance(results, Sequence) or isinstance(results, str | bytes):
        raise ModelError(f"predict must {verb} a list, one mapping an item, not {type(results).__name__}")
    if len(results) != count:
        raise ModelError(f"predict {verb}ed {len(results)} results for a batch of {count}")
    return results
