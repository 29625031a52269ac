"""Tests the decision before a cutover: what the status and the Events say, and what outlives a restart."""

import pytest

from batchyard.broker.control_client import ControlClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import RolloutPhase
from batchyard_operator.kube.objects import Kind
from batchyard_operator.status.serialization import NEWER_FIELDS

NEW = {"source": "file:///models/b"}
SHARED = {"pool": "shared"}
SHADOW = {"rollout": {"mode": "shadow"}}
MANUAL = {"rollout": {"mode": "shadow", "promote": "manual"}}
EXAMPLES = {"examples": [{"inputs": "a"}]}
ZERO = {stage: {"minReplicas": 0} for stage in ("preprocess", "infer", "postprocess")}


def agree(world, requests, agreed=None):
    """Record shadowed requests, of which the candidate answered `agreed` as the serving revision did."""
    world.add_counts(
        "m",
        requests=requests,
        serving_requests=requests,
        compared=requests,
        agreed=requests if agreed is None else agreed,
        latencies={40: requests},
        serving_latencies={30: requests},
    )


def serving(world):
    return world.registry()["m"].revision_name


def status_writes(world):
    return world.cluster.writes.count(("status", "m"))


@pytest.fixture
def old(shared):
    """Serve the model `m` in the shared pool, and return the name of its revision."""
    shared.serve("m", **SHARED)
    return serving(shared)


def update(world, **spec):
    """Edit `m`, let its rollout go as far as it can with no traffic, and return the candidate's name."""
    world.declare("m", **spec)
    world.settle()
    return world.status("m")["rollout"]["revision"]


def test_a_built_in_update_waits_for_a_gateway_and_is_then_promoted(shared, old):
    shared.has_gateway = False
    new = update(shared, **SHARED, **NEW)
    assert (serving(shared), shared.condition("m")) == (old, ("Reconciling", "RunningExamples"))
    assert "waiting for a gateway" in shared.message("m")
    shared.has_gateway = True
    shared.tick()
    status = shared.status("m")
    assert (serving(shared), status["servingRevisionName"], shared.condition("m")[0]) == (new, new, "Ready")
    assert not status.keys() & {"update", "rollout"}
    assert shared.events("Promoted") == [f"revision {new} now serves"]


def test_an_update_that_is_only_loading_is_not_stored(shared, old):
    shared.slow.add(NEW["source"])
    update(shared, **SHARED, **NEW)
    assert shared.condition("m") == ("Reconciling", "Loading") and "update" not in shared.status("m")


def test_an_edit_of_the_parameters_changes_the_name_and_not_the_serving_revision(shared, old):
    shared.serve("m", **SHARED, parameters={"top_k": 2})
    status = shared.status("m")
    assert shared.examples_run == [status["servingRevisionName"]] == [serving(shared)] != [old]
    assert status["servingRevision"] == old


@pytest.mark.parametrize("edit", [{"source": "file:///wrong"}, {"parameters": {"wrong": 1}}], ids=str)
def test_a_rejection_outlives_the_operator_and_redis_until_the_spec_changes(shared, old, edit):
    bad = update(shared, **SHARED, **edit)
    message = f"revision {bad} was rejected: example 1 failed; revision {old} serves on"
    assert (shared.condition("m"), shared.message("m")) == (("Stalled", "Rejected"), message)

    shared.empty_redis()
    shared.restart()
    shared.cluster.writes.clear()
    for _ in range(5):
        shared.tick()
        entry = shared.registry()["m"]
        assert (entry.revision_name, entry.successor, entry.candidate.phase) == (old, None, "rejected")
    assert (shared.examples_run, status_writes(shared), shared.busy) == ([bad], 0, False)
    (event,) = (each for each in shared.cluster.events.values() if each["reason"] == "Rejected")
    assert (event["type"], event["message"]) == ("Warning", message)

    shared.serve("m", **SHARED)
    assert shared.condition("m") == ("Ready", "Checked") and "rollout" not in shared.status("m")
    assert not shared.events("Promoted")


def test_a_first_revision_that_fails_its_examples_serves_nothing(world):
    world.serve("m", source="file:///wrong", **EXAMPLES)
    assert (world.condition("m"), world.serving("m")) == (("Stalled", "Rejected"), None)
    assert world.message("m").endswith("example 1 failed; nothing serves until the spec changes")
    world.declare("m", **EXAMPLES)
    world.settle()
    assert world.condition("m") == ("Ready", "Loaded")


def test_a_shadow_shows_its_figures_and_is_promoted_with_them(shared, old):
    new = update(shared, **SHARED, **NEW, **SHADOW)
    agree(shared, 50, agreed=49)
    shared.tick(3)
    rollout = shared.status("m")["rollout"]
    assert (serving(shared), shared.condition("m"), shared.busy) == (old, ("Reconciling", "Testing"), False)
    assert [rollout[key] for key in ("state", "progress", "agreement")] == ["testing", "50/100", 0.98]
    assert rollout["errorRate"] == rollout["servingErrorRate"] == 0
    assert rollout["p99Ms"] == rollout["p50Ms"] > rollout["servingP50Ms"] == rollout["servingP99Ms"]
    agree(shared, 50)
    shared.tick()
    assert (serving(shared), shared.condition("m")[0]) == (new, "Ready")
    (started,), (promoted,) = shared.events("RolloutStarted"), shared.events("Promoted")
    assert f"{new} in shadow mode on 10% of requests" in started
    assert "Over 100 requests in shadow mode: agreement 99.0%, errors 0.0% against 0.0%, p50" in promoted


