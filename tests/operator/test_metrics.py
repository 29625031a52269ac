"""Tests the operator's metrics.

Prometheus's registry is global, so each test uses a pool with a name of its own, or compares totals.
"""

import secrets

import pytest
from prometheus_client import REGISTRY

from batchyard.messages import Stage
from batchyard_operator.kube.client import ApiRefused, ApiServerError
from batchyard_operator.kube.objects import Kind
from tests.operator.world import World
from tests.servers import running_redis

DECISIONS = "batchyard_scaling_decisions_total"
DESIRED, BACKLOG = "batchyard_desired_replicas", "batchyard_scaling_backlog_items"
ABSENT = [None] * 3


@pytest.fixture
def name():
    return f"m{secrets.token_hex(4)}"


def by_stage(metric, pool, **labels):
    return [REGISTRY.get_sample_value(metric, {"pool": pool, "stage": stage} | labels) for stage in Stage]


def decisions(pool):
    return by_stage(DECISIONS, pool, direction="up"), by_stage(DECISIONS, pool, direction="down")


def series_of(pool):
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return {sample.name for sample in samples if sample.labels.get("pool") == pool}


def test_each_change_of_replicas_is_counted_once_beside_the_backlog_that_caused_it(world, name):
    world.serve(name)
    assert decisions(name) == ([0, 0, 0], [0, 0, 0])
    items = world.submit(name, 70)
    world.tick(5)
    assert decisions(name) == ([1, 0, 0], [0, 0, 0])
    assert (by_stage(DESIRED, name), by_stage(BACKLOG, name)) == ([3, 1, 1], [70, 0, 0])
    world.cancel(items)
    world.tick(15)
    assert decisions(name) == ([1, 0, 0], [1, 0, 0])
    assert (by_stage(DESIRED, name), by_stage(BACKLOG, name)) == ([1, 1, 1], [0, 0, 0])


@pytest.mark.parametrize("error", [ApiServerError("etcd timed out"), ApiRefused("exceeded quota")])
def test_a_change_is_not_counted_until_it_has_been_written(world, name, error):
    world.serve(name)
    world.cluster.refused[f"{name}-preprocess"] = error
    world.submit(name, 70)
    world.tick(3)
    assert (by_stage(DESIRED, name), decisions(name)[0]) == ([3, 1, 1], [0, 0, 0])
    world.cluster.refused.clear()
    world.now += 30
    world.tick()
    assert (world.replicas(name), decisions(name)[0]) == ([3, 1, 1], [1, 0, 0])


def test_waking_a_stalled_pool_is_counted(world, name):
    sleepy = {stage: {"minReplicas": 0} for stage in Stage}
    world.serve(name, dedicatedPool=sleepy)
    world.tick(12)
    world.declare(name, dedicatedPool=sleepy | {"downloads": {"claimName": "absent"}})
    world.submit(name, 1)
    world.tick(3)
    assert decisions(name) == ([1, 1, 1], [1, 1, 1])


def test_a_pool_that_someone_else_scales_shows_no_decision(world, name):
    world.serve(name)
    world.declare(name, dedicatedPool={"autoscaling": "external"})
    world.cluster.scale(f"{name}-infer", 3)
    world.tick()
    assert by_stage(DESIRED, name) == by_stage(BACKLOG, name) == ABSENT
    assert decisions(name) == ([0, 0, 0], [0, 0, 0])


def test_a_backlog_that_cannot_be_read_is_not_shown_as_zero(name):
    with running_redis() as url:
        world = World(url)
        world.declare(name)
        assert by_stage(BACKLOG, name) == [0, 0, 0]
    world.tick()
    assert (by_stage(DESIRED, name), by_stage(BACKLOG, name)) == ([1, 1, 1], ABSENT)


def test_a_pools_series_go_with_it_and_leave_the_others(world, name):
    other = f"{name}-shared"
    world.declare_pool(other)
    world.serve(name)
    assert series_of(name) == {DECISIONS, DESIRED, BACKLOG}
    world.start_pods(other)
    world.serve(name, pool=other)
    world.settle()
    assert (series_of(name), series_of(other)) == (set(), {DECISIONS, DESIRED, BACKLOG})
    world.cluster.remove(Kind.POOL, other)
    world.tick()
    assert series_of(other) == set()


def test_every_pass_is_timed_and_those_that_fail_are_counted(world):
    def totals():
        names = ("batchyard_reconcile_seconds_count", "batchyard_reconcile_errors_total")
        return [REGISTRY.get_sample_value(each) for each in names]

    passes, errors = totals()
    world.tick(3)
    world.cluster.unreachable = True
    world.now += 30
    world.tick(2)
    assert totals() == [passes + 5, errors + 2]


def test_stalled_resources_are_counted_until_they_are_fixed_or_deleted(world):
    def stalled():
        kinds = ("InferenceModel", "ModelPool")
        return [REGISTRY.get_sample_value("batchyard_stalled_resources", {"kind": kind}) for kind in kinds]

    world.declare("sound")
    assert stalled() == [0, 0]
    world.declare_pool("shared", idleSeconds=-1)
    world.declare("first", pool="absent")
    world.declare("second", pool="absent")
    assert stalled() == [2, 1]
    world.cluster.remove(Kind.MODEL, "first")
    world.declare_pool("shared")
    assert stalled() == [1, 0]
