"""Chooses a model's engine, and under `engine: auto` switches to a faster one while the model serves."""

import logging
import threading
from dataclasses import dataclass
from functools import cached_property

from batchyard.engines.interface import Engine, Recipe, Tensors
from batchyard.engines.onnx.dispatch import engine_class, is_bfloat16_fast
from batchyard.engines.onnx.export_process import ExportRequest, build
from batchyard.engines.onnx.export_queue import EXPORT_QUEUE
from batchyard.engines.onnx.export_store import ExportFolder, ExportResult
from batchyard.errors import LoadError, ModelError, describe
from batchyard.sources.store import DiskStore, EntryHold
from batchyard.system import hardware

log = logging.getLogger(__name__)

_EXPORTED = ("auto", "float32"), ("onnx", "float32"), ("onnx", "int8")
"""The engines and precisions that may run on ONNX Runtime."""
BFLOAT16_ROOM = 4
"""The memory that a bfloat16 model must have to leave torch, as a multiple of its size in float32.

An export needs that much, and OpenVINO up to half of it. The precision may have been chosen to save memory.
"""


@dataclass(frozen=True)
class EngineConfig:
    """Holds the settings that decide a model's engine. None of its methods imports a model library."""

    name: str
    """The model's name, which is used in log lines."""
    recipe: Recipe
    device: str
    engine: str
    precision: str
    threads: int
    store: DiskStore
    max_memory: int | None = None
    """The memory budget of the model cache, in bytes."""

    @property
    def dtype(self) -> str:
        """Return the precision to load in. On a GPU, warm-up may replace `auto`'s choice with a wider one."""
        if self.precision != "auto":
            return self.precision
        return "float16" if self.device == "cuda" else "float32"

    @property
    def wants_openvino(self) -> bool:
        return (self.device, self.engine, self.dtype) == ("cpu", "auto", "bfloat16")

    @cached_property
    def may_export(self) -> bool:
        if self.wants_openvino:
            return is_bfloat16_fast()
        return self.device == "cpu" and (self.engine, self.dtype) in _EXPORTED

    def has_room_for_openvino(self, float32_bytes: int) -> bool:
        return BFLOAT16_ROOM * float32_bytes <= (self.max_memory or hardware.usable_memory())

    @property
    def remedy(self) -> str:
        """Return the advice for a user whose model needs ONNX Runtime and cannot run on it."""
        return "leave out precision int8" if self.precision == "int8" else "use engine auto or torch"

    @cached_property
    def export_request(self) -> ExportRequest:
        export_folder = ExportFolder.of(self.recipe, self.store, self.dtype)
        return ExportRequest(self.recipe, self.store, export_folder, self.threads, self.dtype)

    def usable_export(self) -> ExportResult | None:
        """Return the result of an earlier export, if the model can start on that export."""
        result = self.export_request.export_folder.result() if self.may_export else None
        if result is None:
            return None
        if self.wants_openvino and not self.has_room_for_openvino(
            self.export_request.export_folder.size(result.networks)
        ):
            return None
        obstacle = result.fault if self.engine == "onnx" else result.reason_to_skip
        return None if obstacle else result


