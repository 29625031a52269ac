import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.messages import Count
from batchyard.resources.specs import WorkerSpec
from batchyard_operator.autoscaling import decide


def simulate(backlogs, *, current=1, idle=10, **spec):
    """The replicas after each second, given its backlog. None is a count that could not be read."""
    spec = WorkerSpec.model_validate({"targetRequests": 10} | spec)
    history, replicas = {}, []
    for now, backlog in enumerate(backlogs):
        count = None if backlog is None else Count(waiting=backlog)
        current, history = decide(spec, idle, current=current, count=count, history=history, now=now)
        replicas.append(current)
    return replicas


@pytest.mark.parametrize(("backlog", "replicas"), [(0, 1), (10, 1), (11, 2), (30, 3), (10_000, 4)])
def test_a_backlog_gets_its_replicas_at_once(backlog, replicas):
    assert simulate([backlog]) == [replicas]


def test_held_items_count_with_waiting_ones():
    assert decide(WorkerSpec(), 10, current=1, count=Count(20, 20), history={}, now=0).replicas == 2


def test_replicas_go_only_after_the_idle_time():
    assert simulate([40] + [0] * 10) == [4] * 10 + [1]


def test_bursts_closer_than_the_idle_time_do_not_flap():
    assert set(simulate(([30] + [0] * 8) * 5)) == {3}


def test_a_fading_load_is_followed_one_idle_time_behind():
    assert simulate([40, 30, 20] + [0] * 10)[9:] == [4, 3, 2, 1]


def test_a_new_operator_keeps_the_replicas_that_it_finds():
    assert simulate([0] * 11, current=3) == [3] * 10 + [1]


def test_time_without_counts_is_not_idle_time():
    assert simulate([30] + [None] * 50 + [0] * 10) == [3] * 60 + [1]


@pytest.mark.parametrize("backlog", [0, None])
def test_new_limits_apply_at_once(backlog):
    assert simulate([backlog], current=4, maxReplicas=2) == [2]
    assert simulate([backlog], current=1, minReplicas=3) == [3]


def test_the_default_maximum_gives_way_to_a_higher_minimum():
    assert simulate([0, 10_000], minReplicas=6) == [6, 6]


@given(st.lists(st.integers(0, 100), min_size=1, max_size=60), st.integers(0, 12))
def test_replicas_are_the_most_needed_within_the_idle_time(backlogs, idle):
    needs = [max(1, min(4, -(-backlog // 10))) for backlog in backlogs]
    expected = [max(needs[max(0, now + 1 - max(idle, 1)) : now + 1]) for now in range(len(needs))]
    assert simulate(backlogs, idle=idle) == expected
