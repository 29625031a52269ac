"""Downloads `hf://` sources from the Hugging Face Hub.

The Hugging Face cache is read but never written, because the user's other programs use it too.
"""

import hashlib
import logging
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from batchyard.errors import LoadError
from batchyard.sources.file_filter import name_under
from batchyard.sources.local_files import has_size, link_or_copy, measure_sizes
from batchyard.sources.records import read_record, save_bytes, save_record
from batchyard.sources.remote import ListedSource, SourceUnavailable, error_for_status, without_secrets
from batchyard.sources.threads import run_with_timeout

log = logging.getLogger(__name__)

_COMMIT = re.compile("[0-9a-f]{40}")
_LARGE_FILE_BYTES = 10_000_000
_LISTING_SECONDS = 60
_RETRY_SECONDS = 300

_listing_retry_at: dict[str, float] = {}
"""When to try again to list each source whose listing failed.

Without this, every reload of a model would wait for an unreachable hub.
"""


class HubSource(ListedSource):
    """One commit of a Hub repository, or one folder or file of it.

    The hub's answers about refs, file sizes and hashes are saved in `metadata_dir`, so a later start needs no
    network.
    """

    def __init__(self, source: str, metadata_dir: Path) -> None:
        location, _, ref = source.removeprefix("hf://").partition("@")
        owner, name, *path = location.split("/")
        self._repo, self._path = f"{owner}/{name}", "/".join(path).rstrip("/")
        repo_folder = f"models--{owner}--{name}"
        self._metadata = metadata_dir / repo_folder
        self._hf_cache = Path(hub.constants.HF_HUB_CACHE, repo_folder)
        try:
            self._commit = self._resolve(source, ref or "main")
        except SourceUnavailable as outage:
            commit = self._saved_commit(ref or "main")
            outage.last_known = commit and f"hf://{location}@{commit}"
            raise
        self._snapshot = self._hf_cache / "snapshots" / self._commit
        self._hashes_file = self._metadata / "hashes" / f"{self._commit}.json"
        self.source = f"hf://{location}@{self._commit}"
        # On Python 3.11, `cached_property` would make one slow listing hold up every other source.
        self._paths, self._repo_sizes = cache(self._find_paths), cache(self._find_repo_sizes)

    def sizes(self) -> Mapping[str, int]:
        return {name: self._repo_sizes()[path] for name, path in self._paths().items()}

    def download(self, names: Sequence[str], folder: Path) -> None:
        hashes = read_record(self._hashes_file, dict[str, str]) or {}
        # The client writes metadata beside its downloads, which must stay out of the entry.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name in names:
                path = self._paths()[name]
                if has_size(self._snapshot / path, self._repo_sizes()[path]):
                    link_or_copy(self._snapshot / path, folder / name)
                else:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self._download_file(path, hashes.get(path), scratch), folder / name)

    def external_cache(self) -> Path | None:
        """Return the folder in the Hugging Face cache. One file has none, as it must have no neighbours."""
        folder = self._snapshot / self._path
        return folder if folder.is_dir() else None

    def _download_file(self, path: str, sha256: str | None, scratch: str) -> Path:
        if large := self._repo_sizes()[path] > _LARGE_FILE_BYTES:
            log.info("downloading %s of %s (%d MB)", path, self._repo, self._repo_sizes()[path] / 1e6)
        with _as_load_error(self.source):
            # Naming a cache keeps the client from copying a damaged file out of the user's.
            file = hub.hf_hub_download(
                self._repo,
                path,
                revision=self._commit,
                local_dir=scratch,
                cache_dir=scratch,
                tqdm_class=_progress_bar(large),
            )
        with Path(file).open("rb") as content:
            if sha256 and hashlib.file_digest(content, "sha256").hexdigest() != sha256:
                raise LoadError(f"{self.source}: {path!r} did not arrive with the SHA-256 that was listed")
        return Path(file)

    def _resolve(self, source: str, ref: str) -> str:
        """Return the commit that a branch or tag names now. In offline mode, that is the saved one."""
        if _COMMIT.fullmatch(ref):
            return ref
        if ".." in ref or ref.startswith("/"):  # Git allows neither, and a ref becomes a file's name.
            raise LoadError(f"{source}: the repository has no such branch, tag or commit")
        if hub.is_offline_mode() and (saved := self._saved_commit(ref)):
            return saved
        with _as_load_error(source):
            commit = str(hub.model_info(self._repo, revision=ref, timeout=10).sha)
        if not _COMMIT.fullmatch(commit):
            raise LoadError(f"{source} could not be fetched: the hub named no commit")
        save_bytes(self._metadata / "refs" / ref, commit.encode())
        return commit

    def _saved_commit(self, ref: str) -> str | None:
        for folder in (self._metadata, self._hf_cache):
            with suppress(OSError, ValueError):
                if _COMMIT.fullmatch(commit := (folder / "refs" / ref).read_text().strip()):
                    return commit
        return None

    def _find_paths(self) -> dict[str, str]:
        """Return the path in the repository of each of the source's files, by name."""
        paths = {
            name: path for path in self._repo_sizes() if (name := name_under(self._path, path)) is not None
        }
        if self._path and not paths:
            raise LoadError(f"{self.source}: the repository has no folder or file {self._path!r}")
        return paths

    def _find_repo_sizes(self) -> dict[str, int]:
        """Return the file sizes from the saved listing, else the hub, else the Hugging Face cache."""
        listing = self._metadata / "listings" / f"{self._commit}.json"
        if sizes := read_record(listing, dict[str, int]):
            return sizes
        # Another program may have filled the cache, as is done for a machine with no network.
        present, self.is_listing_certain = measure_sizes(self._snapshot), False
        if present and time.monotonic() < _listing_retry_at.get(self.source, 0):
            return present
        try:
            with _as_load_error(self.source):
                # The client sets no timeout here.
                files = run_with_timeout(_LISTING_SECONDS, self._list_files)
        except LoadError as error:
            if not present:
                raise
            log.warning("cannot list the files of %s, so using those on disk: %s", self._repo, error)
            _listing_retry_at[self.source] = time.monotonic() + _RETRY_SECONDS
            return present
        sizes, self.is_listing_certain = {file.path: file.size for file in files}, True
        save_record(self._hashes_file, {file.path: file.lfs.sha256 for file in files if file.lfs})
        save_record(listing, sizes)
        return sizes

    def _list_files(self) -> list[hub.RepoFile]:
        try:
            tree = list(hub.list_repo_tree(self._repo, revision=self._commit, recursive=True))
        except errors.HfHubHTTPError as error:
            # Some mirrors list only the default branch, which is enough if it is at this commit.
            if error.response.status_code != 404 or self._resolve(self.source, "main") != self._commit:
                raise
            tree = list(hub.list_repo_tree(self._repo, recursive=True))
        return [entry for entry in tree if isinstance(entry, hub.RepoFile)]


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
    except LoadError:
        raise
    except errors.RevisionNotFoundError:
        raise LoadError(f"{source}: the repository has no such branch, tag or commit") from None
    except errors.GatedRepoError:
        account = (
            "as the owner of HF_TOKEN" if hub.get_token() else "and set HF_TOKEN to that account's token"
        )
        raise LoadError(f"{source} is gated: ask for access on its page on the hub, {account}") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            message = f"{source} could not be fetched: the hub answered HTTP {status}"
            raise error_for_status(status)(message) from None
        advice = "that HF_TOKEN may read it" if hub.get_token() else "set HF_TOKEN if it is private"
        raise LoadError(
            f"{source} was not found or was refused (HTTP {status}): check the name, and {advice}"
        ) from None
    except Exception as error:
        kind = SourceUnavailable if isinstance(error, httpx2.TransportError | TimeoutError) else LoadError
        raise kind(f"{source} could not be fetched: {without_secrets(error)}") from None
