"""Tests the bounds within which `batchyard serve` scales its workers, on a simulated clock."""

import logging
from collections import Counter

import pytest

from batchyard.local import process_specs
from batchyard.local.autoscaler import LocalAutoscaler
from batchyard.messages import ItemCounts, ModelState, PoolSnapshot, ProcessReport, Stage
from batchyard.registry.autoscaling import MAX_STARTUP_SECONDS
from batchyard.settings import Settings
from tests.local.declared import model, plan
from tests.stacks import model_pool

PRE, INFER, POST = Stage
FLOOD = 100_000
GIB = 2**30


class Machine:
    """Runs the autoscaler once a second, for pools that report whatever a test says."""

    def __init__(self, cores, *documents):
        self.autoscaler, self.now = LocalAutoscaler(cores, 64 * GIB), 0
        self.declare(*documents)

    def declare(self, *documents):
        self.pools = plan(*documents).pools

    def processes(self):
        return process_specs.stages(self.pools, Settings(), Settings().shm_dir, self.autoscaler.replicas)

    def counts(self, pool="shared"):
        return [sum(name.startswith(f"{pool}-{stage}-") for name in self.processes()) for stage in Stage]

    def run(self, waiting=(0, 0, 0), *, seconds=2, only=None, size=GIB // 8, **reported):
        """Let time pass with these queues in every pool, or in `only` one. With None, Redis is down."""
        for _ in range(seconds):
            pools = self.autoscaler.scalable(self.pools)
            snapshots = {
                name: self._snapshot(name, waiting if only in (None, name) else (0, 0, 0), **reported)
                for name in (pools if waiting else ())
            }
            sizes = {(name, stage): size for name in pools for stage in Stage}
            self.autoscaler.decide(pools, snapshots, sizes, self.now)
            self.now += 1
        return self

    def _snapshot(self, pool, waiting, state="loaded", ready=FLOOD, backpressured=()):
        reports = [
            ProcessReport(
                stage,
                "",
                {"model": ModelState(state)},
                accepts_work=number < ready,
                backpressured=frozenset({"model"} if stage in backpressured else ()),
            )
            for stage, count in zip(Stage, self.counts(pool), strict=True)
            for number in range(count)
        ]
        queues = {stage: Counter(model=count) for stage, count in zip(Stage, waiting, strict=True)}
        return PoolSnapshot(
            {stage: ItemCounts(each.total()) for stage, each in queues.items()}, queues, reports
        )


def test_large_workers_stop_growth_but_remove_no_worker():
    machine = Machine(64, model_pool())
    assert machine.run((FLOOD, 0, 0), size=9 * GIB).counts() == [1, 1, 1]
    assert machine.run((FLOOD, 0, 0), size=2 * GIB).counts() == [4, 1, 1]
    assert machine.run((FLOOD, 0, 0), size=9 * GIB).counts() == [4, 1, 1]


@pytest.mark.parametrize(
    ("cores", "bounds", "backlog", "workers"),
    [
        (64, {}, 70, 3),
        (64, {"targetRequests": 10}, 70, 7),
        (64, {}, FLOOD, 32),
        (1, {}, FLOOD, 1),
        (2, {}, FLOOD, 1),
        (64, {"maxReplicas": 4}, FLOOD, 4),
        (2, {"maxReplicas": 4}, FLOOD, 1),
        (6, {"maxReplicas": 4}, FLOOD, 3),
        (8, {"minReplicas": 2}, FLOOD, 4),
        (2, {"minReplicas": 6}, FLOOD, 6),
    ],
)
@pytest.mark.parametrize("dedicated", [False, True])
def test_a_stage_grows_within_the_bounds_of_its_resource_and_the_cores(
    cores, bounds, backlog, workers, dedicated
):
    spec = {"preprocess": bounds}
    machine = Machine(cores, model("shared", dedicatedPool=spec) if dedicated else model_pool(**spec))
    assert machine.run((backlog, 0, 0)).counts() == [workers, 1, 1]


@pytest.mark.parametrize(
    ("waiting", "backpressured", "counts"),
    [
        ((FLOOD, 10, 0), {PRE}, [1, 1, 1]),
        ((FLOOD, 100, 0), (), [1, 1, 1]),
        ((FLOOD, 10, 5), {PRE, INFER}, [1, 1, 8]),
        ((0, 0, FLOOD), (), [1, 1, 8]),
    ],
    ids=["infer has no room", "infer is behind", "postprocess has no room", "postprocess is behind"],
)
def test_only_a_worker_stage_that_is_the_bottleneck_grows(waiting, backpressured, counts):
    machine = Machine(16, model_pool(infer={"maxReplicas": 3}))
    assert machine.run(waiting, seconds=5, backpressured=backpressured).counts() == counts


def test_items_that_wait_for_their_processor_to_load_add_no_worker():
    machine = Machine(16, model_pool())
    assert machine.run((FLOOD, 0, 0), seconds=5, state="loading").counts() == [1, 1, 1]
    assert machine.run((FLOOD, 0, 0)).counts() == [8, 1, 1]


def test_workers_go_after_the_idle_time_but_never_the_last_and_each_change_is_logged_once(caplog):
    caplog.set_level(logging.INFO)
    asleep = {stage.value: {"minReplicas": 0} for stage in Stage}
    machine = Machine(16, model_pool(idleSeconds=10, **asleep)).run((70, 0, 0))
    assert machine.run(seconds=9).counts() == [3, 1, 1]
    assert machine.run(seconds=30).counts() == [1, 1, 1]
    assert caplog.messages == [
        "shared: scaling preprocess from 1 to 3, with a backlog of 70",
        "shared: scaling preprocess from 3 to 1, with a backlog of 0",
    ]


def test_workers_that_are_starting_are_kept_but_not_for_ever():
    machine = Machine(16, model_pool(idleSeconds=1)).run((70, 0, 0))
    machine.now += MAX_STARTUP_SECONDS - 10
    assert machine.run(seconds=5, ready=1).counts() == [3, 1, 1]
    assert machine.run(seconds=10, ready=1).counts() == [1, 1, 1]


def test_workers_are_kept_while_redis_is_down():
    machine = Machine(16, model_pool(idleSeconds=5)).run((70, 0, 0))
    assert machine.run(None, seconds=20).run(seconds=4).counts() == [3, 1, 1]


def test_busy_pools_share_the_machine_and_a_lone_one_has_all_of_it():
    machine = Machine(16, model_pool("a", idleSeconds=5), model_pool("b", idleSeconds=5))

    def workers():
        return [machine.counts(pool)[0] for pool in "ab"]

    machine.run((FLOOD, 0, 0), only="a")
    assert workers() == [8, 1]
    machine.run((FLOOD, 0, 0), seconds=3)
    assert workers() == [4, 4]
    machine.run((FLOOD, 0, 0), seconds=10, only="b")
    assert workers() == [1, 8]


@pytest.mark.parametrize(
    ("edit", "workers"), [({"preprocess": {"maxReplicas": 2}}, 2), ({"autoscaling": "external"}, 1)]
)
def test_an_edit_that_lowers_the_maximum_applies_at_once(edit, workers):
    machine = Machine(16, model_pool()).run((FLOOD, 0, 0))
    machine.declare(model_pool(**edit))
    assert machine.run((FLOOD, 0, 0), seconds=1).counts() == [workers, 1, 1]


def test_an_edit_that_lowers_the_minimum_applies_at_once():
    machine = Machine(16, model_pool(preprocess={"minReplicas": 3})).run()
    machine.declare(model_pool())
    assert machine.run(seconds=1).counts() == [1, 1, 1]


def test_pools_that_get_busy_together_settle():
    machine = Machine(8, *map(model_pool, "abc")).run((FLOOD, 0, 0), seconds=3)
    for _ in range(4):
        assert [machine.counts(pool)[0] for pool in "abc"] == [2, 2, 1]
        machine.run((FLOOD, 0, 0), seconds=1)


def test_a_pool_that_cannot_grow_is_not_read():
    pools = plan(model_pool("fixed", autoscaling="external"), model_pool("free")).pools
    assert [*LocalAutoscaler(4, GIB).scalable(pools)] == ["free"]
    assert [*LocalAutoscaler(2, GIB).scalable(pools)] == []


def test_a_new_backlog_is_read_again_at_the_next_tick_and_an_idle_pool_after_a_second():
    machine = Machine(16, model_pool()).run(seconds=1)
    assert [machine.autoscaler.is_due(now) for now in (0.25, 1)] == [False, True]
    assert machine.run((FLOOD, 0, 0), seconds=1).autoscaler.is_due(1.25)


@pytest.mark.parametrize(("env", "threads"), [([], "1"), ([{"name": "OMP_NUM_THREADS", "value": "3"}], "3")])
def test_scaling_up_replaces_no_process_and_adds_single_threaded_ones(monkeypatch, env, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    machine = Machine(4, model_pool(env=env))
    before, after = machine.processes(), machine.run((FLOOD, 0, 0)).processes()
    assert after.pop("shared-preprocess-1").env["OMP_NUM_THREADS"] == threads
    assert after == before
    assert ("OMP_NUM_THREADS" in before["shared-preprocess-0"].env) == bool(env)
