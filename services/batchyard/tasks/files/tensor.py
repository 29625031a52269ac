"""`tensor`: runs an ONNX or torch file on tensors that callers send, as a model without a processor does."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from batchyard.authoring import Item, TensorSpec
from batchyard.engines import libraries
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import BatchyardError, InvalidInput, LoadError, describe
from batchyard.messages import TENSOR, DeclaredTensor, Signature
from batchyard.tasks.custom.declared import DeclaredTensors
from batchyard.tasks.custom.raw import UNNAMED, RawProcessor, datatype_of
from batchyard.tasks.descriptor import Implementation, SampleRequest, Task
from batchyard.tasks.files import row_probe
from batchyard.tasks.files.base import FileModel, FileProcessor
from batchyard.tasks.files.discovery import ModelFile
from batchyard.tasks.files.formats import Format, as_load_error
from batchyard.tasks.files.graph import Graph, GraphTensor
from batchyard.tasks.files.libraries import naming_missing_packages
from batchyard.tasks.files.onnx_graph import OnnxGraph
from batchyard.tasks.files.torch_graphs import ExportedGraph, ModuleGraph

TASK = Task(
    name=TENSOR,
    implementations=(Implementation("files.tensor:TensorProcessor", "files.tensor:TensorModel"),),
    inputs=(),
    sample=SampleRequest({"INPUT_NAME": [0.5, 1.0]}),
)

_IS_ROW = "is_row"
"""The key, in an accepted item's parameters, of whether its tensors lack the batch dimension."""
_TRIAL_SIZES = 8, 64, 224
"""The sizes to try for a dimension that may vary, until the graph takes one."""
_MOST_TRIAL_VALUES = 8_000_000
_DEVICE_FAULTS = ("memory", "alloc", "cuda", "cublas", "cudnn")

_Form = tuple[tuple[str, tuple[np.dtype[Any], tuple[int, ...]]], ...]
"""A `RowForm` that can be a key."""


class TensorProcessor(FileProcessor, RawProcessor):
    pass


