"""`tabular`: predicts for rows with a model of scikit-learn, XGBoost or LightGBM."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from batchyard.authoring import Item, Request
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput, LoadError, ModelError, describe
from batchyard.messages import PREDICT, PROBABILITIES, TABULAR, DeclaredTensor, Signature
from batchyard.tasks.base.parameters import check_names, read_flag
from batchyard.tasks.custom.raw import RawProcessor, datatype_of, is_packed
from batchyard.tasks.descriptor import Implementation, SampleRequest, Task
from batchyard.tasks.files.base import FileModel, FileProcessor
from batchyard.tasks.files.columns import Column, Row
from batchyard.tasks.files.estimators import Estimator
from batchyard.tasks.files.formats import as_load_error
from batchyard.tasks.files.libraries import naming_missing_packages
from batchyard.tensors.datatypes import BYTES

TASK = Task(
    name=TABULAR,
    implementations=(Implementation("files.tabular:RowProcessor", "files.tabular:TabularModel"),),
    inputs=(),
    sample=SampleRequest([[5.1, 3.5, 1.4, 0.2]]),
    comparison="prediction",
)

_ROW, _METHODS = "row", "methods"
_DATATYPES = {"integer": "INT64", "float32": "FP32"}
_SAMPLES = {"text": "a", "text or None": "a", "time": "2000-01-01"}


class RowProcessor(FileProcessor, RawProcessor):
    """Passes each row to infer as MessagePack, which keeps nulls, strings and large integers as they came."""

    def preprocess(self, request: Request) -> Tensors:
        # MLServer's clients send content_type, to say how they encoded what the tensors already show.
        check_names({k: v for k, v in request.parameters.items() if k != "content_type"}, ("probabilities",))
        read_flag(request.parameters, "probabilities")
        row = request.inputs
        if is_packed(row):
            row = {name: _values(name, each) for name, each in RawProcessor.preprocess(self, request).items()}
        try:
            return {_ROW: np.frombuffer(msgspec.msgpack.encode(row), np.uint8)}
        except OverflowError:
            raise InvalidInput("the row has a whole number of more than 64 bits") from None

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        answer = RawProcessor.postprocess(self, request, outputs)
        return answer.popitem()[1] if isinstance(answer, dict) else answer


class TabularModel(FileModel):
    """Predicts for the rows of many callers in one call, such that each gets what it would get alone."""

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        super().__init__(engine_config, fixed_size)
        with as_load_error(self.file.name), naming_missing_packages(self.file.name):
            self._estimator = Estimator(self.file)
            self.remark = self._estimator.remark
            methods = {PREDICT: self._estimator.method, PROBABILITIES: PROBABILITIES}
            outputs = (
                self._describe_output(*each) for each in methods.items() if self._estimator.has(each[1])
            )
            self.signature = Signature(self._describe_inputs(), tuple(outputs))
        if self._estimator.may_mix_rows:
            self.remark = self.remark or "each row runs alone, because the model has NMF or code of its own"

    @property
    def engine(self) -> str:
        return self._estimator.engine

    @property
    def memory_bytes(self) -> int:
        return self._estimator.memory_bytes

    def accept(self, tensors: Tensors, parameters: dict[str, Any], packed: bool) -> Item:
        row = msgspec.msgpack.decode(tensors[_ROW].data)
        methods = {PREDICT: self._estimator.method}
        if parameters.get("probabilities"):
            if not self._estimator.has(PROBABILITIES):
                raise InvalidInput("this model has no probabilities apart from its prediction")
            methods = (methods if packed else {}) | {PROBABILITIES: PROBABILITIES}
        values = self._estimator.read(self._from_tensors(row) if packed else row)
        return Item({}, {_ROW: values, _METHODS: tuple(methods.items())})

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        estimator, calls = self._estimator, defaultdict[tuple[str, str, object], list[int]](list)
        rows: list[Row] = [item.parameters[_ROW] for item in batch]
        for at, item in enumerate(batch):
            group_key = at if estimator.may_mix_rows else estimator.columns.types_of(rows[at])
            for output, method in item.parameters[_METHODS]:
                calls[output, method, group_key].append(at)
        results: list[Tensors] = [{} for _ in batch]
        for (output, method, _), group in calls.items():
            try:
                predictions = estimator.call(method, [rows[at] for at in group])
            except (ValueError, TypeError, OverflowError, AttributeError) as error:
                # A batch that fails is run again one row at a time, so only a lone row's message is sent.
                nulls = estimator.columns.nulls_of(rows[group[0]])
                if isinstance(error, AttributeError) and not nulls:
                    raise
                row_text = f"this row, which has null in the column {nulls}" if nulls else "this row"
                raise InvalidInput(f"the model cannot take {row_text}: {_first_line(error)}") from error
            for row, at in enumerate(group):
                results[at][output] = predictions[row, ...]
        return results

    def _from_tensors(self, tensors: dict[str, list[Any]]) -> object:
        """Return the row that /v2 sent, as one tensor of any name or as one tensor for each column."""
        if len(tensors) == 1 and not tensors.keys() <= set(self._estimator.columns.names):
            return next(iter(tensors.values()))
        if wide := [name for name, values in tensors.items() if len(values) != 1]:
            raise InvalidInput(f"the input {wide[0][:80]!r} is one column, so it must have one value a row")
        return {name: value for name, (value,) in tensors.items()}

    def _describe_inputs(self) -> tuple[DeclaredTensor, ...]:
        columns = self._estimator.columns
        datatypes = [BYTES if each.is_text else _DATATYPES.get(each.kind, "FP64") for each in columns.all]
        if columns.names:
            return tuple(DeclaredTensor(*each, ()) for each in zip(columns.names, datatypes, strict=True))
        return (DeclaredTensor("input", datatypes[0], (len(datatypes),)),)

    def _describe_output(self, output: str, method: str) -> DeclaredTensor:
        """Predict for a made-up row. That also finds a model that loads, and yet could answer nobody."""
        estimator = self._estimator
        try:
            found = estimator.call(method, [tuple(map(_sample, estimator.columns.all))])
        except ImportError:
            raise
        except ModelError as error:
            raise LoadError(f"{self.file.name} cannot be served: {error}") from None
        except Exception as error:  # The row may be at fault, unless the estimator lacks a part.
            if isinstance(error, AttributeError) and estimator.remark:
                raise LoadError(f"{estimator.remark}, which cannot run it: {describe(error)}") from None
            if (classes := estimator.classes) is None:
                return DeclaredTensor(output, "FP64", () if method == PREDICT else (-1,))
            found = classes if method == PREDICT else np.zeros((1, len(classes)))
        return DeclaredTensor(output, datatype_of(found.dtype) or BYTES, found.shape[1:])


def _sample(column: Column) -> object:
    return 0 if column.codes else _SAMPLES.get(column.kind, 1.0)


def _values(name: str, tensor: Any) -> list[Any]:
    if tensor.ndim > 1:
        raise InvalidInput(f"the input {name[:80]!r} must have the shape [rows, columns], or [rows]")
    try:
        return [each.decode() if isinstance(each, bytes) else each for each in tensor.ravel().tolist()]
    except UnicodeError:
        raise InvalidInput(f"the input {name[:80]!r} is not UTF-8 text") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
