"""Manages the folder of installed package sets, which any number of processes and pods share.

A set is a folder that appears complete, by a rename. Beside the set `KEY` are:

- `KEY.hold`, on which every user of the set has a shared lock. Its modification time is the last use.
- `KEY.lock`, which the set's one writer locks.
- `KEY.draft`, which is the set while it is being written.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from batchyard.sources.local_files import files_in
from batchyard.sources.locks import lock, try_lock

log = logging.getLogger(__name__)

MAX_IDLE_SETS = 8
"""How many sets are kept that no process uses, for pools that are asleep and for edits that are undone."""
_CHECKSUMS = ".checksums.json"


def hold(folder: Path) -> BinaryIO | None:
    """Keep a set, which need not exist yet, from being deleted until the returned file is closed.

    This returns None where the folder is read-only, in which case a finished set can still be used.
    """
    try:
        file = lock(folder.with_suffix(".hold"), fcntl.LOCK_SH)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(file.fileno())
    return file


def ensure(folder: Path, fill: Callable[[Path], None]) -> None:
    """Make sure that a held set exists and is intact. If not, `fill` is given an empty folder to write."""
    if _is_intact(folder):
        return
    draft = folder.with_suffix(".draft")
    with lock(folder.with_suffix(".lock"), fcntl.LOCK_EX):
        if _is_intact(folder):  # Another process has installed it while this one waited.
            return
        if folder.exists():
            log.warning("the packages in %s are damaged", folder)
        _delete_idle_sets(folder.parent)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            fill(draft)
            # Nothing is synced to the disk, since the checksums reveal what a power cut has lost.
            files = [
                each for each in files_in(draft) if "__pycache__" not in each.parts
            ]  # Python rewrites these.
            checksums = {str(each.relative_to(draft)): _checksum(each) for each in files}
            (draft / _CHECKSUMS).write_text(json.dumps(checksums))
            if folder.exists():
                shutil.rmtree(folder)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _is_intact(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / _CHECKSUMS).read_bytes())
        return all(_checksum(folder / name) == checksum for name, checksum in checksums.items())
    except (OSError, ValueError):
        return False


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _delete_idle_sets(root: Path) -> None:
    """Delete the idle sets but for the most recently used, and whatever a failed install has left."""
    last_use = {}
    for file in root.glob("*.hold"):
        with suppress(FileNotFoundError):  # Another process is deleting it.
            last_use[file] = file.stat().st_mtime
    kept = 0
    for file in sorted(last_use, key=last_use.__getitem__, reverse=True):
        folder = file.with_suffix("")
        with try_lock(file) as is_idle:
            if not is_idle:
                continue
            shutil.rmtree(folder.with_suffix(".draft"), ignore_errors=True)
            if folder.exists() and kept < MAX_IDLE_SETS:
                kept += 1
                continue
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink(missing_ok=True)
            file.unlink()
