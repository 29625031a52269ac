"""Downloads a fine-tune and its base, and decides whether it can share the base's encoder.

The decision needs only configuration and the adapter's small file of weights, so every stage makes the same.
"""

import json
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from batchyard.errors import LoadError
from batchyard.messages import Revision
from batchyard.sources.fetcher import SourceFetcher
from batchyard.sources.file_filter import CHECKPOINT_FILES, FileFilter
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG, as_load_error, read_config
from batchyard.tasks.checkpoints.remote_code import own_classes
from batchyard.tasks.checkpoints.sentence_modules import read_saved_class
from batchyard.tasks.detection import DetectedTask
from batchyard.tasks.finetunes import architectures, head_weights, layout, member, task_config
from batchyard.tasks.finetunes.adapter import Adapter
from batchyard.tasks.finetunes.architectures import Config, HeadKind
from batchyard.tasks.finetunes.bases import read_base_config
from batchyard.tasks.finetunes.member import Member
from batchyard.tasks.finetunes.tensor_files import Shapes, weight_files
from batchyard.tasks.text.classification import TextClassificationModel
from batchyard.tasks.text.embedding_model import TextEmbeddingModel
from batchyard.tasks.text.token_classification import TokenClassificationModel
from batchyard.tasks.vision.classification import ImageClassificationModel
from batchyard.tasks.vision.embedding import ImageEmbeddingModel

_HEAD_KINDS: dict[type[BuiltinModel], HeadKind] = {
    TextEmbeddingModel: "embedding",
    TextClassificationModel: "sequence",
    TokenClassificationModel: "token",
    ImageClassificationModel: "image",
    ImageEmbeddingModel: "image-embedding",
}
"""The head that takes the place of each model on the fast path."""
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d+)/.*")
_TRAINER_RECORD = re.compile(
    r"(runs/|\.).*|.*\.(md|log)|training_args\.bin|trainer_state\.json|\w+_results\.json"
)


@dataclass(frozen=True)
class FineTune:
    """A fine-tune's files, which either share an encoder or make up a checkpoint of their own."""

    path: Path
    member: Member | None = None
    task: DetectedTask | None = None
    """The member's task. That of any other fine-tune is still to be detected."""
    memory_bytes: int = 0
    reason: str | None = None
    """Why it does not share an encoder."""


def is_adapter_alone(names: Collection[str]) -> bool:
    """Return whether a source with these files is an adapter that needs a base."""
    return ADAPTER_CONFIG in names and not any(each in names for each in CHECKPOINT_FILES)


def refuse_trainer_folder(names: Collection[str]) -> None:
    """Raise LoadError if a source with these files has a model only in a Trainer's checkpoint-N folders."""
    matches = [_TRAINER_CHECKPOINT.fullmatch(name) for name in names if not _TRAINER_RECORD.fullmatch(name)]
    if matches and all(matches):
        latest = max(int(match[1]) for match in matches if match)
        raise LoadError(
            "the source is a Trainer's output folder, with no model at its top: point source at one of its"
            f" checkpoints, such as checkpoint-{latest}"
        )


def as_own_base(path: Path, task: DetectedTask) -> Member | None:
    """Describe a plain checkpoint as a member of the encoder that its fine-tunes use, if it can be one."""
    if task.model not in _HEAD_KINDS or not weight_files(encoder := layout.encoder_folder(path)):
        return None
    config = read_config(encoder / "config.json")
    if _encoder_objection(config, encoder) or _task_objection(task, config, path):
        return None
    return Member(_HEAD_KINDS[task.model], path, path)


