"""Keeps a thread that computes from delaying the threads that serve."""

import sys

SWITCH_SECONDS = 0.0002
"""How soon a thread must give up the GIL to one that waits for it.

A batch releases the GIL at every tensor operation, and an event loop at every read and write. With Python's
default, a thread that is loading a model or parsing a large body would then keep it for 5 ms each time.
"""


def shorten_switch_interval() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
