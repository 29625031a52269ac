"""Runs `batchyard serve` on default settings, and observes it as a user would."""

import itertools
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
import uvloop
import yaml

from batchyard.messages import Stage
from batchyard.resources import specs
from benchmarks import load, servers
from benchmarks.load import BenchmarkError, CheckedRequest, Sample
from benchmarks.paths import BUILD_DIR
from benchmarks.processes import children_matching, children_running, cpu_seconds, frozen, process_tree

POOL = "shared"
ENV = {"BATCHYARD_CACHE_DIR": str(BUILD_DIR / "cache")}
"""The stack's environment. Its cache folder keeps built engines from one run to the next."""

REDIS, TOTAL = "Redis", "total"

Document = dict[str, Any]


def pool(**spec: object) -> Document:
    return _document(specs.POOL_KIND, POOL, spec)


def model(name: str, source: str, **spec: object) -> Document:
    return _document(specs.KIND, name, {"source": source, "pool": POOL, **spec})


def custom(
    name: str,
    model_class: str,
    processor_class: str | None,
    options: object,
    module: str = "models",
    **spec: object,
) -> Document:
    """Return a custom model's resource, whose classes are in a module of `benchmarks/custom`."""
    code = {"model": f"{module}:{model_class}", "options": options}
    if processor_class:
        code["processor"] = f"{module}:{processor_class}"
    return model(name, f"file://{Path(__file__).with_name('custom')}", custom=code, **spec)


