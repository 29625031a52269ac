"""Someone who follows a page in a new clone: types each command, and expects the output shown."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import manual
from tests.servers import eventually, running

STAND_INS = {
    "make test": "make --dry-run test",  # it is what runs this test
    "make kind-up": "helm status batchyard",  # it needs Docker: the cluster tests have installed the chart
    "kind delete cluster --name batchyard": "true",  # scripts/e2e removes the cluster when all tests are done
}
"""The only commands that are not run as the page has them."""

SERVERS = ("make run", "batchyard serve")
"""These keep their terminal, and the reader goes on in another once a model is ready."""

CLONED = ("Makefile", "pyproject.toml", "requirements.lock", "examples", "scripts")


def commands(text):
    """Those of the `sh` blocks, without their comments."""
    return [each for language, code in manual.fenced(text) if language == "sh" for each in _split(code)]


def _split(code):
    lines = (re.sub(r"(^|\s+)# .*", "", line) for line in code.replace("\\\n", "").splitlines())
    return list(filter(None, lines))


def shows(output, expected):
    """Whether the output has the expected lines in order. `…` is anything, and all spacing is alike."""
    lines = (map(re.escape, " ".join(line.split()).split("…")) for line in expected.splitlines())
    pattern = r"[\s\S]*?".join(".*".join(parts) for parts in lines)
    return bool(re.search(pattern, re.sub(r"[^\S\n]+", " ", output)))


class Reader:
    def __init__(self, folder, env, addresses, exits):
        self._folder, self._env, self._addresses, self._exits = folder, env, addresses, exits
        self._terminals, self._seen = folder / "terminals", 0
        self._output = exits.enter_context(self._terminals.open("ab", buffering=0))
        self._place, self._servers = folder / "clone", []

    def follow(self, text):
        for language, code in manual.fenced(text):
            match language:
                case "sh":
                    self._seen = self._terminals.stat().st_size
                    for command in _split(code):
                        self._type(command)
                case "text":
                    self._wait_for(code)
                case "yaml":
                    assert any(code in each.read_text() for each in manual.ROOT.glob("examples/**/*.yaml"))
                case _:
                    raise AssertionError(f"no test would check this block of {language!r}:\n{code}")

    def news(self):
        """What all terminals have printed since the last block of commands began."""
        return self._terminals.read_bytes()[self._seen :].decode(errors="replace")

    def _wait_for(self, expected):
        # Only a server can still print something.
        eventually(lambda: shows(self.news(), expected) or not self._servers_run(), 300)
        assert shows(self.news(), expected), f"expected:\n{expected}"

    def _servers_run(self):
        return self._servers and all(each.poll() is None for each in self._servers)

    def _type(self, command):
        command = STAND_INS.get(command, command)
        for theirs, ours in self._addresses.items():
            command = command.replace(theirs, ours)
        terminal = {"cwd": self._place, "env": self._env, "stdout": self._output, "stderr": subprocess.STDOUT}
        (self._start if command.startswith(SERVERS) else self._run)(command, terminal)

    def _start(self, command, terminal):
        self._servers.append(
            self._exits.enter_context(running(["bash", "-c", f"exec {command}"], **terminal))
        )
        self._wait_for("is ready. Try:")

    def _run(self, command, terminal):
        state = self._folder / "environment"
        script = f"{command} || exit\nenv -0 > '{state}'"  # so that `cd`, `export` and `source` last
        done = subprocess.run(["bash", "-o", "pipefail", "-c", script], stdin=subprocess.DEVNULL, **terminal)
        assert done.returncode == 0, command
        self._env = dict(each.split("=", 1) for each in state.read_text().split("\0")[:-1])
        self._place = self._env["PWD"]


def _clone(folder):
    """With our packages as its `.venv`, newer than the rest, so that make finds nothing to install."""
    (folder / ".venv").mkdir(parents=True)
    for name in CLONED:
        (shutil.copytree if (manual.ROOT / name).is_dir() else shutil.copy)(manual.ROOT / name, folder / name)
    (folder / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (folder / ".venv/.installed").touch()


def _environment(folder):
    """Without what `make test` and an active `.venv` have put in ours. An HTTP error fails curl."""
    (folder / ".curlrc").write_text("fail-with-body\nno-progress-meter\nnoproxy = *\n")
    path = [each for each in os.get_exec_path() if Path(each) != Path(sys.executable).parent]
    kept = {name: value for name, value in os.environ.items() if not re.match("MAKE|ARGS$|BATCHYARD_", name)}
    return kept | {"PATH": os.pathsep.join(path), "CURL_HOME": str(folder)}


@contextmanager
def reading(folder, env, addresses):
    """`addresses` has, for each HOST:PORT of the page, the one to use."""
    _clone(folder / "clone")
    try:
        with ExitStack() as exits:
            yield Reader(folder, _environment(folder) | env, addresses, exits)
    finally:
        print((folder / "terminals").read_text(errors="replace"))
