"""Which of a source's files a process needs, and which names are safe to write."""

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
_CONFIGURATION = {".json", ".txt", ".model", ".spm", ".codes", ".tokenizer", ".tiktoken", ".jinja"}
_NOT_THE_MODEL = re.compile(r"onnx|openvino|coreml|checkpoint-\d+")
"""Folders for other runtimes, and those that a training run leaves."""


@dataclass(frozen=True)
class FileFilter:
    reader: Literal["built-in", "remote-code", "custom"]
    """Whose code reads the files. Only ours is known to read nothing but configuration and weights."""
    weights: bool


def select_files(files: Collection[str], need: FileFilter) -> list[str]:
    """Processors get no weights, built-in models one copy of them, and a custom model every file."""
    paths = [PurePosixPath(file) for file in files]
    if need.reader == "custom":
        return [str(path) for path in paths if need.weights or path.suffix not in WEIGHT_SUFFIXES]
    paths = [path for path in paths if not _NOT_THE_MODEL.fullmatch(path.parts[0])]
    small = [
        str(path)
        for path in paths
        if path.suffix in _CONFIGURATION
        or (need.reader == "remote-code" and path.suffix not in WEIGHT_SUFFIXES)
    ]
    weights = preferred_weights(map(str, paths)) if need.weights else []
    return small + weights


def preferred_weights(files: Iterable[str]) -> list[str]:
    """The weights that transformers reads in each folder: safetensors if there are any, else pickles."""
    paths = [path for path in map(PurePosixPath, files) if "." not in path.stem]  # as in model.fp16.bin
    safe = [path for path in paths if path.match("model*.safetensors")]
    covered = {path.parent for path in safe}
    pickled = [path for path in paths if path.match("pytorch_model*.bin") and path.parent not in covered]
    return [str(path) for path in safe + pickled]


def check_names(source: str, files: Collection[str]) -> None:
    """Refuses names that would lead out of a folder, or that cannot lie together in one."""
    folders = {str(parent) for file in files for parent in PurePosixPath(file).parents}
    for file in files:
        parts = file.encode(errors="replace").split(b"/")
        if any(part in (b"", b".", b"..") or b"\0" in part or len(part) > 255 for part in parts):
            raise LoadError(f"{source} holds {file[:200]!r}, which cannot be a file's name: rename it")
        if file in folders:
            raise LoadError(f"{source} holds {file[:200]!r} both as a file and as a folder: rename one")
