"""Tests the sources that involve the operator: PVCs, which it mounts, and ConfigMaps, which it reads."""

import base64

import msgspec
import redis

from batchyard.broker import connection
from batchyard_operator.kube.objects import Kind

ON_PVC = {"pool": "shared", "source": "pvc://weights/a"}
IN_CONFIG_MAP = {"pool": "shared", "source": "configmap://code"}


def mounts(world):
    (same,) = {each.source_pvcs for each in world.deployments("shared")}
    return same


def serve_from_a_pvc(world):
    world.cluster.put(Kind.PVC, "weights", status={"phase": "Bound"})
    world.declare("first", **ON_PVC)
    world.start_pods("shared")
    assert world.condition("first") == ("Ready", "Checked")


def files(world, name):
    with redis.Redis.from_url(world.url) as client:
        return msgspec.msgpack.decode(client.get(connection.FILES.format(source=world.serving(name).source)))


def test_only_the_first_model_on_a_pvc_replaces_the_pods(shared):
    serve_from_a_pvc(shared)
    assert mounts(shared) == {"weights"}
    before = shared.deployments("shared")
    shared.serve("second", pool="shared", source="pvc://weights/b")
    assert shared.condition("second") == ("Ready", "Checked")
    for name in ("first", "second"):
        shared.cluster.remove(Kind.MODEL, name)
    shared.tick()
    shared.restart()
    shared.settle()
    assert shared.deployments("shared") == before


def test_a_model_waits_until_the_pods_without_its_mount_are_gone_and_others_do_not(shared):
    shared.cluster.put(Kind.PVC, "weights", status={"phase": "Bound"})
    shared.serve("first", **ON_PVC)
    shared.serve("other", pool="shared")
    assert shared.condition("other") == ("Ready", "Checked")
    for _ in ("only the old pods", "old and new pods"):
        entry = shared.registry()["first"]
        assert (entry.revision, entry.error) == (None, None)
        assert shared.condition("first") == ("Reconciling", "Starting")
        assert shared.message("first") == "waiting for pods that mount the claim weights"
        shared.start_pods("shared", keep_old=True)
    shared.start_pods("shared")
    assert shared.condition("first") == ("Ready", "Checked")


def test_a_pvc_that_does_not_exist_stalls_its_model_alone_and_is_not_mounted(shared):
    before = shared.deployments("shared")
    shared.serve("first", **ON_PVC)
    shared.serve("other", pool="shared")
    assert (shared.condition("first"), shared.condition("other")) == (
        ("Stalled", "ClaimMissing"),
        ("Ready", "Checked"),
    )
    assert shared.deployments("shared") == before
    serve_from_a_pvc(shared)


def test_a_pvc_that_is_not_bound_is_mounted_only_in_a_pool_of_the_models_own(shared):
    before = shared.deployments("shared")
    shared.cluster.put(Kind.PVC, "weights", status={"phase": "Pending"})
    shared.serve("first", **ON_PVC)
    shared.serve("alone", source="pvc://weights/a")
    assert (shared.condition("first"), shared.deployments("shared")) == (("Stalled", "ClaimMissing"), before)
    assert shared.condition("alone") == ("Ready", "Loaded")
    serve_from_a_pvc(shared)


def test_a_mount_that_no_pod_could_start_with_goes_with_its_model(shared):
    shared.cluster.put(Kind.PVC, "weights", status={"phase": "Bound"})
    shared.serve("first", **ON_PVC)
    assert mounts(shared) == {"weights"}
    shared.cluster.remove(Kind.MODEL, "first")
    shared.tick()
    assert mounts(shared) == set()


def test_a_new_operator_knows_what_the_pods_of_an_earlier_rollout_mount(shared):
    serve_from_a_pvc(shared)
    shared.declare_pool("shared", image="typo")
    shared.restart()
    shared.serve("second", **ON_PVC)
    assert shared.condition("second") == ("Ready", "Checked")


def test_a_pvc_is_let_go_when_it_is_being_deleted_and_no_revision_uses_it(shared):
    serve_from_a_pvc(shared)
    shared.cluster.start_deleting(Kind.PVC, "weights")
    shared.tick()
    assert shared.condition("first") == ("Stalled", "ClaimMissing")
    shared.slow.add("file:///models/a")
    shared.serve("first", pool="shared")
    assert (shared.serving("first").source, mounts(shared)) == ("pvc://weights/a", {"weights"})
    shared.slow.clear()
    shared.tick(2)
    assert (shared.serving("first").source, mounts(shared)) == ("file:///models/a", set())


