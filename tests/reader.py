"""Follows a page of the manual in a fresh copy of the repository, as a reader would."""

import os
import re
import shutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import manual
from tests.servers import eventually, running

STAND_INS = {
    "make test": "make --dry-run test",  # This test is itself part of `make test`.
    "make kind-up": "helm status batchyard",  # It needs Docker, and the cluster tests install the chart.
    "kind delete cluster --name batchyard": "true",  # scripts/e2e removes the cluster after the last test.
}
"""The commands that a test cannot run as written, each with its replacement."""

SERVERS = ("make run", "batchyard serve")
"""The commands that keep running. Once a model is ready, the reader continues in another terminal."""

CLONED = ("Makefile", "pyproject.toml", "requirements.lock", "charts", "examples", "scripts")


def commands(text):
    """Return the commands of the `sh` blocks, without their comments."""
    return [each for language, code in manual.fenced(text) if language == "sh" for each in _split(code)]


def _split(code):
    lines = (re.sub(r"(^|\s+)# .*", "", line) for line in code.replace("\\\n", "").splitlines())
    return list(filter(None, lines))


def shows(output, expected):
    """Return whether the output has the expected lines in order. Spacing may differ, and `…` is any text."""
    lines = (map(re.escape, " ".join(line.split()).split("…")) for line in expected.splitlines())
    pattern = r"[\s\S]*?".join(".*".join(parts) for parts in lines)
    return bool(re.search(pattern, re.sub(r"[^\S\n]+", " ", output)))


class Terminal:
    """A file that collects the output of commands. Its screen is what was written since the last `clear`."""

    def __init__(self, file):
        self.file, self._seen = file, 0
        file.touch()

    def clear(self):
        self._seen = self.file.stat().st_size

    def screen(self):
        return self.file.read_bytes()[self._seen :].decode(errors="replace")


class Reader:
    """Runs the code blocks of a page in order, and fails at the first one that would fail a real reader.

    Each command of an `sh` block must succeed, a `text` block must match the output of the `sh` block before
    it, and a `yaml` block must be part of a file in examples/. A server prints to the terminal `serving`, and
    every other command prints to `typing`.
    """

    def __init__(self, folder, env, addresses, exits):
        self._folder, self._addresses, self._exits = folder, addresses, exits
        self._env, self._server = env | {"PWD": str(folder / "clone")}, None
        self.serving, self.typing = Terminal(folder / "serving"), Terminal(folder / "typing")

    def follow(self, text):
        for language, code in manual.fenced(text):
            match language:
                case "sh":
                    self.serving.clear()
                    self.typing.clear()
                    for command in _split(code):
                        self._type(command)
                case "text":
                    self._expect(code)
                case "yaml":
                    assert any(code in each.read_text() for each in manual.ROOT.glob("examples/**/*.yaml"))
                case _:
                    raise AssertionError(f"no test would check this block of {language!r}:\n{code}")

    def _expect(self, output):
        def is_shown():
            return any(shows(each.screen(), output) for each in (self.serving, self.typing))

        # Only a server can still print something. Its first start may download a checkpoint.
        eventually(lambda: is_shown() or not self._server or self._server.poll() is not None, 300)
        assert is_shown(), f"expected:\n{output}"

    def _type(self, command):
        command = STAND_INS.get(command, command)
        for theirs, ours in self._addresses.items():
            command = command.replace(theirs, ours)
        (self._start if command.startswith(SERVERS) else self._run)(command)

    def _start(self, command):
        self._server = self._exits.enter_context(self._shell(f"exec {command}", self.serving))
        self._expect("is ready. Try:")

    def _run(self, command):
        state = self._folder / "environment"  # This file carries `cd` and `export` to the next command.
        with self._shell(f"{command} || exit\nenv -0 > '{state}'", self.typing) as shell:
            assert shell.wait() == 0, command
        self._env = dict(each.split("=", 1) for each in state.read_text().split("\0")[:-1])

    @contextmanager
    def _shell(self, script, terminal):
        command, place = ["bash", "-o", "pipefail", "-c", script], {"cwd": self._env["PWD"], "env": self._env}
        with terminal.file.open("ab") as file, running(command, stdout=file, stderr=file, **place) as shell:
            yield shell


def _clone(folder):
    """Copy what the pages use. The copy borrows this `.venv`, marked so that make installs nothing."""
    (folder / ".venv").mkdir(parents=True)
    for name in CLONED:
        (shutil.copytree if (manual.ROOT / name).is_dir() else shutil.copy)(manual.ROOT / name, folder / name)
    (folder / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (folder / ".venv/.installed").touch()


def _environment(folder):
    """Return an environment with no trace of `make test` or `.venv`, in which an HTTP error fails curl."""
    (folder / ".curlrc").write_text("fail-with-body\nno-progress-meter\nnoproxy = *\n")
    path = [each for each in os.get_exec_path() if Path(each) != Path(sys.executable).parent]
    kept = {name: value for name, value in os.environ.items() if not re.match("MAKE|ARGS$|BATCHYARD_", name)}
    return kept | {"PATH": os.pathsep.join(path), "CURL_HOME": str(folder)}


@contextmanager
def reading(folder, env, addresses):
    """Yield a `Reader`. `addresses` maps each HOST:PORT on the page to the one that the test uses."""
    _clone(folder / "clone")
    with ExitStack() as exits:
        reader = Reader(folder, _environment(folder) | env, addresses, exits)
        exits.callback(lambda: print(*(each.file.read_text() for each in (reader.serving, reader.typing))))
        yield reader


@contextmanager
def reading_on_a_laptop(folder, port):
    """Yield a reader whose server listens on `port`, in place of the manual's 8000."""
    env = {
        "BATCHYARD_PORT": str(port),
        "BATCHYARD_URL": f"http://127.0.0.1:{port}",
        "BATCHYARD_CACHE_DIR": str(folder / "cache"),
    }
    with reading(folder, env, {"localhost:8000": f"localhost:{port}"}) as reader:
        yield reader
