"""Turns a revision into a processor or a model, whether it is built in or custom.

A stage calls `resolve` once for a new spec, `fetch` to download a revision, and then `load_processor` or
`model_factory`. The infer stage also wraps each model in `CheckedModel`, and calls `BuiltinModel` directly
for what only built-in models have, such as steps.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from batchyard.authoring import Context, Model, Processor
from batchyard.engines import footprint
from batchyard.engines.device_choice import choose_device, likely_device
from batchyard.engines.interface import Recipe
from batchyard.engines.selection import EngineConfig
from batchyard.messages import TABULAR, TENSOR, Revision, SharedBase, SourceResolution
from batchyard.settings import Settings
from batchyard.sources.config_map import ReadFiles as ReadFiles
from batchyard.sources.fetcher import SourceFetcher
from batchyard.sources.file_filter import ALL_FILES, FileFilter
from batchyard.sources.listing import Listing
from batchyard.sources.store import DiskStore
from batchyard.system import hardware
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import external_code
from batchyard.tasks.checkpoints.weights import check_weights
from batchyard.tasks.custom import classes
from batchyard.tasks.custom.raw import RawProcessor
from batchyard.tasks.detection import CONFIG_FILES, DetectedTask, detect
from batchyard.tasks.files import source_check
from batchyard.tasks.files.tabular import RowProcessor, TabularModel
from batchyard.tasks.files.tensor import TensorModel, TensorProcessor


@dataclass(frozen=True)
class FetchedRevision:
    """A revision's downloaded files, which stay on disk until `release` is called."""

    revision: Revision
    path: Path
    memory_bytes: int = 0
    """The memory that the loaded model should take: a lower bound if it is built in, and else a guess."""
    _holds: ExitStack = field(default_factory=ExitStack, repr=False, compare=False)
    code_path: Path | None = None
    """The folder of `custom.source`, if there is one."""
    task: DetectedTask | None = None
    """The task and the classes that serve it, unless the model is custom."""
    base: SharedBase | None = None
    """The base that the revision shares with others once it is loaded. `memory_bytes` then leaves that out."""
    base_id: str | None = None
    """If the revision loads alone, the id under which fine-tunes would hold its weights as their base."""

    def release(self) -> None:
        """Let the files be deleted. Call this after unloading the revision, or after failing to load it."""
        self._holds.close()


def resolve(draft: Revision, settings: Settings, read_files: ReadFiles) -> SourceResolution:
    """Fix the source to one version, and find out all that can be known without its weights.

    Raises LoadError if the model could not be served.
    """
    sources = SourceFetcher(_store(settings), settings.claims_dir, read_files, draft.pool)
    with ExitStack() as holds:
        source, listing, outage = sources.inspect(draft.source, _file_filter(draft, weights=False), holds)
        resolved = replace(draft, source=source)
        if draft.custom:
            found = _resolve_code(resolved, draft.custom_source, sources, holds)
        elif path := _checkpoint_folder(resolved, listing, sources, holds):
            found = _resolve_code(resolved, _code_repository(draft, path), sources, holds)
            resolved = replace(resolved, code_source=found.custom_source or UNSET)
            path = _fetch_checkpoint(resolved, sources, holds, weights=False)
            task = _validate_checkpoint(resolved, path)
            if listing:
                check_weights(path, listing, draft.precision, takes_onnx=task.model.takes_onnx_weights)
            found = replace(found, task=task.name, embeds=task.embeds)
        else:
            download = partial(sources.fetch, source, ALL_FILES, holds)
            found = SourceResolution(source, source_check.task_of(draft, listing, download))
        return replace(found, error=outage or found.error)


def fetch(
    revision: Revision, settings: Settings, read_files: ReadFiles, *, weights: bool, is_base: bool = False
) -> FetchedRevision:
    """Download a revision's files without loading anything. Several threads may call this at once.

    `is_base` says that the pool has fine-tunes of this very source, so the revision should share their base.
    """
    sources = SourceFetcher(_store(settings), settings.claims_dir, read_files, revision.pool)
    with ExitStack() as holds:
        memory_bytes, code_path, task = 0, None, None
        if revision.custom:
            path = sources.fetch(revision.source, _file_filter(revision, weights=False), holds)
            holds.enter_context(classes.in_use(revision.id))
            if revision.custom_source:
                code_path = sources.fetch(revision.custom_source, _code_filter(revision), holds)
            if weights:
                path = sources.fetch(revision.source, _file_filter(revision, weights=True), holds)
                memory_bytes = footprint.guess_bytes(path)
        elif revision.is_file:
            path, task = Path(), _file_task(revision)  # Only infer reads the file.
            if weights:
                path = sources.fetch(revision.source, ALL_FILES, holds)
                memory_bytes = source_check.check(revision, path).least_bytes
        else:
            # The small files come first, so that an unsupported checkpoint is refused before a long download.
            path = _fetch_checkpoint(revision, sources, holds, weights=False)
            task = _validate_checkpoint(revision, path)
            if weights:
                path = _fetch_checkpoint(revision, sources, holds, weights=True)
                device = likely_device(settings.device, revision.engine)
                engine_config = _engine_config(revision, task, path, device, settings)
                memory_bytes = task.model.min_memory_bytes(engine_config)
        return FetchedRevision(revision, path, memory_bytes, holds.pop_all(), code_path, task)