def test_a_config_maps_text_and_bytes_are_published_and_an_edit_is_an_update(shared):
    binary = {"weights.bin": base64.b64encode(b"\xff\x00").decode()}
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"model.py": "é"}, binaryData=binary)
    shared.serve("scale", **IN_CONFIG_MAP)
    first = shared.serving("scale")
    assert files(shared, "scale") == {"model.py": "é".encode(), "weights.bin": b"\xff\x00"}

    shared.cluster.put(Kind.CONFIG_MAP, "code", metadata={"labels": {"a": "b"}})
    shared.tick()
    assert shared.registry()["scale"].revisions == [first]

    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"model.py": "2"})
    shared.tick()
    assert (shared.serving("scale"), shared.condition("scale")) == (first, ("Reconciling", "Resolving"))
    shared.settle()
    assert files(shared, "scale")["model.py"] == b"2"
    assert shared.status("scale")["servingRevision"] == shared.serving("scale").id != first.id


def test_a_deleted_config_map_stalls_its_model_whose_files_outlast_redis(shared):
    shared.serve("scale", **IN_CONFIG_MAP)
    assert shared.condition("scale") == ("Stalled", "ConfigMapMissing")
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"model.py": "1"})
    shared.settle()
    assert shared.condition("scale") == ("Ready", "Checked")
    shared.cluster.remove(Kind.CONFIG_MAP, "code")
    shared.empty_redis()
    shared.tick()
    assert shared.condition("scale") == ("Stalled", "ConfigMapMissing")
    assert files(shared, "scale") == {"model.py": b"1"}


def test_a_new_operator_gives_an_empty_redis_the_files_that_serve_after_a_failed_update(shared):
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"model.py": "1"})
    shared.serve("scale", **IN_CONFIG_MAP)
    shared.serve("scale", pool="shared", source="file:///broken")
    shared.empty_redis()
    shared.restart()
    shared.tick()
    assert files(shared, "scale") == {"model.py": b"1"}


def test_only_a_config_map_that_a_model_names_is_read_and_only_when_it_changes(shared):
    for name in ("code", "unrelated"):
        shared.cluster.put(Kind.CONFIG_MAP, name, data={"model.py": "1"})
    shared.serve("scale", **IN_CONFIG_MAP)
    shared.cluster.put(Kind.CONFIG_MAP, "unrelated", data={"model.py": "2"})
    shared.tick(65)
    reads = shared.cluster.reads
    assert reads.count(("get", "code")) == 1
    assert not {("get", "unrelated"), ("list", "configmaps")} & set(reads)


def test_an_edit_that_the_watch_missed_is_found(shared):
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"model.py": "1"})
    shared.serve("scale", **IN_CONFIG_MAP)
    shared.cluster.watch = lambda kind, metadata, deleted: None
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"model.py": "2"})
    shared.tick(34)
    assert files(shared, "scale") == {"model.py": b"2"}


def with_code(source):
    return {"pool": "shared", "source": "hf://org/model", "custom": {"model": "a:B", "source": source}}


def test_an_edit_of_the_code_is_an_update_that_keeps_the_weights_and_outlasts_a_restart(shared):
    shared.serve("scale", **with_code("configmap://code/a.py"))
    assert shared.condition("scale") == ("Stalled", "ConfigMapMissing")
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"a.py": "1"})
    shared.settle()
    first, label = shared.serving("scale"), shared.status("scale")["servingRevision"]

    shared.hub["hf://org/model"] = "newer"
    shared.cluster.put(Kind.CONFIG_MAP, "code", data={"a.py": "2"})
    shared.settle()
    second = shared.serving("scale")
    assert (second.source, second.custom_source.endswith("/a.py")) == (first.source, True)
    assert second.id != first.id and shared.status("scale")["servingRevision"] != label

    shared.serve("scale", **with_code("hf://org/absent"))
    shared.empty_redis()
    shared.restart()
    shared.tick()
    assert shared.serving("scale") == second
    with redis.Redis.from_url(shared.url) as client:
        published = client.get(connection.FILES.format(source=second.custom_source.removesuffix("/a.py")))
    assert msgspec.msgpack.decode(published) == {"a.py": b"2"}


def test_the_claim_of_the_code_is_mounted_and_waited_for(shared):
    shared.serve("scale", **with_code("pvc://code/v1"))
    assert shared.condition("scale") == ("Stalled", "ClaimMissing")
    shared.cluster.put(Kind.PVC, "code", status={"phase": "Bound"})
    shared.settle()
    assert (mounts(shared), shared.message("scale")) == (
        {"code"},
        "waiting for pods that mount the claim code",
    )
    shared.start_pods("shared")
    assert shared.condition("scale") == ("Ready", "Checked")
