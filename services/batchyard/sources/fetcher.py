"""Finds the files of a `source`: in place if they are on this machine, and otherwise by downloading them.

A downloaded source can have two entries in the store, one with its weights and one without. A worker that
keeps a processor loaded therefore does not keep the weights on disk as well.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from batchyard.errors import LoadError, describe
from batchyard.sources.file_filter import FileFilter, check_names, select_files
from batchyard.sources.remote import ConfigMapSource, ReadFiles, RemoteSource
from batchyard.sources.store import DiskStore, files_in, publish


@dataclass(frozen=True)
class SourceFetcher:
    """Resolves sources, and downloads their files into the disk store.

    It keeps no state of its own, so any number of threads and processes may use it at once. Only one of them
    downloads an entry, while the others wait, and none ever sees a partial folder. Every method reports a
    failure as a LoadError.
    """

    store: DiskStore
    claims_dir: Path | None
    """The folder under which the PersistentVolumeClaims of `pvc://` sources are mounted."""
    read_files: ReadFiles

    def inspect(
        self, source: str, file_filter: FileFilter, names: Collection[str]
    ) -> tuple[str, dict[str, bytes]]:
        """Resolve a source, and read a few of its files without downloading the rest.

        Returns the source fixed to its current commit or digest, and the contents of each of `names` that
        exists.
        """
        with self._as_load_error(source):
            if folder := self._local_folder(source):
                if not any(folder.iterdir()):
                    raise LoadError(f"{source} is empty")
                return source, _read_existing(folder, names)
            remote = self._open_remote(source)
            if (entry := self._entry_path(remote, file_filter)).is_dir():
                with closing(self.store.hold(entry)):
                    if entry.is_dir():
                        return remote.source, _read_existing(entry, names)
            sizes = _checked_sizes(remote)
            with tempfile.TemporaryDirectory() as scratch:
                _populate(Path(scratch), [name for name in names if name in sizes], remote, None)
                return remote.source, _read_existing(Path(scratch), names)

    def fetch(self, source: str, file_filter: FileFilter, holds: ExitStack) -> Path:
        """Return a folder with the source's files. The folder is not evicted until `holds` is closed."""
        with self._as_load_error(source):
            if folder := self._local_folder(source):
                return folder
            remote = self._open_remote(source)
            entry = self._entry_path(remote, file_filter)
            holds.callback(self.store.hold(entry).close)
            if entry.is_dir():
                return entry
            sibling = self._entry_path(remote, replace(file_filter, weights=not file_filter.weights))
            with closing(self.store.hold(sibling)):
                return self._download(remote, file_filter, entry, sibling)

    def _download(self, remote: RemoteSource, file_filter: FileFilter, entry: Path, sibling: Path) -> Path:
        """Create `entry` and return it, or return another program's cache if that has every file.

        `sibling` is the source's other entry, with or without the weights. Its files are reused if it exists.
        """
        # The sibling has every file, so the source is not contacted.
        if sibling.is_dir() and not file_filter.weights:
            sizes: Mapping[str, int] = {
                file.relative_to(sibling).as_posix(): file.stat().st_size for file in files_in(sibling)
            }
        else:
            sizes = _checked_sizes(remote)
        names = list(sizes) if isinstance(remote, ConfigMapSource) else select_files(sizes, file_filter)
        external = remote.external_cache()
        if names and external and all((external / name).is_file() for name in names):
            return external
        with self.store.writing(entry) as draft:
            if not entry.is_dir():
                self.store.reserve(entry, sum(sizes[name] for name in names), remote.source)
                _populate(draft, names, remote, sibling)
                publish(draft)
        return entry

    def _local_folder(self, source: str) -> Path | None:
        """Return the folder of a `pvc://` or `file://` source, or None for a remote source."""
        scheme, _, location = source.partition("://")
        if scheme not in ("pvc", "file"):
            return None
        if scheme == "pvc" and self.claims_dir is None:
            raise LoadError(f"{source} is not mounted: set BATCHYARD_CLAIMS_DIR to the folder of claims")
        folder = self.claims_dir / location if scheme == "pvc" and self.claims_dir else Path(location)
        if not folder.is_dir():
            raise LoadError(f"{source} {'is not a folder' if folder.exists() else 'does not exist'}")
        return folder

    def _open_remote(self, source: str) -> RemoteSource:
        if source.startswith("hf://"):
            from batchyard.sources.hub import HubSource

            return HubSource(source, self.store.root / "hub")
        if source.startswith("s3://"):
            from batchyard.sources.s3 import S3Source

            return S3Source(source)
        return ConfigMapSource(source, self.read_files)

    def _entry_path(self, remote: RemoteSource, file_filter: FileFilter) -> Path:
        """Return the entry's folder. Its name must not change, or an upgrade would download it again."""
        # A ConfigMap is small and is never filtered, so one entry serves every stage.
        is_config_map = isinstance(remote, ConfigMapSource)
        key = (
            remote.source if is_config_map else f"{file_filter.reader} {file_filter.weights} {remote.source}"
        )
        label = "-".join(re.findall("[A-Za-z0-9]+", remote.source.rpartition("@")[0]))[:80]
        return self.store.downloads / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    @contextmanager
    def _as_load_error(self, source: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if source.startswith(("pvc://", "file://")):
                problem = "cannot be read"
            else:
                problem = f"cannot be stored: {self.store.root} must be writable"
            raise LoadError(f"{source} {problem}. {describe(error)}") from None


def _checked_sizes(remote: RemoteSource) -> Mapping[str, int]:
    if not (sizes := remote.sizes()):
        raise LoadError(f"{remote.source} holds no files")
    check_names(remote.source, sizes)
    return sizes


def _read_existing(folder: Path, names: Collection[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def _populate(folder: Path, names: Sequence[str], remote: RemoteSource, sibling: Path | None) -> None:
    """Put the named files in `folder`, and download only those that this machine does not have."""
    local_folders = [each for each in (sibling, remote.external_cache()) if each]
    missing = [
        name for name in names if not any(_link_or_copy(each / name, folder / name) for each in local_folders)
    ]
    if missing:
        remote.download(missing, folder)


def _link_or_copy(file: Path, copy: Path) -> bool:
    """Hard-link or copy a file, and return whether it existed."""
    if not file.is_file():
        return False
    copy.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # Linking fails across file systems, and on those without hard links.
        os.link(file.resolve(), copy)
        return True
    shutil.copyfile(file, copy)
    return True
