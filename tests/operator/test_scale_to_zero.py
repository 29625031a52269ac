"""Tests a pool that is scaled to zero, and a pool that someone else scales."""

from unittest.mock import Mock

import pytest

from batchyard.messages import Stage
from batchyard_operator.kube.client import ApiRefused
from batchyard_operator.kube.objects import Kind
from batchyard_operator.scaling import autoscaler
from batchyard_operator.status import stage_pods

SLEEPY = {stage: {"minReplicas": 0} for stage in Stage}


def fall_asleep(world, pool):
    world.tick(12)
    assert world.replicas(pool) == [0, 0, 0]
    world.stop_pods(pool)
    world.tick()


@pytest.fixture
def asleep(world):
    world.serve("minilm", dedicatedPool=SLEEPY)
    fall_asleep(world, "minilm")
    return world


def test_a_sleeping_model_is_ready_and_quiet_across_a_restart(asleep):
    asleep.restart()
    asleep.tick()
    asleep.cluster.writes.clear()
    asleep.tick(40)
    assert (asleep.condition("minilm"), asleep.cluster.writes) == (("Ready", "Asleep"), [])


@pytest.mark.parametrize("edit", [{}, {"downloads": {"claimName": "absent"}}], ids=["sound", "stalled"])
def test_a_request_wakes_every_stage(asleep, edit):
    asleep.declare("minilm", dedicatedPool=SLEEPY | edit)
    assert asleep.replicas("minilm") == [0, 0, 0]
    asleep.submit("minilm", 1)
    asleep.tick()
    assert asleep.replicas("minilm") == [1, 1, 1]


def test_a_request_wakes_it_though_the_api_server_refuses_its_manifests(asleep, monkeypatch):
    monkeypatch.setattr(autoscaler, "HEAD_START_SECONDS", 1)
    monkeypatch.setattr(asleep.cluster, "apply", Mock(side_effect=ApiRefused("requests exceed limits")))
    asleep.declare("minilm", dedicatedPool=SLEEPY | {"image": "mine:2"})
    asleep.submit("minilm", 1)
    asleep.tick(2)
    assert asleep.replicas("minilm") == [1, 1, 1] and not asleep.busy


def test_requests_that_come_and_go_between_two_passes_keep_it_awake(world):
    world.serve("minilm", dedicatedPool=SLEEPY)
    for _ in range(5):
        world.cancel(world.submit("minilm", 1))
        world.tick(8)
        assert world.replicas("minilm") == [1, 1, 1]


def test_a_new_worker_does_not_wake_infer_and_an_infer_pod_keeps_no_worker_awake(world):
    world.serve("gpu", dedicatedPool={"infer": {"minReplicas": 0}})
    world.serve("cpu", dedicatedPool=SLEEPY | {"infer": {}})
    world.put_pod("cpu", Stage.INFER, "infer")
    world.tick(12)
    world.put_pod("gpu", Stage.PREPROCESS, "worker", ready=False)
    world.tick(2)
    assert (world.replicas("gpu"), world.replicas("cpu")) == ([1, 0, 1], [0, 1, 0])


def test_a_worker_that_cannot_start_is_reported_though_infer_sleeps(world):
    world.serve("minilm", dedicatedPool={"infer": {"minReplicas": 0}})
    world.tick(12)
    world.put_unschedulable_pod("minilm", Stage.POSTPROCESS, "waiting-for-infer", age=60)
    world.tick()
    assert world.condition("minilm") == ("Ready", "Asleep")
    status = [{"image": "mine:2", "state": {"waiting": {"reason": "ErrImagePull"}}}]
    world.put_pod("minilm", Stage.PREPROCESS, "worker", ready=False, containerStatuses=status)
    world.tick()
    assert world.condition("minilm") == ("Stalled", "ImagePullFailed")


def test_a_replica_that_never_found_room_does_not_stall_it_in_its_sleep(world):
    world.serve("minilm", dedicatedPool=SLEEPY)
    world.put_pod("minilm", Stage.INFER, "running")
    world.put_unschedulable_pod("minilm", Stage.INFER, "spare", age=60)
    fall_asleep(world, "minilm")
    for pod in ("running", "spare"):
        world.cluster.remove(Kind.POD, pod)
    world.tick()
    assert world.condition("minilm") == ("Ready", "Asleep")


def test_old_pods_that_stand_in_for_a_failed_rollout_stay_awake(world):
    world.serve("minilm", dedicatedPool=SLEEPY)
    world.put_pod("minilm", Stage.INFER, "old")
    world.declare("minilm", dedicatedPool=SLEEPY | {"image": "mine:2"})
    world.put_unschedulable_pod("minilm", Stage.INFER, "new", age=3600)
    world.tick(30)
    assert world.replicas("minilm") == [1, 1, 1]
    world.cluster.remove(Kind.POD, "old")
    fall_asleep(world, "minilm")
    assert world.condition("minilm") == ("Stalled", "Unschedulable")


