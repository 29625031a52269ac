"""From a revision to its processor or its model. The stages use nothing else of the tasks."""

import copy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Generic, TypeVar

from batchyard import hardware, sources
from batchyard.authoring import Context, Model, Processor
from batchyard.engines.selection import EngineOptions
from batchyard.errors import LoadError
from batchyard.messages import Revision
from batchyard.settings import Settings
from batchyard.tasks.builtin import BuiltinProcessor
from batchyard.tasks.catalog import detect
from batchyard.tasks.custom import find_class, forget

T = TypeVar("T")


@dataclass(frozen=True)
class Loaded(Generic[T]):
    instance: T
    task: str | None
    embeds: tuple[str, ...]
    """What it turns into vectors: `text`, `image`, both or neither."""


def load_processor(revision: Revision, settings: Settings) -> Loaded[Processor]:
    path = _fetch(revision, settings, weights=False)
    if custom := revision.custom:
        processor = find_class(custom.processor, Processor, path, revision.id)
        return Loaded(processor(Context(path, "cpu", copy.deepcopy(custom.options))), revision.task, ())
    task = detect(path, revision.task)
    return Loaded(task.processor(Context(path)), task.name, task.embeds)


def warm(processor: Processor) -> None:
    """Readies a processor for `preprocess`. The postprocess stage skips this, and so never imports torch."""
    if isinstance(processor, BuiltinProcessor):
        processor.warm()


def load_model(revision: Revision, settings: Settings) -> Loaded[Model]:
    device = _device(settings.device, revision.engine)
    if custom := revision.custom:
        path = _fetch(revision, settings, weights=True)
        model = find_class(custom.model, Model, path, revision.id)
        if getattr(model, "streaming", False):
            raise LoadError(f"{custom.model} sets streaming = True, which is not supported yet")
        return Loaded(model(Context(path, device, copy.deepcopy(custom.options))), revision.task, ())
    # The small files come first, so that an unsupported checkpoint is refused before a long download.
    task = detect(_fetch(revision, settings, weights=False), revision.task)
    threads = settings.threads or hardware.usable_cpus()
    options = EngineOptions(revision.model, revision.engine, revision.precision, threads, settings.cache_dir)
    context = Context(_fetch(revision, settings, weights=True), device, asdict(options))
    return Loaded(task.model(context), task.name, task.embeds)


def unload(revision: Revision) -> None:
    """Call when the process is done with a revision, or has failed to load it."""
    forget(revision.id)


def _fetch(revision: Revision, settings: Settings, *, weights: bool) -> Path:
    return sources.fetch(revision.source, settings.claims_dir, weights=weights, custom=bool(revision.custom))


def _device(asked: str, engine: str) -> str:
    if asked == "cpu" or (asked == "auto" and engine == "onnx"):
        return "cpu"
    if not hardware.has_cuda_driver():
        lack = "there is no NVIDIA driver"
    else:
        import torch

        if torch.cuda.is_available():
            return "cuda"
        lack = "torch sees no GPU" if torch.version.cuda else "this is the CPU build of torch"
    if asked == "cuda":
        raise LoadError(f"the device is set to cuda, but {lack}")
    return "cpu"
