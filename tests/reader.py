"""Someone who follows a page in a new clone: types each command, and expects the output shown."""

import os
import re
import shutil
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


class Terminal:
    def __init__(self, file):
        self.file, self._seen = file, 0
        file.touch()

    def clear(self):
        self._seen = self.file.stat().st_size

    def screen(self):
        return self.file.read_bytes()[self._seen :].decode(errors="replace")


class Reader:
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
        state = self._folder / "environment"  # so that `cd`, `export` and `source` last
        with self._shell(f"{command} || exit\nenv -0 > '{state}'", self.typing) as shell:
            assert shell.wait() == 0, command
        self._env = dict(each.split("=", 1) for each in state.read_text().split("\0")[:-1])

    @contextmanager
    def _shell(self, script, terminal):
        command, place = ["bash", "-o", "pipefail", "-c", script], {"cwd": self._env["PWD"], "env": self._env}
        with terminal.file.open("ab") as file, running(command, stdout=file, stderr=file, **place) as shell:
            yield shell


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
    with ExitStack() as exits:
        reader = Reader(folder, _environment(folder) | env, addresses, exits)
        exits.callback(lambda: print(*(each.file.read_text() for each in (reader.serving, reader.typing))))
        yield reader
