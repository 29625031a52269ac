"""Turns a revision into a processor or a model, whether it is built in or custom.

A stage calls `resolve` once for a new spec, `fetch` to download a revision, and then `load_processor` or
`model_factory`. The infer stage also wraps each model in `CheckedModel`, and calls `BuiltinModel` directly
for what only built-in models have, such as steps.
"""

import copy
import dataclasses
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
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import external_code
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG
from batchyard.tasks.checkpoints.weights import check_weights
from batchyard.tasks.custom import classes
from batchyard.tasks.custom.raw import RawProcessor
from batchyard.tasks.detection import CONFIG_FILES, DetectedTask, detect
from batchyard.tasks.files import source_check
from batchyard.tasks.files.tabular import RowProcessor, TabularModel
from batchyard.tasks.files.tensor import TensorModel, TensorProcessor
from batchyard.tasks.finetunes import fetching
from batchyard.tasks.finetunes.bases import resolve_base
from batchyard.tasks.finetunes.encoder import OPEN_ENCODERS, SharedEncoder, encoder_id
from batchyard.tasks.finetunes.fetching import FineTune, FineTuneFetcher
from batchyard.tasks.finetunes.member import Member
from batchyard.tasks.finetunes.model import FineTuneModel
from batchyard.tasks.finetunes.tensor_files import Shapes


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
    """The base that the revision shares once it is loaded. `memory_bytes` then leaves that out."""
    base_id: str | None = None
    """If the revision loads alone, the id under which fine-tunes would hold its weights as their base."""
    member: Member | None = None
    """The parts of a revision that runs on a shared encoder."""

    def release_if_read(self) -> None:
        """Call this after a load. A fine-tune then drops its holds, since each is an open file."""
        if self.member:
            self.release()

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
        if listing and not draft.custom:
            fetching.refuse_trainer_folder(listing.sizes)
        if draft.custom:
            found = _resolve_code(resolved, draft.custom_source, sources, holds)
        elif draft.base or _is_adapter_alone(resolved, listing, sources, holds):
            found = _resolve_fine_tune(resolved, listing, sources, holds)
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
        if revision.base:
            return _fetch_fine_tune(revision, settings, sources, holds, weights=weights)
        memory_bytes, code_path, task, base_id = 0, None, None, None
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
                # A shared encoder is never compiled, so a base that asks for that keeps its own.
                member = None if revision.engine == "compile" else fetching.as_own_base(path, task)
                if member and is_base:
                    base = _shared_base(revision, revision.source, member, settings)
                    return FetchedRevision(
                        revision, path, 0, holds.pop_all(), task=task, base=base, member=member
                    )
                if member:
                    base_id = encoder_id(_encoder_config(revision, member, device, settings))
                engine_config = _engine_config(revision, task.model, path, device, settings)
                memory_bytes = task.model.min_memory_bytes(engine_config)
        return FetchedRevision(
            revision, path, memory_bytes, holds.pop_all(), code_path, task, base_id=base_id
        )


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
    if fetched.member and fetched.base:
        engine_config = _encoder_config(revision, fetched.member, device, settings)
        if not OPEN_ENCODERS.find(fetched.base.id):
            SharedEncoder.import_libraries(engine_config)
        return partial(_load_member, fetched, engine_config)
    task = _task_of(fetched)
    engine_config = _engine_config(revision, task.model, path, device, settings)
    task.model.import_libraries(engine_config)
    return partial(task.model, engine_config, revision.fixed_size)


def _is_adapter_alone(
    draft: Revision, listing: Listing | None, sources: SourceFetcher, holds: ExitStack
) -> bool:
    if draft.is_file:
        return False
    if listing:
        return fetching.is_adapter_alone(listing.sizes)
    path = sources.fetch(draft.source, _file_filter(draft, weights=False), holds)
    return (path / ADAPTER_CONFIG).exists() and not (path / "config.json").exists()


