"""Checks how a real gateway groups fine-tunes and counts their memory, given made-up heartbeats."""

import pytest

from batchyard.broker.control_client import ControlClient
from batchyard.broker.stage_client import StageClient
from batchyard.messages import ModelState, ProcessReport, SharedBase, Stage
from batchyard.registry.keys import digest
from tests.gateway.harness import running_gateway
from tests.monitoring.fine_tunes import BASE, MIB, MINILM, fine_tune, infer_report, plain, sharing, thousand
from tests.monitoring.prometheus import total
from tests.servers import eventually, running_redis

ADMIN, ALICE = {"authorization": "Bearer admin"}, {"authorization": "Bearer alice"}
ALICES = {"keys": (digest(b"alice"),)}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def redis_url():
    with running_redis() as url:
        yield url


@pytest.fixture(scope="module")
def gateway(redis_url, tmp_path_factory):
    with running_gateway(redis_url, tmp_path_factory.mktemp("bases"), api_keys="admin") as gateway:
        yield gateway


@pytest.fixture
def report(redis_url, gateway):
    """Return a function that publishes models, and reports their states in two infer processes."""

    def report(first, second=()):
        names = sorted({model.name for model, _ in first})
        ControlClient(redis_url, None).publish([model for model, _ in first])
        eventually(lambda: sorted(each["name"] for each in get("/models")["models"]) == names)
        for process, states in (("infer-0", first), ("infer-1", second)):
            client = StageClient(redis_url, None, "shared", Stage.INFER, "node", process)
            client.heartbeat(infer_report(states, process))

    def get(path):
        return gateway.get(path, headers=ADMIN).json()

    return report


def the_pool(gateway, headers=ADMIN):
    (pool,) = gateway.get("/status", headers=headers).json()["pools"]
    return pool


def figures(base):
    counts = base["fine_tunes"], base["loaded"], base["failing"]
    return *counts, base["memory_bytes"] / MIB, base["saved_bytes"] / MIB


def memory_of(gateway, name, headers=ADMIN):
    info = gateway.get(f"/models/{name}", headers=headers).json()
    return info["base"], info["memory_bytes"], info["base_memory_bytes"]


def test_a_base_is_counted_once_in_each_process_that_holds_it(gateway, report):
    states = thousand()
    report(states, states[:10])
    (base,) = the_pool(gateway)["bases"]
    assert (base["source"], base["name"]) == (MINILM, "all-MiniLM-L6-v2")
    assert figures(base) == (1000, 900, 1, 2 * 100 + 910, (899 + 9) * 100)
    assert base["featured"][0] == "shop-700" and len(base["featured"]) == 5
    assert total(gateway.get("/metrics", headers=ADMIN).text, "cache_bytes") == base["memory_bytes"]
    assert memory_of(gateway, "shop-0") == (MINILM, MIB, 100 * MIB)
    assert memory_of(gateway, "shop-999") == (MINILM, None, None)


def test_only_the_models_that_share_a_copy_save_anything(gateway, report):
    on_torch = SharedBase("minilm-torch", MINILM, 90 * MIB)
    report(
        [
            (plain("minilm"), sharing(memory_bytes=0)),
            (fine_tune("lora"), sharing()),
            (fine_tune("on-torch"), sharing(on_torch)),
            (fine_tune("dora"), ModelState("loaded", engine="library", memory_bytes=91 * MIB)),
            (fine_tune("other", base="s3://bases/bert/"), ModelState("cold")),
        ]
    )
    minilm, bert = the_pool(gateway)["bases"]
    assert figures(minilm) == (3, 3, 0, 100 + 1 + 90 + 1 + 91, 100)
    assert (bert["name"], *figures(bert)) == ("bert", 1, 0, 0, 0, 0)
    assert total(gateway.get("/metrics", headers=ADMIN).text, "cache_bytes") == minilm["memory_bytes"]
    assert memory_of(gateway, "dora") == (MINILM, 91 * MIB, None)


def test_a_workers_processors_are_grouped_and_take_no_memory(gateway, report, redis_url):
    models = [fine_tune("first"), fine_tune("second"), plain("minilm")]
    report([(model, sharing()) for model in models])
    worker = StageClient(redis_url, None, "shared", Stage.PREPROCESS, "node", "worker")
    worker.heartbeat(
        ProcessReport(Stage.PREPROCESS, "", {each.revision.id: ModelState("loaded") for each in models})
    )
    ((base,),) = [each["bases"] for each in the_pool(gateway)["crews"]["preprocess"]["replicas"]]
    assert (base["models"], base["memory_bytes"]) == (["first", "second"], 0)
    worker.deregister()


def test_a_key_sees_the_same_whether_or_not_others_have_fine_tunes_of_its_base(gateway, report):
    hers = [(fine_tune(f"alice-{number}", **ALICES), sharing()) for number in range(2)]
    report(hers)
    alone = gateway.get("/status", headers=ALICE).json()
    assert figures(alone["pools"][0]["bases"][0]) == (2, 2, 0, 102, 100)
    secret = SharedBase("secret", "s3://bases/secret", MIB)
    others = [(plain("minilm"), sharing(memory_bytes=0)), (fine_tune("bob", secret.source), sharing(secret))]
    report(hers + others + thousand())
    assert gateway.get("/status", headers=ALICE).json() == alone


def test_the_key_of_a_base_does_not_learn_that_it_has_fine_tunes(gateway, report):
    def seen():
        return [gateway.get(path, headers=ALICE).json() for path in ("/status", "/models")]

    minilm = plain("minilm", **ALICES)
    report([(minilm, ModelState("loaded", engine="onnx", memory_bytes=BASE.memory_bytes))])
    alone = seen()
    report([(minilm, sharing(memory_bytes=0)), (fine_tune("bob"), sharing())])
    assert seen() == alone
