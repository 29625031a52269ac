"""Reads tensors from files of weights as float32 arrays. Only a pickled file needs torch.

Nothing is memory-mapped, so a file that is later changed or deleted cannot affect a loaded model.
"""

import json
import math
import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from batchyard.engines import libraries
from batchyard.errors import LoadError, describe
from batchyard.sources.file_filter import CHECKPOINT_FILES, shards_of
from batchyard.sources.listing import Listing, read_range
from batchyard.tasks.checkpoints.config import read_config
from batchyard.tasks.checkpoints.weights import check_file

Array = NDArray[np.float32]
Shapes = Mapping[str, tuple[int, ...]]

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}
_SMALL_FILE_BYTES = 16 * 2**20
"""A file of up to this size is read at once, and a larger one a tensor at a time."""


class TensorFile(Protocol):
    shapes: Shapes

    def read(self, name: str) -> Array:
        """Return a copy of a tensor, which may be read-only."""


class _Safetensors:
    def __init__(self, file: Path) -> None:
        self._file, self._content = file, b""
        with file.open("rb") as opened:
            self._size = os.fstat(opened.fileno()).st_size
            self._start = 8 + int.from_bytes(opened.read(8), "little")
            try:
                self._header = _parse_header(opened.read(min(self._start, self._size) - 8))
                self.shapes: Shapes = _shapes(self._header)
                end = max(each["data_offsets"][1] for each in self._header.values())
                is_whole = self._start + end == self._size
            except (ValueError, LookupError, TypeError, AttributeError):
                is_whole = False
        if not is_whole:
            listing = Listing({file.name: self._size}, lambda _, start, end: read_range(file, start, end))
            check_file(file.name, listing)  # This names the usual faults.
            raise LoadError(f"{file.name} has a damaged header: copy it again")

    def read(self, name: str) -> Array:
        kind, shape = self._header[name]["dtype"], self.shapes[name]
        if kind not in _DTYPES:
            raise LoadError(
                f"{self._file.name} holds {name[:200]} as {kind}: save it as floating-point numbers"
            )
        start, end = (self._start + each for each in self._header[name]["data_offsets"])
        if self._size <= _SMALL_FILE_BYTES:
            self._content = self._content or self._file.read_bytes()
            data = self._content[start:end]
        else:
            data = read_range(self._file, start, end)
        if start < self._start or len(data) != math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize:
            raise LoadError(f"{self._file.name} is damaged at {name[:200]}: copy it again")
        values = np.frombuffer(data, _DTYPES[kind]).reshape(shape)
        if kind == "BF16":  # NumPy has no such type. It is the upper half of a float32.
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


class _Pickle:
    def __init__(self, file: Path) -> None:
        libraries.link_torch()
        with libraries.using_transformers():
            import torch

            try:
                self._tensors = dict(torch.load(file, "cpu", weights_only=True, mmap=False))
                self.shapes: Shapes = {name: tuple(each.shape) for name, each in self._tensors.items()}
            except pickle.UnpicklingError:  # torch's own message would advise turning the safety check off.
                raise LoadError(
                    f"{file.name} is damaged, or holds more than tensors and could run code: save it as"
                    " safetensors"
                ) from None
            except Exception as error:
                raise LoadError(f"{file.name} is damaged: copy it again. {describe(error)}") from None

    def read(self, name: str) -> Array:
        return np.array(self._tensors[name].detach().float().numpy())


class Weights:
    """The tensors of one or more files, by their saved names."""

    def __init__(self, files: Iterable[Path]) -> None:
        opened = [_Safetensors(each) if each.suffix == ".safetensors" else _Pickle(each) for each in files]
        self._files: dict[str, TensorFile] = {name: file for file in opened for name in file.shapes}
        self.shapes: Shapes = {name: file.shapes[name] for name, file in self._files.items()}

    def read(self, name: str) -> Array:
        return self._files[name].read(name)

    def read_finite(self, name: str) -> Array:
        return require_finite(self.read(name), name)


def require_finite(values: Array, name: str) -> Array:
    if not np.isfinite(values).all():
        raise LoadError(
            f"the weight {name[:200]} has values that are NaN or infinite: train or save it again"
        )
    return values


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would read a folder's weights from, with a shard index first."""
    named = read_config(folder / "config.json", required=False).get("transformers_weights")
    for name in [named] if named else CHECKPOINT_FILES:
        if (file := folder / name).is_file():
            is_index = name.endswith(".index.json")
            shards = shards_of(name, file.read_bytes(), Listing.of_path(folder).sizes) if is_index else []
            return [file, *(folder / each for each in shards)]
    return []


def open_weights(folder: Path) -> Weights:
    if not (files := weight_files(folder)):
        raise LoadError(f"the checkpoint has no weights (model.safetensors or pytorch_model.bin) in {folder}")
    return Weights(file for file in files if file.suffix != ".json")


def listed_shapes(listing: Listing, name: str) -> Shapes | None:
    """Return the shapes in a whole safetensors file, or None if reading them would take a long download."""
    length = listing.read(name, 0, 8) if name in listing.sizes else None
    header = length and listing.read(name, 8, 8 + int.from_bytes(length, "little"))
    return _shapes(_parse_header(header)) if header else None


def _parse_header(data: bytes) -> dict[str, Any]:
    return {name: each for name, each in json.loads(data).items() if name != "__metadata__"}


def _shapes(header: Mapping[str, Any]) -> Shapes:
    return {name: tuple(map(int, each["shape"])) for name, each in header.items()}
