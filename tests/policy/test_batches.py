"""The choice of a batch's or a group's items, and the cost model that limits a batch's length."""

import random
import statistics

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from batchyard.messages import Priority, Queue, QueueEntry
from batchyard.policy import batches
from batchyard.policy.batches import group_length, select_batch, select_group
from batchyard.policy.costs import RELEARN_AFTER, CostModel, MovingAverages


def entries(*sizes):
    return [QueueEntry(str(number), size) for number, size in enumerate(sizes)]


def sizes(batch):
    return [entry.size for entry in batch]


def test_a_batch_is_the_front_item_and_those_most_like_it():
    assert sizes(select_batch(entries(100, 10, 250, 95, 110, 100), 4)) == [100, 100, 95, 110]


def test_priority_goes_before_closeness_in_size():
    queue = [QueueEntry("a", 9, 0, Priority.HIGH), QueueEntry("b", 900, 0, Priority.HIGH), *entries(9, 9)]
    assert select_batch(queue, 3) == queue[:3]


def test_items_of_one_size_go_in_the_order_they_came():
    assert select_batch(entries(*[7] * 10), 4) == entries(7, 7, 7, 7)


def test_work_of_unknown_or_great_cost_goes_one_item_at_a_time():
    assert CostModel().fitting([5, 5, 5]) == 1
    assert group_length(None) == group_length(10) == 1


def test_a_group_is_capped_by_time_count_and_size():
    assert (group_length(batches.GROUP_SECONDS / 5), group_length(0)) == (5, batches.GROUP_ITEMS)
    assert len(select_group(entries(*[batches.GROUP_SIZE // 3] * 9))) == 3


def test_a_group_ends_early_when_it_has_spent_its_time_or_its_room():
    assert [batches.is_group_exhausted(0, [100] * count, 350) for count in (1, 2, 3)] == [False, False, True]
    assert [batches.is_group_exhausted(seconds, [0], 0) for seconds in (0, 1)] == [False, True]


@seed(3)
@given(
    st.lists(st.integers(0, 5000), min_size=1, max_size=80),
    st.integers(1, 64),
    st.lists(st.tuples(st.integers(0, 5000), st.floats(0, 10))),
)
def test_every_batch_holds_the_front_item_and_keeps_its_limits(lengths, max_size, history):
    queue, costs = entries(*lengths), CostModel()
    for size, seconds in history:
        costs.record(size, seconds)
    batch = select_batch(queue, max_size)
    assert batch[0] == queue[0]
    assert 1 <= costs.fitting(sizes(batch)) <= len(set(batch)) == len(batch) <= max_size


def test_an_average_follows_a_change_and_is_kept_for_each_fair_share_key():
    averages, text, images = MovingAverages(), Queue("any", "a", "text"), Queue("any", "a", "pixels")
    averages.record(text, 10, 10)
    for _ in range(20):
        averages.record(text, 1, 10)
    assert round(averages.get(text), 2) == 0.1
    assert averages.get(images) is None


def flood(costs, fixed, each, count, size=1, noise=0.0):
    """Run `count` batches from a queue that always has 32 items, and return their lengths."""
    lengths, chance = [], random.Random(0)
    for _ in range(count):
        lengths.append(costs.fitting([size] * 32))
        costs.record(size * lengths[-1], fixed + each * lengths[-1] + chance.uniform(0, noise))
    return lengths


@pytest.mark.parametrize("size", [1, 150_528])
@pytest.mark.parametrize("first_call", [0, 5])
@pytest.mark.parametrize("fixed", [0.005, 0.05, 0.2, 2])
def test_a_device_whose_time_is_fixed_gets_full_batches(fixed, first_call, size):
    costs = CostModel()
    costs.record(size, first_call + fixed)
    assert set(flood(costs, fixed, 0, 200, size, noise=0.02)[8:]) == {32}


@pytest.mark.parametrize("first_call", [0, 5])
@pytest.mark.parametrize(("fixed", "each", "usual"), [(0, 1, 1), (0, 0.04, 3), (2, 0.02, 7), (0, 0.0001, 32)])
def test_a_batch_spends_only_a_short_time_on_top_of_its_fixed_time(fixed, each, usual, first_call):
    costs = CostModel()
    costs.record(1, first_call + fixed + each)
    lengths = flood(costs, fixed, each, 200)
    assert statistics.mode(lengths) == usual
    assert max(lengths[40:]) <= max(usual + 1, 2)


@pytest.mark.parametrize("batches_before", [1, 2, 3, 50])
def test_one_stall_does_not_shorten_batches_for_good(batches_before):
    costs = CostModel()
    flood(costs, 0.2, 0, batches_before)
    flood(costs, 3, 0, 1)
    assert flood(costs, 0.2, 0, RELEARN_AFTER + 8)[-1] == 32


def test_batches_fill_again_after_the_fixed_time_has_grown():
    costs = CostModel()
    flood(costs, 0.05, 0, 50)
    assert flood(costs, 0.4, 0, RELEARN_AFTER + 8)[-1] == 32


def test_one_batch_of_costlier_items_shortens_the_next():
    costs = CostModel()
    flood(costs, 0, 0.001, 50)
    assert flood(costs, 0, 0.1, 2) == [32, 2]
