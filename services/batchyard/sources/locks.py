"""Locks between processes. The kernel drops them when their holder dies, so none is ever stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def lock(path: Path, how: int) -> BinaryIO:
    """Returns the file, locked until it is closed. Whoever has the exclusive lock may delete it."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)  # NFS gives exclusive locks only to writers
        try:
            fcntl.flock(file, how)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except BaseException:
            file.close()
            raise
        file.close()


@contextmanager
def if_free(path: Path) -> Iterator[bool]:
    """Locks the file if nobody else has, and says whether it did."""
    try:
        file = lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # what another user made is not ours to delete
        file = None
    try:
        yield file is not None
    finally:
        if file:
            file.close()
