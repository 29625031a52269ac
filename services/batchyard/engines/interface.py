"""What an engine is made from, and what it does."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Tensors = dict[str, NDArray[Any]]
"""One call's inputs or outputs. The first dimension of each counts items."""

TRANSFORMERS_LOCK = threading.RLock()
"""Its lazy imports fail when two threads make them, and a load patches torch for the whole process."""


class Engine(Protocol):
    name: str
    lanes: int
    """How many calls of `run` may be made at once."""
    memory_bytes: int

    def run(self, network: str, inputs: Tensors) -> Tensors: ...


@dataclass(frozen=True)
class Recipe:
    """How to build a checkpoint's networks, in a form that can be handed to another process."""

    module: str
    """The import name of a module with `load(path, trusted)` and `samples(path, trusted)`."""
    path: Path
    trusted: bool = False
    """Whether the checkpoint's own code may run."""

    def load(self) -> Mapping[str, torch.nn.Module]:
        """The networks by name, in float32. Each takes tensors by keyword, and returns a dict of them."""
        with TRANSFORMERS_LOCK:
            return dict(importlib.import_module(self.module).load(self.path, self.trusted))

    def samples(self) -> Mapping[str, list[Tensors]]:
        """Inputs for each network: one to trace, then others that differ in every size that can vary."""
        return dict(importlib.import_module(self.module).samples(self.path, self.trusted))