def test_a_pvc_that_no_pod_has_started_with_goes_with_its_model(world):
    world.declare_pool("shared", **SLEEPY)
    world.start_pods("shared")
    fall_asleep(world, "shared")
    world.cluster.put(Kind.PVC, "faulty", status={"phase": "Bound"})
    world.declare("guest", pool="shared", source="pvc://faulty/a")
    assert {each.source_pvcs for each in world.deployments("shared")} == {frozenset({"faulty"})}
    world.cluster.remove(Kind.MODEL, "guest")
    world.tick()
    assert {each.source_pvcs for each in world.deployments("shared")} == {frozenset()}


def test_a_load_that_is_asked_for_wakes_it(asleep):
    asleep.request_load("minilm")
    asleep.tick()
    assert asleep.replicas("minilm") == [1, 1, 1]


def test_infer_is_given_a_node_before_the_workers_come(asleep, monkeypatch):
    monkeypatch.setattr(autoscaler, "HEAD_START_SECONDS", 5)
    asleep.submit("minilm", 1)
    asleep.tick(2)
    assert asleep.replicas("minilm") == [0, 1, 0] and asleep.busy
    asleep.put_pod("minilm", Stage.INFER, "infer", ready=False)
    asleep.tick()
    assert asleep.replicas("minilm") == [1, 1, 1]


def test_a_pod_that_is_starting_is_kept_though_its_caller_has_gone_but_not_for_ever(asleep):
    items = asleep.submit("minilm", 1)
    asleep.tick()
    asleep.cancel(items)
    asleep.put_unschedulable_pod("minilm", Stage.INFER, "infer")
    asleep.tick(30)
    assert asleep.replicas("minilm") == [1, 1, 1]
    asleep.now += stage_pods.MAX_STARTUP_SECONDS
    asleep.tick()
    assert asleep.replicas("minilm") == [0, 0, 0]


def test_an_update_wakes_it_and_one_that_fails_does_not_wake_it_again(asleep):
    asleep.declare("minilm", source="file:///broken", dedicatedPool=SLEEPY)
    assert asleep.replicas("minilm") == [1, 1, 1]
    asleep.start_pods("minilm")
    fall_asleep(asleep, "minilm")
    asleep.tick(3)
    assert (asleep.replicas("minilm"), asleep.condition("minilm")) == ([0, 0, 0], ("Stalled", "LoadFailed"))


def test_sleep_does_not_make_a_broken_model_ready(world):
    world.serve("minilm", source="file:///broken", dedicatedPool=SLEEPY)
    fall_asleep(world, "minilm")
    assert world.condition("minilm") == ("Stalled", "LoadFailed")


def test_sleep_does_not_make_a_model_ready_whose_pod_found_no_gpu(world):
    world.serve("minilm", dedicatedPool=SLEEPY)
    world.pods[1].report_fields = {"no_gpu": "there is no NVIDIA driver"}
    fall_asleep(world, "minilm")
    assert world.condition("minilm") == ("Stalled", "GPUMissing")


def test_a_source_that_is_missing_keeps_one_worker_to_look_for_it(world):
    world.serve("minilm", source="hf://org/later", dedicatedPool=SLEEPY)
    world.tick(12)
    assert world.replicas("minilm") == [1, 0, 0]


def test_a_shared_pools_sleep_rewrites_the_status_of_no_model_that_loads_on_demand(world):
    world.declare_pool("shared", infer={"minReplicas": 0})
    world.declare("guest", pool="shared")
    world.start_pods("shared")
    world.cluster.writes.clear()
    world.tick(12)
    assert (world.replicas("shared"), world.condition("shared", Kind.POOL)) == (
        [1, 0, 1],
        ("Ready", "Asleep"),
    )
    assert ("status", "guest") not in world.cluster.writes


def test_external_replicas_are_handed_over_as_they_are_and_never_written(world):
    world.serve("minilm", dedicatedPool={"preprocess": {"minReplicas": 3}})
    world.declare("minilm", dedicatedPool={"autoscaling": "external"})
    assert world.replicas("minilm") == [3, 1, 1]
    world.cluster.scale("minilm-infer", 0)
    world.cluster.writes.clear()
    world.submit("minilm", 500)
    world.declare("minilm", dedicatedPool={"autoscaling": "external", "image": "mine:2"})
    world.tick(15)
    assert world.replicas("minilm") == [3, 0, 1]
    assert not world.events("Repaired") and "scale" not in dict(world.cluster.writes)
