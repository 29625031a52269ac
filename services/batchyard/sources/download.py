"""Brings a resolved source into the disk store, and repairs its entry if that has lost files.

A source can have two entries, one with its weights and one without. A worker that keeps a processor loaded
therefore does not keep the weights on disk as well. Each is the other's sibling, and a file that one has is
linked into the other.
"""

import hashlib
import logging
import re
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from batchyard.errors import BatchyardError, LoadError, describe
from batchyard.sources.file_filter import (
    ALL_FILES,
    FileFilter,
    check_names,
    select_files,
    shard_indexes,
    shards_of,
)
from batchyard.sources.integrity import damaged_files, record_sizes, recorded_sizes
from batchyard.sources.listing import Listing
from batchyard.sources.local_files import has_size, link_or_copy, measure_sizes
from batchyard.sources.remote import ArchivedSource, ListedSource, RemoteSource
from batchyard.sources.store import DiskStore, publish
from batchyard.sources.threads import run_with_timeout

log = logging.getLogger(__name__)

_CHECK_SECONDS = 5
"""How long a load waits to learn what an entry with no record should hold."""
_RETRY_SECONDS = 300
_listing_retry_at: dict[Path, float] = {}
"""When to try again to learn what an entry with no record should hold, so that no reload waits for that."""


