import pytest

from batchyard.cli import app
from tests.tools.standin import standing_in


@pytest.fixture(autouse=True)
def _plain_surroundings(monkeypatch):
    for name in ("BATCHYARD_URL", "BATCHYARD_API_KEY", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def batchyard(capsys):
    """Runs a command in this process, which spares each test the imports."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            app(list(map(str, arguments)), prog_name="batchyard")
        printed = capsys.readouterr()
        return exit.value.code, printed.out, printed.err

    return run


@pytest.fixture
def standin(monkeypatch):
    with standing_in() as server:
        monkeypatch.setenv("BATCHYARD_URL", server.url)
        yield server
