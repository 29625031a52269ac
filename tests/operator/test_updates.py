"""Tests that an update leaves no gap in service, even if it fails or the operator restarts."""

import pytest

from batchyard_operator.kube.objects import Kind
from tests.operator.fakes import COMMIT

HUB = {"source": "hf://org/model"}


def test_the_old_revision_serves_until_the_new_one_is_loaded(shared):
    shared.serve("minilm", pool="shared", **HUB)
    old = shared.serving("minilm")
    shared.slow.add("file:///models/b")
    shared.declare("minilm", pool="shared", source="file:///models/b")
    assert shared.condition("minilm") == ("Reconciling", "Resolving")
    shared.settle()
    assert (shared.condition("minilm"), shared.message("minilm")) == (
        ("Reconciling", "Loading"),
        "loading in: infer",
    )
    assert (shared.serving("minilm"), shared.status("minilm")["servingRevision"]) == (old, COMMIT)
    assert shared.busy, "the loop runs often meanwhile"
    shared.slow.clear()
    shared.tick(2)
    new = shared.serving("minilm")
    assert (new.source, shared.status("minilm")["servingRevision"]) == ("file:///models/b", new.id)
    assert shared.condition("minilm") == ("Ready", "Checked")


@pytest.mark.parametrize("pool", [{}, {"pool": "shared"}], ids=["dedicated", "shared"])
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
def test_a_failed_update_leaves_the_old_revision_serving_across_restarts(shared, pool, edit, reason):
    spec = HUB | pool | {"aliases": ["small"], "parameters": {"top_k": 2}}
    shared.serve("minilm", **spec)
    old = shared.serving("minilm")
    shared.hub["hf://org/model"] = "b" * 40
    shared.declare("minilm", **spec | edit | {"parameters": {"top_k": 9}})
    shared.settle()
    assert shared.condition("minilm") == ("Stalled", reason)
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
    assert (shared.serving("minilm"), shared.condition("minilm")[0]) == (old, "Ready")
    assert shared.lookups["hf://org/model"] == 1


def test_an_update_in_progress_is_not_resolved_again_by_a_new_operator(shared):
    shared.serve("minilm", pool="shared")
    shared.slow.add(f"hf://org/model@{COMMIT}")
    shared.serve("minilm", pool="shared", **HUB)
    shared.hub["hf://org/model"] = "b" * 40
    shared.empty_redis()
    shared.restart()
    shared.slow.clear()
    shared.settle()
    assert shared.status("minilm")["servingRevision"] == COMMIT


def test_a_stored_commit_is_kept_when_no_revision_serves_yet(world):
    resolved = f"hf://org/model@{'c' * 40}"
    stored = {"observedGeneration": 1, "resolved": HUB | {"revision": "", "pinned": resolved}}
    world.cluster.put(Kind.MODEL, "minilm", spec=HUB, status=stored)
    world.tick()
    assert world.status("minilm")["resolved"] == stored["resolved"]
    world.start_pods("minilm")
    assert (world.serving("minilm").source, world.condition("minilm")) == (resolved, ("Ready", "Loaded"))
    assert not world.lookups


def test_an_unreadable_record_is_worked_out_again(world):
    world.cluster.put(Kind.MODEL, "minilm", spec=HUB, status={"resolved": {"source": "x"}, "serving": "{"})
    world.tick()
    world.start_pods("minilm")
    assert world.condition("minilm") == ("Ready", "Loaded")
