"""Tests models that share a ModelPool, and models that move between pools."""

import pytest

from batchyard.messages import ModelState, ProcessReport, Stage
from batchyard_operator.kube.objects import Kind


def test_a_pool_gets_three_deployments_and_is_ready_when_they_run(world):
    world.declare_pool("shared", infer={"minReplicas": 2})
    assert [each.owner for each in world.deployments("shared")] == [("ModelPool", "shared")] * 3
    assert world.replicas("shared") == [1, 2, 1]
    assert world.condition("shared", Kind.POOL) == ("Reconciling", "Starting")
    world.start_pods("shared")
    assert world.condition("shared", Kind.POOL) == ("Ready", "Running")


def test_adding_changing_and_removing_models_touches_no_deployment(shared):
    before = shared.deployments("shared")
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"model.py": "1"})
    shared.serve("a", pool="shared", source="hf://org/model")
    shared.serve("b", pool="shared", source="configmap://code", pinned=True)
    assert shared.status("shared", Kind.POOL)["models"] == 2
    shared.serve("a", pool="shared", source="s3://bucket/a", batching={"maxSize": 4})
    assert shared.serving("a").source == "s3://bucket/a"
    shared.cluster.remove(Kind.MODEL, "b")
    shared.tick()
    assert list(shared.registry()) == ["a"]
    assert shared.status("shared", Kind.POOL)["models"] == 1
    assert shared.deployments("shared") == before
    assert len(shared.cluster.stored) == 3


def test_a_pinned_model_is_ready_once_loaded_and_another_once_checked(shared):
    shared.slow.add("file:///models/a")
    shared.serve("pinned", pool="shared", pinned=True)
    shared.serve("cold", pool="shared")
    assert shared.condition("pinned") == ("Reconciling", "Loading")
    assert shared.condition("cold") == ("Ready", "Checked")
    shared.slow.clear()
    shared.tick()
    assert shared.condition("pinned") == ("Ready", "Loaded")


def test_a_load_on_demand_that_fails_stalls_that_model_alone(shared):
    shared.serve("good", pool="shared")
    shared.serve("bad", pool="shared")
    infer = shared.pods.pop(1)
    failed = {shared.serving("bad").id: ModelState("failed", "no room")}
    infer.client.heartbeat(ProcessReport(Stage.INFER, infer.deployment.template_hash, failed))
    shared.tick()
    assert (shared.condition("bad"), shared.message("bad")) == (("Stalled", "LoadFailed"), "infer: no room")
    assert shared.condition("good") == ("Ready", "Checked")


def test_replacing_a_pools_pods_rewrites_no_models_status(shared):
    shared.serve("cold", pool="shared")
    shared.serve("pinned", pool="shared", pinned=True)
    shared.cluster.writes.clear()
    shared.declare_pool("shared", image="mine:2")
    assert shared.condition("shared", Kind.POOL) == ("Reconciling", "Starting")
    shared.start_pods("shared")
    assert {name for verb, name in shared.cluster.writes if verb == "status"} == {"shared"}


def test_a_model_waits_for_its_pool_and_is_stalled_when_that_is_deleted(world):
    world.serve("guest", pool="shared")
    assert world.condition("guest") == ("Stalled", "PoolMissing")
    world.declare_pool("shared")
    world.start_pods("shared")
    assert world.condition("guest") == ("Ready", "Checked")
    world.cluster.remove(Kind.POOL, "shared")
    world.tick()
    entry = world.registry()["guest"]
    assert (entry.revision, entry.error) == (None, "there is no ModelPool shared: create it, or name another")
    assert (world.condition("guest"), world.message("guest")) == (("Stalled", "PoolMissing"), entry.error)
    assert "servingRevision" not in world.status("guest")


BAD_POOLS = [
    ({"env": [{"name": "BATCHYARD_POOL"}]}, "InvalidSpec", "spec.env.0: Batchyard sets BATCHYARD_POOL"),
    ({"downloads": {"claimName": "absent"}}, "ClaimMissing", "no PersistentVolumeClaim absent"),
]


@pytest.mark.parametrize(("spec", "reason", "cause"), BAD_POOLS)
def test_a_bad_edit_of_a_pool_leaves_its_pods_serving(shared, spec, reason, cause):
    shared.serve("old", pool="shared")
    before = shared.deployments("shared")
    shared.declare_pool("shared", **spec)
    shared.restart()
    shared.serve("new", pool="shared")
    assert shared.condition("shared", Kind.POOL) == ("Stalled", reason)
    assert cause in shared.message("shared", Kind.POOL)
    assert shared.deployments("shared") == before
    assert shared.condition("old") == shared.condition("new") == ("Ready", "Checked")


