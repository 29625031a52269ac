"""Tests 200 LoRA adapters of one tiny base in one ModelPool. Every answer is compared with PEFT's."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import tiny_fine_tunes
from tests.e2e import cluster
from tests.e2e.fill_claim import ADAPTERS
from tests.e2e.traffic import Traffic

POOL = "tuned"
NAMES = [f"tuned-{number}" for number in range(ADAPTERS)]
UPDATED, SIBLINGS = NAMES[0], NAMES[1:]
NEW_VERSION = ADAPTERS
"""The number of the claim's last adapter, which no model has at first."""
TEXTS = tiny_fine_tunes.texts(3)


def spec(number):
    return {"source": f"pvc://models/adapters/{number}", "base": "pvc://models/tiny-bert", "pool": POOL}


def statuses():
    listed = cluster.get("inferencemodels")["items"]
    return {
        each["metadata"]["name"]: each.get("status", {})
        for each in listed
        if each["spec"].get("pool") == POOL
    }


def are_all_ready():
    ready = [
        name
        for name, status in statuses().items()
        for each in status.get("conditions", [])
        if (each["type"], each["status"]) == ("Ready", "True")
    ]
    return len(ready) == len(NAMES)


@pytest.fixture
def expected():
    """Return PEFT's answers to `TEXTS`, by the adapter's number."""
    return tiny_fine_tunes.answers(tiny_fine_tunes.folders(ADAPTERS + 1), TEXTS)


@pytest.fixture
def declared(expected):
    """Declare the pool and its models in one call, and give the time of that."""
    one_each = {"preprocess": {"maxReplicas": 1}, "postprocess": {"maxReplicas": 1}}
    models = [cluster.manifest("InferenceModel", name, spec=spec(at)) for at, name in enumerate(NAMES)]
    items = [*models, cluster.manifest("ModelPool", POOL, spec=one_each)]
    listed, started = json.dumps({"apiVersion": "v1", "kind": "List", "items": items}), time.monotonic()
    cluster.kubectl("create", "--filename=-", stdin=listed)
    yield started
    cluster.kubectl("delete", "--filename=-", "--wait=false", stdin=listed)
    cluster.until("the pool's pods are gone", lambda: not cluster.pods(POOL))


def test_200_adapters_share_a_pool_and_one_is_updated_under_load(
    declared, expected, gateway, record_property
):
    def ask(name, *versions):
        """Return which of the adapters numbered `versions` gave the model's answer."""
        answer = cluster.answer(gateway.post(f"/models/{name}", json={"inputs": TEXTS}))
        found = [each for each in versions if tiny_fine_tunes.is_right(expected[each], answer)]
        assert len(found) == 1, f"{name} answered {answer}"
        return found[0]

    def ask_sibling(number):
        own = 1 + number % len(SIBLINGS)
        return ask(NAMES[own], own)

    def sibling_history():
        loads = {each["name"]: each["loads"] for each in cluster.answer(gateway.get("/models"))["models"]}
        current = statuses()
        return {name: (loads[name], current[name]) for name in SIBLINGS}

    cluster.until("every adapter is Ready", are_all_ready, seconds=180)
    record_property(f"{len(NAMES)} adapters Ready", f"in {time.monotonic() - declared:.0f} s")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(ask, NAMES, range(len(NAMES))))
    cluster.until("every load is reported", lambda: all(loads for loads, _ in sibling_history().values()))
    containers, history, old = cluster.containers(POOL), sibling_history(), cluster.serving(UPDATED)

    with Traffic(ask_sibling) as siblings, Traffic(lambda _: ask(UPDATED, 0, NEW_VERSION)) as updated:
        assert set(updated.results) == {0}
        cluster.apply_model(UPDATED, spec(NEW_VERSION))
        cluster.until("the status shows the update", lambda: cluster.serving(UPDATED) != old)
        cluster.until("only the new one answers", lambda: set(updated.wait_for_more()) == {NEW_VERSION})
        siblings.wait_for_more(len(SIBLINGS))
    record_property("an adapter under update", str(updated))
    record_property("its siblings", str(siblings))

    assert ask(UPDATED, NEW_VERSION) == NEW_VERSION
    assert sibling_history() == history, "no sibling was loaded again or changed its status"
    assert cluster.containers(POOL) == containers
