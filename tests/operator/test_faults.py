"""Tests what statuses and Events say about pods that cannot run, and about an uninstalled release."""

import pytest

from batchyard.messages import Stage
from batchyard_operator import uninstall
from batchyard_operator.kube import managed_fields
from batchyard_operator.kube.objects import Kind

INFER = Stage.INFER
KILLED = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}


def container(**status):
    return {"containerStatuses": [{"image": "mine:2", "restartCount": 0} | status]}


def waiting(reason, message):
    return container(state={"waiting": {"reason": reason, "message": message}})


def crashed(log):
    return container(restartCount=2, lastState={"terminated": {"exitCode": 1, "message": log}})


@pytest.mark.parametrize(
    ("status", "reason", "words"),
    [
        (waiting("ErrImagePull", "not found"), "ImagePullFailed", "image mine:2: not found. Correct"),
        (
            waiting("ImagePullBackOff", 'Back-off pulling image "mine:2": ErrImagePull: not found'),
            "ImagePullFailed",
            "image mine:2: not found. Correct",
        ),
        (waiting("CreateContainerConfigError", 'secret "a" not found'), "ConfigMissing", 'secret "a" not'),
        (container(restartCount=1, lastState=KILLED), "OutOfMemory", "Raise the stage's resources.limits"),
        (crashed("first\nlast\n"), "CrashLoop", "code 1: last. See: kubectl logs --previous infer"),
        (crashed('first\n{"level": "error", "message": "no room"}\n'), "CrashLoop", "code 1: no room. See"),
    ],
)
def test_a_pod_that_cannot_start_stalls_its_pool_and_the_models_that_it_served(shared, status, reason, words):
    shared.serve("guest", pool="shared")
    shared.stop_pods("shared")
    shared.put_pod("shared", INFER, "infer", ready=False, **status)
    shared.tick(40)
    assert shared.condition("shared", Kind.POOL) == ("Stalled", reason)
    assert shared.condition("guest") == ("Stalled", "PoolStalled")
    assert words in shared.message("guest")
    assert shared.events(reason).count(shared.message("shared", Kind.POOL)) == 1
    shared.put_pod("shared", INFER, "infer")
    shared.start_pods("shared")
    assert shared.condition("guest") == ("Ready", "Checked")


def test_a_rollout_that_cannot_start_says_that_the_old_pods_serve_until_it_is_undone(world):
    world.serve("minilm")
    world.declare("minilm", dedicatedPool={"image": "mine:2"})
    world.put_pod("minilm", INFER, "new", ready=False, **waiting("ErrImagePull", "not found"))
    world.tick()
    assert world.message("minilm").endswith("The earlier pods serve on")
    world.declare("minilm")
    assert world.condition("minilm") == ("Ready", "Loaded")


def test_a_replica_too_many_leaves_the_model_ready_and_says_why(world):
    world.serve("minilm", dedicatedPool={"infer": {"minReplicas": 2}})
    world.put_pod("minilm", INFER, "running")
    world.put_unschedulable_pod("minilm", INFER, "spare")
    world.tick(5)
    assert world.condition("minilm") == ("Ready", "Degraded")
    assert "no node: 0/2 nodes are available: 2 Insufficient nvidia.com/gpu. Add" in world.message("minilm")
    assert world.events("Degraded") == [world.message("minilm")]


def test_waiting_for_the_gpu_of_a_pod_that_is_ending_is_no_fault_unless_it_never_ends(world):
    world.declare("minilm")
    world.put_pod("minilm", INFER, "old")
    world.cluster.start_deleting(Kind.POD, "old")
    world.put_unschedulable_pod("minilm", INFER, "new")
    world.tick(30)
    assert world.condition("minilm") == ("Reconciling", "Starting")
    world.tick(15)
    assert world.condition("minilm") == ("Stalled", "Unschedulable")


def test_a_pool_with_nothing_to_load_still_says_that_it_has_no_gpu(shared):
    shared.pods[1].report_fields = {"no_gpu": "there is no NVIDIA driver"}
    shared.tick()
    assert shared.condition("shared", Kind.POOL) == ("Stalled", "GPUMissing")


def test_a_kill_that_is_over_is_reported_once_even_by_two_operators(world):
    world.serve("minilm")
    world.put_pod("minilm", Stage.POSTPROCESS, "post", **container(restartCount=1, lastState=KILLED))
    world.pods[1].report_fields = {
        "process": "second",
        "last_death": "the infer process was killed for memory",
    }
    world.tick(70)
    world.restart()
    world.tick(2)
    assert world.condition("minilm") == ("Ready", "Loaded")
    assert len(world.events("OutOfMemory")) == 2


def test_a_process_that_keeps_dying_is_reported_once_a_minute(world):
    world.serve("minilm")
    for number in range(100):
        world.pods[1].report_fields = {
            "process": str(number),
            "last_death": "the infer process exited with code 1",
        }
        world.tick()
    assert len(world.events("ProcessReplaced")) == 2


def test_only_manual_edits_are_adopted():
    def entry(manager, fields, **more):
        return {"manager": manager, "operation": "Update", "fieldsV1": fields} | more

    ours = entry("batchyard-operator", {"f:spec": {"f:a": {"f:x": {}}}}, operation="Apply")
    others = [
        entry("kubectl-rollout", {"f:spec": {"f:b": {}}}),
        entry("kubectl", {"f:spec": {"f:replicas": {}}}, subresource="scale"),
        entry("kubectl-label", {"f:metadata": {"f:c": {}}}),
        entry("a-mesh", {"f:spec": {"f:d": {}}}),
    ]
    assert managed_fields.adopt_manual_edits([ours, *others]) is None
    edit = entry("kubectl-edit", {"f:spec": {"f:a": {"f:y": {}}}, "f:metadata": {"f:e": {}}})
    assert managed_fields.adopt_manual_edits([ours, edit, *others]) == [
        ours | {"fieldsV1": {"f:spec": {"f:a": {"f:x": {}, "f:y": {}}}}},
        edit | {"fieldsV1": {"f:metadata": {"f:e": {}}}},
        *others,
    ]


def test_uninstalling_removes_only_what_the_operator_made_and_keeps_the_commit(world):
    world.serve("minilm", source="hf://org/model", dedicatedPool={"infer": {"minReplicas": 2}})
    for name in ("batchyard-operator", "theirs"):
        world.cluster.put(
            Kind.DEPLOYMENT, name, spec={"replicas": 1, "template": {"spec": {"containers": []}}}
        )
    served = world.serving("minilm")
    uninstall.run(world.cluster)
    assert (list(world.cluster.stored), world.cluster.objects[Kind.PDB]) == (["theirs"], {})
    assert world.condition("minilm") == ("Stalled", "Uninstalled")
    world.hub["hf://org/model"] = "b" * 40
    world.restart()
    world.settle()
    assert (world.serving("minilm"), world.condition("minilm")) == (served, ("Ready", "Loaded"))
