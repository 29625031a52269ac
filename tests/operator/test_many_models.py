"""Tests the cost of a thousand models in one pool. The tests count function calls, not seconds."""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from batchyard_operator.kube.objects import Kind
from batchyard_operator.reconciler import Reconciler

MODELS = 1000
COSTLY = ("parse_model", "revision_of", "pod_template", "build_status", "model_condition", "make_plan")


@contextmanager
def counting_calls():
    calls = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("batchyard"):
            calls[frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def declare_many(world):
    for number in range(MODELS):
        world.cluster.put(Kind.MODEL, f"m{number}", spec={"source": f"s3://b/{number}", "pool": "shared"})


@pytest.fixture
def crowded(shared):
    declare_many(shared)
    shared.settle()
    assert {shared.condition(f"m{number}") for number in range(MODELS)} == {("Ready", "Checked")}
    return shared


def test_a_burst_of_models_is_listed_once_and_their_statuses_cause_no_reads(shared):
    shared.cluster.reads.clear()
    declare_many(shared)
    shared.settle()
    assert shared.cluster.reads == [("list", "inferencemodels")]


@pytest.mark.parametrize("seconds", [0, 30], ids=["tick", "resync"])
def test_an_idle_pass_reads_one_snapshot_and_does_nothing_for_any_model(crowded, seconds):
    crowded.now += seconds
    with counting_calls() as calls:
        assert not crowded.run_pass()
    assert calls["ControlClient.pool_snapshot"] == 1
    assert not calls.keys() & set(COSTLY)


def test_a_new_model_is_the_only_one_read_parsed_and_given_a_status(crowded):
    crowded.cluster.reads.clear()
    crowded.cluster.put(Kind.MODEL, "new", spec={"source": "file:///a", "pool": "shared"})
    with counting_calls() as calls:
        crowded.run_pass()
    assert crowded.cluster.reads == [("get", "new")]
    assert calls["parse_model"] == calls["revision_of"] == calls["model_condition"] == 1
    assert crowded.registry()["new"].draft


def test_a_new_model_is_served_and_reported_ahead_of_a_backlog_of_statuses(shared):
    def take_time():
        shared.now += 0.02

    shared.cluster.on_write = take_time
    declare_many(shared)
    shared.tick(2)
    shared.declare("new", pool="shared")
    shared.tick()
    assert shared.serving("new") and shared.condition("new") == ("Ready", "Checked")
    assert sum("status" in body for body in shared.cluster.objects[Kind.MODEL].values()) < MODELS / 10
    while shared.busy:
        shared.busy = shared.run_pass()
    assert {shared.condition(f"m{number}") for number in range(MODELS)} == {("Ready", "Checked")}


@pytest.mark.parametrize("other_seconds, statuses", [(0, 5), (1, 16), (2.5, 32)])
def test_statuses_get_as_long_as_the_rest_of_the_pass_took_up_to_a_limit(
    shared, monkeypatch, other_seconds, statuses
):
    def take(seconds):
        shared.now += seconds

    for number in range(50):
        shared.cluster.put(Kind.MODEL, f"m{number}", spec={"source": f"s3://b/{number}", "pool": "shared"})
    written = []
    monkeypatch.setattr(Reconciler, "_observe_pools", lambda *_: take(other_seconds))
    monkeypatch.setattr(shared.cluster, "write_status", lambda *each: (written.append(each), take(1 / 16)))
    assert shared.run_pass()
    assert len(written) == statuses


def test_candidates_that_wait_for_traffic_cost_one_read_and_are_not_judged_again(crowded):
    for number in range(MODELS):
        spec = {"source": f"s3://b/{number}", "pool": "shared", "parameters": {"top_k": 2}}
        crowded.cluster.put(Kind.MODEL, f"m{number}", spec=spec | {"rollout": {"mode": "shadow"}})
    crowded.tick(3)
    assert {crowded.status(f"m{number}")["rollout"]["progress"] for number in range(MODELS)} == {"0/100"}
    with counting_calls() as calls:
        assert not crowded.run_pass()
    assert calls["decode_evidence"] == 1
    assert not calls.keys() & {*COSTLY, "Rollout.observe", "candidate_condition"}
