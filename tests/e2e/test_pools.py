"""Tests models that share a ModelPool: more models than it has room for, updates, and other sources."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.e2e import cluster
from tests.e2e.claim import hub

CODE = (Path(__file__).with_name("claim") / "private/scale/model.py").read_text()
FACTORS = {"two": 2, "three": 3, "five": 5}
ONE_EACH = {"preprocess": {"maxReplicas": 1}, "postprocess": {"maxReplicas": 1}}


def scale(pool, source, **options):
    custom = {"model": "model:Scale", "processor": "model:Number", "options": options}
    return {"source": source, "pool": pool, "custom": custom}


def put_code(name, offset=0):
    cluster.apply_object(
        "ConfigMap", name, data={"model.py": CODE.replace("OFFSET = 0", f"OFFSET = {offset}")}
    )


def ask(gateway, name, number=1):
    return cluster.answer(gateway.post(f"/models/{name}", json={"inputs": number}))


@contextmanager
def traffic(gateway):
    """Run two callers for each model, and check every answer. Yield a function that waits for more."""
    answered, stop, lock = Counter(), threading.Event(), threading.Lock()

    def call(name):
        latest = 0
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            answer = ask(gateway, name, number)
            (offset,) = set(answer["offsets"])  # One revision took it through all three stages.
            assert answer["y"] == number * FACTORS[name] + offset
            assert offset >= latest, "an older revision came back"
            assert answer["most_held"] <= 2
            latest = offset
            with lock:
                answered[name, offset] += 1

    def wait_for_more(*keys):
        wanted = {key: answered[key] + 20 for key in keys}

        def done():
            for caller in filter(lambda caller: caller.done(), callers):
                caller.result()
            return all(answered[key] >= count for key, count in wanted.items())

        cluster.until(f"there are more answers from {keys}", done)

    with ThreadPoolExecutor(2 * len(FACTORS)) as threads:
        callers = [threads.submit(call, name) for name in (*FACTORS, *FACTORS)]
        try:
            yield wait_for_more
        finally:
            stop.set()
    for caller in callers:
        caller.result()


@pytest.fixture(scope="class")
def trio():
    """Start the pool, and give its containers as they are before it has any model."""
    cluster.apply_object("ModelPool", "trio", spec=ONE_EACH | {"cache": {"maxModels": 2}})
    cluster.wait_for("trio", "Ready", "modelpool")
    yield cluster.containers("trio")
    cluster.kubectl("delete", "modelpool", "trio", "--ignore-not-found")


@pytest.fixture
def add(apply):
    def add(*names):
        for name in names:
            put_code(name)
            apply(name, scale("trio", f"configmap://{name}", factor=FACTORS[name]))
        for name in names:
            cluster.wait_for(name, "Ready")

    return add


class TestRoomForTwo:
    def test_three_models_share_it_and_one_is_updated_under_load(self, trio, add, gateway):
        add(*FACTORS)
        old = cluster.serving("two")
        with traffic(gateway) as wait_for_more:
            wait_for_more(("two", 0), ("three", 0), ("five", 0))
            put_code("two", offset=100)
            wait_for_more(("two", 100), ("three", 0), ("five", 0))
        cluster.until("the status shows the update", lambda: cluster.serving("two") != old)
        assert ask(gateway, "two")["most_held"] == 2
        listed = cluster.answer(gateway.get("/models"))["models"]
        assert sum(each["loads"] for each in listed if each["name"] in FACTORS) > 3, "they took turns"

        cluster.delete_model("five")
        cluster.until("it is gone", lambda: gateway.get("/models/five").status_code == 404)
        assert ask(gateway, "three")["y"] == 3
        assert cluster.containers("trio") == trio

    def test_a_broken_update_leaves_the_old_one_serving_across_restarts(self, trio, add, apply, gateway):
        add("three")
        old = cluster.serving("three")
        apply("three", scale("trio", "configmap://three", misspelt=4))
        stalled = cluster.wait_for("three", "Stalled")
        assert stalled["reason"] == "LoadFailed"
        assert "'factor'" in stalled["message"] and stalled["message"].endswith(f"{old} serves on")
        assert ask(gateway, "three")["y"] == 3

        with cluster.operator_stopped():
            cluster.redis("flushall")
        add("five")  # This shows that the new operator has published.
        assert ask(gateway, "three")["y"] == 3
        assert (cluster.serving("three"), cluster.conditions("three")["Stalled"]) == (old, stalled)
        assert cluster.containers("trio") == trio

    def test_a_model_moves_in_from_pods_of_its_own_under_load(self, trio, add, apply, gateway):
        add("three", "five")
        put_code("two")
        spec = scale("trio", "configmap://two", factor=2)
        apply("two", spec | {"pool": None})
        cluster.wait_for("two", "Ready")
        with traffic(gateway) as wait_for_more:
            wait_for_more(("two", 0))
            apply("two", spec)
            cluster.until("its own pods are gone", lambda: not cluster.pods("two"))
            wait_for_more(("two", 0))
        assert cluster.containers("trio") == trio

    def test_deleting_it_removes_its_pods_and_stalls_its_models(self, trio, add, gateway):
        add("three")
        cluster.kubectl("delete", "modelpool", "trio")
        assert cluster.wait_for("three", "Stalled")["reason"] == "PoolMissing"
        response = gateway.post("/models/three", json={"inputs": 1})
        assert (response.status_code, "no ModelPool trio" in response.json()["error"]) == (503, True)
        cluster.until("the pods are gone", lambda: not cluster.pods("trio"))


@pytest.fixture(scope="class")
def private():
    """Only this pool has the hub's token. It stays on one node, where its claim's folder is."""
    node = cluster.get("pods", "--selector=app=hub")["items"][0]["spec"]["nodeName"]
    cluster.apply_object("Secret", "hub-token", stringData={"HF_TOKEN": hub.TOKEN})
    spec = {
        "envFrom": [{"secretRef": {"name": "hub-token"}}],
        "downloads": {"claimName": "downloads"},
        "infer": {"nodeSelector": {"kubernetes.io/hostname": node}},
    }
    cluster.apply_object("ModelPool", "private", spec=spec)
    cluster.apply_model("tagged", scale("private", "hf://private/scale@v1", factor=7))
    cluster.wait_for("tagged", "Ready")
    yield
    cluster.kubectl("delete", "modelpool/private", "inferencemodel/tagged")


def downloads():
    return cluster.logs(cluster.pod_of("hub")).count("GET /private/scale/resolve/")


@pytest.mark.usefixtures("private")
class TestAPrivateRepository:
    def test_its_tag_is_served_with_the_token_of_the_pool(self, gateway):
        assert cluster.serving("tagged") == hub.COMMITS["v1"]
        assert ask(gateway, "tagged")["y"] == 7
        address = cluster.get("service", "hub")["spec"]["clusterIP"]
        program = f"import urllib.request as r; r.urlopen('http://{address}/api/models/private/scale')"
        with pytest.raises(cluster.CommandFailed, match="HTTP Error 401"):
            cluster.execute("hub", f'python -c "{program}"')

    def test_its_download_outlasts_the_pods(self, gateway):
        assert ask(gateway, "tagged")["y"] == 7
        before, old = downloads(), cluster.containers("private")
        cluster.kubectl("delete", "pods", "--selector=batchyard.dev/pool=private")
        assert ask(gateway, "tagged", 2)["y"] == 14
        assert not cluster.containers("private") & old
        assert downloads() == before > 0

    def test_it_is_served_on_while_another_model_has_a_claim_mounted(self, apply, gateway):
        apply("on-claim", scale("private", "pvc://models/private/scale", factor=9))

        def mounted():
            assert ask(gateway, "tagged")["y"] == 7
            return cluster.serving("on-claim")

        cluster.until("the claim is mounted", mounted)
        assert ask(gateway, "on-claim")["y"] == 9
