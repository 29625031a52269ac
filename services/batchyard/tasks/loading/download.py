"""Downloads a revision's files, and estimates the memory that it will take."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from batchyard.engines import footprint
from batchyard.engines.device_choice import likely_device
from batchyard.messages import TABULAR, TENSOR, Revision, SharedBase
from batchyard.settings import Settings
from batchyard.sources.config_map import ReadFiles
from batchyard.sources.fetcher import SourceFetcher
from batchyard.sources.file_filter import ALL_FILES
from batchyard.tasks.custom import classes
from batchyard.tasks.detection import DetectedTask
from batchyard.tasks.files import source_check
from batchyard.tasks.files.tabular import RowProcessor, TabularModel
from batchyard.tasks.files.tensor import TensorModel, TensorProcessor
from batchyard.tasks.finetunes import fetching
from batchyard.tasks.finetunes.encoder import OPEN_ENCODERS, SharedEncoder, encoder_id
from batchyard.tasks.finetunes.member import Member
from batchyard.tasks.loading.configs import disk_store, encoder_config_for, engine_config_for
from batchyard.tasks.loading.folders import (
    assemble_fine_tune,
    code_filter,
    fetch_checkpoint,
    folder_and_task,
    source_filter,
    validate_checkpoint,
)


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


def fetch(
    revision: Revision, settings: Settings, read_files: ReadFiles, *, weights: bool, is_base: bool = False
) -> FetchedRevision:
    """Download a revision's files without loading anything. Several threads may call this at once.

    `is_base` says that the pool has fine-tunes of this very source, so the revision should share their base.
    """
    sources = SourceFetcher(disk_store(settings), settings.claims_dir, read_files, revision.pool)
    with ExitStack() as holds:
        if revision.base:
            return _fetch_fine_tune(revision, settings, sources, holds, weights=weights)
        memory_bytes, code_path, task, base_id = 0, None, None, None
        if revision.custom:
            path = sources.fetch(revision.source, source_filter(revision, weights=False), holds)
            holds.enter_context(classes.in_use(revision.id))
            if revision.custom_source:
                code_path = sources.fetch(revision.custom_source, code_filter(revision), holds)
            if weights:
                path = sources.fetch(revision.source, source_filter(revision, weights=True), holds)
                memory_bytes = footprint.guess_bytes(path)
        elif revision.is_file:
            path, task = Path(), _file_task(revision)  # Only infer reads the file.
            if weights:
                path = sources.fetch(revision.source, ALL_FILES, holds)
                memory_bytes = source_check.check(revision, path).least_bytes
        else:
            # The small files come first, so that an unsupported checkpoint is refused before a long download.
            path = fetch_checkpoint(revision, sources, holds, weights=False)
            task = validate_checkpoint(revision, path)
            if weights:
                path = fetch_checkpoint(revision, sources, holds, weights=True)
                device = likely_device(settings.device, revision.engine)
                # A shared encoder is never compiled, so a base that asks for that keeps its own.
                member = None if revision.engine == "compile" else fetching.as_own_base(path, task)
                if member and is_base:
                    base = _shared_base(revision, revision.source, member, settings)
                    return FetchedRevision(
                        revision, path, 0, holds.pop_all(), task=task, base=base, member=member
                    )
                if member:
                    base_id = encoder_id(encoder_config_for(revision, member, device, settings))
                engine_config = engine_config_for(revision, task.model, path, device, settings)
                memory_bytes = task.model.min_memory_bytes(engine_config)
        return FetchedRevision(
            revision, path, memory_bytes, holds.pop_all(), code_path, task, base_id=base_id
        )


def _fetch_fine_tune(
    revision: Revision, settings: Settings, sources: SourceFetcher, holds: ExitStack, *, weights: bool
) -> FetchedRevision:
    source = str(revision.base)
    fine_tune = assemble_fine_tune(revision, sources, holds, weights=weights)
    path, task = folder_and_task(revision, fine_tune, sources, holds)
    member, memory_bytes = fine_tune.member, 0
    base = SharedBase(source, source) if member else None
    if weights and member:
        base, memory_bytes = _shared_base(revision, source, member, settings), fine_tune.memory_bytes
    elif weights:
        device = likely_device(settings.device, revision.engine)
        engine_config = engine_config_for(revision, task.model, path, device, settings)
        memory_bytes = task.model.min_memory_bytes(engine_config)
    return FetchedRevision(revision, path, memory_bytes, holds.pop_all(), task=task, base=base, member=member)


def _shared_base(revision: Revision, source: str, member: Member, settings: Settings) -> SharedBase:
    engine_config = encoder_config_for(
        revision, member, likely_device(settings.device, revision.engine), settings
    )
    encoder = OPEN_ENCODERS.find(id := encoder_id(engine_config))
    return SharedBase(
        id, source, encoder.memory_bytes if encoder else SharedEncoder.min_memory_bytes(engine_config)
    )


def _file_task(revision: Revision) -> DetectedTask:
    if revision.task == TABULAR:
        return DetectedTask(TABULAR, RowProcessor, TabularModel, ())
    return DetectedTask(TENSOR, TensorProcessor, TensorModel, ())