@pytest.mark.parametrize(("spec", "cause"), [*((spec, cause) for spec, _, cause in BAD_POOLS), ({}, "quota")])
def test_a_pool_that_cannot_start_tells_its_models_why(world, spec, cause):
    world.cluster.refuse("shared-preprocess", "exceeded quota")
    world.declare_pool("shared", **spec)
    world.serve("guest", pool="shared")
    assert world.condition("guest") == ("Stalled", "PoolStalled")
    assert cause in world.message("guest")


def test_the_onnx_engine_is_refused_in_a_pool_with_a_gpu(world):
    world.declare_pool("shared", infer={"gpus": 1})
    world.serve("guest", pool="shared", engine="onnx")
    assert world.condition("guest") == ("Stalled", "InvalidSpec")
    assert "the onnx engine runs float32 on a CPU" in world.message("guest")


@pytest.mark.parametrize("together", [False, True], ids=["one by one", "both before the operator"])
@pytest.mark.parametrize(("older", "newer"), [(Kind.POOL, Kind.MODEL), (Kind.MODEL, Kind.POOL)])
def test_the_newer_of_a_pool_and_a_dedicated_model_with_one_name_is_stalled(world, older, newer, together):
    for kind in (older, newer):
        world.cluster.put(kind, "twin", spec={"source": "file:///a"} if kind is Kind.MODEL else {})
        world.tick(0 if together else 1)
    world.settle()
    assert world.condition("twin", newer) == ("Stalled", "NameClash")
    assert {each.owner for each in world.deployments("twin")} == {(older.title, "twin")}
    world.cluster.remove(older, "twin")
    world.tick()
    assert {each.owner for each in world.deployments("twin")} == {(newer.title, "twin")}


def test_an_older_model_does_not_take_the_pods_of_a_running_pool(shared):
    shared.serve("twin", pool="shared")
    shared.declare_pool("twin")
    before = shared.deployments("twin")
    shared.declare("twin")
    assert shared.condition("twin") == ("Stalled", "NameClash")
    assert shared.serving("twin").pool == "shared"
    assert shared.deployments("twin") == before


@pytest.mark.parametrize("restarts", [False, True])
def test_a_model_keeps_its_own_pods_until_a_shared_pool_has_taken_over_and_they_are_empty(shared, restarts):
    def step():
        if restarts:
            shared.restart()
        shared.settle()

    shared.serve("mover")
    own, items = shared.deployments("mover"), shared.submit("mover", 3)
    shared.slow.add("file:///models/b")
    shared.declare("mover", pool="shared", source="file:///models/b")
    step()
    assert (shared.serving("mover").pool, shared.condition("mover")) == ("mover", ("Reconciling", "Loading"))
    shared.slow.clear()
    step()
    assert (shared.serving("mover").pool, shared.condition("mover")) == ("shared", ("Ready", "Checked"))
    assert shared.deployments("mover") == own
    shared.cancel(items)
    step()
    assert shared.deployments("mover") == []


def test_a_models_own_pods_stay_until_its_move_is_recorded(shared):
    shared.serve("mover")
    shared.cluster.refuse("mover", "not now")
    shared.serve("mover", pool="shared")
    assert shared.serving("mover").pool == "shared"
    assert len(shared.deployments("mover")) == 3
    shared.cluster.refused.clear()
    shared.tick(2)
    assert shared.deployments("mover") == []


def test_a_model_serves_from_the_shared_pool_until_its_own_pods_have_loaded_it(shared):
    shared.serve("mover", pool="shared")
    shared.declare("mover")
    shared.settle()
    assert (shared.serving("mover").pool, shared.condition("mover")) == (
        "shared",
        ("Reconciling", "Starting"),
    )
    shared.start_pods("mover")
    shared.tick()
    assert (shared.serving("mover").pool, shared.condition("mover")) == ("mover", ("Ready", "Loaded"))


def test_the_models_of_a_deleted_pool_do_not_move_into_pods_that_take_its_name(shared):
    shared.serve("guest", pool="shared")
    shared.declare("shared")
    shared.cluster.remove(Kind.POOL, "shared")
    shared.tick(2)
    assert (len(shared.deployments("shared")), shared.serving("guest")) == (3, None)


def test_a_model_hands_its_pods_to_a_pool_of_its_own_name_that_it_joins(world):
    world.serve("twin")
    pods, revision = (
        [(each.spec_version, each.template_hash) for each in world.deployments("twin")],
        world.serving("twin"),
    )
    world.declare_pool("twin")
    world.serve("twin", pool="twin")
    assert {each.owner for each in world.deployments("twin")} == {("ModelPool", "twin")}
    assert [(each.spec_version, each.template_hash) for each in world.deployments("twin")] == pods
    assert (world.serving("twin"), world.condition("twin")) == (revision, ("Ready", "Checked"))