class TensorModel(FileModel):
    """Runs a graph, and joins callers' rows into one call only if a probe shows that they stay apart.

    If they do, an item is one row, and /v2 splits a request into rows. Otherwise each item is a call of its
    own, and /v2 passes a request's tensors whole. Nothing is padded but the number of rows, so only rows of
    the same shapes share a call.
    """

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        with as_load_error(self.file.name), naming_missing_packages(self.file.name):
            self._graph = graph = _open(self.file, engine_config)
        if not graph.inputs:
            raise LoadError(f"{self.file.name} takes no input")
        shapes = [port.shape for port in graph.inputs]
        firsts = {shape[0] if shape else 0 for shape in shapes if shape is not None}
        fixed = max(firsts, default=-1)
        self._least, self._most = (fixed, fixed) if fixed > 0 else graph.row_limits
        self._has_ranks, self._may_have_rows = None not in shapes, len(firsts) < 2 and 0 not in firsts
        self._shares = lru_cache(64)(lambda form: row_probe.are_independent(self._run_rows, dict(form)))
        form, outputs = self._trial() if self._has_ranks and self._may_have_rows else (None, {})
        self._takes_rows = form is not None and self._shares(form)
        self._keeps_rows = form is not None
        """Whether a row that is run alone gives one row of each output."""
        self._whole, self._row = self._declared(0), self._declared(1)
        self.signature = self._describe(outputs)
        if self._has_ranks and not self._takes_rows:
            self.remark = "each item runs alone, because a test did not show that rows of a batch stay apart"

    @property
    def engine(self) -> str:
        return self._graph.engine

    @property
    def memory_bytes(self) -> int:
        return self._graph.memory_bytes

    def accept(self, tensors: Tensors, parameters: dict[str, Any], packed: bool) -> Item:
        ports = self._graph.inputs
        if UNNAMED in tensors and len(ports) == 1:
            tensors = {ports[0].name: tensors[UNNAMED]}
        if tensors.keys() != {port.name for port in ports}:
            given = "a value with no name" if UNNAMED in tensors else str(sorted(tensors))[:200]
            raise InvalidInput(f"the model takes the inputs {[port.name for port in ports]}, but got {given}")
        is_row = self._is_row(tensors, packed)
        if declared := self._row if is_row else self._whole:
            tensors = declared.check(tensors if packed else declared.cast(tensors), from_caller=True)
        else:
            tensors = {port.name: _typed(port, tensors[port.name], packed) for port in ports}
        return Item(tensors, {_IS_ROW: is_row})

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        groups: dict[_Form | None, list[int]] = defaultdict(list)
        rows = list(map(self._as_rows, batch))
        for at, each in enumerate(rows):
            groups[tuple((name, (x.dtype, x.shape[1:])) for name, x in each.items()) or None].append(at)
        results: dict[int, Tensors] = {}
        for form, group in groups.items():
            # Where the file gives no shapes, the probe has had to wait for a caller's.
            if not (form and (self._takes_rows or (len(group) > 1 and self._shares(form)))):
                results |= {at: self._run_alone(batch[at]) for at in group}
                continue
            joined = {name: np.concatenate([rows[at][name] for at in group]) for name, _ in form}
            outputs, end = self._run_rows(joined), 0
            for at in group:
                start, end = end, end + _count(rows[at])
                chosen = start if batch[at].parameters[_IS_ROW] else slice(start, end)
                results[at] = {name: each[chosen, ...] for name, each in outputs.items()}
        return [results[at] for at in range(len(batch))]

    def _is_row(self, tensors: Tensors, packed: bool) -> bool:
        """Tell a row from whole tensors. JSON may be whole wherever the first dimension may be no batch."""
        if packed or not self._has_ranks:
            return self._takes_rows if packed else self._may_have_rows
        is_whole = all(tensors[port.name].ndim == len(port.shape or ()) for port in self._graph.inputs)
        if self._takes_rows:
            are_vectors = all(len(each.shape or ()) == 1 for each in self._graph.inputs)
            return not (is_whole and (self._least > 1 or are_vectors))
        return self._may_have_rows and self._least == 1 and not is_whole

    def _as_rows(self, item: Item) -> Tensors:
        """Return an item's tensors with a batch dimension, or none if it can share no call."""
        if self._has_ranks and not self._takes_rows:
            return {}
        if item.parameters[_IS_ROW]:
            return {name: each[None] for name, each in item.items()}
        counts = {len(each) if each.ndim else 0 for each in item.values()}
        return dict(item) if len(counts) == 1 and 0 not in counts else {}

    def _run_alone(self, item: Item) -> Tensors:
        if not item.parameters[_IS_ROW]:
            return self._run(item)
        outputs = self._run({name: each[None] for name, each in item.items()})
        has_one_row = all(each.shape[:1] == (1,) for each in outputs.values())
        if has_one_row and (self._keeps_rows or not self._has_ranks):
            return {name: each[0, ...] for name, each in outputs.items()}
        return outputs

    def _run_rows(self, rows: Tensors) -> Tensors:
        """Run any number of rows, in calls of a size that the graph takes. Copies of a row fill a call."""
        count, parts = _count(rows), []
        for start in range(0, count, step := self._most or count):
            real = min(step, count - start)
            chosen = start + np.minimum(np.arange(size := max(real, self._least)), real - 1)
            outputs = self._run(rows if size == count == real else {k: v[chosen] for k, v in rows.items()})
            if wrong := [name for name, each in outputs.items() if each.shape[:1] != (size,)]:
                raise InvalidInput(f"the output {wrong[0]!r} does not have one row for each row of input")
            parts.append({name: each[:real] for name, each in outputs.items()})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, inputs: Tensors) -> Tensors:
        """Make one call. The graph is fixed, so a failure that is not the device's is the input's."""
        try:
            return self._graph.run(dict(inputs))
        except (BatchyardError, MemoryError):
            raise
        except Exception as error:
            # TorchScript puts its source and a traceback before the message.
            cause = str(error).strip().rpartition("\n")[2] if "TorchScript" in str(error) else describe(error)
            if any(word in cause.lower() for word in _DEVICE_FAULTS):
                raise
            raise InvalidInput(f"the model cannot take this input: {cause[:340]}") from error

    def _trial(self) -> tuple[_Form | None, Tensors]:
        """Find a form of row that the graph takes, and return it with the outputs of one such row."""
        for form in dict.fromkeys(_form_of(self._graph.inputs, size) for size in _TRIAL_SIZES):
            if sum(math.prod(shape) for _, (_, shape) in form) > _MOST_TRIAL_VALUES:
                break
            with suppress(InvalidInput):
                outputs = self._run_rows(row_probe.sample_rows(dict(form), 1))
                self._run_rows(row_probe.sample_rows(dict(form), 2))
                return form, outputs
        return None, {}

    def _declared(self, skipped: int) -> DeclaredTensors | None:
        """Return the check for inputs without their first `skipped` dimensions, if the file tells enough."""
        specs = []
        for port in self._graph.inputs:
            if port.dtype is None or port.shape is None:
                return None
            shape = port.shape if self._graph.has_binding_sizes else (-1,) * len(port.shape)
            specs.append(TensorSpec(port.name, port.dtype, shape[skipped:]))
        return DeclaredTensors(specs, "input")

    def _describe(self, sample: Mapping[str, Any]) -> Signature:
        """Describe the tensors. Where the file does not say what an output is, a trial's outputs do."""
        seen = {
            name: GraphTensor(name, each.dtype.name, (-1, *each.shape[1:])) for name, each in sample.items()
        }
        outputs = [
            seen.get(port.name, port) if port.shape is None else port for port in self._graph.outputs
        ] or list(seen.values())

        def declared(port: GraphTensor) -> DeclaredTensor:
            shape = (-1,) if port.shape is None else port.shape
            return DeclaredTensor(port.name, datatype_of(_dtype(port)) or "FP32", shape[self._takes_rows :])

        inputs = tuple(map(declared, self._graph.inputs))
        return Signature(inputs, tuple(map(declared, outputs)), is_whole=not self._takes_rows)


