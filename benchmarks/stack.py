"""`batchyard serve` on default settings, with one pool, as a user would run and watch it."""

import itertools
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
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
from benchmarks.processes import children_running, frozen, process_tree

POOL = "shared"
ENV = {"BATCHYARD_CACHE_DIR": str(BUILD_DIR / "cache")}
"""Built engines are kept from run to run."""

Document = dict[str, Any]


def pool(**spec: object) -> Document:
    return _document(specs.POOL_KIND, POOL, spec)


def model(name: str, source: str, **spec: object) -> Document:
    return _document(specs.KIND, name, {"source": source, "pool": POOL, **spec})


def custom(
    name: str, model_class: str, processor_class: str, options: object, module: str = "models", **spec: object
) -> Document:
    """One made of the classes in a module of `custom/`."""
    code = {
        "model": f"{module}:{model_class}",
        "processor": f"{module}:{processor_class}",
        "options": options,
    }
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

    def call(self, method: str, path: str) -> Any:
        url = f"http://127.0.0.1:{self.port}{path}"
        reply = httpx.request(method, url, timeout=load.REQUEST_TIMEOUT_SECONDS, trust_env=False)
        return reply.raise_for_status().json()

    def models(self) -> dict[str, Any]:
        return {each["name"]: each for each in self.call("GET", "/models")["models"]}

    def loads(self) -> int:
        return sum(each["loads"] for each in self.models().values())

    def send(self, *questions: CheckedRequest) -> list[Sample]:
        """One after another."""

        async def in_order() -> list[Sample]:
            async with load.connect(self.port) as session:
                return [await load.send(session, question) for question in questions]

        return uvloop.run(in_order())


class ReplicaProcesses(NamedTuple):
    """A stage's command runs a small supervisor, which forks the worker and replaces it when it dies."""

    supervisor: psutil.Process
    worker: psutil.Process


@dataclass(frozen=True)
class Stack(Endpoint):
    folder: Path
    """Where the YAML files lie."""

    def info(self, name: str) -> Any:
        return self.call("GET", f"/models/{name}")

    def load(self, name: str) -> float:
        """Returns how many seconds it took."""
        started = time.perf_counter()
        self.call("POST", f"/models/{name}/load")
        return time.perf_counter() - started

    def wait_for_engine(self, name: str) -> str:
        """Loads a model, and returns its engine once that has been chosen for good."""
        self.load(name)
        self.program.wait(
            lambda: (info := self.info(name))["state"] == "loaded" and not info["optimizing"],
            f"the engine of {name}",
        )
        return str(self.info(name)["engine"] or "its own code")

    def ready(self) -> int:
        """How many models `serve` has announced. `GET /models` calls a model cold before and after."""
        log = self.program.log.read_text()
        if failure := re.search(r".* cannot be loaded: .*", log):
            raise BenchmarkError(failure[0])
        groups = re.findall(r"^(.+?)(?: and (\d+) more)? (?:is|are) ready\.", log, re.MULTILINE)
        return sum(len(names.split(", ")) + int(more or 0) for names, more in groups)

    def processes(self) -> list[psutil.Process]:
        return process_tree(self.program.process.pid)

    def frozen(self) -> AbstractContextManager[None]:
        """Stops all its processes meanwhile, so that its upkeep is not charged to another stack."""
        return frozen(self.processes())

    def by_role(self) -> dict[str, list[psutil.Process]]:
        """The gateway, and each stage's supervisors and workers."""
        found = {"gateway": children_running(psutil.Process(self.program.process.pid), "gateway")}
        found |= {stage.value: [*itertools.chain(*self.replicas(stage))] for stage in Stage}
        if absent := [role for role, processes in found.items() if not processes]:
            raise BenchmarkError(f"no process was found for {', '.join(absent)}")
        return found

    def replicas(self, stage: str) -> list[ReplicaProcesses]:
        """Those that have a worker just now."""
        supervisors = children_running(psutil.Process(self.program.process.pid), stage)
        return [
            ReplicaProcesses(supervisor, worker)
            for supervisor in supervisors
            for worker in children_running(supervisor, stage)
        ]


@contextmanager
def serving(
    *documents: Document,
    apart: bool = False,
    flags: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    launcher: Sequence[str] = (),
) -> Iterator[Stack]:
    """Hands it over once every model has been checked. `apart` gives each document a file of its own."""
    groups: Mapping[str, Sequence[Document]] = (
        {each["metadata"]["name"]: [each] for each in documents} if apart else {"models": documents}
    )
    count, port = sum(each["kind"] == specs.KIND for each in documents), servers.free_port()
    with tempfile.TemporaryDirectory() as folder:
        for name, group in groups.items():
            Path(folder, f"{name}.yaml").write_text(as_yaml(*group))
        command = ["batchyard", "serve", folder, "--port", str(port), *flags]
        with servers.running(command, {**ENV, **(env or {})}, launcher) as program:
            stack = Stack(port, program, Path(folder))
            program.wait(lambda: stack.ready() >= count and stack.models(), f"{count} models to be ready")
            yield stack
