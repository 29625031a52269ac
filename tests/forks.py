"""Starts `batchyard` commands by forking a process that has already imported them.

Imports are most of what a process costs in a short test. A fork is a real process all the same, with its own
environment, signals and exit code. It has every role's modules, however, and ignores the variables that are
read at start-up, such as `PYTHONPATH`. A test that depends on either must start the installed program.
"""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from types import SimpleNamespace

from setproctitle import setproctitle

from batchyard import cli

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    ["batchyard.cli", "batchyard.local.stack"]
    + [f"batchyard.{role}.program" for role in ("gateway", "workers", "infer")]
)


class Fork:
    """A started process, with those members of `subprocess.Popen` that the tests and `serve` use."""

    def __init__(self, process):
        self._process = process
        process.start()
        self.pid, self.terminate, self.kill = process.pid, process.terminate, process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.returncode


def fork_role(role, env):
    return Fork(_FORK_SERVER.Process(target=_run, args=([role], env)))


def fork_serve(arguments, env, cwd, log, machine):
    """Start `batchyard serve` with its output in the file `log`. It forks its roles from itself in turn.

    It scales its workers by the cores and bytes of memory in `machine`, whatever machine runs the tests.
    """
    return Fork(_FORK_SERVER.Process(target=_run_serve, args=(arguments, env, cwd, log, machine)))


def _run(arguments, env):
    sys.argv = ["batchyard", *map(str, arguments)]
    # Tests find a role by its command line, which cannot be set once the environment has been replaced.
    setproctitle(" ".join(sys.argv))
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # It would otherwise remember the parent's TMPDIR.
    cli.main()


def _run_serve(arguments, env, cwd, log, machine):
    from batchyard.local import processes, stack

    os.chdir(cwd or os.curdir)
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    processes.subprocess = SimpleNamespace(Popen=_start_child, DEVNULL=subprocess.DEVNULL)
    stack.usable_cpus, stack.usable_memory = lambda: machine[0], lambda: machine[1]
    _run(["serve", *arguments], env)


def _start_child(command, **options):
    """Stand in for `Popen` inside `serve`, which has only one thread and so can fork safely."""
    if command[0] != sys.executable:
        return subprocess.Popen(command, **options)

    def run_role():
        os.setsid()
        options["preexec_fn"]()
        # A new program would inherit neither the signal handlers of `serve` nor its log format.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        logging.root.handlers.clear()
        _run(command[-1:], options["env"])

    return Fork(multiprocessing.get_context("fork").Process(target=run_role))