def _resolve_fine_tune(
    draft: Revision, listing: Listing | None, sources: SourceFetcher, holds: ExitStack
) -> SourceResolution:
    file_filter = _file_filter(draft, weights=False)
    own = sources.fetch(draft.source, file_filter, holds)
    base = resolve_base(draft.base or None, own, sources, file_filter, holds)
    draft = replace(draft, base=base.source)
    found = SourceResolution(draft.source)
    fine_tune = _assemble(draft, sources, holds, weights=False, base_shapes=base.shapes)
    if not fine_tune.member:
        found = _resolve_code(draft, _code_repository(draft, fine_tune.path), sources, holds)
        draft = replace(draft, code_source=found.custom_source or UNSET)
    _, task = _folder_and_task(draft, fine_tune, sources, holds)
    if listing and not (own / ADAPTER_CONFIG).exists():
        check_weights(own, listing, draft.precision, takes_onnx=False)
    return replace(
        found, task=task.name, embeds=task.embeds, base=base.source, error=base.outage or found.error
    )


def _fetch_fine_tune(
    revision: Revision, settings: Settings, sources: SourceFetcher, holds: ExitStack, *, weights: bool
) -> FetchedRevision:
    source = str(revision.base)
    fine_tune = _assemble(revision, sources, holds, weights=weights)
    path, task = _folder_and_task(revision, fine_tune, sources, holds)
    member, memory_bytes = fine_tune.member, 0
    base = SharedBase(source, source) if member else None
    if weights and member:
        base, memory_bytes = _shared_base(revision, source, member, settings), fine_tune.memory_bytes
    elif weights:
        device = likely_device(settings.device, revision.engine)
        engine_config = _engine_config(revision, task.model, path, device, settings)
        memory_bytes = task.model.min_memory_bytes(engine_config)
    return FetchedRevision(revision, path, memory_bytes, holds.pop_all(), task=task, base=base, member=member)


def _assemble(
    revision: Revision,
    sources: SourceFetcher,
    holds: ExitStack,
    *,
    weights: bool,
    base_shapes: Shapes | None = None,
) -> FineTune:
    file_filter, validate = _file_filter(revision, weights=weights), partial(_validate_checkpoint, revision)
    return FineTuneFetcher(revision, sources, file_filter, holds, validate, base_shapes).fetch()


def _folder_and_task(
    revision: Revision, fine_tune: FineTune, sources: SourceFetcher, holds: ExitStack
) -> tuple[Path, DetectedTask]:
    """Return a fine-tune's folder and task. One that runs on its own reports why in the task's reason."""
    if fine_tune.task:
        return fine_tune.path, fine_tune.task
    path = _with_code(revision, fine_tune.path, sources, holds)
    return path, dataclasses.replace(_validate_checkpoint(revision, path), reason=fine_tune.reason)


def _shared_base(revision: Revision, source: str, member: Member, settings: Settings) -> SharedBase:
    engine_config = _encoder_config(
        revision, member, likely_device(settings.device, revision.engine), settings
    )
    encoder = OPEN_ENCODERS.find(id := encoder_id(engine_config))
    return SharedBase(
        id, source, encoder.memory_bytes if encoder else SharedEncoder.min_memory_bytes(engine_config)
    )


def _load_member(fetched: FetchedRevision, engine_config: EngineConfig) -> Model:
    assert fetched.member and fetched.base
    model = FineTuneModel(fetched.member, fetched.base.id, engine_config, fetched.revision.fixed_size)
    fetched.release_if_read()
    return model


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
    return _with_code(revision, path, sources, holds)


def _with_code(revision: Revision, path: Path, sources: SourceFetcher, holds: ExitStack) -> Path:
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


def _encoder_config(revision: Revision, member: Member, device: str, settings: Settings) -> EngineConfig:
    config = _engine_config(revision, SharedEncoder, member.encoder_folder, device, settings)
    return dataclasses.replace(config, name=f"the base {revision.base or revision.source}")


def _engine_config(
    revision: Revision, model: type[BuiltinModel], path: Path, device: str, settings: Settings
) -> EngineConfig:
    return EngineConfig(
        revision.model,
        Recipe(model.networks, path, revision.trust_remote_code, ("batchyard.tasks.networks",)),
        device,
        model.engine_for(revision.engine),
        revision.precision,
        settings.threads or hardware.usable_cpus(),
        _store(settings),
        settings.max_memory,
    )
