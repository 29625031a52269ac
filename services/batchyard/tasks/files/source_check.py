"""Decides, when a source is checked, whether it holds a model file, and which task that file has."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchyard.errors import LoadError
from batchyard.messages import TABULAR, Revision
from batchyard.sources.file_filter import WEIGHT_SUFFIXES
from batchyard.sources.listing import Listing
from batchyard.tasks.checkpoints.weights import check_file
from batchyard.tasks.files import discovery, formats
from batchyard.tasks.files.discovery import ModelFile
from batchyard.tasks.files.formats import SUFFIXES, Format

CHECKED_BYTES = 128 * 2**20
"""The largest remote source that a check downloads. Of a larger one, it reads the ends of the model."""

_CHECKPOINT_KEYS = {"model_type", "architectures", "architecture"}


def has_unrelated_config(folder: Path, listing: Listing | None) -> bool:
    """Return whether a config.json is only a training script's, beside a model file."""
    if listing and discovery.surely_holds_model(listing.sizes) and "modules.json" not in listing.sizes:
        if WEIGHT_SUFFIXES.isdisjoint(Path(name).suffix for name in listing.sizes):
            return True
        with suppress(OSError, ValueError, TypeError):
            return not _CHECKPOINT_KEYS.intersection(json.loads((folder / "config.json").read_bytes()))
    return False


def task_of(draft: Revision, listing: Listing | None, fetch: Callable[[], Path]) -> str:
    """Return the task of a source that is no checkpoint. `fetch` downloads it. Raises LoadError."""
    is_local = draft.source.startswith(("file://", "pvc://"))
    if listing and not is_local and sum(listing.sizes.values()) > CHECKED_BYTES:
        return _check_spec(draft, *_guess(listing, draft.trust_remote_code))
    return check(draft, fetch()).format.task


def check(revision: Revision, folder: Path) -> ModelFile:
    """Return the model file in a folder. Raises LoadError if it is faulty, or does not suit the spec."""
    found = discovery.find(folder, revision.trust_remote_code)
    _check_spec(revision, found.name, found.format.task)
    return found


def _guess(listing: Listing, trusted: bool) -> tuple[str, str]:
    """Return a model's name and task, from the names of the files and the first bytes of a few."""

    def is_tabular(name: str) -> bool:
        beginning = listing.read(name, 0, min(formats.BEGINNING_BYTES, listing.sizes[name]))
        found = formats.sniff_beginning(beginning or b"")
        return found.task == TABULAR if found else beginning is None and len(listing.sizes) == 1

    name = discovery.guess(listing.sizes, is_tabular)
    expected = SUFFIXES.get(Path(name).suffix.lower(), (Format.XGBOOST,))[0]
    formats.refuse_pickle(name, expected, trusted)
    check_file(name, listing)
    return name, expected.task


def _check_spec(revision: Revision, name: str, task: str) -> str:
    """Return the task of the file `name`. Raises LoadError if the spec asks for what the file cannot do."""
    if revision.task not in (None, task):
        raise LoadError(f"{name} has the task {task}, and cannot do {revision.task}: leave out spec.task")
    if revision.precision != "auto" or revision.prompts:
        raise LoadError(f"{name} runs as it was saved: leave out spec.precision and spec.prompts")
    return task
