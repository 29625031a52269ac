"""Chooses which of a source's files to download, and checks that their names are safe to write."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from batchyard.errors import LoadError

WEIGHT_SUFFIXES = frozenset(
    {".safetensors", ".bin", ".pt", ".pth", ".ckpt"}
    | {".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".gguf", ".tflite"}
)
_CONFIG_SUFFIXES = {".json", ".txt", ".model", ".spm", ".codes", ".tokenizer", ".tiktoken", ".jinja"}
CHECKPOINT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The files that transformers looks for in a folder. It reads the first that it finds."""
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_IGNORED_FOLDERS = re.compile(r"onnx|openvino|coreml|checkpoint-\d+")
"""Matches the folders that hold exports for other runtimes, or checkpoints of a training run."""


@dataclass(frozen=True)
class FileFilter:
    """Says who will read a source's files, and whether they need the weights."""

    reader: Literal["built-in", "remote-code", "custom"]
    """Whose code reads the files. Only built-in code is known to need just configuration and weights."""
    weights: bool


ALL_FILES = FileFilter("custom", weights=True)
"""What a custom model gets. So does a model file, since an ONNX graph may name any file beside it."""


def select_files(files: Collection[str], file_filter: FileFilter) -> list[str]:
    """Return the files to download.

    A processor gets no weights, a built-in model gets one copy of them, and a custom model gets every file.
    """
    paths = [PurePosixPath(file) for file in files]
    if file_filter.reader == "custom":
        return [str(path) for path in paths if file_filter.weights or path.suffix not in WEIGHT_SUFFIXES]
    paths = [path for path in paths if not _IGNORED_FOLDERS.fullmatch(path.parts[0])]
    configuration = [str(path) for path in paths if is_configuration(path.name, file_filter)]
    if not file_filter.weights:
        return configuration
    adapters = [str(path) for path in paths if path.name in ADAPTER_FILES]
    return configuration + preferred_weights(map(str, paths)) + adapters + onnx_weights(files)


def is_configuration(name: str, file_filter: FileFilter) -> bool:
    """Return whether a file of this name is one that a built-in model may need beside its weights."""
    suffix = PurePosixPath(name).suffix
    return (
        suffix in _CONFIG_SUFFIXES
        or name == "artifact.metadata"  # The settings of a ColBERT checkpoint.
        or (file_filter.reader == "remote-code" and suffix not in WEIGHT_SUFFIXES)
    )


def onnx_weights(files: Collection[str]) -> list[str]:
    """Return a checkpoint's ONNX graph and then its external data, if it has no weights for transformers.

    A repository often has quantised copies beside the graph, and those give other answers.
    """
    if "config.json" not in files or any(name in files for name in CHECKPOINT_FILES):
        return []
    graphs = [name for name in files if re.fullmatch(r"(onnx/)?[^/]+\.onnx", name)]
    usual = [name for name in ("model.onnx", "onnx/model.onnx") if name in graphs]
    if not usual and len(graphs) != 1:
        return []
    graph = (usual or graphs)[0]
    return sorted(name for name in files if name.startswith(graph))


def preferred_weights(files: Iterable[str]) -> list[str]:
    """Return the weights that transformers reads in each folder: safetensors if present, else pickles."""
    # A dot in the stem marks a variant, such as model.fp16.bin.
    paths = [path for path in map(PurePosixPath, files) if "." not in path.stem]
    safe = [path for path in paths if path.match("model*.safetensors")]
    covered = {path.parent for path in safe}
    pickled = [path for path in paths if path.match("pytorch_model*.bin") and path.parent not in covered]
    return [str(path) for path in safe + pickled]


def shard_indexes(files: Collection[str], file_filter: FileFilter) -> list[str]:
    """Return the index files that transformers would follow. Their shards may have any names."""
    if file_filter.reader == "custom" or not file_filter.weights:
        return []
    paths = (path for path in map(PurePosixPath, files) if not _IGNORED_FOLDERS.fullmatch(path.parts[0]))
    folders = sorted({path.parent for path in paths if path.name in CHECKPOINT_FILES})
    first = (
        next(str(each / name) for name in CHECKPOINT_FILES if str(each / name) in files) for each in folders
    )
    return [name for name in first if name.endswith(".index.json")]


def shards_of(index: str, content: bytes, files: Collection[str]) -> list[str]:
    """Return the shards that an index file names. Raises LoadError if one is not among `files`."""
    try:
        shards = {
            str(PurePosixPath(index).parent / name) for name in json.loads(content)["weight_map"].values()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LoadError(f"{index} is damaged: it must have a weight_map from tensors to files") from None
    if missing := shards.difference(files):
        raise LoadError(f"{index} names {min(missing)[:200]!r}, which the source does not have")
    return sorted(shards)


def name_under(root: str, path: str) -> str | None:
    """Return the name that a file gets when a source names `root`, or None if the source leaves it out.

    `root` is a folder, or one file, or an empty string for everything.
    """
    if not root:
        return path
    if path == root:
        return path.rpartition("/")[2]
    return path.removeprefix(f"{root}/") if path.startswith(f"{root}/") else None


def check_names(source: str, files: Collection[str]) -> None:
    """Raise LoadError if a name would lead out of the folder, or is used for both a file and a folder."""
    folders = {str(parent) for file in files for parent in PurePosixPath(file).parents}
    for file in files:
        parts = file.encode(errors="replace").split(b"/")
        if any(part in (b"", b".", b"..") or b"\0" in part or len(part) > 255 for part in parts):
            raise LoadError(f"{source} holds {file[:200]!r}, which cannot be a file's name: rename it")
        if file in folders:
            raise LoadError(f"{source} holds {file[:200]!r} both as a file and as a folder: rename one")
