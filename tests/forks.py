"""Starts `batchyard` commands by forking a process that has already imported them.

Imports are most of what a process costs in a short test. A fork is a real process all the same, with its own
environment, signals and exit code. It has every role's modules, however, and ignores the variables that are
read at start-up, such as `PYTHONPATH`. A test that depends on either must start the installed program.

A second fork server has also imported torch and transformers, which take seconds in each stage that serves a
checkpoint. Its forks likewise ignore the variables that those libraries read on import, such as `HF_HOME`.
"""

import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from types import SimpleNamespace
from unittest import mock

from setproctitle import setproctitle

from batchyard import cli

_ROLES = ["batchyard.cli", "batchyard.local.stack"]
_ROLES += [f"batchyard.{role}.program" for role in ("gateway", "workers", "infer")]
# A role would import these as it starts.
_ROLES += ["pydantic.v1", "uvloop", "billiard.pool", "kombu.pidbox", "celery.backends.base"]
_MODEL_LIBRARIES = [
    "transformers.models.bert.modeling_bert",
    "transformers.models.auto.processing_auto",
    "transformers.pipelines",
]

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(_ROLES)
_TORCH_SERVER = forkserver.ForkServer()
_TORCH_SERVER.set_forkserver_preload(_ROLES + _MODEL_LIBRARIES)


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


def fork_serve(arguments, env, cwd, log, machine, preload_torch):
    """Start `batchyard serve` with its output in the file `log`. It forks its roles from itself in turn.

    It scales its workers by the cores and bytes of memory in `machine`, whatever machine runs the tests.
    """
    process = _FORK_SERVER.Process(target=_run_serve, args=(arguments, env, cwd, log, machine))
    if not preload_torch:
        return Fork(process)
    # multiprocessing has no way to choose among fork servers.
    with mock.patch.object(forkserver, "connect_to_new_process", _TORCH_SERVER.connect_to_new_process):
        return Fork(process)


def fork_script(script, arguments, env, stdout, stderr):
    """Run Python code as `python -c` would, with its output in the files `stdout` and `stderr`."""
    return Fork(_FORK_SERVER.Process(target=_run_script, args=(script, arguments, env, stdout, stderr)))


def _become(argv, env):
    sys.argv = list(map(str, argv))
    # Tests find a role by its command line, which cannot be set once the environment has been replaced.
    setproctitle(" ".join(sys.argv))
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # It would otherwise remember the parent's TMPDIR.
    gc.freeze()  # A collection would otherwise copy every page that holds an imported object.


def _run(arguments, env):
    _become(["batchyard", *arguments], env)
    cli.main()


def _run_script(script, arguments, env, stdout, stderr):
    for path, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
        with path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    _become(["-c", *arguments], env)
    exec(script, {"__name__": "__main__"})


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
