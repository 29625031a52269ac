"""A process or Redis dies while requests flow, and callers see only a delay."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.e2e import cluster

CODE = (Path(__file__).with_name("claim") / "fragile/model.py").read_text()
CALLERS = 4
REDIS = "--selector=app.kubernetes.io/component=redis"


@pytest.fixture(scope="module")
def fragile():
    """The model's containers, as they were before any fault."""
    cluster.apply_object("ConfigMap", "fragile", data={"model.py": CODE})
    spec = {
        "source": "configmap://fragile",
        "custom": {"model": "model:Fragile", "processor": "model:Number"},
        # So that an item has neighbours in its batch, and a fault finds some under way.
        "batching": {"maxWaitMilliseconds": 50},
    }
    cluster.apply_model("fragile", spec)
    cluster.wait_for("fragile", "Ready")
    yield cluster.containers("fragile")
    cluster.kubectl("delete", "inferencemodel/fragile", "configmap/fragile")


def ask(gateway, number):
    return gateway.post("/models/fragile", json={"inputs": number})


@contextmanager
def traffic(gateway):
    """Callers who check every answer, from before the block until after it. Yields who answered each."""
    processes, stop = [], threading.Event()

    def call(first):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(first, CALLERS)):
            answer = cluster.answer(ask(gateway, number))
            assert answer["y"] == 2 * number
            processes.append(answer["process"])

    def wait_for_more():
        wanted = len(processes) + 10 * CALLERS
        cluster.until(
            "there are more answers", lambda: len(processes) >= wanted or any(each.done() for each in callers)
        )

    with ThreadPoolExecutor(CALLERS) as threads:
        callers = [threads.submit(call, first) for first in range(CALLERS)]
        try:
            wait_for_more()
            yield processes
            wait_for_more()
        finally:
            stop.set()
    for caller in callers:
        caller.result()


def test_an_item_that_kills_the_infer_process_fails_alone_and_restarts_no_pod(fragile, gateway):
    with traffic(gateway) as processes:
        response = ask(gateway, -1)
    assert (response.status_code, response.json()["code"]) == (500, "model_error"), response.text
    assert processes[0] != processes[-1]
    assert cluster.containers("fragile") == fragile
    assert {restarts for _, restarts in fragile} == {0}


def test_every_request_is_answered_though_the_pod_of_redis_is_deleted(fragile, gateway):
    def redis_pods():
        return {pod["metadata"]["uid"] for pod in cluster.get("pods", REDIS)["items"]}

    old = redis_pods()
    with traffic(gateway):
        cluster.kubectl("delete", "pods", REDIS)
        cluster.until("Redis has a new pod", lambda: redis_pods() - old)
        cluster.kubectl("wait", "--for=condition=Ready", "pods", REDIS, "--timeout=2m")
    assert old and not old & redis_pods()
    assert cluster.containers("fragile") == fragile
