"""Runs a parser in a process that is stopped if it takes too much memory or CPU time."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

# The program forks for each input, so that each has its own peak and the imports are paid for once.
_PROGRAM = """
import json, os, resource, sys
from pathlib import Path
from batchyard.errors import InvalidInput, SetupError
{setup}

def status(field):
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) >> 10

def attempt(folder, megabytes, seconds):
    sent = (folder / "sent").read_bytes()
    # The address space is only a backstop, since threads reserve far more of it than they use.
    space = (status("VmSize") + megabytes + 2048) << 20
    resource.setrlimit(resource.RLIMIT_AS, (space, space))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    before = status("VmRSS")
    try:
        outcome = str({call})
    except (InvalidInput, SetupError) as error:
        outcome = f"refused: {{error}}"
    (folder / "outcome").write_text(json.dumps([outcome, status("VmHWM") - before]))

for line in sys.stdin:
    if not os.fork():
        attempt(Path(sys.argv[1]), *json.loads(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@contextmanager
def capped(setup: str, call: str):
    """Yield a function that evaluates `call` on the bytes `sent`, and returns its result or its error."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _PROGRAM.format(setup=setup, call=call), folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:

            def run(sent: bytes, *, megabytes: int, seconds: int) -> str:
                Path(folder, "sent").write_bytes(sent)
                print(json.dumps([megabytes, seconds]), file=parent.stdin, flush=True)
                assert parent.stdout.readline() == "0\n", "it raised, or ran out of CPU time"
                outcome, taken = json.loads(Path(folder, "outcome").read_text())
                assert taken <= megabytes, f"it took {taken} MiB"
                return outcome

            yield run
