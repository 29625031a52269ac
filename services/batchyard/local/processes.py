"""Keeps a set of child processes running, as a kubelet keeps pods running."""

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
"""The time between SIGTERM and SIGKILL."""
MAX_BACKOFF_SECONDS = 30
CRASH_LOOP_SECONDS = 5
"""A process that exits this soon after its start may be in a crash loop, so its restarts back off."""


@dataclass(frozen=True)
class ProcessSpec:
    command: list[str]
    env: dict[str, str]
    """The variables to add to this process's own environment."""


class ManagedProcess:
    """One child process, which starts when this object is made."""

    def __init__(self, spec: ProcessSpec, backoff: float = 0) -> None:
        self.spec, self.backoff = spec, backoff
        self.started_at = time.monotonic()
        self.lifetime: float | None = None
        """How long the process had run when it was first found dead."""
        self._kill_at: float | None = None
        # A session of its own keeps the terminal's Ctrl-C from the child, so the stack can stop in order.
        self.process = subprocess.Popen(
            spec.command,
            env=os.environ | spec.env,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )

    def stop(self, *, now: bool = False) -> bool:
        """Take one step toward stopping the process, and return whether it is gone.

        The first call sends SIGTERM. A call after the grace period, or with `now`, sends SIGKILL.
        """
        if self._kill_at is None:
            self._kill_at = time.monotonic() + GRACE_SECONDS
            self.process.terminate()
        if self.process.poll() is None and not now and time.monotonic() < self._kill_at:
            return False
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # This also kills whatever the process started.
        self.process.wait()
        return True


class ProcessSet:
    """Starts, restarts and stops named processes until they match a set of specs.

    No method waits for a process to start or to shut down, so the owning thread calls them again and again.
    """

    def __init__(self) -> None:
        self._running: dict[str, ManagedProcess] = {}
        self._stopping: list[ManagedProcess] = []

    def reconcile(self, specs: Mapping[str, ProcessSpec]) -> None:
        """Take one step toward running exactly these. A process whose spec has changed is replaced."""
        self.stop_all_but(specs)
        for name, spec in specs.items():
            if name not in self._running:
                self._running[name] = ManagedProcess(spec)
            elif self._running[name].process.poll() is not None:
                self._restart(name)

    def stop_all_but(self, specs: Mapping[str, ProcessSpec], *, kill: bool = False) -> bool:
        """Take one step toward stopping the other processes, and return whether they are all gone."""
        for name, child in list(self._running.items()):
            if specs.get(name) != child.spec:
                self._stopping.append(self._running.pop(name))
        self._stopping = [child for child in self._stopping if not child.stop(now=kill)]
        return not self._stopping

    def _restart(self, name: str) -> None:
        """Restart a dead process at once, or with exponential backoff if it keeps exiting early."""
        dead = self._running[name]
        since_start = time.monotonic() - dead.started_at
        dead.lifetime = dead.lifetime or since_start
        exited_early = dead.lifetime < CRASH_LOOP_SECONDS
        if exited_early and since_start < dead.backoff:
            return
        log.warning("%s ended with code %s: starting it again", name, dead.process.returncode)
        dead.stop(now=True)
        backoff = min(max(1, 2 * dead.backoff), MAX_BACKOFF_SECONDS) if exited_early else 0
        self._running[name] = ManagedProcess(dead.spec, backoff)
