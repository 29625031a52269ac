"""Ties a process to its parent and its children, so that none outlives the others. Most of it needs Linux."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies, even by `kill -9`."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_on_sigterm() -> None:
    """Make a container's first process exit on SIGTERM.

    Process 1 ignores a signal for which it has no handler, and so would sit out its whole grace period.
    """
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def adopt_orphans() -> None:
    """Make this process a subreaper: when a child dies, that child's children become its own."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_children() -> None:
    """Kill and reap all children. After `adopt_orphans`, that includes all of their descendants."""
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _children() -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # The process has ended meanwhile.
            _, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.append(int(folder.name))
    return found
