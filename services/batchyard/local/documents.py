"""Turns what `batchyard serve` is given into declared resources."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from batchyard.errors import SetupError
from batchyard.local import yaml_parser
from batchyard.local.config_data import CONFIG_MAP, SECRET, ConfigData, read_config_data
from batchyard.resources import specs
from batchyard.resources.specs import ModelSpec, PoolSpec, parse_model, parse_model_pool

_KINDS = (specs.KIND, specs.POOL_KIND)
_MODEL_SUFFIXES = (
    *(".onnx", ".pt2", ".pt", ".pth", ".torchscript", ".jit"),
    *(".skops", ".joblib", ".pkl", ".pickle", ".sav", ".ubj", ".xgb", ".bst", ".model", ".lgb"),
)
_TEXT_MODEL = re.compile(rb'\s*\{\s*"learner"|tree\r?\nversion=')
_LISTS = tuple(f"{kind}List" for kind in ("", *_KINDS, CONFIG_MAP, SECRET))


@dataclass(frozen=True)
class DeclaredModel:
    kind: ClassVar[str] = specs.KIND
    name: str
    spec: ModelSpec


@dataclass(frozen=True)
class DeclaredPool:
    kind: ClassVar[str] = specs.POOL_KIND
    name: str
    spec: PoolSpec


DeclaredResource = DeclaredModel | DeclaredPool | ConfigData


def from_hub(source: str) -> DeclaredModel:
    """Declare a model for a hub id. `hf://org/Some_Model` is named `some-model`, with its id as aliases."""
    repo = source.removeprefix("hf://").partition("@")[0]
    short = repo.rpartition("/")[2]
    name = _name_for(short)
    try:
        # The source is validated alone first, or its error would be repeated for each alias.
        parse_model(name, {"source": source})
        spec = parse_model(name, {"source": source, "aliases": sorted({repo, short} - {name})})
    except SetupError as error:
        raise SetupError(f"{source}: {str(error).removeprefix('spec.source: ')}") from None
    return DeclaredModel(name, spec)


def is_model_file(path: Path) -> bool:
    """Return whether a path is a model to serve as it is, and not resources. JSON may be either."""
    if path.is_dir():
        return (path / "MLmodel").is_file()
    if path.suffix.lower() not in (".json", ".txt"):
        return path.suffix.lower() in _MODEL_SUFFIXES
    with suppress(OSError), path.open("rb") as opened:
        return bool(_TEXT_MODEL.match(opened.read(200)))
    return False


def from_model_file(path: Path) -> DeclaredModel:
    """Declare a model for a file or an MLflow folder. `Churn_v2.onnx` is named `churn-v2`."""
    source = _absolute_source(str(path), f"file://{path.absolute()}", Path(), None)
    name = _name_for(Path(source).name if path.is_dir() else path.stem)
    return DeclaredModel(name, parse_model(name, {"source": source}))


def _name_for(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[: specs.NAME_LENGTH].strip("-") or "model"


def from_yaml(
    content: bytes, folder: Path, pvc_dir: Path | None, warn: Callable[[str], None] = lambda _: None
) -> list[DeclaredResource]:
    """Parse a file's models, pools, ConfigMaps and Secrets. Other kinds of Kubernetes object are ignored.

    `folder` is the folder of the file, and `pvc_dir` has a subfolder that stands in for each PVC.
    """
    resources = (
        _parse_resource(document, folder, pvc_dir)
        for document in _flatten_lists(yaml_parser.parse(content, warn))
    )
    return [each for each in resources if each]


def _flatten_lists(documents: list[Any]) -> Iterator[Any]:
    """Replace each `List`, which is what `kubectl get -o yaml` writes, by its items."""
    for document in documents:
        kind = document.get("kind") if isinstance(document, dict) else None
        if kind not in _LISTS:
            yield document
        elif isinstance(items := document.get("items") or [], list):
            yield from _flatten_lists(items)
        else:
            raise SetupError(f"the items of a {kind} must be a list")


def _parse_resource(document: object, folder: Path, pvc_dir: Path | None) -> DeclaredResource | None:
    if not isinstance(document, dict):
        raise SetupError("each document must be a Kubernetes object, with apiVersion and kind")
    version, kind, metadata = map(document.get, ("apiVersion", "kind", "metadata"))
    name: Any = metadata.get("name") if isinstance(metadata, dict) else None
    if version == "v1" and kind in (CONFIG_MAP, SECRET) and isinstance(name, str):
        return read_config_data(kind, name, document)
    if version and kind and kind not in _KINDS and not str(version).startswith(specs.GROUP):
        return None
    _check_top_level_fields(document)
    try:
        if kind == specs.POOL_KIND:
            return DeclaredPool(name, parse_model_pool(name, document.get("spec")))
        return DeclaredModel(
            name, _with_absolute_sources(parse_model(name, document.get("spec")), folder, pvc_dir)
        )
    except SetupError as error:
        raise SetupError(f"{name}: {error}" if name else str(error)) from None


def _check_top_level_fields(document: dict[Any, Any]) -> None:
    if unknown := document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise SetupError(
            f"unknown field {min(map(str, unknown))!r}: a resource has apiVersion, kind, metadata, spec"
        )
    for field, expected in (("apiVersion", (specs.API_VERSION,)), ("kind", _KINDS)):
        if (value := document.get(field)) not in expected:
            raise SetupError(f"{field} must be {' or '.join(expected)}" + (f", not {value}" if value else ""))


def _with_absolute_sources(spec: ModelSpec, folder: Path, pvc_dir: Path | None) -> ModelSpec:
    if spec.custom and spec.custom.source:
        source = _absolute_source("spec.custom.source", spec.custom.source, folder, pvc_dir)
        spec = spec.model_copy(update={"custom": spec.custom.model_copy(update={"source": source})})
    if spec.base:
        spec = spec.model_copy(update={"base": _absolute_source("spec.base", spec.base, folder, pvc_dir)})
    return spec.model_copy(update={"source": _absolute_source("spec.source", spec.source, folder, pvc_dir)})


def _absolute_source(field: str, source: str, folder: Path, pvc_dir: Path | None) -> str:
    """Rewrite a `file://` or `pvc://` source as an absolute path on this machine."""
    scheme, _, location = source.partition("://")
    if scheme not in ("file", "pvc"):
        return source
    base = pvc_dir if scheme == "pvc" and pvc_dir else folder
    try:
        path = base / Path(location).expanduser()
        # A link to one file keeps its own name, which is the name that the model opens.
        path = path.parent.resolve() / path.name if os.path.isfile(path) else path.resolve()  # noqa: PTH113
    except (OSError, RuntimeError, ValueError) as error:  # The cause may be a ~user, a link loop or a NUL.
        raise SetupError(f"{field}: not a usable path: {error}") from None
    return f"file://{path}"