def test_counts_alone_are_written_only_every_few_seconds(shared, old):
    update(shared, **SHARED, **NEW, **SHADOW)
    shared.cluster.writes.clear()
    for _ in range(12):
        agree(shared, 1)
        shared.tick()
    shared.tick(3)
    assert 3 <= status_writes(shared) <= 5
    assert shared.status("m")["rollout"]["requests"] == 12


def test_a_candidate_with_no_requests_is_waiting_for_traffic(shared, old, monkeypatch):
    monkeypatch.setattr("batchyard.registry.progress.IDLE_SECONDS", 0)
    update(shared, **SHARED, **NEW, **SHADOW)
    assert shared.condition("m") == ("Reconciling", "AwaitingTraffic")
    assert "waiting for traffic: 0 of 100 requests" in shared.message("m")


def test_the_figures_of_a_rejection_outlive_the_evidence(shared, old):
    update(shared, **SHARED, **NEW, **SHADOW)
    agree(shared, 100, agreed=3)
    shared.tick()
    shared.empty_redis()
    shared.restart()
    shared.tick(5)
    assert (serving(shared), shared.condition("m")) == (old, ("Stalled", "Rejected"))
    assert (shared.status("m")["rollout"]["agreement"], len(shared.events("Rejected"))) == (0.03, 1)


def test_a_new_operator_keeps_the_counts_and_repeats_nothing(shared, old):
    new = update(shared, **SHARED, **NEW, **MANUAL)
    agree(shared, 100)
    shared.tick()
    assert shared.condition("m") == ("Reconciling", "AwaitingPromotion")
    shared.restart()
    shared.cluster.writes.clear()
    shared.tick(5)
    assert (serving(shared), status_writes(shared), shared.examples_run) == (old, 0, [new])

    shared.serve("m", **SHARED, **NEW)
    assert serving(shared) == new
    assert [len(shared.events(each)) for each in ("RolloutStarted", "AwaitingPromotion", "Promoted")] == [
        1
    ] * 3
    assert "Over 100 requests in shadow mode" in shared.events("Promoted")[0]


def test_counts_that_redis_has_lost_are_gathered_again(shared, old):
    new = update(shared, **SHARED, **NEW, **SHADOW)
    agree(shared, 99)
    shared.tick(3)
    shared.empty_redis()
    shared.tick(2)
    agree(shared, 99)
    shared.tick(3)
    assert (serving(shared), shared.status("m")["rollout"]["requests"]) == (old, 99)
    agree(shared, 1)
    shared.tick()
    assert serving(shared) == new


@pytest.mark.parametrize(("agreed", "outcome"), [(50, "Checked"), (0, "Rejected")])
def test_nothing_is_decided_while_redis_is_away(shared, old, monkeypatch, agreed, outcome):
    def fail(*_, **__):
        raise BrokerUnavailable("Redis is away")

    update(shared, **SHARED, **NEW, **SHADOW)
    agree(shared, 50)
    shared.tick(3)
    agree(shared, 50, agreed)
    with monkeypatch.context() as patch:
        for method in ("pool_snapshot", "evidence", "publish", "serving_names"):
            patch.setattr(ControlClient, method, fail)
        for _ in range(2):
            shared.tick(5)
            status = shared.status("m")
            assert shared.condition("m") == ("Reconciling", "RedisUnavailable")
            assert (status["servingRevisionName"], status["rollout"]["requests"]) == (old, 50)
            shared.restart()
    shared.tick(2)
    assert shared.condition("m")[1] == outcome


def test_a_promotion_that_was_published_and_not_stored_is_not_undone(shared, old):
    new = update(shared, **SHARED, **NEW, **SHADOW)
    agree(shared, 100)
    shared.cluster.refuse("m", "not now")
    shared.tick()
    assert (serving(shared), shared.status("m")["servingRevisionName"]) == (new, old)
    shared.cluster.refused.clear()
    shared.restart()
    for _ in range(3):
        shared.tick()
        assert serving(shared) == shared.status("m")["servingRevisionName"] == new


def test_a_status_of_the_last_release_is_resumed(shared, old):
    status = {key: value for key, value in shared.status("m").items() if key not in NEWER_FIELDS}
    shared.cluster.put(Kind.MODEL, "m", status=status)
    shared.empty_redis()
    shared.restart()
    shared.tick()
    assert (serving(shared), shared.examples_run) == (old, [])
    assert shared.status("m") == status | {"servingRevisionName": old}


