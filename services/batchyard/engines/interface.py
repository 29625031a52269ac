"""What an engine is made from, and what it does."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

from batchyard.engines.libraries import using_transformers

if TYPE_CHECKING:
    import torch

Tensors = dict[str, NDArray[Any]]
"""One call's inputs or outputs. The first dimension of each counts items."""


class Engine(Protocol):
    concurrency: int
    """How many calls of `run` may be made at once."""
    memory_bytes: int

    @property
    def name(self) -> str: ...

    @property
    def is_warming(self) -> bool:
        """Whether it is making itself faster in the background."""

    def run(self, network: str, inputs: Tensors) -> Tensors: ...


@dataclass(frozen=True)
class Recipe:
    """How to build a checkpoint's networks, in a form that can be handed to another process."""

    module: str
    """The import name of a module with `load(path, trusted, precision)` and `samples(path, trusted)`."""
    path: Path
    trusted: bool = False
    """Whether the checkpoint's own code may run."""

    def load(self, precision: str = "float32") -> Mapping[str, torch.nn.Module]:
        """Return the networks by name. Each takes tensors by keyword, and returns a dict of them."""
        with using_transformers():
            return dict(importlib.import_module(self.module).load(self.path, self.trusted, precision))

    def samples(self) -> Mapping[str, list[Tensors]]:
        """Return made-up inputs for each network.

        One that can be exported has a sample to trace, a lone item, and others. Each size that can vary does.
        """
        return dict(importlib.import_module(self.module).samples(self.path, self.trusted))
