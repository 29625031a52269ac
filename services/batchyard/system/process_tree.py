"""What ties a process to its parent and its children."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with_parent() -> None:
    """Call in the child, so that even a `kill -9` of its parent leaves no process."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_on_sigterm() -> None:
    """A container's first process ignores it while it has no handler, and would sit out its grace period."""
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def adopt_orphans() -> None:
    """Whatever a child has started becomes our own child when that one dies."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_children() -> None:
    """And theirs, as we adopt them."""
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _children() -> list[int]:
    found = []
    for file in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            _, parent, *_ = (file / "stat").read_bytes().rpartition(b")")[2].split()
            found += [int(file.name)] * (int(parent) == os.getpid())
    return found
