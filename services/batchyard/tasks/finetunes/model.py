"""The model that the infer stage calls for a fine-tune. One call may hold the items of all its siblings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchyard.authoring import Item
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import ModelError
from batchyard.tasks.base.batching import PER_TOKEN, READY_ANSWER, Rows, collate, plan_calls, plan_fixed_calls
from batchyard.tasks.base.model import not_finite_error
from batchyard.tasks.base.row_model import RowModel
from batchyard.tasks.checkpoints.config import as_load_error
from batchyard.tasks.finetunes.encoder import OPEN_ENCODERS
from batchyard.tasks.finetunes.factors import within_memory
from batchyard.tasks.finetunes.member import Member
from batchyard.tasks.finetunes.tensor_files import Array
from batchyard.tasks.vision import pixel_bytes

Result = Tensors | ModelError


class FineTuneItem(Item):
    """An item that remembers which fine-tune it is for, so that any sibling can run it."""

    owner: "FineTuneModel"


class FineTuneModel(RowModel):
    """Runs one fine-tune on a shared encoder, with its own low-rank factors and its own head.

    `predict` takes items of any members of the same encoder, as their `item` methods made them, and runs them
    in the same calls. Any other item is this model's own. A row that fails has a ModelError as its result, so
    that it does not fail the rest. Nothing changes after the load, so any number of threads may call it.
    """

    def __init__(self, member: Member, base_id: str, engine_config: EngineConfig, fixed_size: bool) -> None:
        """`engine_config` is the encoder's. A damaged member is refused before the encoder is opened."""
        super().__init__(engine_config, fixed_size)
        with as_load_error("weights"):
            self._weights = member.read()
        self._encoder = OPEN_ENCODERS.acquire(base_id, engine_config, member.base)
        self._unreleased = [base_id]
        self._fixed_size, self.limits = fixed_size, self._encoder.limits
        self.faster_precisions = self._encoder.faster_precisions

    @property
    def engine(self) -> str:
        return self._encoder.engine

    @property
    def optimizing(self) -> bool:
        return self._encoder.optimizing

    @property
    def concurrency(self) -> int:
        return self._encoder.concurrency

    @property
    def memory_bytes(self) -> int:
        return self._weights.memory_bytes

    @property
    def shared_bytes(self) -> int:
        return self._encoder.memory_bytes

    def item(self, tensors: Tensors, parameters: dict[str, Any]) -> Item:
        item = FineTuneItem(tensors, parameters)
        item.owner = self
        return item

    def predict(self, batch: Sequence[Item]) -> list[Any]:
        if READY_ANSWER in batch[0]:
            return super().predict(batch)
        owners = [each.owner if isinstance(each, FineTuneItem) else self for each in batch]
        if any(owner._encoder is not self._encoder for owner in owners):
            raise ModelError("the batch holds an item of a model that has another base")
        if not self.runs_in_steps(batch[0]):
            return self._run_mixed(batch, owners)
        if any(owner is not self for owner in owners):
            raise ModelError("the batch holds another model's item that runs in steps")
        return super().predict(batch)

    def run(self, rows: Rows) -> list[Tensors]:
        outputs = []
        for result in self._run_mixed(rows, [self] * len(rows)):
            if isinstance(result, ModelError):
                raise result
            outputs.append(result)
        return outputs

    def close(self) -> None:
        while self._unreleased:
            OPEN_ENCODERS.release(self._unreleased.pop())

    def _run_mixed(self, rows: Rows, owners: Sequence["FineTuneModel"]) -> list[Result]:
        inputs, results = list(map(self._network_inputs, rows)), dict[int, Result]()
        for call in self._plan(inputs, owners):
            tensors = collate([inputs[index] for index in call])
            if error := self._check_image(tensors):
                results |= dict.fromkeys(call, error)
                continue
            _count_tokens(call, rows, owners)
            states = self._encoder.encode(tensors, [owners[index]._weights.factors for index in call])
            with np.errstate(all="ignore"):
                for index, row_states in zip(call, states, strict=True):
                    results[index] = owners[index]._finish(rows[index], row_states)
        return [results[index] for index in range(len(rows))]

    def _network_inputs(self, row: Mapping[str, Any]) -> Tensors:
        if self._encoder.image_shape:
            return {pixel_bytes.VALUES: pixel_bytes.to_values(row)[pixel_bytes.VALUES]}
        inputs = {"input_ids": row["input_ids"]}
        if self._encoder.takes_token_types:
            types = row.get("token_type_ids")
            inputs["token_type_ids"] = np.zeros(len(row["input_ids"]), np.int32) if types is None else types
        return inputs

    def _plan(self, rows: Rows, owners: Sequence["FineTuneModel"]) -> Iterator[list[int]]:
        """Yield, for each call, the indices of the rows that go in it."""
        if self._fixed_size:
            yield from plan_fixed_calls(rows)
            return
        factors, groups = [owner._weights.factors for owner in owners], defaultdict[object, list[int]](list)
        for index, each in enumerate(factors):
            groups[None if each.may_mix else each].append(index)
        for group in groups.values():
            for call in plan_calls([rows[index] for index in group], self.limits):
                yield from within_memory([group[at] for at in call], factors)

    def _check_image(self, tensors: Tensors) -> ModelError | None:
        expected = self._encoder.image_shape
        if expected and (found := tensors[pixel_bytes.VALUES].shape[1:]) != expected:
            return ModelError(
                f"the image processor gives the shape {list(found)}, and the base takes {list(expected)}:"
                " correct the size in preprocessor_config.json"
            )
        return None

    def _finish(self, row: Mapping[str, Any], states: Array) -> Result:
        """Run this model's head on one row of the encoder's output, which may end in padding."""
        if "input_ids" in row:
            states = states[: len(row["input_ids"])]
        skipped = int(row.get("prompt_length", 0))
        outputs = {"embedding": states} if PER_TOKEN in row else self._weights.head(states, skipped)
        is_finite = all(np.isfinite(each).all() for each in outputs.values())
        return outputs if is_finite else not_finite_error(self._encoder.precision)


def _count_tokens(call: Sequence[int], rows: Rows, owners: Sequence[FineTuneModel]) -> None:
    """Tell each model the real tokens and the padding of its own rows. A repeated row is all padding."""
    if "input_ids" not in rows[call[0]]:
        return
    lengths, real = {index: len(rows[index]["input_ids"]) for index in call}, Counter[FineTuneModel]()
    for index, length in lengths.items():
        real[owners[index]] += length
    width = max(lengths.values())
    for owner, count in Counter(owners[index] for index in call).items():
        owner.on_tokens(real[owner], count * width - real[owner])
