"""Stores ONNX exports in the downloads folder, so that each checkpoint is exported once."""

import hashlib
import importlib.metadata
import importlib.util
import platform
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import msgspec

from batchyard.engines.interface import Recipe
from batchyard.sources.local_files import folder_size
from batchyard.sources.store import DiskStore, publish

_FORMAT = 2
"""The version of the export. Increase it when the export changes, so that older ones are not used."""
_LIBRARIES = ("batchyard", "onnxruntime", "torch", "transformers")


class ExportResult(msgspec.Struct, frozen=True, tag="verdict.1"):
    """Records how the exported graphs compared with eager torch. It is stored as `verdict.json`."""

    fault: str | None = None
    """The reason why the graphs must not be used, or None if they are correct."""
    networks: tuple[str, ...] = ()
    speedup: float = 0.0

    @property
    def reason_to_skip(self) -> str | None:
        """Return the reason why `engine: auto` should stay on torch, or None if it should switch."""
        if self.fault or self.speedup > 1:
            return self.fault
        return f"the export is no faster ({self.speedup:.2f}x)"


@dataclass(frozen=True)
class ExportFolder:
    """Locates the files of one export. The folder appears whole, through a rename, or not at all."""

    folder: Path

    @classmethod
    def of(cls, recipe: Recipe, store: DiskStore, precision: str = "float32") -> Self:
        return cls(store.engines / fingerprint(recipe, precision))

    @property
    def draft(self) -> "ExportFolder":
        return ExportFolder(self.folder.with_suffix(".draft"))

    def graph(self, network: str) -> Path:
        return self.folder / network / "graph.onnx"

    def graphs(self, networks: Iterable[str]) -> dict[str, Path]:
        return {network: self.graph(network) for network in networks}

    def size(self, networks: Iterable[str]) -> int:
        return sum(folder_size(self.folder / network) for network in networks)

    def result(self) -> ExportResult | None:
        try:
            return msgspec.json.decode((self.folder / "verdict.json").read_bytes(), type=ExportResult)
        except (OSError, msgspec.DecodeError):
            return None

    def publish(self, result: ExportResult) -> None:
        """Rename the draft to the final folder. The caller must hold the store's write lock for it."""
        if result.fault:
            self.draft.clear()
        self.draft.folder.mkdir(exist_ok=True)
        (self.draft.folder / "verdict.json").write_bytes(msgspec.json.encode(result))
        self.clear()
        publish(self.draft.folder)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def fingerprint(recipe: Recipe, precision: str = "float32") -> str:
    """Return a hash of all that could change the graphs: the files, our networks and the libraries."""
    facts: list[object] = [*map(_code, (recipe.module, *recipe.shared_code)), recipe.trusted, precision]
    if precision == "bfloat16":
        facts.append(importlib.metadata.version("openvino"))
    for file in sorted(recipe.path.rglob("*")):
        name = file.relative_to(recipe.path)
        if file.is_file() and not any(part.startswith(".") for part in name.parts):
            stat = file.stat()  # Hashing the weights would take longer than loading them.
            facts.append((str(name), str(file.resolve()), stat.st_size, stat.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


@cache
def _code(module: str) -> str:
    facts: list[object] = [_FORMAT, module, platform.machine(), *map(importlib.metadata.version, _LIBRARIES)]
    spec = importlib.util.find_spec(module)
    if spec and spec.origin:
        facts += [file.read_bytes() for file in sorted(Path(spec.origin).parent.glob("*.py"))]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
