"""Tests autoscaling rule by rule, and then against traffic through three simulated stages."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.messages import Stage
from batchyard.registry.autoscaling import PoolLoad, backlogs, decide
from batchyard.resources.specs import parse_pool

PRE, INFER, POST = Stage


def load(*waiting, claimed=(0, 0, 0), **more):
    queues = {stage: {"model": count} for stage, count in zip(Stage, waiting, strict=True)}
    return PoolLoad(queues, dict(zip(Stage, claimed, strict=True)), **more)


def replicas_over_time(backlogs, *, current=1, idle=10, **bounds):
    """Return the replicas of preprocess after each second. A backlog of None could not be read."""
    spec = parse_pool({"idleSeconds": idle, "preprocess": {"targetRequests": 10} | bounds})
    decisions, replicas = {}, [current]
    for now, backlog in enumerate(backlogs):
        seen = None if backlog is None else load(backlog, 0, 0)
        decisions = decide(spec, {PRE: replicas[-1], INFER: 1, POST: 1}, seen, decisions, now)
        replicas.append(decisions[PRE].replicas)
    return replicas[1:]


@pytest.mark.parametrize(("backlog", "replicas"), [(0, 1), (10, 1), (11, 2), (30, 3), (10_000, 4)])
def test_a_backlog_that_stands_gets_its_replicas_in_one_step(backlog, replicas):
    assert replicas_over_time([backlog] * 2) == [1, replicas]


def test_a_burst_that_is_gone_at_the_next_pass_gets_none():
    assert set(replicas_over_time([10_000, 0] * 5)) == {1}


def test_a_backlog_at_zero_waits_for_no_second_pass():
    assert replicas_over_time([10_000], current=0, minReplicas=0) == [4]


def test_replicas_go_only_after_the_idle_time():
    assert replicas_over_time([40, 40] + [0] * 10)[1:] == [4] * 10 + [1]


def test_bursts_closer_than_the_idle_time_do_not_flap():
    assert set(replicas_over_time([30] + ([30] + [0] * 8) * 5)[1:]) == {3}


def test_a_fading_load_is_followed_one_idle_time_behind():
    assert replicas_over_time([40, 40, 30, 20] + [0] * 10)[10:] == [4, 3, 2, 1]


def test_a_new_operator_keeps_the_replicas_that_it_finds():
    assert replicas_over_time([0] * 11, current=3) == [3] * 10 + [1]


@pytest.mark.parametrize("current", [0, 3])
def test_without_counts_replicas_stay_and_no_time_is_idle(current):
    assert replicas_over_time([None] * 50 + [0] * 10, current=current, minReplicas=0) == [current] * 59 + [0]


@pytest.mark.parametrize("backlog", [0, None])
def test_new_limits_apply_at_once(backlog):
    assert replicas_over_time([backlog], current=4, maxReplicas=2) == [2]
    assert replicas_over_time([backlog], current=1, minReplicas=3) == [3]


def test_the_default_maximum_gives_way_to_a_higher_minimum():
    assert replicas_over_time([0, 10_000, 10_000], minReplicas=6) == [6, 6, 6]


@given(st.lists(st.integers(0, 100), min_size=1, max_size=60), st.integers(1, 12))
def test_no_replica_goes_within_the_idle_time_of_its_coming(backlogs, idle):
    replicas = [1, *replicas_over_time(backlogs, idle=idle)]
    for now in range(1, len(replicas)):
        if replicas[now] > replicas[now - 1]:
            assert min(replicas[now : now + idle]) == replicas[now]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (load(500, 10, 0, claimed=(5, 20, 1)), [505, 30, 1]),
        (load(500, 10, 0, backpressured={PRE: {"model"}}), [0, 510, 0]),
        (load(500, 10, 5, backpressured={PRE: {"model"}, INFER: {"model"}}), [0, 0, 515]),
        (load(500, 10, 0, backpressured={PRE: {"another"}}), [500, 10, 0]),
        (load(500, 100, 0), [0, 600, 0]),
        (load(500, 200, 0, claimed=(0, 256, 0)), [500, 456, 0]),
        (load(500, 0, 100), [0, 0, 600]),
    ],
    ids=["its own", "no room", "twice no room", "another's room", "behind", "large batches", "the last"],
)
def test_items_count_toward_the_stage_that_holds_them_up(seen, expected):
    counts = backlogs(parse_pool({}), dict.fromkeys(Stage, 1), seen)
    assert [counts[stage] for stage in Stage] == expected


class SimulatedPool:
    """Simulates three stages. Once a replica has started, it handles its stage's `rates` items a second."""

    def __init__(self, rates, *, room=10**9, start=5, least=1, idle=20):
        bounds = {"minReplicas": least, "maxReplicas": 6}
        self.spec = parse_pool({"idleSeconds": idle} | dict.fromkeys(Stage, bounds))
        self.rates, self.room, self.start = dict(zip(Stage, rates, strict=True)), room, start
        self.ready_at = {stage: [0] * least for stage in Stage}
        self.waiting, self.decisions = dict.fromkeys(Stage, 0), {}
        self.now, self.answered, self.history = 0, 0, []

    def run(self, arrivals):
        for count in arrivals:
            self.waiting[PRE] += count
            for _ in range(10):
                backpressured = {stage: {"model"} for stage in reversed(Stage) if self._work(stage)}
            starting = {stage for stage, times in self.ready_at.items() if max(times, default=0) > self.now}
            current = {stage: len(times) for stage, times in self.ready_at.items()}
            seen = load(*self.waiting.values(), backpressured=backpressured, starting=starting)
            self.decisions = decide(self.spec, current, seen, self.decisions, self.now)
            for stage, decision in self.decisions.items():
                self.ready_at[stage] = (self.ready_at[stage] + [self.now + self.start] * 6)[
                    : decision.replicas
                ]
            self.history.append([decision.replicas for decision in self.decisions.values()])
            self.now += 1
        return self

    def _work(self, stage):
        """Work for a tenth of a second, and return whether the next stage ran out of room."""
        could = min(
            self.waiting[stage], sum(at <= self.now for at in self.ready_at[stage]) * self.rates[stage] // 10
        )
        done = min(could, self.room - self.waiting[stage.next_stage]) if stage.next_stage else could
        self.waiting[stage] -= done
        if stage.next_stage:
            self.waiting[stage.next_stage] += done
        else:
            self.answered += done
        return done < could


