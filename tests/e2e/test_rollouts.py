"""Tests that a bad update never reaches a caller. Requests flow throughout, and every answer is checked.

The models share one pool and start together, so that no test waits for pods of its own.
"""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from benchmarks.pools import shadow
from benchmarks.scenario import ScenarioOptions
from tests.e2e import cluster
from tests.e2e.fill_claim import REPOSITORY, SWAPPED
from tests.e2e.traffic import Traffic
from tests.manual import ROOT

HEADER = "Batchyard-Revision"
POOL, SLEEPY_POOL = "rollouts", "sleepy"
ONE_EACH = {stage: {"maxReplicas": 1} for stage in cluster.STAGES}
SHADOW = {"mode": "shadow", "percent": 100, "minRequests": 20}
CANARY = {"mode": "canary", "percent": 50, "minRequests": 100}
RESNET = {"source": f"pvc://models/{REPOSITORY}", "engine": "torch", "pool": POOL, "pinned": True}
REDIS = "--selector=app.kubernetes.io/component=redis"


def doubler(pool=POOL, **options):
    custom = {"model": "model:Double", "processor": "model:Number", "options": options}
    return {"source": "pvc://models/candidate", "custom": custom, "pool": pool}


BAD_UPDATES = {
    "example": (
        doubler(fails_every=1) | {"examples": [{"inputs": 2, "expect": {"y": 4}}]},
        "this version is broken",
    ),
    "shadowed": (doubler(fails_every=1) | {"rollout": SHADOW}, "in shadow mode, it failed 100.0%"),
    "canary": (doubler(fails_every=1) | {"rollout": CANARY}, "in canary mode, it failed 100.0%"),
    "flaky": (doubler(fails_every=5) | {"rollout": CANARY}, "in canary mode, it failed"),
}
MODELS = {name: doubler() for name in (*BAD_UPDATES, "tenth", "manual", "refused")} | {
    "classifier": RESNET,
    "sleeper": doubler(SLEEPY_POOL),
}


@pytest.fixture(scope="module", autouse=True)
def models():
    for name, spec in MODELS.items():
        cluster.apply_model(name, spec)
    cluster.apply_object("ModelPool", POOL, spec=ONE_EACH)
    to_zero = {stage: {"minReplicas": 0, "maxReplicas": 1} for stage in cluster.STAGES}
    cluster.apply_object("ModelPool", SLEEPY_POOL, spec=to_zero | {"idleSeconds": 3})
    cluster.kubectl("wait", "--for=condition=Ready", "inferencemodels", *MODELS, "--timeout=3m")
    yield
    cluster.kubectl("delete", "inferencemodels", *MODELS)
    cluster.kubectl("delete", "modelpools", POOL, SLEEPY_POOL)


def status(name):
    return cluster.get("inferencemodel", name)["status"]


def serving(name):
    return status(name)["servingRevisionName"]


def update(name, spec):
    """Edit a model, and wait until its status describes the edit."""
    cluster.apply_model(name, spec)
    generation = cluster.get("inferencemodel", name)["metadata"]["generation"]
    cluster.until("the edit is seen", lambda: status(name)["observedGeneration"] == generation)


def wait_for_reason(name, *reasons):
    cluster.until(f"{name} is {' or '.join(reasons)}", lambda: cluster.reason(name) in reasons, seconds=180)
    return status(name)


def events(name, reason):
    """Wait for the model's first Event with this reason, and return all that it has."""
    uid = cluster.get("inferencemodel", name)["metadata"]["uid"]
    selector = f"--field-selector=involvedObject.uid={uid},reason={reason}"
    return cluster.until(
        f"{name} has an Event {reason}", lambda: cluster.get("events", selector)["items"], 20
    )


def columns(name, *options):
    """Return the cells of `kubectl get` by their heading."""
    heading, row = cluster.kubectl("get", "inferencemodel", name, *options).splitlines()
    titles = heading.split()
    starts = [f" {heading} ".index(f" {title} ") for title in titles]
    return {title: row[a:b].strip() for title, a, b in zip(titles, starts, [*starts[1:], None], strict=True)}


