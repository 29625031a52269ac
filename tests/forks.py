"""Starts `batchyard ROLE` by forking a process that has already imported it.

Imports are most of what a role's process costs in a short test. A fork is a real process all the same, with
its own environment, signals and exit code. `stacks.serving` starts the roles as users do, with no such help.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile

from batchyard import cli

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    ["batchyard.cli", *(f"batchyard.{role}.program" for role in ("gateway", "workers", "infer"))]
)


class ForkedRole:
    """One role's process, with those methods of `subprocess.Popen` that the tests use."""

    def __init__(self, role, env):
        self._process = _FORK_SERVER.Process(target=_run, args=(str(role), env), name=str(role))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self._process.exitcode


def _run(role, env):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # It would otherwise remember the fork server's TMPDIR.
    sys.argv = ["batchyard", role]
    cli.main()