@dataclass(frozen=True)
class FineTuneFetcher:
    """Assembles one revision that has a base. It lives for one call, on one thread."""

    revision: Revision
    sources: SourceFetcher
    file_filter: FileFilter
    holds: ExitStack
    detect: Callable[[Path], DetectedTask]
    """Returns the task of the checkpoint in a folder, or raises LoadError."""
    base_shapes: Shapes | None = None
    """The shapes of the base's tensors, if the adapter's head should be checked against them now."""

    def fetch(self) -> FineTune:
        own = self._download(self.revision.source, weights=False)
        with as_load_error("configuration"):
            return self._fetch_adapter() if (own / ADAPTER_CONFIG).exists() else self._fetch_head(own)

    def _fetch_adapter(self) -> FineTune:
        # The workers need the adapter's weights too, because only their shapes give the number of labels.
        own = self._download(self.revision.source, weights=True)
        if weight_files(own):
            raise LoadError(
                "the source has full weights beside its adapter: remove those, or leave out spec.base"
            )
        adapter = Adapter.open(own)
        base, base_config = self._download_base(self.file_filter.weights)
        own_config, saved_class = read_config(own / "config.json", required=False), read_saved_class(own)
        advice = "set spec.base to the checkpoint that the adapter was trained on"
        member.check_settings({**base_config, **own_config}, base_config, advice)
        architecture = architectures.find(base_config)
        parts = architecture and adapter.parts(architecture, base_config)
        config = task_config.adapter_config(adapter, base_config, own_config, saved_class, self.revision.task)
        inherits = not saved_class and layout.inherits_modules(base, base_config, config)
        files = layout.overlay(base, own, self.file_filter, inherits=inherits)
        files["config.json"] = json.dumps(config).encode()
        encoder = layout.encoder_folder(base)
        reason = adapter.config.reason_to_run_alone or (parts.reason_to_run_alone if parts else None)
        if not (reason := reason or _encoder_objection(config, encoder)):
            assert architecture and parts
            task = self.detect(path := self.sources.derive(files, self.holds))
            if not (reason := _task_objection(task, config, path)):
                kind, shapes = _HEAD_KINDS[task.model], self.base_shapes
                base_names = None if shapes is None else set(map(architecture.plain_name, shapes))
                member.check_head(adapter, parts, kind, architecture.heads(config)[kind], base_names)
                shared = Member(kind, path, base, own, is_adapter=True)
                return FineTune(path, shared, task, member.adapter_bytes(adapter) + shared.least_bytes())
        if not find_spec("peft"):
            raise LoadError(
                f"{reason}, so the model cannot share its base, and runs on PEFT: add `packages: [peft]` to"
                " the model's pool"
            )
        files |= layout.links([own / ADAPTER_CONFIG, adapter.file])
        files |= layout.links(weight_files(encoder) if self.file_filter.weights else ())
        return FineTune(self.sources.derive(files, self.holds), reason=reason)

    def _fetch_head(self, own: Path) -> FineTune:
        """Fetch a full checkpoint. Its weights are compared with the base's when it is loaded."""
        base, base_config = self._download_base(weights=False)
        if not (layout.encoder_folder(own) / "config.json").is_file():
            raise LoadError(
                f"the source has neither {ADAPTER_CONFIG} nor config.json, so it is not a fine-tune: leave"
                " out spec.base"
            )
        config = read_config(layout.encoder_folder(own) / "config.json")
        member.check_settings(config, base_config, member.NOT_ONLY_A_HEAD)
        own = self._download(self.revision.source, self.file_filter.weights)
        if reason := _encoder_objection(config, layout.encoder_folder(own)):
            return FineTune(own, reason=reason)
        files = layout.overlay(base, own, self.file_filter, inherits=False)
        task = self.detect(path := self.sources.derive(files, self.holds))
        if reason := _task_objection(task, config, path):
            return FineTune(own, reason=reason)
        base, _ = self._download_base(self.file_filter.weights)
        shared = Member(_HEAD_KINDS[task.model], path, base, own)
        return FineTune(path, shared, task, shared.least_bytes())

    def _download_base(self, weights: bool) -> tuple[Path, Config]:
        assert self.revision.base
        try:
            path = self._download(self.revision.base, weights)
            return path, read_base_config(path)
        except LoadError as error:
            raise type(error)(f"the base cannot be used: {error}") from None

    def _download(self, source: str, weights: bool) -> Path:
        return self.sources.fetch(source, replace(self.file_filter, weights=weights), self.holds)


def _encoder_objection(config: Config, folder: Path) -> str | None:
    if not architectures.find(config):
        return f"fine-tunes of a {str(config.get('model_type'))[:80]} model do not share its encoder"
    if (folder / ADAPTER_CONFIG).exists():
        return "the checkpoint has an adapter beside its weights"
    return "the checkpoint has code of its own" if own_classes(folder) else None


def _task_objection(task: DetectedTask, config: Config, path: Path) -> str | None:
    if task.reason or task.model not in _HEAD_KINDS:
        return task.reason or f"fine-tunes for {task.name} do not share an encoder"
    architecture = architectures.ARCHITECTURES[config["model_type"]]
    return head_weights.objection(_HEAD_KINDS[task.model], architecture, config, path)
