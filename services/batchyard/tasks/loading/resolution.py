"""Resolves a new spec: fixes its sources to one version, and finds its task without loading any weights."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from batchyard.messages import Revision, SourceResolution
from batchyard.settings import Settings
from batchyard.sources.config_map import ReadFiles
from batchyard.sources.fetcher import SourceFetcher
from batchyard.sources.file_filter import ALL_FILES
from batchyard.sources.listing import Listing
from batchyard.tasks.checkpoints import external_code
from batchyard.tasks.checkpoints.config import ADAPTER_CONFIG
from batchyard.tasks.checkpoints.weights import check_weights
from batchyard.tasks.detection import CONFIG_FILES
from batchyard.tasks.files import source_check
from batchyard.tasks.finetunes import fetching
from batchyard.tasks.finetunes.bases import resolve_base
from batchyard.tasks.loading.configs import disk_store
from batchyard.tasks.loading.folders import (
    assemble_fine_tune,
    code_filter,
    fetch_checkpoint,
    folder_and_task,
    source_filter,
    validate_checkpoint,
)


def resolve(draft: Revision, settings: Settings, read_files: ReadFiles) -> SourceResolution:
    """Fix the source to one version, and find out all that can be known without its weights.

    `draft` is a revision whose sources are still as the spec wrote them. Raises LoadError if the model could
    not be served.
    """
    sources = SourceFetcher(disk_store(settings), settings.claims_dir, read_files, draft.pool)
    with ExitStack() as holds:
        source, listing, outage = sources.inspect(draft.source, source_filter(draft, weights=False), holds)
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
            path = fetch_checkpoint(resolved, sources, holds, weights=False)
            task = validate_checkpoint(resolved, path)
            if listing:
                check_weights(path, listing, draft.precision, takes_onnx=task.model.takes_onnx_weights)
            found = replace(found, task=task.name, embeds=task.embeds)
        else:
            download = partial(sources.fetch, source, ALL_FILES, holds)
            found = SourceResolution(source, source_check.task_of(draft, listing, download))
        return replace(found, error=outage or found.error)


def _is_adapter_alone(
    draft: Revision, listing: Listing | None, sources: SourceFetcher, holds: ExitStack
) -> bool:
    if draft.is_file:
        return False
    if listing:
        return fetching.is_adapter_alone(listing.sizes)
    path = sources.fetch(draft.source, source_filter(draft, weights=False), holds)
    return (path / ADAPTER_CONFIG).exists() and not (path / "config.json").exists()


def _resolve_fine_tune(
    draft: Revision, listing: Listing | None, sources: SourceFetcher, holds: ExitStack
) -> SourceResolution:
    file_filter = source_filter(draft, weights=False)
    own = sources.fetch(draft.source, file_filter, holds)
    base = resolve_base(draft.base or None, own, sources, file_filter, holds)
    draft = replace(draft, base=base.source)
    found = SourceResolution(draft.source)
    fine_tune = assemble_fine_tune(draft, sources, holds, weights=False, base_shapes=base.shapes)
    if not fine_tune.member:
        found = _resolve_code(draft, _code_repository(draft, fine_tune.path), sources, holds)
        draft = replace(draft, code_source=found.custom_source or UNSET)
    _, task = folder_and_task(draft, fine_tune, sources, holds)
    if listing and not (own / ADAPTER_CONFIG).exists():
        check_weights(own, listing, draft.precision, takes_onnx=False)
    return replace(
        found, task=task.name, embeds=task.embeds, base=base.source, error=base.outage or found.error
    )


def _resolve_code(
    revision: Revision, code_source: str | None, sources: SourceFetcher, holds: ExitStack
) -> SourceResolution:
    """Return the revision's source with that of its code, if the code has one, fixed to a version."""
    if not code_source:
        return SourceResolution(revision.source, revision.task)
    code = sources.inspect(code_source, code_filter(revision), holds)
    return SourceResolution(revision.source, revision.task, error=code.outage, custom_source=code.source)


def _checkpoint_folder(
    draft: Revision, listing: Listing | None, sources: SourceFetcher, holds: ExitStack
) -> Path | None:
    """Return a folder with a checkpoint's small files, or None if the source can only be a model file."""
    if draft.is_file or (listing and listing.sizes.keys().isdisjoint(CONFIG_FILES)):
        return None
    path = sources.fetch(draft.source, source_filter(draft, weights=False), holds)
    has_config = any((path / name).is_file() for name in CONFIG_FILES)
    return path if has_config and not source_check.has_unrelated_config(path, listing) else None


def _code_repository(draft: Revision, path: Path) -> str | None:
    """Return the other repository that a trusted checkpoint's code is in, at the commit it had before."""
    repository = external_code.find_repository(path) if draft.trust_remote_code else None
    known = draft.custom_source
    return known if known and known.partition("@")[0] == repository else repository
