"""From a revision to its processor or its model. The stages use nothing else of the tasks."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from batchyard.authoring import Context, Model, Processor
from batchyard.engines import footprint
from batchyard.engines.interface import Recipe
from batchyard.engines.selection import EngineConfig
from batchyard.errors import LoadError
from batchyard.messages import Revision, SourceResolution
from batchyard.settings import Settings
from batchyard.sources.fetcher import SourceFetcher
from batchyard.sources.file_filter import FileFilter
from batchyard.sources.remote import ReadFiles as ReadFiles
from batchyard.sources.store import DiskStore
from batchyard.system import hardware
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints.remote_code import refuse_external_code
from batchyard.tasks.custom import classes
from batchyard.tasks.custom.raw import RawProcessor
from batchyard.tasks.detection import CONFIG_FILES, DetectedTask, detect, detect_from_files


@dataclass(frozen=True)
class FetchedRevision:
    """A revision's files. They stay on disk until `release`."""

    revision: Revision
    path: Path
    memory_bytes: int = 0
    """What the model is expected to take once loaded: at least this for a built-in task, else a guess."""
    _holds: ExitStack = field(default_factory=ExitStack, repr=False, compare=False)

    def release(self) -> None:
        """Call when the process is done with the revision, or has failed to load it."""
        self._holds.close()


def resolve(draft: Revision, settings: Settings, read_files: ReadFiles) -> SourceResolution:
    """Pins the source, and reads just enough of it to know its task. Raises LoadError."""
    sources = SourceFetcher(_store(settings), settings.claims_dir, read_files)
    names = () if draft.custom else CONFIG_FILES
    source, files = sources.inspect(draft.source, _need(draft, weights=False), names)
    if draft.custom:
        return SourceResolution(source, draft.task)
    task = detect_from_files(files, draft.task)
    return SourceResolution(source, task.name, task.embeds)


def fetch(revision: Revision, settings: Settings, read_files: ReadFiles, *, weights: bool) -> FetchedRevision:
    """Downloads, and loads nothing. Several threads may call it at once."""
    sources = SourceFetcher(_store(settings), settings.claims_dir, read_files)
    with ExitStack() as holds:
        # The small files come first, so that an unsupported checkpoint is refused before a long download.
        path = sources.fetch(revision.source, _need(revision, weights=False), holds)
        memory_bytes = 0
        if revision.custom:
            holds.enter_context(classes.in_use(revision.id))
            if weights:
                path = sources.fetch(revision.source, _need(revision, weights=True), holds)
                memory_bytes = footprint.guess_bytes(path)
        elif weights:
            task = _vet(revision, path)
            path = sources.fetch(revision.source, _need(revision, weights=True), holds)
            device = _likely_device(settings.device, revision.engine)
            memory_bytes = task.model.least_bytes(_plan(revision, task, path, device, settings))
        return FetchedRevision(revision, path, memory_bytes, holds.pop_all())


def load_processor(fetched: FetchedRevision) -> Processor:
    revision, path = fetched.revision, fetched.path
    if revision.is_raw:
        return RawProcessor(Context(path))
    if custom := revision.custom:
        processor = classes.find_class(custom.processor, Processor, path, revision.id)
        return processor(Context(path, "cpu", copy.deepcopy(custom.options)))
    return detect(path, revision.task).processor(Context(path), revision.trust_remote_code)


def warm(processor: Processor) -> None:
    """Readies a processor for `preprocess`. The postprocess stage skips this, and so never imports torch."""
    if isinstance(processor, BuiltinProcessor):
        processor.warm()


def model_factory(fetched: FetchedRevision, settings: Settings) -> Callable[[], Model]:
    """Imports the model's code. What it returns loads the weights, so that their memory can be measured."""
    revision, path = fetched.revision, fetched.path
    device = choose_device(settings.device, revision.engine)
    if custom := revision.custom:
        model = classes.find_class(custom.model, Model, path, revision.id)
        return partial(model, Context(path, device, copy.deepcopy(custom.options)))
    task = detect(path, revision.task)
    plan = _plan(revision, task, path, device, settings)
    task.model.import_libraries(plan)
    return partial(task.model, plan, revision.fixed_size)


def choose_device(asked: str, engine: str) -> str:
    """`cpu` or `cuda`. Raises LoadError if `cuda` is asked for, and there is none."""
    if _is_cpu_by_choice(asked, engine):
        return "cpu"
    if not hardware.has_cuda_driver():
        lack = "there is no NVIDIA driver"
    else:
        import torch

        if torch.cuda.is_available():
            return "cuda"
        lack = _why_torch_sees_no_gpu() if torch.version.cuda else "this is the CPU build of torch"
    if asked == "cuda":
        raise LoadError(f"the device is set to cuda, but {lack}")
    return "cpu"


def _why_torch_sees_no_gpu() -> str:
    import torch

    lack = f"torch, which was built for CUDA {torch.version.cuda}, sees no GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{lack}: {error}"
    return lack


def _likely_device(asked: str, engine: str) -> str:
    """Without importing torch. When it is wrong, it makes an estimate lower and never higher."""
    return "cpu" if _is_cpu_by_choice(asked, engine) or not hardware.has_cuda_driver() else "cuda"


def _is_cpu_by_choice(asked: str, engine: str) -> bool:
    return asked == "cpu" or (asked == "auto" and engine == "onnx")


def _vet(revision: Revision, path: Path) -> DetectedTask:
    """Raises LoadError for all that a checkpoint's small files show to be wrong."""
    task = detect(path, revision.task)
    task.processor(Context(path), revision.trust_remote_code)  # it reads the configuration, and may refuse it
    if revision.trust_remote_code:
        refuse_external_code(path)
    return task


def _need(revision: Revision, *, weights: bool) -> FileFilter:
    if revision.custom:
        return FileFilter("custom", weights)
    return FileFilter("remote-code" if revision.trust_remote_code else "built-in", weights)


def _store(settings: Settings) -> DiskStore:
    return DiskStore(settings.cache_dir.absolute(), int(settings.max_downloads or 0) or None)


def _plan(
    revision: Revision, task: DetectedTask, path: Path, device: str, settings: Settings
) -> EngineConfig:
    return EngineConfig(
        revision.model,
        Recipe(task.model.networks, path, revision.trust_remote_code, ("batchyard.tasks.networks",)),
        device,
        task.model.engine_for(revision.engine),
        revision.precision,
        settings.threads or hardware.usable_cpus(),
        _store(settings),
        settings.max_memory,
    )
