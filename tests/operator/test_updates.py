"""An update leaves no gap, whatever becomes of it and of the operator."""

import pytest

from batchyard_operator.kube.cache import UPGRADE_CRDS
from batchyard_operator.kube.objects import Kind
from tests.operator.standins import COMMIT

HUB = {"source": "hf://org/model"}


def test_the_old_revision_serves_until_the_new_one_is_loaded(shared):
    shared.serve("minilm", pool="shared", **HUB)
    old = shared.serving("minilm")
    shared.slow.add("file:///models/b")
    shared.declare("minilm", pool="shared", source="file:///models/b")
    assert shared.phase("minilm") == ("Reconciling", "Resolving")
    shared.settle()
    assert (shared.phase("minilm"), shared.message("minilm")) == (
        ("Reconciling", "Loading"),
        "loading in: infer",
    )
    assert (shared.serving("minilm"), shared.status("minilm")["servingRevision"]) == (old, COMMIT)
    assert shared.busy, "the loop turns quickly meanwhile"
    shared.slow.clear()
    shared.tick()
    new = shared.serving("minilm")
    assert (new.source, shared.status("minilm")["servingRevision"]) == ("file:///models/b", new.id)
    assert shared.phase("minilm") == ("Ready", "Checked")


@pytest.mark.parametrize("home", [{}, {"pool": "shared"}], ids=["dedicated", "shared"])
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"source": "hf://org/absent"}, "SourceFailed"),
        ({"source": "file:///broken"}, "LoadFailed"),
        ({"source": "pvc://absent/a"}, "ClaimMissing"),
        ({"source": "configmap://absent"}, "ConfigMapMissing"),
        ({"pool": "absent"}, "PoolMissing"),
        ({"engine": "steam"}, "InvalidSpec"),
    ],
)
def test_a_failed_update_leaves_the_old_revision_serving_across_restarts(shared, home, edit, reason):
    spec = HUB | home | {"aliases": ["small"], "parameters": {"top_k": 2}}
    shared.serve("minilm", **spec)
    old = shared.serving("minilm")
    shared.hub["hf://org/model"] = "b" * 40
    shared.declare("minilm", **spec | edit | {"parameters": {"top_k": 9}})
    shared.settle()
    assert shared.phase("minilm") == ("Stalled", reason)
    assert shared.message("minilm").endswith(f"; revision {COMMIT} serves on")

    shared.empty_redis()
    shared.restart()
    shared.cluster.writes.clear()
    for _ in range(5):
        shared.tick()
        entry = shared.registry()["minilm"]
        assert (entry.revision, entry.aliases, entry.parameters) == (old, ["small"], {"top_k": 2})
    assert ("status", "minilm") not in shared.cluster.writes

    shared.declare("minilm", **spec)
    shared.tick()
    assert (shared.serving("minilm"), shared.phase("minilm")[0]) == (old, "Ready")
    assert shared.lookups["hf://org/model"] == 1


def test_an_update_under_way_is_not_resolved_again_by_a_new_operator(shared):
    shared.serve("minilm", pool="shared")
    shared.slow.add(f"hf://org/model@{COMMIT}")
    shared.serve("minilm", pool="shared", **HUB)
    shared.hub["hf://org/model"] = "b" * 40
    shared.empty_redis()
    shared.restart()
    shared.slow.clear()
    shared.settle()
    assert shared.status("minilm")["servingRevision"] == COMMIT


def test_a_pin_that_an_earlier_release_stored_is_kept(world):
    pinned = f"hf://org/model@{'c' * 40}"
    stored = {"observedGeneration": 1, "resolved": HUB | {"revision": "", "pinned": pinned}}
    world.cluster.put(Kind.MODEL, "minilm", spec=HUB, status=stored)
    world.tick()
    assert world.status("minilm")["resolved"] == stored["resolved"]
    world.start_pods("minilm")
    assert (world.serving("minilm").source, world.phase("minilm")) == (pinned, ("Ready", "Loaded"))
    assert not world.lookups


def test_an_unreadable_record_is_worked_out_again(world):
    world.cluster.put(Kind.MODEL, "minilm", spec=HUB, status={"resolved": {"source": "x"}, "serving": "{"})
    world.tick()
    world.start_pods("minilm")
    assert world.phase("minilm") == ("Ready", "Loaded")


def test_with_old_crds_models_are_served_and_the_log_says_what_to_run(world, caplog):
    world.cluster.old_crds = True
    world.serve("minilm", **HUB)
    assert world.phase("minilm") == ("Ready", "Loaded")
    world.cluster.writes.clear()
    world.tick(65)
    assert world.cluster.writes == []
    assert [UPGRADE_CRDS in each.message for each in caplog.records if each.levelname == "WARNING"] == [
        True
    ] * 2

    world.hub["hf://org/model"] = "b" * 40
    world.restart()
    world.settle()
    assert world.status("minilm")["servingRevision"] == COMMIT


def test_crds_that_are_upgraded_late_are_taken_up_with_no_restart(world):
    world.cluster.old_crds = True
    world.serve("minilm")
    world.cluster.old_crds = False
    world.cluster.notice = lambda kind, metadata, gone: None  # kopf does not watch a kind that came late
    world.declare_pool("shared")
    assert world.replicas("shared") == [1, 1, 1]
    world.tick(60)
    assert "serving" in world.status("minilm")
