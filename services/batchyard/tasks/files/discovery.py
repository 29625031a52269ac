"""Finds the one model among a source's files, and checks it as far as that needs no model library."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from batchyard.errors import LoadError
from batchyard.messages import TABULAR
from batchyard.tasks.files import estimator_files, formats, libraries, mlflow, onnx_graph, pt2_archive
from batchyard.tasks.files.formats import SHARED_SUFFIXES, SUFFIXES, Format
from batchyard.tasks.files.mlflow import MLMODEL, MlflowModel

_MOST_FILES = 10_000
_PARSED_BYTES = 128 * 2**20
"""The largest ONNX graph that a check parses. A worker may not have the memory for more."""


@dataclass(frozen=True)
class ModelFile:
    """A model's file, which has passed the checks of its format."""

    folder: Path
    name: str
    """The file's path within the source. Every message names the file by it."""
    format: Format
    trusted: bool
    mlflow: MlflowModel | None

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def least_bytes(self) -> int:
        """A lower bound on the memory of the loaded model. Text takes more room than what it describes."""
        return 0 if self.format.task == TABULAR else self.path.stat().st_size // 2

    @property
    def code_folder(self) -> Path | None:
        """The folder of modules that MLflow saved with the model, if there is one and it may be used."""
        return self.folder / self.mlflow.code if self.trusted and self.mlflow and self.mlflow.code else None


def surely_holds_model(names: Collection[str]) -> bool:
    return any(_suffix(name) in SUFFIXES or _is_mlmodel(name) for name in _candidates(names))


def guess(names: Collection[str], is_model: Callable[[str], bool]) -> str:
    """Return the name of a source's model, without its files. `is_model` judges a name that does not tell."""
    candidates = _candidates(names)
    if descriptions := [name for name in candidates if _is_mlmodel(name)]:
        folder = _only(descriptions).removesuffix(MLMODEL)
        inside = [name for name in names if name.startswith(folder) and not _is_mlmodel(name)]
        return guess([name for name in inside if PurePosixPath(name).stem == "model"] or inside, is_model)
    return _only(_models([name for name in candidates if _suffix(name) in SUFFIXES or is_model(name)], names))


def find(folder: Path, trusted: bool) -> ModelFile:
    """Return the model in a folder. Raises LoadError if there is none, or for any fault that is found."""
    names, described = _list(folder), None
    candidates = _candidates(names)
    if descriptions := [name for name in candidates if _is_mlmodel(name)]:
        description = _only(descriptions)
        described = mlflow.parse(description, (folder / description).read_bytes())
        data = described.data
        inside = [name for name in names if name.startswith(f"{data}/") and _suffix(name) in SUFFIXES]
        if not (models := [data] if data in names else _shallowest(inside)):
            raise LoadError(f"{description} names {data}, where the source has no model file")
    else:
        models = _models([name for name in candidates if _is_model(folder, name, len(names) == 1)], names)
    name = _only(models)
    with formats.as_load_error(name):
        found = ModelFile(folder, name, formats.identify(folder / name, name, trusted), trusted, described)
        _check_contents(found)
    return found


def _models(found: list[str], names: Collection[str]) -> list[str]:
    """Return the models that are nearest to the top. Deeper ones are usually a training run's."""
    if not found:
        raise LoadError(
            "the source has no config.json, so it is not a Hugging Face checkpoint. Nor is it a model of "
            "ONNX, torch, scikit-learn, XGBoost or LightGBM: "
            f"it holds {_listed(names) or 'only hidden files'}. Serve anything else as a custom model"
        )
    return _shallowest(found)


def _check_contents(file: ModelFile) -> None:
    match file.format:
        case Format.ONNX if file.path.stat().st_size <= _PARSED_BYTES:
            onnx_graph.locate(file.path, file.name)
        case Format.EXPORTED if not file.trusted:
            pt2_archive.refuse_code(file.path, file.name)
        case Format.SKOPS:
            estimator_files.check_skops(file.path, file.name, file.trusted)
        case Format.XGBOOST | Format.LIGHTGBM:
            libraries.require(file.name, file.format.name.lower())


def _candidates(names: Collection[str]) -> list[str]:
    if len(names) == 1:
        return list(names)
    if descriptions := [name for name in names if _is_mlmodel(name) and not _is_hidden(name)]:
        return _shallowest(descriptions)
    return [name for name in names if _suffix(name) in (*SUFFIXES, *SHARED_SUFFIXES) and not _is_hidden(name)]


def _is_model(folder: Path, name: str, is_alone: bool) -> bool:
    if _suffix(name) in SUFFIXES:
        return True
    with formats.as_load_error(name):
        found = formats.sniff(folder / name)
    return found is not None and (is_alone or found.task == TABULAR)


def _only(names: list[str]) -> str:
    if len(names) > 1:
        first = min(names, key=lambda name: ("model" not in name, name)).removesuffix(f"/{MLMODEL}")
        raise LoadError(
            f"the source holds several models ({_listed(names)}): name one, by ending it with /{first}"
        )
    return names[0]


def _listed(names: Collection[str]) -> str:
    return ", ".join(name[:60] for name in sorted(names)[:4]) + (" and more" if len(names) > 4 else "")


def _list(folder: Path) -> list[str]:
    """Return the files that are not hidden, those of the top folder first."""
    names: list[str] = []
    for root, folders, files in os.walk(folder):
        folders[:] = [each for each in folders if not _is_hidden(each)]
        names += (str(Path(root, each).relative_to(folder)) for each in files if not _is_hidden(each))
        if len(names) > _MOST_FILES:
            break
    return names


def _shallowest(names: list[str]) -> list[str]:
    depth = min((name.count("/") for name in names), default=0)
    return [name for name in names if name.count("/") == depth]


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _is_mlmodel(name: str) -> bool:
    return PurePosixPath(name).name == MLMODEL


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))
