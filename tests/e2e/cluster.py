"""The cluster as a user meets it: through kubectl, helm and the gateway."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import httpx

NAMESPACE = "batchyard-e2e"
REPOSITORY = Path(__file__).parents[2]
STAGES = ("preprocess", "infer", "postprocess")

Object = dict[str, Any]
T = TypeVar("T")


class CommandFailed(Exception):
    """Holds what the command wrote to stderr."""


def _run(*command: str, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise CommandFailed(done.stderr)
    return done.stdout


def kubectl(*arguments: str, stdin: str = "") -> str:
    return _run("kubectl", "--namespace", NAMESPACE, *arguments, stdin=stdin)


def helm(*arguments: str, stdin: str = "") -> str:
    return _run("helm", "--namespace", NAMESPACE, *arguments, stdin=stdin)


def install_chart(values: Object, verb: str = "install") -> None:
    chart = str(REPOSITORY / "charts/batchyard")
    helm(verb, "batchyard", chart, "--values=-", "--wait", "--timeout=3m", stdin=json.dumps(values))


def get(*arguments: str) -> Object:
    return json.loads(kubectl("get", *arguments, "--output=json"))


def pods(pool: str, stage: str | None = None) -> list[Object]:
    selector = f"batchyard.dev/pool={pool}" + (f",app.kubernetes.io/component={stage}" if stage else "")
    return get("pods", "--selector", selector)["items"]


def containers(pool: str) -> set[tuple[str, int]]:
    """Equal from one call to the next only if no pod was replaced or restarted."""
    return {
        (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in pods(pool)
    }


def until(what: str, look: Callable[[], T | None], seconds: float = 90) -> T:
    """Returns the first true result of `look`."""
    deadline = time.monotonic() + seconds
    while not (result := look()):
        assert time.monotonic() < deadline, f"waited {seconds} s until {what}"
        time.sleep(0.5)
    return result


def apply_object(kind: str, name: str, **fields: Any) -> None:
    version = "batchyard.dev/v1alpha1" if "spec" in fields else "v1"
    body = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
    kubectl("apply", "--filename=-", stdin=json.dumps(body))


def apply_model(name: str, spec: Object) -> None:
    apply_object("InferenceModel", name, spec=spec)


def delete_model(name: str) -> None:
    kubectl("delete", "inferencemodel", name, "--ignore-not-found")


def wait_for(name: str, condition: str, kind: str = "inferencemodel") -> Object:
    """Waits as a user would, and returns the condition."""
    kubectl("wait", f"--for=condition={condition}", f"{kind}/{name}", "--timeout=3m")
    return conditions(name, kind)[condition]


def conditions(name: str, kind: str = "inferencemodel") -> dict[str, Object]:
    return {each["type"]: each for each in get(kind, name)["status"]["conditions"]}


def serving(name: str) -> str | None:
    return get("inferencemodel", name).get("status", {}).get("servingRevision")


@contextmanager
def operator_stopped() -> Iterator[None]:
    kubectl("scale", "deployment/batchyard-operator", "--replicas=0")
    try:
        selector = "--selector=app.kubernetes.io/component=operator"
        until("the operator is gone", lambda: not get("pods", selector)["items"])
        yield
    finally:
        kubectl("scale", "deployment/batchyard-operator", "--replicas=1")
        kubectl("rollout", "status", "deployment/batchyard-operator", "--timeout=2m")


def slow_model(factor: int = 2, **pool: Any) -> Object:
    """The spec of claim/slow/model.py."""
    custom = {"model": "model:Scale", "processor": "model:Slow", "options": {"factor": factor}}
    return {"source": "pvc://models/slow", "custom": custom, "dedicatedPool": pool}


def answer(response: httpx.Response) -> Any:
    assert response.status_code == 200, response.text
    return response.json()


def report() -> str:
    """Pods, models, events and logs, for whoever reads a failure."""

    def attempt(*arguments: str) -> str:
        try:
            output = kubectl(*arguments)
        except CommandFailed as error:
            output = str(error)
        return f"$ kubectl {' '.join(arguments)}\n{output}"

    parts = [
        attempt("get", "pods,deployments,persistentvolumeclaims", "--output=wide"),
        attempt("get", "inferencemodels,modelpools", "--output=yaml"),
        attempt("get", "events", "--sort-by=.lastTimestamp"),
    ]
    for pod in get("pods")["items"]:
        logs = ("logs", pod["metadata"]["name"], "--tail=60")
        parts.append(attempt(*logs))
        if any(status["restartCount"] for status in pod["status"].get("containerStatuses", [])):
            parts.append(attempt(*logs, "--previous"))
    return "\n".join(parts)
