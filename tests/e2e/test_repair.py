"""Tests that the operator repairs its own objects, leaves others alone, and makes no needless writes."""

import json
import re
import time

import pytest

from tests.e2e import cluster
from tests.e2e.traffic import trace, traced

INFER = "deployment/repaired-infer"
DRIFTS = {
    "an image": ("set", "image", INFER, "infer=localhost:1/other:1"),
    "an added variable": ("set", "env", INFER, "ADDED=1"),
    "an added selector": (
        "patch",
        INFER,
        "--patch",
        '{"spec": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}}',
    ),
    "a pause": ("rollout", "pause", INFER),
    "a label": ("label", INFER, "batchyard.dev/pool-"),
    "replicas": ("scale", "deployment/repaired-postprocess", "--replicas=0"),
    "a deletion": ("delete", "deployment/repaired-preprocess"),
}


@pytest.fixture(scope="module")
def repaired():
    with cluster.served("repaired", cluster.traced_model()):
        yield


def deployments():
    listed = cluster.get("deployments", "--selector=batchyard.dev/pool=repaired")["items"]
    return [(each["metadata"]["labels"], each["spec"]) for each in listed]


def test_drift_is_undone(repaired, gateway, record_property):
    right, slowest = deployments(), 0
    with traced(gateway, "repaired", callers=2):
        for what, command in DRIFTS.items():
            started = time.monotonic()
            cluster.kubectl(*command)
            cluster.until(f"{what} is undone", lambda: deployments() == right, seconds=10)
            slowest = max(slowest, time.monotonic() - started)
    record_property(f"The slowest repair of {len(DRIFTS)}", f"{slowest:.1f} s")
    assert "the Deployment repaired-preprocess had been deleted" in cluster.describe("repaired")[1]


def applies():
    """Return the API server's count of applies. Only the operator applies these kinds of object."""
    lines = cluster.kubectl("get", "--raw=/metrics").splitlines()
    counts = [each for each in lines if each.startswith("apiserver_request_total") and 'verb="APPLY"' in each]
    return sum(int(each.split()[-1]) for each in counts if re.search('"deployments"|"batchyard.dev"', each))


def versions():
    listed = cluster.get("deployments,pods", "--selector=batchyard.dev/pool=repaired")["items"]
    events = cluster.get("events", "--field-selector=involvedObject.name=repaired")["items"]
    objects = [*listed, *events, cluster.get("inferencemodel", "repaired")]
    return {each["metadata"]["uid"]: each["metadata"]["resourceVersion"] for each in objects}


def test_changes_made_while_it_was_down_are_followed(repaired, apply, gateway):
    apply("dropped", {"source": "file:///a", "pool": "absent"})
    cluster.wait_for("dropped", "Stalled")
    with cluster.operator_stopped():
        cluster.delete_model("dropped")
        apply("added", {"source": "file:///a", "pool": "absent"})
        cluster.redis("hset batchyard:registry version 0 models '[]'")  # No gateway repairs this.
    cluster.wait_for("added", "Stalled")

    def listed():
        return {each["name"] for each in cluster.answer(gateway.get("/models"))["models"]}

    cluster.until("the registry is right", lambda: listed() == {"repaired", "added"}, seconds=10)
    trace(gateway, "repaired", 1)


def test_an_unchanged_cluster_is_changed_neither_by_a_new_operator_nor_under_traffic(
    repaired, apply, gateway
):
    cluster.until("the old pods are gone", lambda: len(cluster.pods("repaired")) == 3)
    cluster.roll_out(*(f"repaired-{stage}" for stage in cluster.STAGES))
    cluster.wait_for("repaired", "Ready")
    with cluster.operator_stopped():
        before = versions()
        apply("marker", {"source": "file:///a", "pool": "absent"})
    cluster.until("it has been through everything", lambda: "PoolMissing" in cluster.describe("marker")[1])
    counted = applies()
    with traced(gateway, "repaired") as flow:
        flow.wait_for_more(100)
    assert versions() == before
    assert applies() == counted > 0


def test_a_deployment_of_someone_else_is_left_alone(apply, request):
    cluster.kubectl("create", "deployment", "taken-infer", "--image=unused", "--replicas=0")
    request.addfinalizer(lambda: cluster.kubectl("delete", "deployment/taken-infer"))
    apply("taken", cluster.traced_model())
    assert cluster.wait_for("taken", "Stalled")["reason"] == "DeploymentExists"
    metadata = cluster.get("deployment", "taken-infer")["metadata"]
    assert (metadata["generation"], "ownerReferences" in metadata) == (1, False)


def test_two_hundred_models_are_ready_within_a_minute_in_little_memory(gateway, request, record_property):
    def delete():
        cluster.kubectl(
            "delete",
            "--raw",
            f"/apis/batchyard.dev/v1alpha1/namespaces/{cluster.NAMESPACE}/inferencemodels?labelSelector=crowd",
        )
        cluster.kubectl("delete", "modelpool", "crowd")

    def model(number):
        spec = cluster.slow_model(factor=number) | {"dedicatedPool": None, "pool": "crowd"}
        return cluster.manifest("InferenceModel", "", spec=spec) | {
            "metadata": {"name": f"m{number}", "labels": {"crowd": ""}}
        }

    def ready():
        statuses = '--output=jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}'
        return cluster.kubectl("get", "inferencemodels", "--selector=crowd", statuses).count("True")

    request.addfinalizer(delete)
    started = time.monotonic()
    items = [*map(model, range(200)), cluster.manifest("ModelPool", "crowd", spec={})]
    cluster.kubectl(
        "create", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )
    cluster.until("all are ready", lambda: ready() == 200)
    seconds = time.monotonic() - started
    for number in range(0, 200, 10):
        assert cluster.answer(gateway.post(f"/models/m{number}", json={"inputs": 3}))["y"] == 3 * number
    status = cluster.process_status("batchyard-operator")
    mebibytes = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1024
    record_property(
        "200 models and their pool", f"ready in {seconds:.0f} s, the operator's peak {mebibytes:.0f} MiB"
    )
    assert seconds < 60 and mebibytes < 200
