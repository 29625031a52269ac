"""Holds a model to its side of the interface, and tells its author where it has left it."""

import inspect
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from batchyard.authoring import Item, Model
from batchyard.errors import InvalidInput, ModelError
from batchyard.messages import STREAMING_MODEL_ERROR, Revision, Signature
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.custom.declared import DeclaredTensors
from batchyard.tensors.arrays import Tensors, as_tensors


class CheckedModel:
    def __init__(self, model: Model, revision: Revision) -> None:
        """Raises LoadError if what the model declares is not usable."""
        self._model, self._revision = model, revision
        self._inputs = DeclaredTensors(model.inputs or (), "input")
        self._outputs = DeclaredTensors(model.outputs or (), "output")
        self.streaming = bool(model.streaming)
        self.signature = Signature(self._inputs.ports, self._outputs.ports, self.streaming)

    def item(self, tensors: Tensors, parameters: dict[str, Any], *, packed: bool = False) -> Item:
        """`packed` tensors came with their types, and the answer must be tensors too."""
        is_raw = self._revision.is_raw
        if packed and self.streaming:
            raise InvalidInput(STREAMING_MODEL_ERROR)
        if is_raw and not packed:
            tensors = self._inputs.cast(tensors)
        return Item(self._inputs.check(tensors, from_caller=is_raw), parameters)

    def predict(self, items: Sequence[Item]) -> Sequence[object]:
        """One result for each item. Give each to `outputs`."""
        batch = self._filled(items)
        results = self._call(batch)
        if isinstance(results, Iterator):
            raise ModelError("predict is a generator: set streaming = True on the model, or return a list")
        return _one_each(results, len(batch), "return")[: len(items)]

    def steps(self, items: Sequence[Item]) -> Generator[Sequence[object]]:
        """The same at each step, where a result may be None. The model is first called by the first."""
        if isinstance(self._model, BuiltinModel):  # it cuts its own calls, so fillers would fix no size
            yield from self._model.steps(items)
            return
        batch = self._filled(items)
        steps = self._call(batch)
        if not isinstance(steps, Iterator):
            kind = type(steps).__name__
            raise ModelError(f"the model sets streaming = True, so predict must yield, not return {kind}")
        try:
            for step in steps:
                yield _one_each(step, len(batch), "yield")[: len(items)]
        finally:
            if isinstance(steps, Generator):
                steps.close()

    def outputs(self, result: object) -> Tensors:
        return self._outputs.check(as_tensors(result, "predict"))

    def _filled(self, items: Sequence[Item]) -> list[Item]:
        """With `fixedSize`, copies of the last item make up the batch."""
        lacking = self._revision.max_batch - len(items) if self._revision.fixed_size else 0
        return [*items, *(Item(items[-1], items[-1].parameters) for _ in range(lacking))]

    def _call(self, batch: Sequence[Item]) -> object:
        results: object = self._model.predict(batch)
        if inspect.iscoroutine(results) or inspect.isasyncgen(results):
            if inspect.iscoroutine(results):
                results.close()
            raise ModelError("predict is async: make it a plain function, since it has a thread to itself")
        return results


def _one_each(results: object, count: int, verb: str) -> Sequence[object]:
    if not isinstance(results, Sequence) or isinstance(results, str | bytes):
        raise ModelError(f"predict must {verb} a list, one mapping an item, not {type(results).__name__}")
    if len(results) != count:
        raise ModelError(f"predict {verb}ed {len(results)} results for a batch of {count}")
    return results