def double(gateway, name, number, pause=0.02):
    """Check one answer, and return the revision that gave it. The pause leaves room for shadow copies."""
    response = gateway.post(f"/models/{name}", json={"inputs": number})
    assert cluster.answer(response) == {"y": 2 * number}
    time.sleep(pause)
    return response.headers[HEADER]


def doubling(gateway, name):
    return Traffic(partial(double, gateway, name), callers=2)


def classifying(post_cat):
    def classify(_):
        response = post_cat("classifier")
        assert "cat" in cluster.answer(response)[0]["label"]
        time.sleep(0.2)
        return response.headers[HEADER]

    return Traffic(classify, callers=1)


def assert_rejected(name, old, cause):
    rejected = wait_for_reason(name, "Rejected")
    message = rejected["conditions"][0]["message"]
    assert cause in message and message.endswith(f"revision {old} serves on"), message
    assert (rejected["servingRevisionName"], columns(name)["ROLLOUT"]) == (old, "rejected")
    candidate = rejected["rollout"]["revision"]
    cluster.until("the Event is written", lambda: candidate in str(events(name, "Rejected")), seconds=20)
    found = [(each["type"], each["message"]) for each in events(name, "Rejected")]
    assert found.count(("Warning", message)) == 1
    return rejected["rollout"]


@pytest.mark.parametrize("name", BAD_UPDATES)
def test_a_model_that_raises_is_rejected_and_no_request_fails(gateway, record_property, name):
    old, (spec, cause) = serving(name), BAD_UPDATES[name]
    with doubling(gateway, name) as flow:
        update(name, spec)
        rollout = assert_rejected(name, old, cause)
    if name == "flaky":
        assert 0.05 < rollout["errorRate"] < 0.4 and rollout["revision"] in flow.results
    else:
        assert set(flow.results) == {old}
    assert flow.results[-1] == old
    record_property(f"a rejected update, {name}", flow)


def test_a_classifier_refuses_a_misspelt_parameter_and_swapped_labels_and_takes_another_engine(
    post_cat, record_property
):
    old = serving("classifier")
    with classifying(post_cat) as flow:
        update("classifier", RESNET | {"parameters": {"topk": 3}})
        assert_rejected("classifier", old, "topk")
        update("classifier", RESNET | {"source": f"pvc://models/{SWAPPED}", "rollout": SHADOW})
        assert assert_rejected("classifier", old, "minAgreement")["agreement"] == 0
        assert set(flow.results) == {old}

        update("classifier", RESNET | {"engine": "onnx", "rollout": SHADOW})
        new = wait_for_reason("classifier", "Loaded")["servingRevisionName"]
    assert (flow.results[-1], set(flow.results)) == (new, {old, new}) and new != old
    (promoted,) = events("classifier", "Promoted")
    assert new in promoted["message"] and "agreement 100.0%" in promoted["message"]
    record_property("a classifier under three updates", flow)


def test_a_canary_at_10_percent_answers_about_that_share(gateway, record_property):
    old, rollout = serving("tenth"), {"mode": "canary", "percent": 10, "promote": "manual"}
    update("tenth", doubler(version=2) | {"rollout": rollout})
    new = wait_for_reason("tenth", "Testing", "AwaitingTraffic")["rollout"]["revision"]
    with ThreadPoolExecutor(8) as threads:
        answered = Counter(threads.map(partial(double, gateway, "tenth", pause=0), range(5000)))
    assert answered.keys() == {old, new} and 400 <= answered[new] <= 600
    cluster.until("all are counted", lambda: status("tenth")["rollout"]["requests"] == answered[new], 20)
    record_property("a canary at 10%", f"{answered[new]} of 5000 answers")


