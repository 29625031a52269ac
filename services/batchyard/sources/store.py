"""The folder of downloads and built engines, which any number of processes share.

An entry is a folder that appears whole, by a rename, and never changes. Beside `NAME` lie:

- `NAME.hold`, under a shared lock while any process uses the entry. Its time is that of the last use.
- `NAME.lock`, locked by the one process that writes the entry, and holding the size that it has reserved.
- `NAME.draft`, the entry while it is written or deleted.
"""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from batchyard.errors import DownloadsFull
from batchyard.sources.eviction import StoreEntry, choose_evictions
from batchyard.sources.locks import if_free, lock

log = logging.getLogger(__name__)

_OURS = re.compile(r"((?:[\w-]+-)?[0-9a-f]{24})(?:\.hold|\.lock|\.draft)?")
"""Nothing with another name is counted or deleted."""


class EntryHold:
    """Keeps an entry from being deleted, until it is closed or this process ends."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file = file
        self._note_use()

    def close(self) -> None:
        self._note_use()
        if self._file:
            self._file.close()

    def _note_use(self) -> None:
        if self._file:
            with suppress(OSError, ValueError):  # read-only, or closed already
                os.utime(self._file.fileno())


@dataclass(frozen=True)
class DiskStore:
    root: Path
    limit: int | None = None

    @property
    def downloads(self) -> Path:
        return self.root / "downloads"

    @property
    def engines(self) -> Path:
        return self.root / "engines"

    def hold(self, folder: Path) -> EntryHold:
        """The entry need not exist yet. Any other folder is never deleted, and needs no holding."""
        if folder.parent not in (self.downloads, self.engines):
            return EntryHold()
        with suppress(OSError):
            return EntryHold(lock(folder.with_suffix(".hold"), fcntl.LOCK_SH))
        with suppress(OSError):  # read-only here, but another pod may be able to write
            hold = EntryHold(file := folder.with_suffix(".hold").open("rb"))
            fcntl.flock(file, fcntl.LOCK_SH)
            return hold
        return EntryHold()

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """Waits to be a held entry's only writer, and gives an empty draft. The entry may exist by then."""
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
        """Makes room for the entry that we are `writing`, or raises LoadError and deletes no entry."""
        with lock(self.root / "store.lock", fcntl.LOCK_EX):
            before = None
            while True:
                others = [_survey(each) for each in self._folders() - {folder}]
                room = shutil.disk_usage(self.root).free + sum(written for _, written in others)
                try:
                    victims = choose_evictions([entry for entry, _ in others], what, size, self.limit, room)
                except DownloadsFull:
                    # A survey takes time, and counts twice a process that moves from one entry to another.
                    if (held := {entry.folder for entry, _ in others if entry.held}) == before:
                        raise
                    before = held
                    continue
                if all(_delete(victim) for victim in victims):  # else one has been taken up since the survey
                    break
            with folder.with_suffix(".lock").open("ab") as reservation:
                reservation.write(b"%d" % size)

    def _folders(self) -> set[Path]:
        return {
            area / match[1]
            for area in (self.downloads, self.engines)
            if area.is_dir()
            for each in area.iterdir()
            if (match := _OURS.fullmatch(each.name))
        }


def publish(draft: Path) -> None:
    """Makes the draft the entry. Its files reach the disk first, so that a power cut leaves none short."""
    for file in files_in(draft):
        with file.open("rb") as written:
            os.fsync(written.fileno())
    draft.rename(draft.with_suffix(""))


def files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def folder_size(folder: Path) -> int:
    size = 0
    for file in files_in(folder):
        with suppress(OSError):  # a draft changes as we look
            size += file.lstat().st_size
    return size


def _survey(folder: Path) -> tuple[StoreEntry, int]:
    """An entry, and how much of it is on disk. Clears what a killed writer left."""
    draft, hold, writer = (folder.with_suffix(suffix) for suffix in (".draft", ".hold", ".lock"))
    reserved = drafted = 0
    if draft.exists():
        with if_free(writer) as abandoned:
            if abandoned:
                shutil.rmtree(draft, ignore_errors=True)
            else:
                with suppress(OSError, ValueError):
                    reserved = int(writer.read_bytes())
                drafted = folder_size(draft)
    written = folder_size(folder) + drafted
    is_new = not hold.exists()
    with if_free(hold) as free:
        if is_new and free:  # never held, so unused since it was made: asking must not count as a use
            os.utime(hold, (0, 0))
        used_at = hold.stat().st_mtime if free else 0
    return StoreEntry(folder, max(written, reserved), used_at, held=not free), written


def _delete(entry: StoreEntry) -> bool:
    folder = entry.folder
    draft, hold, writer = (folder.with_suffix(suffix) for suffix in (".draft", ".hold", ".lock"))
    with if_free(hold) as free:
        if free:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(FileNotFoundError):
                folder.rename(draft)  # first, so that no part of it is taken for the whole
                log.info("deleting %s, the least recently used, to make room", folder)
            shutil.rmtree(draft, ignore_errors=True)
            writer.unlink(missing_ok=True)
            hold.unlink()
        return free
