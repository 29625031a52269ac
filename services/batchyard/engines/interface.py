"""Defines the `Engine` interface, and the `Recipe` that an engine's networks are built from."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from batchyard.engines.libraries import using_transformers
from batchyard.tensors.arrays import Tensors as Tensors

if TYPE_CHECKING:
    import torch


class Engine(Protocol):
    """Runs a model's networks. The first dimension of each input and output of a call is the batch."""

    concurrency: int
    """The number of calls of `run` that may be in progress at once."""
    memory_bytes: int

    @property
    def name(self) -> str: ...

    @property
    def is_warming(self) -> bool:
        """Return whether the engine is still compiling in the background."""

    def run(self, network: str, inputs: Tensors) -> Tensors: ...


@dataclass(frozen=True)
class Recipe:
    """Describes how to build a checkpoint's networks, in a form that can be sent to another process."""

    module: str
    """The import name of a module with `load(path, trusted, precision)` and `samples(path, trusted)`."""
    path: Path
    trusted: bool = False
    """Whether the checkpoint's own code may run."""
    shared_code: tuple[str, ...] = ()
    """Packages whose code `module` builds on. Like its own folder, they are part of an export's key."""

    def load(self, precision: str = "float32") -> Mapping[str, torch.nn.Module]:
        """Return the networks by name. Each takes tensors by keyword, and returns a dict of them."""
        with using_transformers():
            return dict(importlib.import_module(self.module).load(self.path, self.trusted, precision))

    def samples(self) -> Mapping[str, list[Tensors]]:
        """Return made-up inputs for each network.

        A network that can be exported has at least three samples. The first is traced, the second holds a
        single item, and the rest check the export. Every size that can vary differs between them.
        """
        return dict(importlib.import_module(self.module).samples(self.path, self.trusted))