class Download:
    """The files that one filter selects from one resolved source.

    An instance lives for one call, on one thread. Only one process writes an entry, while the others wait,
    and none ever sees a partial file. A source is not contacted for an entry that is whole.
    """

    def __init__(self, store: DiskStore, remote: RemoteSource, file_filter: FileFilter) -> None:
        self._store, self._remote, self._filter = store, remote, file_filter
        self._entry = self._entry_path(file_filter)
        self._sibling = self._entry_path(replace(file_filter, weights=not file_filter.weights))

    def fetch(self, holds: ExitStack) -> Path:
        """Return a folder with the files. It is not evicted until `holds` is closed."""
        holds.callback(self._store.hold(self._entry).close)
        if self._is_whole(self._entry, self._filter):
            return self._entry
        with closing(self._store.hold(self._sibling)):
            if isinstance(self._remote, ArchivedSource):
                return self._unpack(self._remote)
            return self._download(self._remote)

    def listing(self, holds: ExitStack) -> Listing | None:
        """Describe the source's files, with as little downloading as possible.

        Return None if the source cannot tell, but this machine has served it before. Another pod may still
        have the weights. The listing can be read until `holds` is closed.
        """
        if isinstance(self._remote, ArchivedSource):  # Every filter shares its one entry.
            return Listing.of_path(self.fetch(holds))
        for file_filter in (replace(self._filter, weights=True), ALL_FILES):
            if self._entry_path(file_filter).is_dir():
                return Listing.of_path(Download(self._store, self._remote, file_filter).fetch(holds))
        if not self._entry_path(replace(self._filter, weights=False)).is_dir():
            sizes = _checked_listing(self._remote)
        else:
            try:
                sizes = run_with_timeout(_CHECK_SECONDS, partial(_checked_listing, self._remote))
            except (BatchyardError, TimeoutError):
                return None
        return Listing(sizes, self._remote.read_range) if self._remote.is_listing_certain else None

    def _entry_path(self, file_filter: FileFilter) -> Path:
        """Return an entry's folder. Its name must not change, or an upgrade would download it again."""
        source = self._remote.source
        key = f"{file_filter.reader} {file_filter.weights} {source}" if self._remote.is_filtered else source
        label = "-".join(re.findall("[A-Za-z0-9]+", source.rpartition("@")[0]))[:80]
        return self._store.downloads / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    def _is_whole(self, entry: Path, file_filter: FileFilter) -> bool:
        """Return whether an entry exists and has all its files.

        An entry with no record, such as one that an older version wrote, is compared with the source's
        listing. If there is none to be had, the entry is trusted.
        """
        if not entry.is_dir():
            return False
        sizes = recorded_sizes(entry)
        if sizes is None:
            if isinstance(self._remote, ArchivedSource):
                return False  # Every version that unpacks a source also records it.
            sizes = self._learn_sizes(self._remote, entry, file_filter)
        if damaged := damaged_files(entry, sizes):
            log.warning("%s is missing or has the wrong size", entry / damaged[0])
        return not damaged

    def _learn_sizes(self, remote: ListedSource, entry: Path, file_filter: FileFilter) -> Mapping[str, int]:
        """Return and record what an entry should hold, or nothing if the source does not tell soon."""

        def learn() -> Mapping[str, int]:
            sizes = self._select(remote, _checked_listing(remote), file_filter)
            if remote.is_listing_certain:
                record_sizes(entry, sizes)
            return sizes

        if time.monotonic() >= _listing_retry_at.get(entry, 0):
            try:
                return run_with_timeout(_CHECK_SECONDS, learn)
            except (BatchyardError, TimeoutError) as error:
                log.warning("using %s without checking that it is whole: %s", entry, describe(error))
                _listing_retry_at[entry] = time.monotonic() + _RETRY_SECONDS
        return {}

    def _download(self, remote: ListedSource) -> Path:
        """Fill the entry and return it, or return another program's cache if that has every file."""
        sizes, is_certain = self._wanted_sizes(remote)
        external = remote.external_cache()
        if sizes and external and not damaged_files(external, sizes):
            return external
        with self._store.writing(self._entry) as draft:
            missing = {name: sizes[name] for name in damaged_files(self._entry, sizes)}
            if missing or not self._entry.is_dir():
                self._store.reserve(self._entry, sum(sizes.values()), remote.source)
                self._populate(remote, draft, missing)
                if is_certain:
                    record_sizes(self._entry, sizes)
                publish(draft)
        return self._entry

    def _unpack(self, remote: ArchivedSource) -> Path:
        with self._store.writing(self._entry) as draft:
            if not self._is_whole(self._entry, self._filter):
                remote.unpack(draft, partial(self._store.reserve, self._entry, what=remote.source))
                record_sizes(self._entry, measure_sizes(draft))
                publish(draft)
        return self._entry

    def _wanted_sizes(self, remote: ListedSource) -> tuple[Mapping[str, int], bool]:
        """Return the sizes of the files that the entry should have, from the disk if that can tell.

        Also return whether they are certain. Those of a sibling that could not be checked are not.
        """
        if self._entry.is_dir() and (sizes := recorded_sizes(self._entry)) is not None:
            return sizes, True
        if not self._filter.weights and self._is_whole(self._sibling, replace(self._filter, weights=True)):
            recorded = recorded_sizes(self._sibling)
            listing = recorded or measure_sizes(self._sibling)
            return self._select(remote, listing, self._filter), bool(recorded)
        return self._select(remote, _checked_listing(remote), self._filter), remote.is_listing_certain

    def _select(
        self, remote: ListedSource, listing: Mapping[str, int], file_filter: FileFilter
    ) -> Mapping[str, int]:
        if not remote.is_filtered:
            return listing
        indexes = self._read_listed(
            remote, {name: listing[name] for name in shard_indexes(listing, file_filter)}
        )
        shards = [shard for name, content in indexes.items() for shard in shards_of(name, content, listing)]
        return {name: listing[name] for name in (*select_files(listing, file_filter), *shards)}

    def _read_listed(self, remote: ListedSource, sizes: Mapping[str, int]) -> dict[str, bytes]:
        if not sizes:
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            self._populate(remote, Path(scratch), sizes)
            return {name: Path(scratch, name).read_bytes() for name in sizes}

    def _populate(self, remote: ListedSource, folder: Path, sizes: Mapping[str, int]) -> None:
        """Put the files in `folder`, and download only those of which this machine has no whole copy."""
        local_folders = [each for each in (self._entry, self._sibling, remote.external_cache()) if each]
        for name, size in sizes.items():
            if found := next((each for each in local_folders if has_size(each / name, size)), None):
                link_or_copy(found / name, folder / name)
        if missing := damaged_files(folder, sizes):
            remote.download(missing, folder)
        if wrong := damaged_files(folder, sizes):
            raise LoadError(f"{remote.source}: {wrong[0]!r} did not arrive with the size that was listed")


def _checked_listing(remote: ListedSource) -> Mapping[str, int]:
    if not (sizes := remote.sizes()):
        raise LoadError(f"{remote.source} holds no files")
    check_names(remote.source, sizes)
    return sizes
