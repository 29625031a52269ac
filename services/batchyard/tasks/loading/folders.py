"""Fetches and validates a checkpoint's folder. Resolving a spec and downloading a revision share these steps.

Each function that takes `holds` adds to it the locks that keep its files on disk.
"""

import dataclasses
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from batchyard.authoring import Context
from batchyard.messages import Revision
from batchyard.sources.fetcher import SourceFetcher
from batchyard.sources.file_filter import FileFilter
from batchyard.tasks.base.processor import BuiltinProcessor
from batchyard.tasks.checkpoints import external_code
from batchyard.tasks.detection import DetectedTask, detect
from batchyard.tasks.finetunes.fetching import FineTune, FineTuneFetcher
from batchyard.tasks.finetunes.tensor_files import Shapes


def fetch_checkpoint(revision: Revision, sources: SourceFetcher, holds: ExitStack, *, weights: bool) -> Path:
    """Return a folder with a built-in model's files, and with any code that it takes from elsewhere."""
    path = sources.fetch(revision.source, source_filter(revision, weights=weights), holds)
    return _with_code(revision, path, sources, holds)


def validate_checkpoint(revision: Revision, path: Path) -> DetectedTask:
    """Return the checkpoint's task. Raises LoadError for any fault that its small files show."""
    task = detect(path, revision.task, revision.trust_remote_code)
    builtin_processor(revision, task, path)  # Making it reads the configuration, and may refuse it.
    task.model.engine_for(revision.engine)  # This raises if the task cannot run on that engine.
    return task


def builtin_processor(revision: Revision, task: DetectedTask, path: Path) -> BuiltinProcessor:
    options = {"prompts": revision.prompts or {}}
    return task.processor(Context(path, options=options), revision.trust_remote_code)


def assemble_fine_tune(
    revision: Revision,
    sources: SourceFetcher,
    holds: ExitStack,
    *,
    weights: bool,
    base_shapes: Shapes | None = None,
) -> FineTune:
    file_filter, validate = source_filter(revision, weights=weights), partial(validate_checkpoint, revision)
    return FineTuneFetcher(revision, sources, file_filter, holds, validate, base_shapes).fetch()


def folder_and_task(
    revision: Revision, fine_tune: FineTune, sources: SourceFetcher, holds: ExitStack
) -> tuple[Path, DetectedTask]:
    """Return a fine-tune's folder and task. One that runs on its own reports why in the task's reason."""
    if fine_tune.task:
        return fine_tune.path, fine_tune.task
    path = _with_code(revision, fine_tune.path, sources, holds)
    return path, dataclasses.replace(validate_checkpoint(revision, path), reason=fine_tune.reason)


def _with_code(revision: Revision, path: Path, sources: SourceFetcher, holds: ExitStack) -> Path:
    if not revision.custom_source:
        return path
    code = sources.fetch(revision.custom_source, code_filter(revision), holds)
    return sources.derive(external_code.join(path, code), holds)


def source_filter(revision: Revision, *, weights: bool) -> FileFilter:
    if revision.custom:
        return FileFilter("custom", weights)
    return FileFilter("remote-code" if revision.trust_remote_code else "built-in", weights)


def code_filter(revision: Revision) -> FileFilter:
    """A custom model's code comes with all its files. A checkpoint's may lie beside another's weights."""
    return FileFilter("custom", weights=revision.custom is not None)
