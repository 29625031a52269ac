"""The built-in tasks, and which of them a checkpoint is for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from batchyard.errors import LoadError
from batchyard.resources import specs
from batchyard.tasks.audio import ctc
from batchyard.tasks.audio.ctc import CtcModel, CtcProcessor
from batchyard.tasks.audio.whisper import WhisperModel, WhisperProcessor
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.config import as_load_error, parse_config
from batchyard.tasks.checkpoints.sentence_config import module_kinds
from batchyard.tasks.checkpoints.timm_config import is_timm
from batchyard.tasks.text.classification import (
    RankingProcessor,
    TextClassificationModel,
    TextClassificationProcessor,
)
from batchyard.tasks.text.embedding import TextEmbeddingModel, TextEmbeddingProcessor
from batchyard.tasks.text.token_classification import TokenClassificationModel, TokenClassificationProcessor
from batchyard.tasks.vision import clip, object_detection
from batchyard.tasks.vision.classification import ImageClassificationModel, ImageClassificationProcessor
from batchyard.tasks.vision.clip import (
    ClipImageProcessor,
    ClipModel,
    ClipProcessor,
    ZeroShotProcessor,
)
from batchyard.tasks.vision.embedding import ImageEmbeddingModel, ImageEmbeddingProcessor
from batchyard.tasks.vision.object_detection import ObjectDetectionModel, ObjectDetectionProcessor


@dataclass(frozen=True)
class Task:
    """One name may have several of these, for different families of checkpoint."""

    name: specs.Task
    processor: type[BuiltinProcessor]
    model: type[BuiltinModel]
    embeds: tuple[str, ...] = ()
    """The kinds of input that it makes vectors of."""


TEXT_EMBEDDING = Task("feature-extraction", TextEmbeddingProcessor, TextEmbeddingModel, ("text",))
SIMILARITY = replace(TEXT_EMBEDDING, name="sentence-similarity")
TEXT_CLASSIFICATION = Task("text-classification", TextClassificationProcessor, TextClassificationModel)
RANKING = Task("text-ranking", RankingProcessor, TextClassificationModel)
TOKEN_CLASSIFICATION = Task("token-classification", TokenClassificationProcessor, TokenClassificationModel)
DUAL_EMBEDDING = Task("feature-extraction", ClipProcessor, ClipModel, ("text", "image"))
DUAL_IMAGE_EMBEDDING = Task("image-feature-extraction", ClipImageProcessor, ClipModel, ("image",))
ZERO_SHOT = Task("zero-shot-image-classification", ZeroShotProcessor, ClipModel)
IMAGE_CLASSIFICATION = Task("image-classification", ImageClassificationProcessor, ImageClassificationModel)
IMAGE_EMBEDDING = Task("image-feature-extraction", ImageEmbeddingProcessor, ImageEmbeddingModel, ("image",))
OBJECT_DETECTION = Task("object-detection", ObjectDetectionProcessor, ObjectDetectionModel)
WHISPER = Task("automatic-speech-recognition", WhisperProcessor, WhisperModel)
SPELLING = Task("automatic-speech-recognition", CtcProcessor, CtcModel)

DECIDING_FILES = ("config.json", "modules.json")

_ADVICE = (
    f"The built-in tasks are {', '.join(get_args(specs.Task))}."
    " Serve anything else as a custom model (spec.custom)"
)
_BY_HEAD: dict[str, specs.Task] = {
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForTokenClassification": "token-classification",
    "ForCTC": "automatic-speech-recognition",
    "WhisperForConditionalGeneration": "automatic-speech-recognition",
}


def detect(path: Path, asked: str | None) -> Task:
    """The task of the checkpoint in a folder. `asked` is the spec's, if it names one."""
    with as_load_error("configuration"):
        files = {name: (path / name).read_bytes() for name in DECIDING_FILES if (path / name).is_file()}
    return decide(files, asked)


def decide(files: Mapping[str, bytes], asked: str | None) -> Task:
    """`files` holds those of `DECIDING_FILES` that the source has."""
    if not files:
        raise LoadError(f"the source has no config.json, so it is not a Hugging Face checkpoint. {_ADVICE}")
    with as_load_error("configuration"):
        config = parse_config("config.json", files.get("config.json", b"{}"))
        modules = json.loads(files.get("modules.json", b"[]"))
        # sentence-transformers saves a cross-encoder as one module, with its head in the transformer.
        is_cross_encoder = len(modules) == 1 and "ForSequenceClassification" in _architecture(config)
        stated: specs.Task | None
        if "modules.json" in files and not is_cross_encoder:
            module_kinds(modules)  # it refuses those that are not built in
            stated, possible = TEXT_EMBEDDING.name, [TEXT_EMBEDDING, SIMILARITY]
        else:
            stated, possible = _stated(config, is_cross_encoder), _possible(config)
        if task := next((each for each in possible if each.name == (asked or stated)), None):
            return task
    kind = "timm" if is_timm(config) else _architecture(config) or config.get("model_type")
    what = f"a {kind} checkpoint" if kind else "a checkpoint that names no architecture"
    raise LoadError(f"{what} {f'cannot do {asked}' if asked else 'is not supported'}. {_ADVICE}")


def _possible(config: dict[str, Any]) -> list[Task]:
    """The tasks whose kind of input the checkpoint takes."""
    family = config.get("model_type")
    if family in clip.FAMILIES:
        return [DUAL_EMBEDDING, DUAL_IMAGE_EMBEDDING, ZERO_SHOT, IMAGE_CLASSIFICATION]
    if family == "whisper":
        return [WHISPER]
    if family in ctc.FAMILIES:
        return [SPELLING]
    if family in object_detection.FAMILIES:
        return [OBJECT_DETECTION]
    if "vocab_size" in config:
        return [TEXT_EMBEDDING, SIMILARITY, TEXT_CLASSIFICATION, RANKING, TOKEN_CLASSIFICATION]
    return [IMAGE_CLASSIFICATION, IMAGE_EMBEDDING]


def _stated(config: dict[str, Any], is_cross_encoder: bool) -> specs.Task | None:
    """The task that the checkpoint was saved for."""
    architecture = _architecture(config)
    if is_timm(config):
        has_head = config.get("num_classes") and architecture != "TimmWrapperModel"
        return IMAGE_CLASSIFICATION.name if has_head else IMAGE_EMBEDDING.name
    if task := next((task for head, task in _BY_HEAD.items() if head in architecture), None):
        return task
    if "ForSequenceClassification" in architecture:
        return RANKING.name if _ranks(config, is_cross_encoder) else TEXT_CLASSIFICATION.name
    if config.get("model_type") in clip.FAMILIES:
        return DUAL_EMBEDDING.name
    is_encoder = (
        architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
        and "LMHead" not in architecture
        and not config.get("is_encoder_decoder")
    )
    if is_encoder and "vocab_size" in config:
        return TEXT_EMBEDDING.name
    return IMAGE_EMBEDDING.name if is_encoder and {"image_size", "num_channels"} & config.keys() else None


def _ranks(config: dict[str, Any], is_cross_encoder: bool) -> bool:
    """One score with no name is a reranker's, unless it was trained as a regression on single texts."""
    names = list((config.get("id2label") or {}).values())
    if (len(names) or config.get("num_labels")) != 1:
        return False
    if is_cross_encoder or {"sentence_transformers", "sbert_ce_default_activation_function"} & config.keys():
        return True
    return names in ([], ["LABEL_0"]) and config.get("problem_type") != "regression"


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])