def load_processor(fetched: FetchedRevision) -> Processor:
    revision, path = fetched.revision, fetched.path
    if revision.is_raw and revision.custom:
        return RawProcessor(Context(path))
    if custom := revision.custom:
        processor = classes.find_class(
            custom.processor_class, Processor, fetched.code_path or path, revision.id
        )
        return processor(Context(path, "cpu", copy.deepcopy(custom.options)))
    return _builtin_processor(revision, _task_of(fetched), path)


def warm(processor: Processor) -> None:
    """Load what `preprocess` needs. The postprocess stage skips this, so it never imports torch."""
    if isinstance(processor, BuiltinProcessor):
        processor.warm()


def model_factory(fetched: FetchedRevision, settings: Settings) -> Callable[[], Model]:
    """Import the model's code, and return a function that loads its weights.

    The two steps are separate so that the caller can measure the memory of the weights alone.
    """
    revision, path = fetched.revision, fetched.path
    device = choose_device(settings.device, revision.engine)
    if custom := revision.custom:
        model = classes.find_class(custom.model_class, Model, fetched.code_path or path, revision.id)
        return partial(model, Context(path, device, copy.deepcopy(custom.options)))
    task = _task_of(fetched)
    engine_config = _engine_config(revision, task, path, device, settings)
    task.model.import_libraries(engine_config)
    return partial(task.model, engine_config, revision.fixed_size)


def _resolve_code(
    revision: Revision, code_source: str | None, sources: SourceFetcher, holds: ExitStack
) -> SourceResolution:
    """Return the revision's source with that of its code, if the code has one, fixed to a version."""
    if not code_source:
        return SourceResolution(revision.source, revision.task)
    code = sources.inspect(code_source, _code_filter(revision), holds)
    return SourceResolution(revision.source, revision.task, error=code.outage, custom_source=code.source)


def _checkpoint_folder(
    draft: Revision, listing: Listing | None, sources: SourceFetcher, holds: ExitStack
) -> Path | None:
    """Return a folder with a checkpoint's small files, or None if the source can only be a model file."""
    if draft.is_file or (listing and listing.sizes.keys().isdisjoint(CONFIG_FILES)):
        return None
    path = sources.fetch(draft.source, _file_filter(draft, weights=False), holds)
    has_config = any((path / name).is_file() for name in CONFIG_FILES)
    return path if has_config and not source_check.has_unrelated_config(path, listing) else None


def _file_task(revision: Revision) -> DetectedTask:
    if revision.task == TABULAR:
        return DetectedTask(TABULAR, RowProcessor, TabularModel, ())
    return DetectedTask(TENSOR, TensorProcessor, TensorModel, ())


def _validate_checkpoint(revision: Revision, path: Path) -> DetectedTask:
    """Return the checkpoint's task. Raises LoadError for any fault that its small files show."""
    task = detect(path, revision.task, revision.trust_remote_code)
    _builtin_processor(revision, task, path)  # Making it reads the configuration, and may refuse it.
    task.model.engine_for(revision.engine)  # This raises if the task cannot run on that engine.
    return task


def _code_repository(draft: Revision, path: Path) -> str | None:
    """Return the other repository that a trusted checkpoint's code is in, at the commit it had before."""
    repository = external_code.find_repository(path) if draft.trust_remote_code else None
    known = draft.custom_source
    return known if known and known.partition("@")[0] == repository else repository


def _fetch_checkpoint(revision: Revision, sources: SourceFetcher, holds: ExitStack, *, weights: bool) -> Path:
    """Return a folder with a built-in model's files, and with any code that it takes from elsewhere."""
    path = sources.fetch(revision.source, _file_filter(revision, weights=weights), holds)
    if not revision.custom_source:
        return path
    code = sources.fetch(revision.custom_source, _code_filter(revision), holds)
    return sources.derive(external_code.join(path, code), holds)


def _code_filter(revision: Revision) -> FileFilter:
    """A custom model's code comes with all its files. A checkpoint's may lie beside another's weights."""
    return FileFilter("custom", weights=revision.custom is not None)


def _task_of(fetched: FetchedRevision) -> DetectedTask:
    assert fetched.task, "only a custom model is fetched without a task"
    return fetched.task


def _builtin_processor(revision: Revision, task: DetectedTask, path: Path) -> BuiltinProcessor:
    options = {"prompts": revision.prompts or {}}
    return task.processor(Context(path, options=options), revision.trust_remote_code)


def _file_filter(revision: Revision, *, weights: bool) -> FileFilter:
    if revision.custom:
        return FileFilter("custom", weights)
    return FileFilter("remote-code" if revision.trust_remote_code else "built-in", weights)


def _store(settings: Settings) -> DiskStore:
    return DiskStore(settings.cache_dir.absolute(), int(settings.max_downloads or 0) or None)


def _engine_config(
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
