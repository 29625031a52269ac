"""The built-in tasks, and which of them a checkpoint is for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchyard.errors import LoadError
from batchyard.tasks.builtin import BuiltinProcessor
from batchyard.tasks.checkpoint import parse_config, reading
from batchyard.tasks.dual_embedding import FAMILIES, DualEmbeddingModel, DualEmbeddingProcessor
from batchyard.tasks.image_classification import ImageClassificationModel, ImageClassificationProcessor
from batchyard.tasks.network_model import NetworkModel
from batchyard.tasks.sentence_config import module_kinds
from batchyard.tasks.text_embedding import TextEmbeddingModel, TextEmbeddingProcessor


@dataclass(frozen=True)
class Task:
    name: str
    embeds: tuple[str, ...]
    processor: type[BuiltinProcessor]
    model: type[NetworkModel]


TEXT_EMBEDDING = Task("feature-extraction", ("text",), TextEmbeddingProcessor, TextEmbeddingModel)
DUAL_EMBEDDING = Task("feature-extraction", ("text", "image"), DualEmbeddingProcessor, DualEmbeddingModel)
IMAGE_CLASSIFICATION = Task(
    "image-classification", (), ImageClassificationProcessor, ImageClassificationModel
)

_ADVICE = (
    "The built-in tasks are feature-extraction (text encoders, CLIP, SigLIP) and image-classification,"
    " on transformers. Serve anything else as a custom model (spec.custom)"
)


DECIDING_FILES = ("config.json", "modules.json")


def detect(path: Path, asked: str | None) -> Task:
    with reading("configuration"):
        files = {name: (path / name).read_bytes() for name in DECIDING_FILES if (path / name).is_file()}
    return decide(files, asked)


def decide(files: Mapping[str, bytes], asked: str | None) -> Task:
    """`files` holds those of `DECIDING_FILES` that the source has."""
    if not files:
        raise LoadError(f"the source has no config.json, so it is not a Hugging Face checkpoint. {_ADVICE}")
    with reading("configuration"):
        if has_modules := "modules.json" in files:
            module_kinds(json.loads(files["modules.json"]))
        return _fit(parse_config("config.json", files.get("config.json", b"{}")), has_modules, asked)


def _fit(config: dict[str, Any], has_modules: bool, asked: str | None) -> Task:
    fitting = [
        task
        for task in _possible(config, has_modules)
        if task.name == (asked or _stated(config, has_modules))
    ]
    if fitting:
        return fitting[0]
    kind = "timm" if "pretrained_cfg" in config else _architecture(config) or config.get("model_type")
    what = f"a {kind} checkpoint" if kind else "a checkpoint that names no architecture"
    raise LoadError(f"{what} {f'cannot do {asked}' if asked else 'is not supported'}. {_ADVICE}")


def _possible(config: dict[str, Any], has_modules: bool) -> list[Task]:
    """The tasks whose kind of input the checkpoint takes."""
    if config.get("model_type") in FAMILIES and not has_modules:
        return [DUAL_EMBEDDING, IMAGE_CLASSIFICATION]
    return [TEXT_EMBEDDING] if has_modules or "vocab_size" in config else [IMAGE_CLASSIFICATION]


def _stated(config: dict[str, Any], has_modules: bool) -> str | None:
    """The task that the checkpoint was saved for."""
    architecture = _architecture(config)
    if "ForImageClassification" in architecture:
        return IMAGE_CLASSIFICATION.name
    is_encoder = (
        architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
        and "LMHead" not in architecture
        and not config.get("is_encoder_decoder")
    )
    return TEXT_EMBEDDING.name if has_modules or is_encoder or config.get("model_type") in FAMILIES else None


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])
