"""`hf://` sources. The Hugging Face cache belongs to the user's other programs too, so it is only read."""

import json
import logging
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from batchyard.errors import LoadError
from batchyard.sources.remote import RemoteSource, without_secrets

log = logging.getLogger(__name__)

_LARGE_BYTES = 10_000_000
_RETRY_SECONDS = 300

_unlisted_until: dict[str, float] = {}
"""By source. Without it, every reload of a model would wait for a hub that is away."""


class HubSource(RemoteSource):
    """`notes` is a folder for what the hub has said, so that a later start needs no network."""

    def __init__(self, source: str, notes: Path) -> None:
        self._repo, _, ref = source.removeprefix("hf://").partition("@")
        self._notes = notes
        with _explained(source):
            self._commit = self._resolve(ref or "main")
        self.source = f"hf://{self._repo}@{self._commit}"

    def sizes(self) -> Mapping[str, int]:
        return self._sizes

    def download(self, names: Sequence[str], folder: Path) -> None:
        # The client leaves notes of its own beside what it downloads.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name in names:
                if large := self._sizes[name] > _LARGE_BYTES:
                    log.info("downloading %s of %s (%d MB)", name, self._repo, self._sizes[name] / 1e6)
                with _explained(self.source):
                    file = hub.hf_hub_download(
                        self._repo, name, revision=self._commit, local_dir=scratch, tqdm_class=_bar(large)
                    )
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, folder / name)

    def copy_elsewhere(self) -> Path:
        return self._within(Path(hub.constants.HF_HUB_CACHE)) / "snapshots" / self._commit

    def _within(self, cache: Path) -> Path:
        return cache / f"models--{self._repo.replace('/', '--')}"

    def _resolve(self, ref: str) -> str:
        try:
            return hub.resolve_revision(self._repo, revision=ref, cache_dir=self._notes).resolved
        except errors.RevisionResolutionError:
            with suppress(errors.RevisionResolutionError):
                return hub.resolve_revision(self._repo, revision=ref, local_files_only=True).resolved
            raise

    @cached_property
    def _sizes(self) -> dict[str, int]:
        # Version 0.1 kept its listings in the Hugging Face cache.
        ours, earlier = (
            self._within(cache) / "listings" / f"{self._commit}.json"
            for cache in (self._notes, Path(hub.constants.HF_HUB_CACHE))
        )
        for listing in (ours, earlier):
            with suppress(OSError, ValueError):
                return dict(json.loads(listing.read_bytes()))
        # Another program may have filled the cache, as is done for a machine with no network.
        snapshot = self.copy_elsewhere()
        files = (file for file in snapshot.rglob("*") if file.is_file())
        present = {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}
        if present and time.monotonic() < _unlisted_until.get(self.source, 0):
            return present
        try:
            with _explained(self.source):
                sizes = self._ask_for_sizes()
        except LoadError as error:
            if not present:
                raise
            log.warning("cannot list the files of %s, so using those on disk: %s", self._repo, error)
            _unlisted_until[self.source] = time.monotonic() + _RETRY_SECONDS
            return present
        with suppress(OSError):  # a read-only cache still serves
            ours.parent.mkdir(parents=True, exist_ok=True)
            draft = ours.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps(sizes))
            draft.replace(ours)
        return sizes

    def _ask_for_sizes(self) -> dict[str, int]:
        try:
            tree = list(hub.list_repo_tree(self._repo, revision=self._commit, recursive=True))
        except errors.HfHubHTTPError as error:
            # Some mirrors list only the default branch, which will do while it stands at this commit.
            if error.response.status_code != 404 or self._resolve("main") != self._commit:
                raise
            tree = list(hub.list_repo_tree(self._repo, recursive=True))
        return {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}


def _bar(shown: bool) -> type:
    class Bar(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            # None draws the bar on a terminal, and keeps it out of a log.
            super().__init__(*arguments, **{**options, "disable": None if shown else True})  # type: ignore[no-untyped-call]

    return Bar


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError:
        raise LoadError(f"{source}: the repository has no such branch, tag or commit") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise LoadError(f"{source} could not be fetched: the hub answered HTTP {status}") from None
        advice = "that HF_TOKEN may read it" if hub.get_token() else "set HF_TOKEN if it is private"
        raise LoadError(
            f"{source} was not found or was refused (HTTP {status}): check the name, and {advice}"
        ) from None
    except Exception as error:
        raise LoadError(f"{source} could not be fetched: {without_secrets(error)}") from None
