"""The base class of the models on the fast path, whose networks run on an engine of our choice."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from batchyard.engines import footprint, libraries
from batchyard.engines.interface import Tensors
from batchyard.engines.precisions import faster_precisions
from batchyard.engines.selection import EngineConfig, EngineSelector
from batchyard.errors import LoadError
from batchyard.tasks.base.batching import (
    CALL_LIMITS,
    OPENVINO_PADDING,
    Rows,
    collate,
    network_for,
    plan_calls,
    plan_fixed_calls,
)
from batchyard.tasks.base.model import not_finite_error
from batchyard.tasks.base.row_model import RowModel
from batchyard.tasks.checkpoints.weights import onnx_files


class NetworkModel(RowModel):
    """Runs a checkpoint's networks on whichever engine suits them.

    `predict` splits a batch into calls that need little padding. An item that is too long for one call, such
    as a recording or a list of sentences, consists of several rows, and runs through `steps` so that other
    work can go between its calls. No output that is NaN or infinite is ever returned.

    The infer process calls it from up to `concurrency` threads at once. While `optimizing` is true, a
    background thread may switch the engine, which changes `engine`, `concurrency` and `memory_bytes`.
    """

    unused_weights: ClassVar[tuple[str, ...]] = ()
    """The prefixes of weights that a checkpoint may hold for another task, and that are not loaded."""
    is_exportable: ClassVar[bool] = True
    """Whether the networks can be exported to ONNX, or compiled."""
    takes_onnx_weights = True

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        self._onnx_bytes = self._onnx_size(engine_config)
        engine_config = self._fit_to_weights(engine_config)
        super().__init__(engine_config, fixed_size)
        self._fixed_size, self.limits = fixed_size, CALL_LIMITS[engine_config.device]
        if engine_config.wants_openvino and engine_config.may_export:
            self.limits = replace(self.limits, padding=OPENVINO_PADDING)
        self._selector = EngineSelector(engine_config)
        weights = self.transformer_folder(engine_config.recipe.path)
        if not self._onnx_bytes:
            self.faster_precisions = faster_precisions(engine_config, weights, self.is_exportable)

    @staticmethod
    def transformer_folder(path: Path) -> Path:
        """Return the folder, within the checkpoint, that transformers reads."""
        return path

    @classmethod
    def engine_for(cls, requested: str) -> str:
        if requested in ("onnx", "compile") and not cls.is_exportable:
            what = "onnx engine, which precision int8 needs too" if requested == "onnx" else "compile engine"
            raise LoadError(f"this task does not run on the {what}: use engine auto or torch")
        return requested if cls.is_exportable else "torch"

    @classmethod
    def min_memory_bytes(cls, engine_config: EngineConfig) -> int:
        if size := cls._onnx_size(engine_config):
            return size
        if export := engine_config.usable_export():
            return engine_config.export_request.export_folder.size(export.networks)
        return footprint.least_bytes(
            cls.transformer_folder(engine_config.recipe.path), engine_config.dtype, cls.unused_weights
        )

    @classmethod
    def import_libraries(cls, engine_config: EngineConfig) -> None:
        engine_config = cls._fit_to_weights(engine_config)
        if engine_config.engine == "onnx" or engine_config.usable_export():
            libraries.read_onnxruntime()
            importlib.import_module("batchyard.engines.onnx.runtime")
            return
        libraries.link_torch()
        with libraries.using_transformers():
            from batchyard.tasks.networks.pretrained import import_architecture

            importlib.import_module(cls.networks)
            import_architecture(cls.transformer_folder(engine_config.recipe.path))

    @property
    def engine(self) -> str:
        return "onnx" if self._onnx_bytes else self._selector.engine.name

    @property
    def optimizing(self) -> bool:
        return self._selector.optimizing

    @property
    def memory_bytes(self) -> int:
        return self._selector.engine.memory_bytes + self._onnx_bytes

    @property
    def concurrency(self) -> int:
        return self._selector.engine.concurrency

    def run(self, rows: Rows) -> list[Tensors]:
        """Split rows that are all for one network into calls, and return each row's outputs."""
        network = network_for(rows[0])
        if self._fixed_size:
            calls = plan_fixed_calls(rows, may_pad=self.limits.padding > 0)
        else:
            calls = plan_calls(rows, self.limits)
        answers: dict[int, Tensors] = {}
        for call in calls:
            inputs = collate([rows[index] for index in call])
            if network == "text":
                real = sum(len(rows[index]["input_ids"]) for index in set(call))
                self.on_tokens(real, inputs["input_ids"].size - real)
            outputs = self.run_network(network, inputs)
            for row, index in enumerate(call):
                answers[index] = {name: tensor[row] for name, tensor in outputs.items()}
        return [answers[index] for index in range(len(rows))]

    def run_network(self, network: str, inputs: Tensors) -> Tensors:
        """Make one call. Raises ModelError if an output is NaN or infinite."""
        outputs = self._selector.engine.run(network, inputs)
        if all(np.isfinite(each).all() for each in outputs.values()):
            return outputs
        raise not_finite_error(self._selector.precision)

    def close(self) -> None:
        self._selector.close()

    @classmethod
    def _onnx_size(cls, engine_config: EngineConfig) -> int:
        """Return the size of the checkpoint's weights if they are an ONNX graph, and else 0."""
        files = onnx_files(cls.transformer_folder(engine_config.recipe.path))
        return sum(file.stat().st_size for file in files)

    @classmethod
    def _fit_to_weights(cls, engine_config: EngineConfig) -> EngineConfig:
        """An ONNX graph runs as it is, on a CPU, inside a torch network that only pools its output."""
        if not cls._onnx_size(engine_config):
            return engine_config
        return replace(engine_config, device="cpu", engine="torch", precision="float32")
