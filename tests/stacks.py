"""Runs `batchyard serve`, and builds the resources that tests give it."""

import os
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
import yaml

from batchyard.messages import ServedModel
from batchyard.registry.revisions import revision_of
from batchyard.resources.specs import parse_model
from tests.forks import fork_serve
from tests.servers import eventually, find, free_port, is_listening, running, stopped_at_exit

BATCHYARD = Path(sys.executable).with_name("batchyard")
PROBE = Path(__file__).parent / "probe"


def resource(name, /, **spec):
    return {
        "apiVersion": "batchyard.dev/v1alpha1",
        "kind": "InferenceModel",
        "metadata": {"name": name},
        "spec": spec,
    }


def model_pool(name="shared", **spec):
    return resource(name, **spec) | {"kind": "ModelPool"}


def probe(name="probe", options=None, **spec):
    """Return a resource for the model in `probe/probe.py`, which does what each input tells it to."""
    custom = {"model": "probe:Scale", "processor": "probe:Steps", "options": options or {}}
    return resource(name, **{"source": f"file://{PROBE}", "custom": custom} | spec)


def served(document, **fields):
    """Return the registry entry of a resource whose source does not have to be resolved."""
    name = document["metadata"]["name"]
    spec = parse_model(name, document["spec"])
    revision = revision_of(name, spec, spec.source)
    fields = {"max_queued": document["spec"].get("maxQueued")} | fields
    return ServedModel(name, spec.aliases, revision.pool, {}, spec.timeout_seconds, revision, **fields)


def save(path, *resources):
    """Write resources to a YAML file by a rename, so that a running stack never reads half of it."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(yaml.safe_dump_all(resources))
    return draft.replace(path)


class Gate:
    """Blocks a stage of the probe model until the test opens it. An input names the gate by its `path`."""

    def __init__(self, folder):
        self.path = str(folder / "gate")

    def reached(self):
        """Wait until a stage is blocked at the gate."""
        eventually(Path(f"{self.path}.reached").exists)

    def reset(self):
        Path(f"{self.path}.reached").unlink()

    def open(self):
        Path(self.path).touch()

    def close(self):
        """Close the gate again, and forget that it was reached."""
        for path in (self.path, f"{self.path}.reached"):
            Path(path).unlink(missing_ok=True)


class PerThreadTransport(httpx.BaseTransport):
    """Gives each thread its own connection pool.

    A pool that threads share may close a connection that httpcore has just given to another thread.
    """

    def __init__(self):
        # There is no TLS here, and loading the certificates would be slow.
        self._pools = defaultdict(partial(httpx.HTTPTransport, verify=False))

    def handle_request(self, request):
        return self._pools[threading.get_ident()].handle_request(request)

    def close(self):
        for pool in list(self._pools.values()):
            pool.close()


class Client(httpx.Client):
    """An HTTP client of the gateway on a local port. Any number of threads may share it."""

    def __init__(self, port):
        super().__init__(
            base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False, transport=PerThreadTransport()
        )
        self.port = port

    def ask(self, inputs, model="probe", headers=None, **body):
        """Run a model, and return the response, whatever its status."""
        return self.post(f"/models/{model}", json={"inputs": inputs, **body}, headers=headers)

    def answer(self, inputs, model="probe", **body):
        """Run a model, assert that it succeeded, and return the JSON of its answer."""
        response = self.ask(inputs, model, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def info(self, model="probe"):
        return self.get(f"/models/{model}").json()

    def wait_until_loaded(self, *models):
        for model in models:
            state = eventually(
                lambda model=model: {self.info(model).get("state")} & {"loaded", "failed"}, 500
            )
            assert state == {"loaded"}, self.info(model)


def refusal(response):
    """Assert that a response is a well-formed error, and return its status, code and message."""
    body = response.json()
    assert body.keys() == {"error", "code"}
    assert "\n" not in body["error"] and len(body["error"]) < 400
    return response.status_code, body["code"], body["error"]


class Stack(Client):
    """A client of a running `batchyard serve`, which can also inspect its processes, log and files."""

    def __init__(self, port, process, folder):
        super().__init__(port)
        self.process, self.shm, self.tmp, self._log = process, folder / "shm", folder / "tmp", folder / "log"

    def log(self):
        return self._log.read_text()

    def children(self, role=""):
        found = []
        for each in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):  # It may end while we look at it.
                if each.status() != psutil.STATUS_ZOMBIE and role in " ".join(each.cmdline()):
                    found.append(each)
        return found

    def workers(self, role=""):
        """Return the children of the stages' supervisors."""
        return [worker for supervisor in self.children(role) for worker in supervisor.children()]

    def tensor_files(self):
        return find(self.shm, "*.tensors")


@contextmanager
def serving(*arguments, env=None, program=None, cwd=None, cores=2, memory=2**40, preload_torch=False):
    """Run `batchyard serve` with an empty downloads folder, and yield its `Stack` once it listens.

    Its processes are forks, unless `program` names an installed `batchyard` to start as a user does. A fork
    scales as on a machine with these `cores` and this `memory`. On two cores no stage gains workers, so a
    test can count processes, or block a stage's only worker, on any machine.

    With `preload_torch`, the forks have already imported torch and transformers, which saves seconds in a
    stack that serves a checkpoint.
    """
    port = free_port()
    # The path of pytest's own temporary folder may be too long for a Unix socket.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "shm").mkdir()
        (folder / "tmp").mkdir()
        arguments = [*arguments, "--port", port, "--shm-dir", folder / "shm"]
        env = (
            os.environ
            | {"TMPDIR": str(folder / "tmp"), "BATCHYARD_CACHE_DIR": str(folder / "cache")}
            | (env or {})
        )
        with (folder / "log").open("w") as log, ExitStack() as exits:
            if program:
                command = [program, "serve", *arguments]
                started = running(command, env=env, cwd=cwd, stdout=log, stderr=subprocess.STDOUT)
            else:
                fork = fork_serve(arguments, env, cwd, folder / "log", (cores, memory), preload_torch)
                started = stopped_at_exit(fork)
            process = exits.enter_context(started)
            stack = exits.enter_context(Stack(port, process, folder))
            try:
                eventually(lambda: is_listening(port) or process.poll() is not None)
                assert process.poll() is None
                yield stack
            finally:
                print(stack.log())
