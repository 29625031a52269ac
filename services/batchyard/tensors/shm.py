"""Shared memory, as plain files in a tmpfs folder that the stages of one pool share.

`multiprocessing.shared_memory` is unsuitable: it deletes a segment when any reader exits, and a full tmpfs
kills its writer with SIGBUS. A plain write raises ENOSPC instead.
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
    """A folder of tensor files, each of which is written once and read once. Any thread may call it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.id = secrets.token_hex(6)
        """The name of the shm domain. Two processes have the same id exactly when they see the same files."""
        self.capacity: float = math.inf
        self._log_once = SuppressAndLogOnce("shared memory")
        self.ensure_exists()

    def ensure_exists(self) -> None:
        """Create the folder and its id if they are missing. A failure is logged, and not raised.

        A process that has never been able to use the folder keeps a random id, so no one sends it a file.
        """
        with self._log_once:
            try:
                self._path.mkdir(parents=True, exist_ok=True)
                self.id, self.capacity = (
                    self._read_or_create_id(),
                    shutil.disk_usage(self._path).total or math.inf,
                )
            except OSError as error:
                why = f"cannot use {self._path} ({error.strerror}), so tensors go through Redis"
                raise SetupError(why) from None

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        """Write the whole file, or raise `OSError` and leave no file."""
        try:
            with open(self._file(name), "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines(chunks)
        except OSError:
            self.remove(name)
            raise

    def take(self, name: str) -> mmap.mmap:
        """Map a file read-only and unlink it, so that its memory is freed with the last view of it."""
        with self._file(name).open("rb") as file:
            self.remove(name)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):  # The file or the whole folder is already gone.
            self._file(name).unlink()

    def names(self) -> list[str]:
        return [file.stem for file in self._path.glob(f"*{SUFFIX}") if _NAME.fullmatch(file.stem)]

    def _file(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a tensor file")
        return self._path / f"{name}{SUFFIX}"

    def _read_or_create_id(self) -> str:
        # The id is the target of a symbolic link, which is created with its content in one atomic step. So
        # the first process wins. If the link was deleted, a process restores the id that the others have.
        marker = self._path / ".batchyard-id"
        with contextlib.suppress(FileExistsError):
            marker.symlink_to(self.id)
        return str(marker.readlink())
