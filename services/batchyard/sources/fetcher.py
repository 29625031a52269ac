"""Finds the files of a `source`: in place if they are on this machine, and otherwise by downloading them."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from batchyard.errors import LoadError, describe
from batchyard.sources.config_map import ConfigMapSource, ReadFiles
from batchyard.sources.download import Download
from batchyard.sources.file_filter import FileFilter
from batchyard.sources.listing import Listing
from batchyard.sources.records import read_record, save_record
from batchyard.sources.remote import RemoteSource, SourceUnavailable
from batchyard.sources.store import DiskStore, publish

log = logging.getLogger(__name__)


class Inspection(NamedTuple):
    source: str
    """The source, fixed to a commit or digest."""
    listing: Listing | None
    """The source's files, or None if they cannot be listed now."""
    outage: str | None = None
    """Why the source could not be asked, if `source` is only the version that it had before."""


@dataclass(frozen=True)
class SourceFetcher:
    """Resolves one pool's sources, and downloads their files into the disk store.

    It keeps no state of its own, so any number of threads and processes may use it at once. Every method
    reports a failure as a LoadError.
    """

    store: DiskStore
    claims_dir: Path | None
    """The folder under which the PersistentVolumeClaims of `pvc://` sources are mounted."""
    read_files: ReadFiles
    pool: str
    """The pool's name. Pools may share a store, and one source may mean another server in each of them."""

    def inspect(self, source: str, file_filter: FileFilter, holds: ExitStack) -> Inspection:
        """Resolve a source and list its files, without downloading them where that can be."""
        with self._as_load_error(source):
            if path := self._local_path(source):
                if path.is_dir() and not any(path.iterdir()):
                    raise LoadError(f"{source} is empty")
                # Only a custom model's own code knows which of its files matter.
                return Inspection(source, None if file_filter.reader == "custom" else Listing.of_path(path))
            remote, outage = self._resolve(source)
            return Inspection(remote.source, Download(self.store, remote, file_filter).listing(holds), outage)

    def fetch(self, source: str, file_filter: FileFilter, holds: ExitStack) -> Path:
        """Return a folder with the source's files. The folder is not evicted until `holds` is closed."""
        with self._as_load_error(source):
            if path := self._local_path(source):
                return self._folder_with(path, holds) if path.is_file() else path
            remote, _ = self._resolve(source)
            return Download(self.store, remote, file_filter).fetch(holds)

    def _local_path(self, source: str) -> Path | None:
        """Return the folder or file of a `pvc://` or `file://` source, or None for a remote source."""
        scheme, _, location = source.partition("://")
        if scheme not in ("pvc", "file"):
            return None
        if scheme == "pvc" and self.claims_dir is None:
            raise LoadError(f"{source} is not mounted: set BATCHYARD_CLAIMS_DIR to the folder of claims")
        path = self.claims_dir / location if scheme == "pvc" and self.claims_dir else Path(location)
        if not (path.is_dir() or path.is_file()):
            raise LoadError(f"{source} {'is not a folder or a file' if path.exists() else 'does not exist'}")
        return path

    def derive(self, files: Mapping[str, Path | bytes], holds: ExitStack) -> Path:
        """Return a folder of the store in which each name links to a local file, or has the given bytes."""
        facts = sorted((name, each) for name, each in files.items())
        with self._as_load_error("the folder that joins the checkpoint's parts"):
            return self._entry(f"derived-{_digest(repr(facts))}", files, holds)

    def _folder_with(self, file: Path, holds: ExitStack) -> Path:
        """Return a folder with a link to one local file, so that a model does not see its neighbours."""
        return self._entry(f"file-{_digest(str(file.absolute()))}", {file.name: file}, holds)

    def _entry(self, name: str, files: Mapping[str, Path | bytes], holds: ExitStack) -> Path:
        entry = self.store.downloads / name
        holds.callback(self.store.hold(entry).close)
        if not all((entry / each).exists() for each in files):
            with self.store.writing(entry) as draft:
                for each, content in files.items():
                    (draft / each).parent.mkdir(parents=True, exist_ok=True)
                    if isinstance(content, Path):
                        (draft / each).symlink_to(content.absolute())
                    else:
                        (draft / each).write_bytes(content)
                publish(draft)
        return entry

    def _resolve(self, source: str) -> tuple[RemoteSource, str | None]:
        """Open a source at its current version or, with the reason, at the version that it last had."""
        record = self.store.root / "versions" / f"{_digest(f'{self.pool} {source}')}.json"
        try:
            remote = self._open(source)
        except SourceUnavailable as outage:
            if last_known := outage.last_known or read_record(record, str):
                with suppress(SourceUnavailable):
                    remote = self._open(last_known)
                    log.warning("%s. Its last known version is %s", outage, last_known)
                    return remote, describe(outage)
            raise
        if remote.source != source:
            save_record(record, remote.source)
        return remote, None

    def _open(self, source: str) -> RemoteSource:
        if source.startswith("hf://"):
            from batchyard.sources.hub import HubSource

            return HubSource(source, self.store.root / "hub")
        if source.startswith(("s3://", "gs://", "az://")):
            from batchyard.sources.buckets.source import open_bucket

            return open_bucket(source)
        if source.startswith("oci://"):
            from batchyard.sources.oci.source import open_artifact

            return open_artifact(source, self.store.root / "oci")
        return ConfigMapSource(source, self.read_files)

    @contextmanager
    def _as_load_error(self, source: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_ours = str(error.filename2 or error.filename).startswith(str(self.store.root))
            if source.startswith(("pvc://", "file://")) and not is_ours:
                problem = "cannot be read"
            else:
                problem = f"cannot be stored: {self.store.root} must be writable"
            raise LoadError(f"{source} {problem}. {describe(error)}") from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]
