"""Turns what `batchyard serve` is given into declared models."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from batchyard.errors import SetupError
from batchyard.resources import specs
from batchyard.resources.specs import ModelSpec, parse_model


@dataclass(frozen=True)
class Declared:
    name: str
    spec: ModelSpec


def from_hub(source: str) -> Declared:
    """`hf://org/Some_Model` is served as `some-model`, and under the names that the hub knows it by."""
    repo = source.removeprefix("hf://").partition("@")[0]
    short = repo.rpartition("/")[2]
    name = re.sub(r"[^a-z0-9]+", "-", short.lower())[: specs.NAME_LENGTH].strip("-") or "model"
    try:
        parse_model(name, {"source": source})
        return Declared(
            name, parse_model(name, {"source": source, "aliases": sorted({repo, short} - {name})})
        )
    except SetupError as error:
        raise SetupError(f"{source}: {str(error).removeprefix('spec.source: ')}") from None


def from_yaml(content: bytes, folder: Path, claims: Path | None) -> list[Declared]:
    """The file's `InferenceModel`s. Other kinds of Kubernetes object are passed over."""
    try:
        documents = [document for document in yaml.load_all(content, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise SetupError(f"{line}not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError:
        raise SetupError("not YAML text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"not valid YAML: {error}") from None
    return [_declared(document, folder, claims) for document in documents if _is_ours(document)]


def _is_ours(document: object) -> bool:
    if not isinstance(document, dict):
        raise SetupError("each document must be a Kubernetes object, with apiVersion and kind")
    version, kind = document.get("apiVersion"), document.get("kind")
    if version and kind and kind != specs.KIND and not str(version).startswith(specs.GROUP):
        return False
    if unknown := document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise SetupError(
            f"unknown field {min(map(str, unknown))!r}: a resource has apiVersion, kind, metadata, spec"
        )
    for field, value, expected in (("apiVersion", version, specs.API_VERSION), ("kind", kind, specs.KIND)):
        if value != expected:
            raise SetupError(f"{field} must be {expected}" + (f", not {value}" if value else ""))
    return True


def _declared(document: dict[str, Any], folder: Path, claims: Path | None) -> Declared:
    metadata = document.get("metadata")
    name: Any = metadata.get("name") if isinstance(metadata, dict) else None
    try:
        spec = parse_model(name, document.get("spec"))
    except SetupError as error:
        raise SetupError(f"{name}: {error}" if name else str(error)) from None
    scheme, _, location = spec.source.partition("://")
    if scheme != "hf":
        base = claims if scheme == "pvc" and claims else folder
        spec = spec.model_copy(update={"source": f"file://{(base / Path(location).expanduser()).resolve()}"})
    return Declared(name, spec)


class _Loader(yaml.SafeLoader):
    """Reads as `kubectl` does: a date stays text, and a key given twice is a mistake."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _text(_: _Loader, node: yaml.Node) -> str:
    """Joins the two escapes in which JSON writes an emoji."""
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")


_Loader.add_constructor("tag:yaml.org,2002:str", _text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _text)
