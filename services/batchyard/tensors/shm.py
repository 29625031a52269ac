"""Plain files on a tmpfs that the stages of one pool share.

`multiprocessing.shared_memory` would not do: it deletes a segment when any reader exits, and a full
tmpfs kills its writer with SIGBUS. A plain write raises ENOSPC instead.
"""

import contextlib
import math
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from batchyard.errors import SetupError
from batchyard.telemetry.logs import SuppressAndLogOnce

SUFFIX = ".tensors"
_NAME = re.compile(r"[\w-]+(\.\w+)?", re.ASCII)


class ShmFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.id = secrets.token_hex(6)
        """Two processes have the same id exactly when they see each other's files."""
        self.capacity: float = math.inf
        self._trouble = SuppressAndLogOnce("shared memory")
        self.ensure_exists()

    def ensure_exists(self) -> None:
        """Makes the folder and its id, or makes them again. While that fails, the id is no one else's."""
        with self._trouble:
            try:
                self._path.mkdir(parents=True, exist_ok=True)
                self.id, self.capacity = self._identify(), shutil.disk_usage(self._path).total or math.inf
            except OSError as error:
                why = f"cannot use {self._path} ({error.strerror}), so tensors go through Redis"
                raise SetupError(why) from None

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
        with contextlib.suppress(OSError):  # the file is gone, or the folder
            self._file(name).unlink()

    def names(self) -> list[str]:
        return [file.stem for file in self._path.glob(f"*{SUFFIX}") if _NAME.fullmatch(file.stem)]

    def _file(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a tensor file")
        return self._path / f"{name}{SUFFIX}"

    def _identify(self) -> str:
        # A symbolic link is made with its content in one step, so the first process wins outright. One that
        # finds the link deleted puts back the id that the others still have.
        marker = self._path / ".batchyard-id"
        with contextlib.suppress(FileExistsError):
            marker.symlink_to(self.id)
        return str(marker.readlink())
