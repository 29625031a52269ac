"""Keeps a set of programs running, as a kubelet keeps pods."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass

from batchyard.system.process_tree import die_with_parent

log = logging.getLogger(__name__)

GRACE_SECONDS = 10
LONGEST_BACKOFF_SECONDS = 30
YOUNG_SECONDS = 5
"""A program that dies this soon after its start may never get further."""


@dataclass(frozen=True)
class ProcessSpec:
    command: list[str]
    env: dict[str, str]
    """Added to our own environment."""


class ManagedProcess:
    def __init__(self, program: ProcessSpec, backoff: float = 0) -> None:
        self.program, self.backoff = program, backoff
        self.started = time.monotonic()
        self.lived: float | None = None
        self._kill_at: float | None = None
        # A session of its own keeps the terminal's Ctrl-C from it, so that the stack stops in order.
        self.process = subprocess.Popen(
            program.command,
            env=os.environ | program.env,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )

    def stop(self, *, now: bool = False) -> bool:
        """Asks first and kills later, over repeated calls. True once nothing of it is left."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + GRACE_SECONDS
            self.process.terminate()
        if self.process.poll() is None and not now and time.monotonic() < self._kill_at:
            return False
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # also whatever it started
        self.process.wait()
        return True


class ProcessSet:
    def __init__(self) -> None:
        self._running: dict[str, ManagedProcess] = {}
        self._leaving: list[ManagedProcess] = []

    def keep(self, programs: Mapping[str, ProcessSpec]) -> None:
        """One step toward running just these. It never waits."""
        self.stop_all_but(programs)
        for name, program in programs.items():
            if name not in self._running:
                self._running[name] = ManagedProcess(program)
            elif self._running[name].process.poll() is not None:
                self._restart(name)

    def stop_all_but(self, programs: Mapping[str, ProcessSpec], *, hurry: bool = False) -> bool:
        """One step toward stopping the others. True when none of them is left."""
        for name, child in list(self._running.items()):
            if programs.get(name) != child.program:
                self._leaving.append(self._running.pop(name))
        self._leaving = [child for child in self._leaving if not child.stop(now=hurry)]
        return not self._leaving

    def _restart(self, name: str) -> None:
        """At once if it had run for a while, and ever later if it keeps dying young."""
        dead = self._running[name]
        age = time.monotonic() - dead.started
        dead.lived = dead.lived or age
        young = dead.lived < YOUNG_SECONDS
        if young and age < dead.backoff:
            return
        log.warning("%s ended with code %s: starting it again", name, dead.process.returncode)
        dead.stop(now=True)
        backoff = min(max(1, 2 * dead.backoff), LONGEST_BACKOFF_SECONDS) if young else 0
        self._running[name] = ManagedProcess(dead.program, backoff)