def test_an_outdated_crd_gets_the_rest_of_the_status_and_no_endless_writes(shared):
    shared.cluster.undeclared = NEWER_FIELDS
    shared.serve("m", **SHARED)
    shared.serve("m", **SHARED, **NEW)
    assert shared.status("m")["servingRevision"] == shared.serving("m").id
    shared.serve("m", **SHARED, source="file:///wrong")
    assert shared.condition("m") == ("Stalled", "Rejected")
    shared.cluster.writes.clear()
    shared.tick(130)
    assert status_writes(shared) <= 2 and not shared.busy

    shared.cluster.undeclared = set()
    shared.restart()
    shared.tick(6)
    assert shared.status("m").keys() >= NEWER_FIELDS


def fall_asleep(world):
    world.tick(12)
    assert world.replicas("m") == [0, 0, 0]
    world.stop_pods("m")
    world.tick()


@pytest.mark.parametrize("edit", [NEW, {"parameters": {"top_k": 2}}], ids=str)
def test_a_pool_wakes_for_the_examples_and_sleeps_while_a_candidate_waits(world, edit):
    world.serve("m", dedicatedPool=ZERO)
    fall_asleep(world)
    world.declare("m", dedicatedPool=ZERO, **edit, **SHADOW)
    world.tick(15)
    assert (world.replicas("m"), world.condition("m")) == ([1, 1, 1], ("Reconciling", "Starting"))
    world.start_pods("m")
    world.settle()
    fall_asleep(world)
    assert world.condition("m") == ("Reconciling", "Testing")

    world.cancel(world.submit("m", 1))
    world.tick()
    assert world.replicas("m") == [1, 1, 1]
    world.start_pods("m")
    agree(world, 100)
    world.tick(3)
    assert (world.examples_run, world.condition("m")) == ([serving(world)], ("Ready", "Loaded"))


def test_a_pool_sleeps_after_a_rejection(world):
    world.serve("m", dedicatedPool=ZERO)
    update(world, dedicatedPool=ZERO, source="file:///wrong")
    fall_asleep(world)
    assert world.condition("m") == ("Stalled", "Rejected")


def test_a_model_that_moves_in_shadow_mode_keeps_its_old_pool_until_the_promotion(shared):
    shared.serve("m", dedicatedPool=ZERO)
    fall_asleep(shared)
    update(shared, **SHARED, **SHADOW)
    shared.cancel(shared.submit("m", 1))
    shared.tick()
    entry = shared.registry()["m"]
    assert (entry.revision.pool, entry.successor.pool) == ("m", "shared")
    assert shared.replicas("m") == shared.replicas("shared") == [1, 1, 1]
    agree(shared, 100)
    shared.tick(3)
    assert (shared.serving("m").pool, shared.deployments("m")) == ("shared", [])


@pytest.mark.parametrize("edit", [NEW, {"parameters": {"top_k": 2}}], ids=str)
def test_the_examples_wait_until_the_pods_with_old_settings_have_gone(world, edit):
    world.serve("m")
    old_pods = list(world.pods)
    world.declare("m", dedicatedPool={"env": [{"name": "A", "value": "1"}]}, **edit)
    world.start_pods("m", keep_old=True)
    world.restart()
    world.settle()
    assert (world.registry()["m"].candidate.phase, world.examples_run) == (RolloutPhase.LOADING, [])
    for pod in old_pods:
        pod.client.deregister()
        world.pods.remove(pod)
    world.settle()
    assert (world.examples_run, world.condition("m")) == ([serving(world)], ("Ready", "Loaded"))


def test_the_examples_do_not_wait_for_old_pods_that_alone_can_load_the_serving_revision(world):
    world.serve("m")
    world.declare("m", dedicatedPool={"packages": ["scikit-learn==9"]}, **NEW)
    world.start_pods("m", keep_old=True)
    for pod in world.pods[3:]:
        pod.unloadable.add(world.serving("m").source)
    world.settle()
    assert world.serving("m").source == NEW["source"]


def test_the_examples_run_on_the_old_pods_if_no_new_ones_can_start(world):
    world.serve("m")
    world.cluster.refuse("m-infer", "over quota")
    world.declare("m", dedicatedPool={"env": [{"name": "A", "value": "1"}]}, **NEW)
    world.settle()
    assert (world.serving("m").source, world.condition("m")) == (
        NEW["source"],
        ("Stalled", "DeploymentRefused"),
    )


def test_an_edit_of_the_dedicated_pool_runs_failed_examples_again(world):
    world.serve("m")
    bad = update(world, source="file:///wrong")
    world.serve("m", source="file:///wrong", dedicatedPool={"packages": ["tabulate"]})
    assert world.examples_run == [bad, bad]


def test_a_failed_load_that_a_new_operator_gets_past_is_forgotten(shared, old):
    update(shared, **SHARED, **SHADOW, source="file:///broken")
    assert shared.condition("m") == ("Stalled", "LoadFailed")
    shared.is_disk_repaired = True
    shared.restart()
    shared.tick(6)
    assert shared.condition("m") == ("Reconciling", "Testing")
