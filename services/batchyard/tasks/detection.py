"""Decides which task a checkpoint performs, and which classes serve it.

The decision has two parts. The task is the one that the spec asks for, or else the one that the checkpoint
was saved for. The implementation is the first of that task which serves this kind of checkpoint, and which
understands all of its configuration.
"""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchyard.errors import LoadError
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.catalog import TASKS
from batchyard.tasks.checkpoints import sentence_tasks
from batchyard.tasks.checkpoints.config import architecture_of, as_load_error, parse_config
from batchyard.tasks.checkpoints.timm_config import is_timm
from batchyard.tasks.descriptor import Family, Implementation

CONFIG_FILES = ("config.json", *sentence_tasks.FILES)
"""The files that decide a checkpoint's task."""

_ADVICE = f"The built-in tasks are {', '.join(TASKS)}. Serve anything else as a custom model (spec.custom)"


@dataclass(frozen=True)
class DetectedTask:
    """A task's name, with the classes that perform it for one checkpoint."""

    name: str
    processor: type[BuiltinProcessor]
    model: type[BuiltinModel]
    embeds: tuple[str, ...]
    reason: str | None = None
    """Why a faster implementation was passed over, or what this one does not understand."""


def _import_classes(name: str, implementation: Implementation) -> DetectedTask:
    processor = pkgutil.resolve_name(f"batchyard.tasks.{implementation.processor}")
    model = pkgutil.resolve_name(f"batchyard.tasks.{implementation.model}")
    return DetectedTask(name, processor, model, implementation.embeds)


# All classes are imported now, before the supervisor forks, so that no load has to wait for them.
_CANDIDATES = [
    (implementation, _import_classes(task.name, implementation))
    for task in TASKS.values()
    for implementation in task.implementations
]


def detect(path: Path, requested: str | None, trusted: bool) -> DetectedTask:
    """Return the task of the checkpoint in a folder, and the classes that serve it. Raises LoadError.

    `requested` is the spec's task, if it names one, and `trusted` is its `trustRemoteCode`.
    """
    with as_load_error("configuration"):
        files = {name: (path / name).read_bytes() for name in CONFIG_FILES if (path / name).is_file()}
        candidates, reason = _candidates(files, requested), None
        for candidate in candidates:
            objection = candidate.processor.objection(path, trusted)
            reason = reason or objection
            if not objection:
                break
    return replace(candidate, reason=reason)


def _candidates(files: Mapping[str, bytes], requested: str | None) -> list[DetectedTask]:
    """Return the implementations that may serve a checkpoint, given the contents of its `CONFIG_FILES`."""
    if not files:
        raise LoadError(f"the source has no config.json, so it is not a Hugging Face checkpoint. {_ADVICE}")
    config = parse_config("config.json", files.get("config.json", b"{}"))
    if default := sentence_tasks.saved_task(files, config):
        possible = _serving_family("sentence-transformers")
    else:
        default, possible = _default_task(config, "modules.json" in files), _possible_tasks(config)
    if candidates := [each for each in possible if each.name == (requested or default)]:
        return candidates
    kind = "timm" if is_timm(config) else architecture_of(config) or config.get("model_type")
    what = f"a {kind} checkpoint" if kind else "a checkpoint that names no architecture"
    raise LoadError(f"{what} {f'cannot do {requested}' if requested else 'is not supported'}. {_ADVICE}")


def _possible_tasks(config: dict[str, Any]) -> list[DetectedTask]:
    """Return the implementations that serve the checkpoint's model type or its family, the fast path first.

    If any tasks list the model type, the others are left out.
    """
    model_type, family = config.get("model_type"), _family(config)
    names = _tasks_listing(config) or TASKS
    return [
        task
        for each, task in _CANDIDATES
        if task.name in names and (model_type in each.model_types or family in each.families)
    ]


def _tasks_listing(config: dict[str, Any]) -> set[str]:
    return {task.name for each, task in _CANDIDATES if config.get("model_type") in each.model_types}


def _serving_family(family: Family) -> list[DetectedTask]:
    return [task for each, task in _CANDIDATES if family in each.families]


def _family(config: dict[str, Any]) -> Family:
    """Go by the head if it shows the kind of input, and else by whether there is a vocabulary.

    A vocabulary can mislead: BEiT's is of image patches, CANINE has none, and Gemma 3 nests its own.
    """
    architecture = architecture_of(config)
    if re.search("ForSequenceClassification|ForTokenClassification|ForMaskedLM", architecture):
        return "text"
    if "ForImageClassification" in architecture:
        return "image"
    takes_only_images = "image_size" in config and "max_position_embeddings" not in config
    return "text" if "vocab_size" in config and not takes_only_images else "image"


def _default_task(config: dict[str, Any], is_cross_encoder: bool) -> str | None:
    """Return the name of the task that the checkpoint was saved for.

    Most architectures name their task, and the descriptors recognise those. The rules here are for the rest:
    timm's checkpoints, rerankers, which look like classifiers, and encoders with no head.
    """
    architecture, possible = architecture_of(config), {each.name for each in _possible_tasks(config)}
    if is_timm(config):
        has_head = config.get("num_classes") and architecture != "TimmWrapperModel"
        return "image-classification" if has_head else "image-feature-extraction"
    is_text_classifier = "ForSequenceClassification" in architecture and "text-ranking" in possible
    if is_text_classifier and _is_reranker(config, is_cross_encoder):
        return "text-ranking"
    named = [
        each.name
        for each in TASKS.values()
        if each.architecture and re.search(each.architecture, architecture)
    ]
    if named:
        return next((name for name in named if name in possible), None)
    if "feature-extraction" in _tasks_listing(config):  # CLIP and SigLIP
        return "feature-extraction"
    is_encoder = (
        architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
        and "LMHead" not in architecture
        and not config.get("is_encoder_decoder")
    )
    if is_encoder and _family(config) == "text":
        return "feature-extraction"
    if is_encoder and {"image_size", "num_channels"} & config.keys():
        return "image-feature-extraction"
    only_scores_labels = "zero-shot-image-classification" in possible and (is_encoder or not architecture)
    return "zero-shot-image-classification" if only_scores_labels else None


def _is_reranker(config: dict[str, Any], is_cross_encoder: bool) -> bool:
    """A classifier with one unnamed score is a reranker, unless it is a regression on single texts."""
    names = list((config.get("id2label") or {}).values())
    if (len(names) or config.get("num_labels")) != 1:
        return False
    if is_cross_encoder or {"sentence_transformers", "sbert_ce_default_activation_function"} & config.keys():
        return True
    return names in ([], ["LABEL_0"]) and config.get("problem_type") != "regression"
