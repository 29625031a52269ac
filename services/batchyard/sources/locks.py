"""File locks between processes. The kernel releases a lock when its holder dies, so none is ever stale."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def lock(path: Path, operation: int) -> BinaryIO:
    """Open a file and `flock` it, and return it. The lock lasts until the file is closed.

    The holder of an exclusive lock may delete the file. So if the path names another file by the time that
    the lock is granted, this function starts again.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)  # NFS gives exclusive locks only to writers.
        try:
            fcntl.flock(file, operation)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
        except BaseException:
            file.close()
            raise
        file.close()


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Lock a file exclusively for the block if nobody else has it locked, and yield whether that worked."""
    try:
        file = lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    # Another user's file counts as locked, so that we never delete their entry.
    except (BlockingIOError, PermissionError):
        file = None
    try:
        yield file is not None
    finally:
        if file:
            file.close()
