"""From a `source` to its files: where they lie if that is this machine, and else by way of the store.

A source's files with and without its weights are two entries, so that a worker which keeps a processor does
not keep the weights on disk as well.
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
    """Its methods raise LoadError, and may be called by several threads and processes at once."""

    store: DiskStore
    claims: Path | None
    read_files: ReadFiles

    def inspect(self, source: str, need: FileFilter, names: Collection[str]) -> tuple[str, dict[str, bytes]]:
        """The source fixed to the files that it has now, and the contents of those named that are there."""
        with self._explained(source):
            if folder := self._in_place(source):
                if not any(folder.iterdir()):
                    raise LoadError(f"{source} is empty")
                return source, _read(folder, names)
            remote = self._remote(source)
            if (entry := self._entry(remote, need)).is_dir():
                with closing(self.store.hold(entry)):
                    if entry.is_dir():
                        return remote.source, _read(entry, names)
            sizes = _sizes(remote)
            with tempfile.TemporaryDirectory() as scratch:
                _fill(Path(scratch), [name for name in names if name in sizes], remote, None)
                return remote.source, _read(Path(scratch), names)

    def fetch(self, source: str, need: FileFilter, holds: ExitStack) -> Path:
        """The folder with the files. It stays until `holds` is closed."""
        with self._explained(source):
            if folder := self._in_place(source):
                return folder
            remote = self._remote(source)
            entry = self._entry(remote, need)
            holds.callback(self.store.hold(entry).close)
            if entry.is_dir():
                return entry
            sibling = self._entry(remote, replace(need, weights=not need.weights))
            with closing(self.store.hold(sibling)):
                return self._download(remote, need, entry, sibling)

    def _download(self, remote: RemoteSource, need: FileFilter, entry: Path, sibling: Path) -> Path:
        """`sibling` is the source's other entry, with or without the weights. It lends what it has."""
        if sibling.is_dir() and not need.weights:  # it has them all, so the source need not be asked
            sizes: Mapping[str, int] = {
                file.relative_to(sibling).as_posix(): file.stat().st_size for file in files_in(sibling)
            }
        else:
            sizes = _sizes(remote)
        names = list(sizes) if isinstance(remote, ConfigMapSource) else select_files(sizes, need)
        elsewhere = remote.copy_elsewhere()
        if names and elsewhere and all((elsewhere / name).is_file() for name in names):
            return elsewhere
        with self.store.writing(entry) as draft:
            if not entry.is_dir():
                self.store.reserve(entry, sum(sizes[name] for name in names), remote.source)
                _fill(draft, names, remote, sibling)
                publish(draft)
        return entry

    def _in_place(self, source: str) -> Path | None:
        """The source's own folder, if that is on this machine."""
        scheme, _, location = source.partition("://")
        if scheme not in ("pvc", "file"):
            return None
        if scheme == "pvc" and self.claims is None:
            raise LoadError(f"{source} is not mounted: set BATCHYARD_CLAIMS_DIR to the folder of claims")
        folder = self.claims / location if scheme == "pvc" and self.claims else Path(location)
        if not folder.is_dir():
            raise LoadError(f"{source} {'is not a folder' if folder.exists() else 'does not exist'}")
        return folder

    def _remote(self, source: str) -> RemoteSource:
        if source.startswith("hf://"):
            from batchyard.sources.hub import HubSource

            return HubSource(source, self.store.root / "hub")
        if source.startswith("s3://"):
            from batchyard.sources.s3 import S3Source

            return S3Source(source)
        return ConfigMapSource(source, self.read_files)

    def _entry(self, remote: RemoteSource, need: FileFilter) -> Path:
        # A ConfigMap is small and comes whole, so one copy serves every stage.
        is_whole = isinstance(remote, ConfigMapSource)
        key = remote.source if is_whole else f"{need.reader} {need.weights} {remote.source}"
        label = "-".join(re.findall("[A-Za-z0-9]+", remote.source.rpartition("@")[0]))[:80]
        return self.store.downloads / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    @contextmanager
    def _explained(self, source: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if source.startswith(("pvc://", "file://")):
                fault = "cannot be read"
            else:
                fault = f"cannot be stored: {self.store.root} must be writable"
            raise LoadError(f"{source} {fault}. {describe(error)}") from None


def _sizes(remote: RemoteSource) -> Mapping[str, int]:
    if not (sizes := remote.sizes()):
        raise LoadError(f"{remote.source} holds no files")
    check_names(remote.source, sizes)
    return sizes


def _read(folder: Path, names: Collection[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def _fill(folder: Path, names: Sequence[str], remote: RemoteSource, sibling: Path | None) -> None:
    """Downloads only what this machine does not have."""
    lenders = [each for each in (sibling, remote.copy_elsewhere()) if each]
    missing = [name for name in names if not any(_borrow(each / name, folder / name) for each in lenders)]
    if missing:
        remote.download(missing, folder)


def _borrow(file: Path, copy: Path) -> bool:
    if not file.is_file():
        return False
    copy.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # it is on another file system, or one with no links
        os.link(file.resolve(), copy)
        return True
    shutil.copyfile(file, copy)
    return True
