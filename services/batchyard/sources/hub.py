"""Downloads `hf://` sources from the Hugging Face Hub.

The Hugging Face cache is read but never written, because the user's other programs use it too.
"""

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

_LARGE_FILE_BYTES = 10_000_000
_RETRY_SECONDS = 300

_listing_retry_at: dict[str, float] = {}
"""When to try again to list each source whose listing failed.

Without this, every reload of a model would wait for an unreachable hub.
"""


class HubSource(RemoteSource):
    """One commit of a Hub repository.

    The hub's answers about refs and file sizes are saved in `metadata_dir`, so a later start needs no
    network.
    """

    def __init__(self, source: str, metadata_dir: Path) -> None:
        self._repo, _, ref = source.removeprefix("hf://").partition("@")
        self._metadata_dir = metadata_dir
        with _as_load_error(source):
            self._commit = self._resolve(ref or "main")
        self.source = f"hf://{self._repo}@{self._commit}"

    def sizes(self) -> Mapping[str, int]:
        return self._sizes

    def download(self, names: Sequence[str], folder: Path) -> None:
        # The client writes metadata beside its downloads, which must stay out of the entry.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name in names:
                if large := self._sizes[name] > _LARGE_FILE_BYTES:
                    log.info("downloading %s of %s (%d MB)", name, self._repo, self._sizes[name] / 1e6)
                with _as_load_error(self.source):
                    file = hub.hf_hub_download(
                        self._repo,
                        name,
                        revision=self._commit,
                        local_dir=scratch,
                        tqdm_class=_progress_bar(large),
                    )
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, folder / name)

    def external_cache(self) -> Path:
        return self._repo_folder(Path(hub.constants.HF_HUB_CACHE)) / "snapshots" / self._commit

    def _repo_folder(self, cache: Path) -> Path:
        return cache / f"models--{self._repo.replace('/', '--')}"

    def _resolve(self, ref: str) -> str:
        """Return the commit of a branch or tag, from the Hugging Face cache if nothing else knows it."""
        try:
            return hub.resolve_revision(self._repo, revision=ref, cache_dir=self._metadata_dir).resolved
        except errors.RevisionResolutionError:
            with suppress(errors.RevisionResolutionError):
                return hub.resolve_revision(self._repo, revision=ref, local_files_only=True).resolved
            raise

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """Return the file sizes from the saved listing, else the hub, else the Hugging Face cache."""
        listing = self._repo_folder(self._metadata_dir) / "listings" / f"{self._commit}.json"
        with suppress(OSError, ValueError):
            return dict(json.loads(listing.read_bytes()))
        # Another program may have filled the cache, as is done for a machine with no network.
        snapshot = self.external_cache()
        files = (file for file in snapshot.rglob("*") if file.is_file())
        present = {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}
        if present and time.monotonic() < _listing_retry_at.get(self.source, 0):
            return present
        try:
            with _as_load_error(self.source):
                sizes = self._list_files()
        except LoadError as error:
            if not present:
                raise
            log.warning("cannot list the files of %s, so using those on disk: %s", self._repo, error)
            _listing_retry_at[self.source] = time.monotonic() + _RETRY_SECONDS
            return present
        with suppress(OSError):  # A read-only folder is fine: the listing is just not saved.
            listing.parent.mkdir(parents=True, exist_ok=True)
            draft = listing.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps(sizes))
            draft.replace(listing)
        return sizes

    def _list_files(self) -> dict[str, int]:
        try:
            tree = list(hub.list_repo_tree(self._repo, revision=self._commit, recursive=True))
        except errors.HfHubHTTPError as error:
            # Some mirrors list only the default branch, which is enough if it is at this commit.
            if error.response.status_code != 404 or self._resolve("main") != self._commit:
                raise
            tree = list(hub.list_repo_tree(self._repo, recursive=True))
        return {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}


def _progress_bar(shown: bool) -> type:
    class DownloadBar(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            # With disable=None, tqdm draws on a terminal and writes nothing to a log.
            super().__init__(*arguments, **{**options, "disable": None if shown else True})  # type: ignore[no-untyped-call]

    return DownloadBar


@contextmanager
def _as_load_error(source: str) -> Iterator[None]:
    """Turn the client's errors into LoadErrors that say what to do and quote no secret."""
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