@pytest.mark.parametrize("room", [20, 10**9], ids=["large tensors", "small ones"])
@pytest.mark.parametrize("slow", Stage)
def test_under_a_burst_only_the_bottleneck_grows_and_all_goes_back(slow, room):
    pool = SimulatedPool([20 if stage is slow else 150 for stage in Stage], room=room).run([2000] + [0] * 80)
    assert [max(each) for each in zip(*pool.history, strict=True)] == [6 if s is slow else 1 for s in Stage]
    assert max(pool.history[2]) == 6
    assert (pool.answered, pool.history[-1]) == (2000, [1, 1, 1])


@pytest.mark.parametrize("seed", range(20))
def test_uneven_traffic_is_kept_up_with_and_replicas_seldom_change(seed):
    chance = random.Random(seed)
    rates = [chance.choice([20, 50, 200]) for _ in Stage]
    arrivals = [chance.randint(0, 120) for _ in range(900)]
    pool = SimulatedPool(rates, room=chance.choice([30, 500]), idle=300).run(arrivals)
    assert sum(arrivals) - pool.answered < 600
    falls = [now for now in range(1, 900) if sum(pool.history[now]) < sum(pool.history[now - 1])]
    assert len(falls) <= 12 and min(falls, default=300) >= 300


def test_a_pool_wakes_twice_though_its_start_outlasts_its_idle_time():
    pool = SimulatedPool([50] * 3, least=0, start=30, idle=2).run(([1] + [0] * 39) * 2)
    assert pool.answered == 2
    awake = [replicas == [1, 1, 1] for replicas in pool.history]
    assert awake == ([True] * 31 + [False] * 9) * 2
    assert pool.history[-1] == [0, 0, 0]
