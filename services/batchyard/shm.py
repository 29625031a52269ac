"""Plain files on a tmpfs that the stages of one pool share.

`multiprocessing.shared_memory` would not do: it deletes a segment when any reader exits, and a full
tmpfs kills its writer with SIGBUS. A plain write raises ENOSPC instead.
"""

import contextlib
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

SUFFIX = ".tensors"
_NAME = re.compile(r"[\w-]+(\.\w+)?", re.ASCII)


class SharedFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._path = path
        self.id = self._identify()
        """Two processes read the same id exactly when they see each other's files."""

    def capacity(self) -> int:
        return shutil.disk_usage(self._path).total

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Writes the whole file, or raises OSError and leaves none."""
        try:
            with open(self._file(name), "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines(chunks)
        except OSError:
            self.remove(name)
            raise

    def take(self, name: str) -> mmap.mmap:
        """Maps a file read-only and unlinks it, so that its memory goes with the last view of it."""
        with self._file(name).open("rb") as file:
            self.remove(name)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def remove(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    def names(self) -> list[str]:
        return [file.stem for file in self._path.glob(f"*{SUFFIX}") if _NAME.fullmatch(file.stem)]

    def _file(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a tensor file")
        return self._path / f"{name}{SUFFIX}"

    def _identify(self) -> str:
        # A symbolic link is made with its content in one step, so the first process wins outright.
        marker = self._path / ".batchyard-id"
        with contextlib.suppress(FileExistsError):
            marker.symlink_to(secrets.token_hex(6))
        return str(marker.readlink())