def test_a_manual_promotion_and_a_rejection_outlast_the_operator_and_redis(gateway):
    def delete_redis():
        cluster.kubectl("delete", "pods", REDIS)
        cluster.roll_out("batchyard-redis")

    old, kept = serving("manual"), serving("refused")
    with doubling(gateway, "manual") as manual, doubling(gateway, "refused") as refused:
        update("manual", doubler(version=2) | {"rollout": SHADOW | {"promote": "manual"}})
        update("refused", doubler(fails_every=1) | {"rollout": CANARY})
        rejection = assert_rejected("refused", kept, "in canary mode")
        new = wait_for_reason("manual", "AwaitingPromotion")["rollout"]["revision"]
        wide = columns("manual", "--output=wide")
        assert (wide["ROLLOUT"], wide["AGREEMENT"], wide["ERRORS"]) == ("waiting", "1", "0"), wide
        assert wide["PROGRESS"].endswith("/20") and float(wide["P99-MS"]) and float(wide["SERVING-P99-MS"])

        with cluster.operator_stopped():
            before = status("manual")["rollout"]["requests"]
        cluster.until("the counts move on", lambda: status("manual")["rollout"]["requests"] != before)
        assert status("manual")["rollout"]["requests"] > before
        assert cluster.reason("manual") == "AwaitingPromotion"

        with cluster.operator_stopped():
            delete_redis()
            before = status("manual")["rollout"]["requests"]
        cluster.until("the counts start again", lambda: status("manual")["rollout"]["requests"] < before)
        wait_for_reason("manual", "AwaitingPromotion")
        assert assert_rejected("refused", kept, "in canary mode") == rejection
        assert (set(manual.results), set(refused.results)) == ({old}, {kept})

        update("manual", doubler(version=2))
        cluster.until("the new revision answers", lambda: set(manual.wait_for_more()) == {new})
    assert serving("manual") == new and "rollout" not in status("manual")
    for reason in ("RolloutStarted", "AwaitingPromotion", "Promoted"):
        assert len(events("manual", reason)) == 1
    assert "agreement 100.0%" in events("manual", "Promoted")[0]["message"]


def test_a_pool_wakes_for_the_examples_and_sleeps_until_there_is_traffic(gateway):
    def wait_until_asleep():
        cluster.until("the pool sleeps", lambda: cluster.replicas(SLEEPY_POOL) == [0, 0, 0])

    old, tests = serving("sleeper"), {"examples": [{"inputs": 2, "expect": {"y": 4}}], "rollout": SHADOW}
    wait_until_asleep()
    update("sleeper", doubler(SLEEPY_POOL, version=2) | tests)
    new = wait_for_reason("sleeper", "AwaitingTraffic")["rollout"]["revision"]
    wait_until_asleep()
    assert (serving("sleeper"), cluster.reason("sleeper")) == (old, "AwaitingTraffic")
    with doubling(gateway, "sleeper") as flow:
        cluster.until("the new revision answers", lambda: set(flow.wait_for_more()) == {new})
    assert flow.results[0] == old


def test_copies_are_dropped_under_full_load(gateway, apply, record_property):
    """Runs the benchmark of shadow traffic, which checks every answer. Its ratios are only reported.

    It runs one short round, unless `E2E_FULL_BENCHMARKS` is set.
    """
    code = (ROOT / "benchmarks/custom/delays.py").read_text()
    cluster.apply_object("ConfigMap", "delays", data={"delays.py": code})
    custom = {"model": "delays:Delayed", "processor": "delays:Number", "options": shadow.DEVICE_OPTIONS}
    spec = {"source": "configmap://delays", "custom": custom, "pool": POOL}
    apply(shadow.NAME, spec)
    cluster.wait_for(shadow.NAME, "Ready")
    url = gateway.base_url
    model = shadow.ShadowedModel(url.port, lambda changes: update(shadow.NAME, spec | changes), url.host)
    options = ScenarioOptions(quick="E2E_FULL_BENCHMARKS" not in os.environ)
    for target in shadow.measure("the stand-in device", model, shadow.numbers(), options):
        record_property(target.subject, target.measured)
    rollout = model.rollout()
    assert (rollout["dropped"] > rollout["requests"] > 0, rollout["agreement"]) == (True, 1)