class EngineSelector:
    """Owns the engine of one loaded model, and replaces it when a faster one is ready.

    Under `engine: auto` on a CPU, a model starts on an earlier ONNX export if there is one. Otherwise it
    starts on torch and queues an export, and the export thread switches `engine` if the graph proves correct
    and faster. Any thread may read `engine`, and must read it again for each call. A lock orders the switch
    against `close`, so that a closed model never gets a new engine.
    """

    engine: Engine

    def __init__(self, config: EngineConfig) -> None:
        if config.engine == "onnx" and not config.may_export:
            raise LoadError(f"the onnx engine runs float32 on a CPU, or int8: {config.remedy}")
        self._is_exporting = False
        self._config, self.precision = config, config.dtype
        self._lock = threading.Lock()
        self._export_hold = (
            config.store.hold(config.export_request.export_folder.folder)
            if config.may_export
            else EntryHold()
        )
        try:
            self.engine = self._reopen() or (self._export() if config.engine == "onnx" else self._torch())
        except BaseException:
            self._export_hold.close()
            raise
        if config.may_export and self.engine.name == "torch":
            self._optimize()
        elif config.wants_openvino and not config.may_export and hardware.has_x86_bfloat16():
            log.warning("%s stays on torch: install batchyard[openvino] to make bfloat16 faster", config.name)

    @property
    def optimizing(self) -> bool:
        return self._is_exporting or self.engine.is_warming

    def close(self) -> None:
        """Drop the engine without waiting. Its weights are freed when the last call that uses them ends."""
        with self._lock:
            self.engine = _Closed(self.engine.name)
            if self._is_exporting:
                EXPORT_QUEUE.withdraw(self._config.export_request, self._switch)
            self._is_exporting = False
        self._export_hold.close()

    def _reopen(self) -> Engine | None:
        """Open an earlier export, or delete it if it is damaged."""
        if result := self._config.usable_export():
            try:
                return self._onnx(result)
            except Exception as error:
                export_folder = self._config.export_request.export_folder
                log.warning(
                    "%s: cannot read %s, so rebuilding: %s", self._config.name, export_folder.folder, error
                )
                export_folder.clear()
        return None

    def _export(self) -> Engine:
        result = build(self._config.export_request, background=False)
        if result.fault:
            raise LoadError(f"{result.fault}: {self._config.remedy}")
        return self._onnx(result)

    def _optimize(self) -> None:
        config, export_request = self._config, self._config.export_request
        result = export_request.export_folder.result() or EXPORT_QUEUE.failure(export_request)
        if result and result.reason_to_skip:
            log.debug("%s stays on torch: %s", self._config.name, result.reason_to_skip)
        elif config.wants_openvino and not config.has_room_for_openvino(2 * self.engine.memory_bytes):
            log.info("%s stays on torch: there is too little memory for OpenVINO", config.name)
        else:
            self._is_exporting = True
            EXPORT_QUEUE.add(export_request, self._switch)

    def _switch(self, result: ExportResult) -> None:
        name = self._config.name
        try:
            if result.reason_to_skip:
                level = logging.WARNING if result.fault else logging.INFO
                log.log(level, "%s stays on torch: %s", name, result.reason_to_skip)
            elif self._is_exporting:
                engine = self._onnx(result)
                with self._lock:
                    if not self._is_exporting:  # The model was closed meanwhile.
                        return
                    self.engine = engine
                runtime = "OpenVINO" if self._config.wants_openvino else "ONNX Runtime"
                log.info("%s now runs on %s, in %d%% of the CPU time", name, runtime, 100 / result.speedup)
        except Exception as error:
            log.warning("%s stays on torch: %s", name, describe(error))
        finally:
            self._is_exporting = False

    # Each library is imported only when it is chosen, so a start from an export never imports torch.

    def _torch(self) -> Engine:
        config = self._config
        if config.device == "cuda":
            from batchyard.engines.pytorch.warmup import warm_engine

            eager = warm_engine(config.name, config.recipe, config.device, config.precision, config.threads)
        else:
            networks = config.recipe.load(config.dtype)
            from batchyard.engines.pytorch.eager import EagerEngine

            eager = EagerEngine(networks, config.device, config.dtype, config.threads)
        self.precision = eager.precision
        if config.engine != "compile":
            return eager
        from batchyard.engines.pytorch.compiled import CompiledEngine

        return CompiledEngine(eager, config.name, config.recipe, eager.precision)

    def _onnx(self, result: ExportResult) -> Engine:
        config = self._config
        return engine_class(config.dtype)(
            config.export_request.export_folder.graphs(result.networks), config.threads, config.max_memory
        )


@dataclass
class _Closed:
    name: str
    concurrency: int = 1
    memory_bytes: int = 0
    is_warming: bool = False

    def run(self, network: str, inputs: Tensors) -> Tensors:
        raise ModelError("the model has been closed")
