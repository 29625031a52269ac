"""Starts a server's process, waits for it to be ready, and stops it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.load import BenchmarkError
from benchmarks.paths import ROOT


@dataclass(frozen=True)
class ServerProcess:
    process: subprocess.Popen[bytes]
    log: Path

    def wait(self, condition: Callable[[], object], what: str = "the server to be ready") -> None:
        """Poll until the condition is true. Raises BenchmarkError if the server exits or takes too long."""
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if condition():
                    return
            time.sleep(0.1)
        raise BenchmarkError(f"timed out waiting for {what}")


@contextmanager
def running(
    module: list[str], env: dict[str, str], launcher: Sequence[str] = (), python: Path = Path(sys.executable)
) -> Iterator[ServerProcess]:
    """Run `LAUNCHER... python -m MODULE...` for the block, and print the end of its log on a failure."""
    with tempfile.NamedTemporaryFile() as log:
        command = [*launcher, str(python), "-m", *module]
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | env, stdout=log, stderr=log)
        try:
            yield ServerProcess(process, Path(log.name))
        except Exception:
            print(f"The log of {module[0]} ends:\n{Path(log.name).read_text()[-3000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
