"""Picks a model's engine, and under `engine: auto` swaps in a faster one while it serves."""

import logging
import threading
from dataclasses import dataclass
from functools import cached_property

from batchyard.engines import libraries
from batchyard.engines.backlog import BACKLOG
from batchyard.engines.builder import Order, build
from batchyard.engines.interface import Engine, Recipe, Tensors
from batchyard.engines.store import Slot, Verdict
from batchyard.errors import LoadError, ModelError, describe
from batchyard.sources.store import Hold, Store

log = logging.getLogger(__name__)

_EXPORTED = ("auto", "float32"), ("onnx", "float32"), ("onnx", "int8")
"""The engines and precisions that may run on ONNX Runtime."""


@dataclass(frozen=True)
class Plan:
    """What a model is to run on. Asking it anything imports no model library."""

    name: str
    """The model's, for the log."""
    recipe: Recipe
    device: str
    engine: str
    precision: str
    threads: int
    store: Store
    max_memory: int | None = None
    """Of the cache that the model shares."""

    @property
    def dtype(self) -> str:
        """The precision to load in. On a GPU, the warm-up may replace `auto`'s choice with a wider one."""
        if self.precision != "auto":
            return self.precision
        return "float16" if self.device == "cuda" else "float32"

    @property
    def may_export(self) -> bool:
        return self.device == "cpu" and (self.engine, self.dtype) in _EXPORTED

    @property
    def way_out(self) -> str:
        """For a model that needs ONNX Runtime, and cannot have it."""
        return "leave out precision int8" if self.precision == "int8" else "use engine auto or torch"

    @cached_property
    def order(self) -> Order:
        slot = Slot.of(self.recipe, self.store, self.dtype)
        return Order(self.recipe, self.store, slot, self.threads, self.dtype)

    def kept(self) -> Verdict | None:
        """The verdict on an earlier build, if the model would start on that build."""
        verdict = self.order.slot.verdict() if self.may_export else None
        if verdict is None:
            return None
        obstacle = verdict.fault if self.engine == "onnx" else verdict.objection
        return None if obstacle else verdict


class Selection:
    """A loaded model's engine. `engine` is the one to use now, so read it again for each call."""

    engine: Engine

    def __init__(self, plan: Plan) -> None:
        if plan.engine == "onnx" and not plan.may_export:
            raise LoadError(f"the onnx engine runs float32 on a CPU, or int8: {plan.way_out}")
        self._is_exporting = False
        self._plan, self.precision = plan, plan.dtype
        self._lock = threading.Lock()
        self._build = plan.store.hold(plan.order.slot.folder) if plan.may_export else Hold()
        try:
            self.engine = self._reopen() or (self._export() if plan.engine == "onnx" else self._torch())
        except BaseException:
            self._build.close()
            raise
        if plan.may_export and self.engine.name == "torch":
            self._optimize()

    @property
    def optimizing(self) -> bool:
        return self._is_exporting or self.engine.is_warming

    def close(self) -> None:
        """Returns at once. The weights go as soon as no call is using them."""
        with self._lock:
            self.engine = _Closed(self.engine.name)
            if self._is_exporting:
                BACKLOG.withdraw(self._plan.order, self._switch)
            self._is_exporting = False
        self._build.close()

    def _reopen(self) -> Engine | None:
        """Takes up an earlier build, or throws it away if it has been damaged."""
        if verdict := self._plan.kept():
            try:
                return self._onnx(verdict)
            except Exception as error:
                slot = self._plan.order.slot
                log.warning("%s: cannot read %s, so rebuilding: %s", self._plan.name, slot.folder, error)
                slot.clear()
        return None

    def _export(self) -> Engine:
        verdict = build(self._plan.order, background=False)
        if verdict.fault:
            raise LoadError(f"{verdict.fault}: {self._plan.way_out}")
        return self._onnx(verdict)

    def _optimize(self) -> None:
        order = self._plan.order
        verdict = order.slot.verdict() or BACKLOG.failure(order)
        if verdict and verdict.objection:
            log.debug("%s stays on torch: %s", self._plan.name, verdict.objection)
        else:
            self._is_exporting = True
            BACKLOG.add(order, self._switch)

    def _switch(self, verdict: Verdict) -> None:
        name = self._plan.name
        try:
            if verdict.objection:
                level = logging.WARNING if verdict.fault else logging.INFO
                log.log(level, "%s stays on torch: %s", name, verdict.objection)
            elif self._is_exporting:
                engine = self._onnx(verdict)
                with self._lock:
                    if not self._is_exporting:  # closed meanwhile
                        return
                    self.engine = engine
                log.info("%s now runs on ONNX Runtime, in %d%% of the CPU time", name, 100 / verdict.speedup)
        except Exception as error:
            log.warning("%s stays on torch: %s", name, describe(error))
        finally:
            self._is_exporting = False

    # Each library is imported when it is chosen: a start from a kept build never pays for torch.

    def _torch(self) -> Engine:
        plan = self._plan
        if plan.device == "cuda":
            from batchyard.engines.warmup import warm_engine

            eager = warm_engine(plan.name, plan.recipe, plan.device, plan.precision, plan.threads)
        else:
            networks = plan.recipe.load(plan.dtype)
            from batchyard.engines.eager import EagerEngine

            eager = EagerEngine(networks, plan.device, plan.dtype, plan.threads)
        self.precision = eager.precision
        if plan.engine != "compile":
            return eager
        from batchyard.engines.compiled import CompiledEngine

        return CompiledEngine(eager, plan.name, plan.recipe, eager.precision)

    def _onnx(self, verdict: Verdict) -> Engine:
        libraries.read_onnxruntime()
        from batchyard.engines.runtime import OnnxEngine

        plan = self._plan
        return OnnxEngine(plan.order.slot.graphs(verdict.networks), plan.threads, plan.max_memory)


@dataclass
class _Closed:
    name: str
    lanes: int = 1
    memory_bytes: int = 0
    is_warming: bool = False

    def run(self, network: str, inputs: Tensors) -> Tensors:
        raise ModelError("the model has been closed")
