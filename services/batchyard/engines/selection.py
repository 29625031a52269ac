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
        if self.precision != "auto":
            return self.precision
        return "float16" if self.device == "cuda" else "float32"

    @property
    def may_export(self) -> bool:
        return self.engine != "torch" and (self.device, self.dtype) == ("cpu", "float32")

    @cached_property
    def order(self) -> Order:
        return Order(self.recipe, self.store, Slot.of(self.recipe, self.store), self.threads)

    def kept(self) -> Verdict | None:
        """That of an earlier build, if the model would start on it."""
        verdict = self.order.slot.verdict() if self.may_export else None
        if verdict and not (verdict.fault if self.engine == "onnx" else verdict.objection):
            return verdict
        return None


class Selection:
    """`engine` is the one to use now. Read it again for each call."""

    engine: Engine

    def __init__(self, plan: Plan) -> None:
        if plan.engine == "onnx" and not plan.may_export:
            raise LoadError("the onnx engine runs float32 on a CPU: use engine auto or torch")
        self.optimizing = False
        self._plan = plan
        self._lock = threading.Lock()
        self._build = plan.store.hold(plan.order.slot.folder) if plan.may_export else Hold()
        try:
            self.engine = self._reopen() or (self._export() if plan.engine == "onnx" else self._eager())
        except BaseException:
            self._build.close()
            raise
        if plan.may_export and self.engine.name == "torch":
            self._optimize()

    def close(self) -> None:
        """Returns at once. The weights go as soon as no call is using them."""
        with self._lock:
            self.engine = _Closed(self.engine.name)
            if self.optimizing:
                BACKLOG.withdraw(self._plan.order, self._switch)
            self.optimizing = False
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
            raise LoadError(f"{verdict.fault}: use engine auto or torch")
        return self._onnx(verdict)

    def _optimize(self) -> None:
        order = self._plan.order
        verdict = order.slot.verdict() or BACKLOG.failure(order)
        if verdict and verdict.objection:
            log.debug("%s stays on torch: %s", self._plan.name, verdict.objection)
        else:
            self.optimizing = True
            BACKLOG.add(order, self._switch)

    def _switch(self, verdict: Verdict) -> None:
        name = self._plan.name
        try:
            if verdict.objection:
                level = logging.WARNING if verdict.fault else logging.INFO
                log.log(level, "%s stays on torch: %s", name, verdict.objection)
            elif self.optimizing:
                engine = self._onnx(verdict)
                with self._lock:
                    if not self.optimizing:  # closed meanwhile
                        return
                    self.engine = engine
                log.info("%s now runs on ONNX Runtime, in %d%% of the CPU time", name, 100 / verdict.speedup)
        except Exception as error:
            log.warning("%s stays on torch: %s", name, describe(error))
        finally:
            self.optimizing = False

    # Each library is imported when it is chosen: a start from a kept build never pays for torch.

    def _eager(self) -> Engine:
        plan = self._plan
        networks = plan.recipe.load()
        from batchyard.engines.eager import EagerEngine

        return EagerEngine(networks, plan.device, plan.dtype, plan.threads)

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

    def run(self, network: str, inputs: Tensors) -> Tensors:
        raise ModelError("the model has been closed")
