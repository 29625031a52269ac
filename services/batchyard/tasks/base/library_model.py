"""The base class of the models on the library path, which the reference library itself loads and runs."""

import importlib
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from batchyard.authoring import Item
from batchyard.engines import footprint, libraries
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.tasks.base.batching import READY_ANSWER
from batchyard.tasks.base.model import BuiltinModel, not_finite_error


class LibraryModel(BuiltinModel):
    """Runs a checkpoint on sentence-transformers' or transformers' own code, one batch at a time.

    The library tokenises or resizes in the infer process, so a processor only checks and decodes a request.
    The spec's `engine` does not apply. No output that is NaN or infinite is ever returned.
    """

    library: ClassVar[str]
    """The module that `load` needs."""

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        import torch

        super().__init__(engine_config, fixed_size)
        torch.set_num_threads(engine_config.threads)
        self._precision = _precision(engine_config)
        self.network: Any = self.load(engine_config, getattr(torch, self._precision))
        tensors = itertools.chain(self.network.parameters(), self.network.buffers())
        self._memory_bytes = sum(int(tensor.nbytes) for tensor in tensors)

    def load(self, engine_config: EngineConfig, dtype: Any) -> Any:
        """Load the checkpoint onto the device, and return the torch module that holds all its weights."""
        raise NotImplementedError

    def run(self, batch: Sequence[Item]) -> list[Tensors]:
        """Return each item's outputs. The items may have different parameters."""
        raise NotImplementedError

    @classmethod
    def engine_for(cls, requested: str) -> str:
        return "torch"

    @classmethod
    def min_memory_bytes(cls, engine_config: EngineConfig) -> int:
        return footprint.least_bytes(engine_config.recipe.path, _precision(engine_config))

    @classmethod
    def import_libraries(cls, engine_config: EngineConfig) -> None:
        libraries.link_torch()
        with libraries.using_transformers():
            importlib.import_module(cls.library)

    @property
    def engine(self) -> str:
        return "library"

    @property
    def memory_bytes(self) -> int:
        return self._memory_bytes

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        return list(map(dict, batch)) if READY_ANSWER in batch[0] else self.checked(self.run(batch))

    def checked(self, results: list[Tensors]) -> list[Tensors]:
        """Return the results. Raises ModelError if any output is NaN or infinite."""
        floats = (each for outputs in results for each in outputs.values() if each.dtype.kind == "f")
        if not all(np.isfinite(each).all() for each in floats):
            raise not_finite_error(self._precision)
        return results

    def close(self) -> None:
        self.network = None


def _precision(engine_config: EngineConfig) -> str:
    """Return float32 unless the spec asks for 16 bits. No warm-up tests here whether float16 overflows."""
    return engine_config.precision if engine_config.precision in ("float16", "bfloat16") else "float32"
