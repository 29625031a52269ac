"""Tests that `kubectl describe` names the cause of a failure, and says what to do."""

import time

import pytest

from tests.e2e import cluster

TRACED = cluster.traced_model()
GUEST = {key: value for key, value in TRACED.items() if key != "dedicatedPool"} | {"pool": "host"}
GREEDY = cluster.traced_model(infer={"resources": {"limits": {"memory": "256Mi"}}})
GREEDY["custom"]["options"] = {"megabytes": 400}

CAUSES = {
    "SourceFailed": (GUEST | {"source": "pvc://models/absent"}, "pvc://models/absent does not exist"),
    "PoolMissing": (GUEST | {"pool": "absent"}, "no ModelPool absent: create it"),
    "KeysMissing": (GUEST | {"apiKeysSecret": "absent"}, "kubectl create secret generic absent"),
    "ClaimMissing": (
        GUEST | {"source": "pvc://absent/a"},
        "no PersistentVolumeClaim absent in this namespace: create it",
    ),
    "NameClash": (GUEST | {"aliases": ["first"]}, "taken by the older model 'first': choose another"),
    "ConfigMissing": (
        cluster.traced_model(envFrom=[{"secretRef": {"name": "absent"}}]),
        'secret "absent" not found',
    ),
    "PodsRefused": (cluster.traced_model(serviceAccountName="absent"), 'serviceaccount "absent" not found'),
    "Unschedulable": (
        cluster.traced_model(infer={"nodeSelector": {"absent": "yes"}}),
        "didn't match Pod's node affinity/selector",
    ),
    "ImagePullFailed": (
        cluster.traced_model(image="localhost:1/absent:1"),
        "cannot pull the image localhost:1/absent:1",
    ),
    "CrashLoop": (
        cluster.traced_model(env=[{"name": "BATCHYARD_THREADS", "value": "many"}]),
        "BATCHYARD_THREADS",
    ),
    "OutOfMemory": (GREEDY, "killed for memory"),
}
SEEN_BY_A_KUBELET = {"ConfigMissing", "ImagePullFailed", "CrashLoop", "OutOfMemory"}
REASONS = [
    pytest.param(each, marks=[pytest.mark.needs_nodes] * (each in SEEN_BY_A_KUBELET)) for each in CAUSES
]


@pytest.fixture(scope="module", autouse=True)
def host():
    cluster.apply_object("ModelPool", "host", spec={})
    cluster.apply_model("first", GUEST)
    cluster.wait_for("first", "Ready")
    yield
    cluster.kubectl("delete", "modelpool/host", "inferencemodel/first")


@pytest.mark.parametrize("reason", REASONS)
def test_a_cause_is_in_the_conditions_the_events_and_the_columns(apply, record_property, reason):
    (spec, cause), name, started = CAUSES[reason], f"stalled-{reason.lower()}", time.monotonic()

    def is_described():
        status, events = cluster.describe(name)
        return cause in status and f"Warning {reason}" in events and cause in events

    apply(name, spec)
    cluster.until("it is described", is_described, seconds=30)
    record_property(f"{reason} is described", f"{time.monotonic() - started:.1f} s")
    row = cluster.kubectl("get", "inferencemodel", name, "--no-headers")
    assert " False " in row and cause in row
