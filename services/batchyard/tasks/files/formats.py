"""Tells a model file's format from its bytes, and finds damage without importing the format's library.

The native parsers of XGBoost and LightGBM can end the process on a file that is cut short, so every file
passes through here first.
"""

import enum
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchyard.errors import BatchyardError, LoadError, describe
from batchyard.messages import TABULAR, TENSOR


class Format(enum.Enum):
    """A kind of model file. The value is how a message names it."""

    ONNX = "an ONNX model"
    EXPORTED = "a torch.export archive"
    TORCHSCRIPT = "a TorchScript model"
    TORCH_PICKLE = "a pickle from torch.save"
    SKOPS = "a skops file"
    PICKLE = "a pickle"
    XGBOOST = "an XGBoost model"
    LIGHTGBM = "a LightGBM model"

    @property
    def task(self) -> str:
        is_tabular = self in (Format.SKOPS, Format.PICKLE, Format.XGBOOST, Format.LIGHTGBM)
        return TABULAR if is_tabular else TENSOR


_TORCH = Format.TORCHSCRIPT, Format.EXPORTED, Format.TORCH_PICKLE
SUFFIXES = {
    ".onnx": (Format.ONNX,),
    ".pt2": (Format.EXPORTED,),
    **dict.fromkeys((".pt", ".pth", ".torchscript", ".jit"), _TORCH),
    ".skops": (Format.SKOPS,),
    **dict.fromkeys((".joblib", ".pkl", ".pickle"), (Format.PICKLE,)),
    **dict.fromkeys((".ubj", ".xgb"), (Format.XGBOOST,)),
    ".lgb": (Format.LIGHTGBM,),
}
"""The suffixes that only model files have, with the formats that each may hold."""
SHARED_SUFFIXES = (".json", ".txt", ".bst", ".model", ".sav")
"""The suffixes that tabular models share with other files. Only the content can tell them apart."""
_TEXT_SUFFIXES = {".json": (Format.XGBOOST,), ".txt": (Format.LIGHTGBM, Format.XGBOOST)}

BEGINNING_BYTES = _END_BYTES = 4096
_ZIP_MEMBERS = {
    r"schema\.json": Format.SKOPS,
    r"[^/]+/archive_format|serialized_exported_program\.json": Format.EXPORTED,
    r"[^/]+/constants\.pkl": Format.TORCHSCRIPT,
    r"[^/]+/data\.pkl": Format.TORCH_PICKLE,
}
_BEGINNINGS = {
    rb'\s*\{\s*"(learner"|version".{0,80}"learner")|\{.{2,9}learner\{': Format.XGBOOST,
    rb"tree\r?\nversion=": Format.LIGHTGBM,
    rb"\x08[\x01-\x40][\x12\x1a\x22\x28\x32\x3a\x42]": Format.ONNX,
    rb"\x80\x02\x8a\x0al\xfc\x9cF": Format.TORCH_PICKLE,
    # joblib may compress its pickle with zlib, gzip, bzip2, xz, lzma or LZ4.
    rb"\x80[\x02-\x05]|\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x5d\x00|\x04\x22\x4d\x18": Format.PICKLE,
}
_XGBOOST_END = re.compile(rb'("version"\s*:\s*\[[\d,\s]+\]\s*|version\[.{6,40})\}\s*\Z', re.DOTALL)
_WRITES_OR_READS = re.compile(rb"\b(torch|aten)\.(save|from_file)\(")


@contextmanager
def as_load_error(name: str) -> Iterator[None]:
    """Turn whatever a library raises about a file into a LoadError that names the file."""
    try:
        yield
    except (BatchyardError, MemoryError):
        raise
    except Exception as error:
        raise LoadError(f"{name} cannot be loaded: {describe(error)}") from error


def needs_trust(name: str, why: str) -> LoadError:
    return LoadError(f"{name} {why}. If you trust its author, set trustRemoteCode: true")


def sniff_beginning(beginning: bytes) -> Format | None:
    """Return the format of a file that begins with these bytes, unless it is a zip archive."""
    return next((found for text, found in _BEGINNINGS.items() if re.match(text, beginning, re.S)), None)


def sniff(file: Path) -> Format | None:
    """Return the format that a file's first bytes show, or None if they show none."""
    with file.open("rb") as opened:
        beginning = opened.read(BEGINNING_BYTES)
    if not beginning.startswith(b"PK\x03\x04"):
        return sniff_beginning(beginning)
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
    matches = (found for text, found in _ZIP_MEMBERS.items() if any(re.fullmatch(text, n) for n in names))
    return next(matches, None)


def identify(file: Path, name: str, trusted: bool) -> Format:
    """Return a file's format. Raises LoadError if it is mislabelled, is cut short, or needs trust."""
    found, expected = sniff(file), (SUFFIXES | _TEXT_SUFFIXES).get(file.suffix.lower())
    if found is None or (expected and found not in expected):
        wanted = expected[0].value if expected else "a model file of a known format"
        raise LoadError(f"{name} is not {wanted}: it {f'holds {found.value}' if found else _what_else(file)}")
    refuse_pickle(name, found, trusted)
    if found is Format.TORCHSCRIPT and not trusted and _touches_files(file):
        raise needs_trust(name, "has TorchScript code that reads or writes files")
    if (found is Format.XGBOOST and not _is_whole_xgboost(file)) or (
        found is Format.LIGHTGBM and not _is_whole_lightgbm(file)
    ):
        raise LoadError(f"{name} is cut short: it begins as {found.value}, but does not end as one")
    return found


def refuse_pickle(name: str, found: Format, trusted: bool) -> None:
    if found in (Format.PICKLE, Format.TORCH_PICKLE) and not trusted:
        instead = "skops" if found is Format.PICKLE else "torch.export"
        raise needs_trust(
            name, f"is {found.value}, which runs code when it is loaded, as {instead} files do not"
        )


def _what_else(file: Path) -> str:
    with file.open("rb") as opened:
        beginning = opened.read(64)
    if beginning.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, so run git lfs pull"
    if beginning.startswith(b"PK\x03\x04"):
        return (
            "is some other zip archive" if zipfile.is_zipfile(file) else "is a zip archive that is cut short"
        )
    return f"begins with {beginning[:16]!r}" if beginning else "is empty"


def _touches_files(file: Path) -> bool:
    with zipfile.ZipFile(file) as archive:
        code = (each for each in archive.infolist() if "/code/" in each.filename.lower())
        return any(_WRITES_OR_READS.search(archive.read(each)) for each in code)


def _is_whole_xgboost(file: Path) -> bool:
    """XGBoost writes its version last. JSON that another tool has rewritten must be parsed in full."""
    with file.open("rb") as opened:
        opened.seek(max(file.stat().st_size - _END_BYTES, 0))
        if _XGBOOST_END.search(opened.read()):
            return True
    return _is_json(file.read_bytes())


def _is_whole_lightgbm(file: Path) -> bool:
    """The last line names the categories, and a model that had lost it would misread them."""
    _, found, rest = file.read_bytes().rpartition(b"\nend of parameters")
    label, _, categories = rest.strip().partition(b":")
    return bool(found) and (not label or (label == b"pandas_categorical" and _is_json(categories)))


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
