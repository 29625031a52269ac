"""Manages the folder of downloads and built engines, which any number of processes share.

An entry is a folder that appears complete, by a rename. It changes only when lost files are put back.
Beside the entry `NAME` are:

- `NAME.hold`, on which every user of the entry has a shared lock. Its modification time is the last use.
- `NAME.lock`, which the entry's one writer locks. It contains the number of bytes that the writer reserved.
- `NAME.draft`, which is the entry while it is being written or deleted.
- `NAME.sizes`, which lists the files of a download. Version 0.1 neither writes nor reads it.

The folder may also have `usage.json`, a running total that saves measuring every entry for each download.

Old and new versions of Batchyard may use one folder at the same time, so this format must not change.
"""

import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from batchyard.errors import DownloadsFull
from batchyard.sources.eviction import StoreEntry, StoreUsage, choose_evictions
from batchyard.sources.local_files import files_in, folder_size
from batchyard.sources.locks import lock, try_lock
from batchyard.sources.records import read_record, save_record

log = logging.getLogger(__name__)

SIZES_SUFFIX = ".sizes"
_ENTRY_NAME = re.compile(r"((?:[\w-]+-)?[0-9a-f]{24})(?:\.hold|\.lock|\.draft|\.sizes)?")
"""Matches the names that the store creates. Anything else in the folder is neither counted nor deleted."""


class EntryHold:
    """A shared lock that keeps an entry from being evicted, until it is closed or this process ends."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file = file
        self._record_use()

    def close(self) -> None:
        self._record_use()
        if self._file:
            self._file.close()

    def _record_use(self) -> None:
        if self._file:
            with suppress(OSError, ValueError):  # The folder may be read-only, or the file already closed.
                os.utime(self._file.fileno())


@dataclass(frozen=True)
class DiskStore:
    """A folder of entries, kept within a size limit by evicting the least recently used.

    To create an entry, `hold` it, enter `writing`, `reserve` its size, fill the draft and `publish` it. All
    state is in files and file locks, so any thread of any process may do this. An entry that is held is never
    evicted, and a process that dies leaves no lock or reservation behind.
    """

    root: Path
    limit: int | None = None

    @property
    def downloads(self) -> Path:
        return self.root / "downloads"

    @property
    def engines(self) -> Path:
        return self.root / "engines"

    def hold(self, folder: Path) -> EntryHold:
        """Keep an entry from being evicted. The entry need not exist yet.

        A folder outside the store is never evicted, so its hold does nothing.
        """
        if folder.parent not in (self.downloads, self.engines):
            return EntryHold()
        with suppress(OSError):
            return EntryHold(lock(folder.with_suffix(".hold"), fcntl.LOCK_SH))
        with suppress(OSError):  # The folder is read-only here, but another pod may be able to evict from it.
            hold = EntryHold(file := folder.with_suffix(".hold").open("rb"))
            fcntl.flock(file, fcntl.LOCK_SH)
            return hold
        return EntryHold()

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """Wait to become the only writer of a held entry, and yield an empty draft folder.

        Another writer may have created the entry during the wait, so check for that first.
        """
        draft = folder.with_suffix(".draft")
        with lock(folder.with_suffix(".lock"), fcntl.LOCK_EX) as reservation:
            reservation.truncate(0)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                yield draft
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def reserve(self, folder: Path, size: int, what: str) -> None:
        """Evict entries until `size` bytes fit, and reserve those for the entry that we are `writing`.

        If they cannot fit, this raises LoadError and evicts nothing. A later call replaces the reservation.
        """
        with lock(self.root / "store.lock", fcntl.LOCK_EX):
            record, free = self.root / "usage.json", shutil.disk_usage(self.root).free
            usage = read_record(record, StoreUsage)
            try:
                record.unlink()  # If the new total is not saved, the old one must not stay.
            except OSError:  # A total that we cannot update is of no use.
                usage = None
            if not (usage and usage.surely_fits(size, self.limit, free, time.time())):
                usage = StoreUsage.of(self._make_room(folder, size, what), time.time())
            if (usage := usage.adding(size)).reservations_left > 0:
                save_record(record, usage)
            with folder.with_suffix(".lock").open("wb") as reservation:
                reservation.write(b"%d" % size)

    def _make_room(self, folder: Path, size: int, what: str) -> list[StoreEntry]:
        """Measure every other entry, evict what must go, and return those that are left."""
        previously_held = None
        while True:
            measured = [_measure_entry(each) for each in self._entry_folders() - {folder}]
            others = [entry for entry, _ in measured]
            own = folder_size(folder) + folder_size(folder.with_suffix(".draft"))
            capacity = shutil.disk_usage(self.root).free + own + sum(written for _, written in measured)
            try:
                victims = choose_evictions(others, what, size, self.limit, capacity)
            except DownloadsFull:
                # Measuring takes time, so a process that moves from one entry to another can appear to
                # hold both. Give up only when two measurements agree.
                if (held := {entry.folder for entry in others if entry.held}) == previously_held:
                    raise
                previously_held = held
                continue
            # This fails if a victim has been held since we measured it.
            if all(_delete(victim) for victim in victims):
                return list(set(others) - set(victims))

    def _entry_folders(self) -> set[Path]:
        return {
            area / match[1]
            for area in (self.downloads, self.engines)
            if area.is_dir()
            for each in area.iterdir()
            if (match := _ENTRY_NAME.fullmatch(each.name))
        }


def publish(draft: Path) -> None:
    """Rename a draft to its entry. Its files are synced first, so a power cut cannot leave one truncated.

    An entry that exists may be in use, so it is repaired by one rename for each of the draft's files.
    """
    entry, files = draft.with_suffix(""), list(files_in(draft))
    for file in files:
        if not file.is_symlink():
            with file.open("rb") as written:
                os.fsync(written.fileno())
    if not entry.is_dir():
        draft.rename(entry)
        return
    for file in files:
        target = entry / file.relative_to(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def _measure_entry(folder: Path) -> tuple[StoreEntry, int]:
    """Return an entry's state and its bytes on disk, and delete any draft that a killed writer left."""
    draft, hold, writer = (folder.with_suffix(suffix) for suffix in (".draft", ".hold", ".lock"))
    reserved = drafted = 0
    if draft.exists():
        with try_lock(writer) as abandoned:
            if abandoned:
                shutil.rmtree(draft, ignore_errors=True)
            else:
                with suppress(OSError, ValueError):
                    reserved = int(writer.read_bytes())
                drafted = folder_size(draft)
    # A draft that was published after we measured it is the same bytes, so the two sizes are not added.
    written = max(folder_size(folder), drafted)
    is_new = not hold.exists()
    with try_lock(hold) as free:
        if is_new and free:  # The lock has just created this file, which must not count as a use.
            os.utime(hold, (0, 0))
        used_at = hold.stat().st_mtime if free else 0
    return StoreEntry(folder, max(written, reserved), used_at, held=not free), written


def _delete(entry: StoreEntry) -> bool:
    """Delete an entry unless it is held, and return whether it was deleted."""
    folder = entry.folder
    draft, hold, writer = (folder.with_suffix(suffix) for suffix in (".draft", ".hold", ".lock"))
    with try_lock(hold) as free:
        if free:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(FileNotFoundError):
                folder.rename(draft)  # Rename first, so that nobody finds a half-deleted entry.
                log.info("deleting %s, the least recently used, to make room", folder)
            shutil.rmtree(draft, ignore_errors=True)
            folder.with_suffix(SIZES_SUFFIX).unlink(missing_ok=True)
            writer.unlink(missing_ok=True)
            hold.unlink()
        return free
