"""Picks a model's engine, and under `engine: auto` swaps in a faster one while it serves."""

import gc
import logging
import threading
from dataclasses import dataclass
from pathlib import Path

from batchyard.engines.builder import Build
from batchyard.engines.interface import Engine, Recipe
from batchyard.engines.store import Slot, Verdict
from batchyard.errors import LoadError, describe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineOptions:
    name: str
    """The model's, for the log."""
    engine: str
    precision: str
    threads: int
    cache_dir: Path


class Selection:
    """`engine` is the one to use now. Read it again for each call."""

    engine: Engine

    def __init__(self, recipe: Recipe, device: str, options: EngineOptions) -> None:
        self.optimizing = False
        self._recipe = recipe
        self._device = device
        self._options = options
        self._precision = options.precision
        if options.precision == "auto":
            self._precision = "float16" if device == "cuda" else "float32"
        self._background: tuple[Build, threading.Thread] | None = None
        self._closed = False

        exportable = (device, self._precision) == ("cpu", "float32")
        if options.engine == "onnx" and not exportable:
            raise LoadError("the onnx engine runs float32 on a CPU: use engine auto or torch")
        if options.engine == "torch" or not exportable:
            self.engine = self._eager()
        elif options.engine == "onnx":
            self._start_on_onnx(Slot.of(recipe, options.cache_dir))
        else:
            self._start_on_the_best(Slot.of(recipe, options.cache_dir))

    def close(self) -> None:
        self._closed = True
        if self._background:
            build, thread = self._background
            build.cancel()
            thread.join()

    def _start_on_onnx(self, slot: Slot) -> None:
        verdict = slot.verdict()
        if verdict and not verdict.fault and self._reopen(slot, verdict):
            return
        verdict = slot.verdict() or Build(self._recipe, slot, self._options.threads, background=False).wait()
        if verdict.fault:
            raise LoadError(f"{verdict.fault}: use engine auto or torch")
        self.engine = self._onnx(slot, verdict)

    def _start_on_the_best(self, slot: Slot) -> None:
        verdict = slot.verdict()
        if verdict and not verdict.objection and self._reopen(slot, verdict):
            return
        self.engine = self._eager()
        if verdict and verdict.objection:
            log.info("%s stays on torch: %s", self._options.name, verdict.objection)
            return
        try:
            build = Build(self._recipe, slot, self._options.threads, background=True)
        except OSError as error:
            log.warning("%s stays on torch: the export cannot start: %s", self._options.name, error)
            return
        self.optimizing = True
        thread = threading.Thread(target=self._switch, args=(build, slot), name="optimize", daemon=True)
        self._background = build, thread
        thread.start()

    def _switch(self, build: Build, slot: Slot) -> None:
        name = self._options.name
        try:
            verdict = build.wait()
            if verdict.objection:
                level = logging.WARNING if verdict.fault else logging.INFO
                log.log(level, "%s stays on torch: %s", name, verdict.objection)
            elif not self._closed:
                self.engine = self._onnx(slot, verdict)
                gc.collect()  # torch modules can lie in cycles, and an idle process seldom collects
                log.info("%s now runs on ONNX Runtime, in %d%% of the CPU time", name, 100 / verdict.speedup)
        except Exception as error:
            if not self._closed:
                log.warning("%s stays on torch: %s", name, describe(error))
        finally:
            self.optimizing = False

    def _reopen(self, slot: Slot, verdict: Verdict) -> bool:
        """Takes up an earlier build, or throws it away if it has been damaged."""
        try:
            self.engine = self._onnx(slot, verdict)
        except Exception as error:
            log.warning("%s: cannot read %s, so rebuilding: %s", self._options.name, slot.folder, error)
            slot.clear()
            return False
        return True

    # Each library is imported when it is chosen: a start from a kept build never pays for torch.

    def _eager(self) -> Engine:
        from batchyard.engines.eager import EagerEngine

        return EagerEngine(self._recipe.load(), self._device, self._precision, self._options.threads)

    def _onnx(self, slot: Slot, verdict: Verdict) -> Engine:
        from batchyard.engines.runtime import OnnxEngine

        return OnnxEngine(slot.graphs(verdict.networks), self._options.threads)
