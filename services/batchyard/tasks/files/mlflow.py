"""Reads the `MLmodel` file of a folder that MLflow has saved. MLflow itself is not needed."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import yaml

from batchyard.errors import LoadError
from batchyard.tasks.files.formats import as_load_error

MLMODEL = "MLmodel"

_DATA_KEYS = {
    "xgboost": "data",
    "lightgbm": "data",
    "onnx": "data",
    "pytorch": "model_data",
    "sklearn": "pickled_model",
}
"""The flavors that can be served, each with its key for the model's file or folder."""


@dataclass(frozen=True)
class SignatureEntry:
    """A column or a tensor of a signature."""

    name: str | None
    type: str
    """A column's MLflow type, such as `long`, or a tensor's NumPy dtype."""
    shape: tuple[int, ...] | None = None
    """A tensor's shape, or None for a column."""
    is_required: bool = True


@dataclass(frozen=True)
class MlflowModel:
    """What an `MLmodel` file says. Its paths are relative to the source."""

    data: str
    """The model's file, or the folder that holds it."""
    inputs: tuple[SignatureEntry, ...]
    method: str
    """The estimator's method that gives the answer."""
    code: str | None
    """The folder of the modules that a pickle may import."""


def parse(name: str, content: bytes) -> MlflowModel:
    """Read the `MLmodel` file that a source has under `name`. Raises LoadError."""
    with as_load_error(name):
        document = yaml.safe_load(content)
        if not isinstance(document, dict) or not isinstance(flavors := document.get("flavors"), dict):
            raise LoadError(f"{name} is damaged: it lists no flavors")
        if not (flavor := next((each for each in _DATA_KEYS if each in flavors), None)):
            raise LoadError(
                f"{name} has the flavors {', '.join(flavors)}, and none of {', '.join(_DATA_KEYS)}. "
                "If it holds a Hugging Face checkpoint, name that folder. Otherwise write a custom model"
            )
        signature = document.get("signature") or {}
        if parameters := json.loads(signature.get("params") or "[]"):
            raise LoadError(f"{name} declares the parameter {parameters[0]['name']!r}: write a custom model")
        code = flavors[flavor].get("code")
        return MlflowModel(
            _inside(name, flavors[flavor][_DATA_KEYS[flavor]]),
            tuple(map(_entry, json.loads(signature.get("inputs") or "[]"))),
            flavors.get("python_function", {}).get("predict_fn") or "predict",
            _inside(name, code) if code else None,
        )


def _inside(name: str, relative: str) -> str:
    path = PurePosixPath(relative)
    if path.is_absolute() or ".." in path.parts:
        raise LoadError(f"{name} names {relative!r}, which is outside its folder")
    return str(PurePosixPath(name).parent / path)


def _entry(spec: dict[str, Any]) -> SignatureEntry:
    name = None if spec.get("name") is None else str(spec["name"])
    if tensor := spec.get("tensor-spec"):
        return SignatureEntry(name, tensor["dtype"], tuple(tensor["shape"]))
    return SignatureEntry(name, spec["type"], is_required=spec.get("required", not spec.get("optional")))
