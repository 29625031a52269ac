"""What ties a child process to its parent."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def die_with_parent() -> None:
    """Call in the child, so that even a `kill -9` of its parent leaves no process."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