def _document(kind: str, name: str, spec: object) -> Document:
    return {"apiVersion": specs.API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def as_yaml(*documents: Document) -> str:
    return yaml.safe_dump_all(documents, explicit_start=True)


@dataclass(frozen=True)
class Endpoint:
    """A server that answers `POST /models/NAME` and `GET /models`."""

    port: int
    program: servers.ServerProcess
    key: str | None = field(default=None, kw_only=True)
    """The API key that `call` sends."""

    def call(self, method: str, path: str) -> Any:
        url = f"http://127.0.0.1:{self.port}{path}"
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        reply = httpx.request(
            method, url, headers=headers, timeout=load.REQUEST_TIMEOUT_SECONDS, trust_env=False
        )
        return reply.raise_for_status().json()

    def models(self) -> dict[str, Any]:
        return {each["name"]: each for each in self.call("GET", "/models")["models"]}

    def loads(self) -> int:
        return sum(each["loads"] for each in self.models().values())

    def send(self, *requests: CheckedRequest) -> list[Sample]:
        """Send the requests one after another."""

        async def in_order() -> list[Sample]:
            async with load.connect(self.port) as session:
                return [await load.send(session, request) for request in requests]

        return uvloop.run(in_order())


class ReplicaProcesses(NamedTuple):
    """The two processes of a stage's replica. The supervisor forks the worker, and replaces it if it dies."""

    supervisor: psutil.Process
    worker: psutil.Process


@dataclass(frozen=True)
class Stack(Endpoint):
    """A running `batchyard serve`, with access to its HTTP API, its log and its processes."""

    folder: Path
    """The folder of YAML files that it serves and watches."""

    def info(self, name: str) -> Any:
        return self.call("GET", f"/models/{name}")

    def load(self, name: str) -> float:
        """Load a model, and return how many seconds that took."""
        started = time.perf_counter()
        self.call("POST", f"/models/{name}/load")
        return time.perf_counter() - started

    def wait_for_engine(self, name: str) -> str:
        """Load a model, wait until its final engine has been chosen, and return that engine's name.

        Raises BenchmarkError if the model is on the library path, which no benchmark means to measure.
        """
        self.load(name)
        self.program.wait(
            lambda: (info := self.info(name))["state"] == "loaded" and not info["optimizing"],
            f"the engine of {name}",
        )
        info = self.info(name)
        if info["engine"] == "library":
            raise BenchmarkError(f"{name} has left the fast path: {info['engine_reason']}")
        return str(info["engine"] or "its own code")

    def add(self, file: str, *models: Document) -> None:
        """Declare more models in a new file, and wait until their sources have been resolved."""
        count = self.count_ready() + len(models)
        (self.folder / f"{file}.yaml").write_text(as_yaml(*models))
        self.program.wait(
            lambda: self.count_ready() >= count and len(self.models()) >= count, f"{count} models to be ready"
        )

    def count_ready(self) -> int:
        """Count the models that the log calls ready. `GET /models` says "cold" both before and after that."""
        log = self.program.log.read_text()
        if failure := re.search(r".* cannot be loaded: .*", log):
            raise BenchmarkError(failure[0])
        groups = re.findall(r"^(.+?)(?: and (\d+) more)? (?:is|are) ready\.", log, re.MULTILINE)
        return sum(len(names.split(", ")) + int(more or 0) for names, more in groups)

    def processes(self) -> list[psutil.Process]:
        return process_tree(self.program.process.pid)

    def frozen(self) -> AbstractContextManager[None]:
        """Stop the stack's processes for the block, so that their idle work does not slow another stack."""
        return frozen(self.processes())

    def by_role(self) -> dict[str, list[psutil.Process]]:
        """Return the gateway's process, and each stage's supervisors and workers."""
        found = {"gateway": children_running(psutil.Process(self.program.process.pid), "gateway")}
        found |= {stage.value: [*itertools.chain(*self.replicas(stage))] for stage in Stage}
        if absent := [role for role, processes in found.items() if not processes]:
            raise BenchmarkError(f"no process was found for {', '.join(absent)}")
        return found

    def replicas(self, stage: str) -> list[ReplicaProcesses]:
        """Return the stage's replicas that have a worker at this moment."""
        supervisors = children_running(psutil.Process(self.program.process.pid), stage)
        return [
            ReplicaProcesses(supervisor, worker)
            for supervisor in supervisors
            for worker in children_running(supervisor, stage)
        ]


def redis_servers(pid: int) -> list[psutil.Process]:
    """Return the Redis that a `batchyard serve` has started, if it has.

    It is found by its command, because in the GPU check's bundle the process has the name of the loader.
    """
    program = re.compile(r"(redis|valkey)-server")
    return children_matching(psutil.Process(pid), lambda command: any(map(program.search, command)))


def processes_by_role(pid: int) -> dict[str, list[psutil.Process]]:
    """Return the processes of a `batchyard serve`, for each role and in total."""
    serve = psutil.Process(pid)
    roles = {REDIS: redis_servers(pid)}
    for role in ("gateway", *(stage.value for stage in Stage)):
        roles[role] = [each for child in children_running(serve, role) for each in process_tree(child.pid)]
    return roles | {TOTAL: process_tree(pid)}


def cpu_by_role(pid: int) -> dict[str, float]:
    """Return the CPU seconds that a `batchyard serve` has used so far, for each role and in total."""
    return {role: cpu_seconds(each) for role, each in processes_by_role(pid).items()}


@contextmanager
def serving(
    *documents: Document,
    separate_files: bool = False,
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    launcher: Sequence[str] = (),
    key: str | None = None,
) -> Iterator[Stack]:
    """Serve the resources, and yield the stack once every model's source has been resolved.

    `separate_files` puts each resource in a file of its own, and `launcher` is a command to run the server
    under.
    """
    groups: Mapping[str, Sequence[Document]] = (
        {each["metadata"]["name"]: [each] for each in documents} if separate_files else {"models": documents}
    )
    count, port = sum(each["kind"] == specs.KIND for each in documents), servers.free_port()
    with tempfile.TemporaryDirectory() as folder:
        for name, group in groups.items():
            Path(folder, f"{name}.yaml").write_text(as_yaml(*group))
        command = ["batchyard", "serve", folder, "--port", str(port), *flags]
        with servers.running(command, {**ENV, **(env or {})}, launcher) as program:
            stack = Stack(port, program, Path(folder), key=key)
            program.wait(
                lambda: stack.count_ready() >= count and stack.models(), f"{count} models to be ready"
            )
            yield stack
