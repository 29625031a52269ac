"""Calls client libraries whose requirements conflict with Batchyard's, each in an environment of its own.

`scripts/install-clients` makes one environment for each `environments/NAME.txt`. The code that uses a client
is in a file of `calls/`, whose functions take and return JSON values:

    with external_client("kserve", "kserve_rest") as client:
        client.call("predict", stack.url, "iris", [[5.1, 3.5, 1.4, 0.2]])
"""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.servers import running

FOLDER = Path(__file__).parent
INSTALLED = FOLDER.parents[1] / "build/clients"
OFFLINE = {
    "HAYSTACK_TELEMETRY_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


class ExternalClientError(Exception):
    """The exception that a client raised. `kind` is the name of its class."""

    def __init__(self, kind, message):
        super().__init__(f"{kind}: {message}")
        self.kind, self.message = kind, message


class ExternalClient:
    def __init__(self, process):
        self._process = process

    def call(self, function, /, *arguments, **keywords):
        print(json.dumps([function, arguments, keywords]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "the client's process has ended: its error is in the captured output"
        outcome = json.loads(line)
        if "value" not in outcome:
            raise ExternalClientError(**outcome)
        return outcome["value"]


@contextmanager
def external_client(environment, calls, **variables):
    """Yield a process of `environment` that has loaded `calls/CALLS.py`. Its imports run meanwhile."""
    python = INSTALLED / environment / "bin/python"
    assert python.exists(), "run scripts/install-clients first"
    command = [python, "-P", FOLDER / "environments/serve_calls.py", FOLDER / f"calls/{calls}.py"]
    env = os.environ | OFFLINE | variables
    with running(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield ExternalClient(process)
