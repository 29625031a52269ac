"""From a revision to its processor or its model. The stages use nothing else of the tasks."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from batchyard import hardware, sources
from batchyard.authoring import Context, Model, Processor
from batchyard.engines.selection import EngineOptions
from batchyard.errors import LoadError
from batchyard.messages import Checked, Revision
from batchyard.settings import Settings
from batchyard.tasks.builtin import BuiltinProcessor
from batchyard.tasks.catalog import detect
from batchyard.tasks.custom import find_class, forget

ReadFiles = Callable[[str], Mapping[str, bytes]]
"""Gives the files of a pinned `configmap://` source, which come through Redis."""


@dataclass(frozen=True)
class Fetched:
    """A revision's files. They stay on disk until `release`."""

    revision: Revision
    path: Path
    memory_bytes: int = 0
    """What the model is expected to take once loaded: at least this for a built-in task, else a guess."""

    def release(self) -> None:
        """Call when the process is done with the revision, or has failed to load it."""
        forget(self.revision.id)


def check(draft: Revision, settings: Settings, read_files: ReadFiles) -> Checked:
    """Pins the source, and reads just enough of it to know its task. Raises LoadError."""
    source = sources.pin(draft.source)
    path = sources.fetch(source, settings.claims_dir, weights=False, custom=bool(draft.custom))
    if draft.custom:
        return Checked(source, draft.task)
    task = detect(path, draft.task)
    return Checked(source, task.name, task.embeds)


def fetch(revision: Revision, settings: Settings, read_files: ReadFiles, *, weights: bool) -> Fetched:
    """Downloads, and loads nothing. Several threads may call it at once."""
    custom = bool(revision.custom)
    return Fetched(
        revision, sources.fetch(revision.source, settings.claims_dir, weights=weights, custom=custom)
    )


def load_processor(fetched: Fetched) -> Processor:
    revision, path = fetched.revision, fetched.path
    if custom := revision.custom:
        processor = find_class(custom.processor, Processor, path, revision.id)
        return processor(Context(path, "cpu", copy.deepcopy(custom.options)))
    return detect(path, revision.task).processor(Context(path))


def warm(processor: Processor) -> None:
    """Readies a processor for `preprocess`. The postprocess stage skips this, and so never imports torch."""
    if isinstance(processor, BuiltinProcessor):
        processor.warm()


def model_maker(fetched: Fetched, settings: Settings) -> Callable[[], Model]:
    """Imports the model's code. What it returns loads the weights, so that their memory can be measured."""
    revision, path = fetched.revision, fetched.path
    device = choose_device(settings.device, revision.engine)
    if custom := revision.custom:
        model = find_class(custom.model, Model, path, revision.id)
        if getattr(model, "streaming", False):
            raise LoadError(f"{custom.model} sets streaming = True, which is not supported yet")
        return partial(model, Context(path, device, copy.deepcopy(custom.options)))
    threads = settings.threads or hardware.usable_cpus()
    options = EngineOptions(revision.model, revision.engine, revision.precision, threads, settings.cache_dir)
    return partial(detect(path, revision.task).model, Context(path, device, asdict(options)))


def choose_device(asked: str, engine: str) -> str:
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
