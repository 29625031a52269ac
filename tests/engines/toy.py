"""Defines a toy network. Its checkpoint is one word, which says how it behaves when it is exported."""

import time

import numpy as np
import torch

from batchyard.engines.interface import Recipe
from batchyard.engines.onnx.export_store import ExportFolder
from batchyard.engines.selection import EngineConfig, EngineSelector
from batchyard.sources.store import DiskStore


class Checkpoint:
    """A toy checkpoint, which is kept in the store as a download is."""

    def __init__(self, folder, behaviour, name="toy", limit=None):
        self.store = DiskStore(folder / "cache", limit)
        self.recipe = Recipe(__name__, self.store.downloads / f"{name}-{'0' * 24}")
        self.recipe.path.mkdir(parents=True)
        (self.recipe.path / "behaviour").write_text(behaviour)
        self.export_folder = ExportFolder.of(self.recipe, self.store)

    def config(self, engine="auto", precision="auto"):
        return EngineConfig("toy", self.recipe, "cpu", engine, precision, 2, self.store)

    def start(self, engine="auto", precision="auto"):
        return EngineSelector(self.config(engine, precision))


class Toy(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.behaviour = (path / "behaviour").read_text()
        self.gate = path / ".open"
        self.weight = torch.nn.Parameter(torch.tensor(2.0))
        if self.behaviour == "matrix":
            self.matrix = torch.nn.Parameter(torch.ones(1, 3))
        if self.behaviour == "large":  # Its weights fit in float16, and its output does not.
            self.layer = torch.nn.Linear(1, 1)
            torch.nn.init.constant_(self.layer.weight, 40_000)
            torch.nn.init.constant_(self.layer.bias, 40_000)

    def forward(self, x):
        tracing = torch.jit.is_tracing()
        if tracing and self.behaviour == "unexportable":
            raise RuntimeError("this operator has no ONNX form")
        while tracing and self.behaviour == "gated" and not self.gate.exists():
            time.sleep(0.05)
        y = x.sum(1) * self.weight
        if self.behaviour == "large":
            y = y + self.layer(x[:, :1])[:, 0]
        if self.behaviour == "matrix":
            y = (y[:, None] @ self.matrix).mean(1)
        if self.behaviour == "size-bound":
            y = y / int(x.shape[1])  # A trace keeps the size that it saw.
        if self.behaviour == "slower" and tracing:
            y = y + (torch.ones(500_000) * y.sum()).cumsum(0).sin().sum() * 1e-20
        if self.behaviour == "faster" and not tracing:
            sum(range(200_000))
        return {"y": y}


def load(path, trusted, precision):
    return {"toy": Toy(path).to(getattr(torch, precision))}


def samples(path, trusted):
    return {"toy": [{"x": np.ones(shape, np.float32)} for shape in [(2, 3), (1, 5), (4, 2)]]}
