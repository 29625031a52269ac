import pytest

from batchyard.cli import app
from tests.tools.fake_server import fake_server


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("BATCHYARD_URL", "BATCHYARD_API_KEY", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def batchyard(capsys):
    """Return a function that runs a command in this process, which saves each test the imports."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            app(list(map(str, arguments)), prog_name="batchyard")
        printed = capsys.readouterr()
        return exit.value.code, printed.out, printed.err

    return run


@pytest.fixture
def server(monkeypatch):
    with fake_server() as fake:
        monkeypatch.setenv("BATCHYARD_URL", fake.url)
        yield fake