def _open(file: ModelFile, engine_config: EngineConfig) -> Graph:
    if file.format is Format.ONNX:
        return OnnxGraph(file.path, file.name, engine_config.threads)
    libraries.link_torch()
    with libraries.using_transformers():  # It patches torch while it loads a checkpoint.
        import torch

        torch.set_num_threads(engine_config.threads)
        return (ExportedGraph if file.format is Format.EXPORTED else ModuleGraph)(file, engine_config.device)


def _form_of(inputs: Sequence[GraphTensor], free_size: int) -> _Form:
    shapes = (tuple(free_size if size < 0 else size for size in (each.shape or ())[1:]) for each in inputs)
    return tuple((each.name, (_dtype(each), shape)) for each, shape in zip(inputs, shapes, strict=True))


def _dtype(port: GraphTensor) -> np.dtype[Any]:
    return np.dtype(object if port.dtype in ("str", "object") else port.dtype or "float32")


def _typed(port: GraphTensor, array: Any, packed: bool) -> Any:
    """Check the dtype of an input whose number of dimensions the file leaves open."""
    if port.dtype is None:
        if array.dtype.kind not in "biuf":
            raise InvalidInput(f"the input {port.name!r} must be numbers")
        return array
    declared, tensors = (
        DeclaredTensors([TensorSpec(port.name, port.dtype, array.shape)], "input"),
        {port.name: array},
    )
    return declared.check(tensors if packed else declared.cast(tensors), from_caller=True)[port.name]


def _count(rows: Tensors) -> int:
    return len(next(iter(rows.values())))
