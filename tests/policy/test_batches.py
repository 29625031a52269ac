import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from batchyard.messages import Priority, Queue, Ticket
from batchyard.policy import batches
from batchyard.policy.batches import Averages, CostCurve, cut_batch, cut_group, group_length, trim_to_time


def tickets(*sizes):
    return [Ticket(str(number), size) for number, size in enumerate(sizes)]


def sizes(batch):
    return [ticket.size for ticket in batch]


def test_a_batch_is_the_front_item_and_those_most_like_it():
    assert sizes(cut_batch(tickets(100, 10, 250, 95, 110, 100), 4)) == [100, 100, 95, 110]


def test_priority_goes_before_likeness():
    queue = [Ticket("a", 9, 0, Priority.HIGH), Ticket("b", 900, 0, Priority.HIGH), *tickets(9, 9)]
    assert cut_batch(queue, 3) == queue[:3]


def test_items_of_one_size_go_in_the_order_they_came():
    assert cut_batch(tickets(*[7] * 10), 4) == tickets(7, 7, 7, 7)


def test_a_batch_stops_short_of_a_long_run():
    assert len(trim_to_time(tickets(*[100] * 32), batches.BATCH_SECONDS / 450)) == 4


def test_work_of_unknown_or_great_cost_goes_one_item_at_a_time():
    queue = tickets(5, 5, 5)
    assert trim_to_time(queue, None) == trim_to_time(queue, 10) == queue[:1]
    assert group_length(None) == group_length(10) == 1


def test_a_group_is_capped_by_time_count_and_size():
    assert (group_length(batches.GROUP_SECONDS / 5), group_length(0)) == (5, batches.GROUP_ITEMS)
    assert len(cut_group(tickets(*[batches.GROUP_SIZE // 3] * 9))) == 3


def test_a_group_ends_early_when_it_has_spent_its_time_or_its_room():
    assert [batches.is_spent(0, [100] * count, 350) for count in (1, 2, 3)] == [False, False, True]
    assert [batches.is_spent(seconds, [0], 0) for seconds in (0, 1)] == [False, True]


@seed(3)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=80), st.integers(1, 64), st.floats(0, 1e-3))
def test_every_batch_holds_the_front_item_and_keeps_its_limits(lengths, max_size, pace):
    queue = tickets(*lengths)
    batch = trim_to_time(cut_batch(queue, max_size), pace)
    assert batch[0] == queue[0]
    assert len(set(batch)) == len(batch) <= max_size
    assert len(batch) == 1 or sum(sizes(batch)) * pace <= batches.BATCH_SECONDS + 1e-9


def test_an_average_follows_a_change_and_is_kept_for_each_line():
    pace, text, images = Averages(), Queue("any", "a", "text"), Queue("any", "a", "pixels")
    pace.record(text, 10, 10)
    for _ in range(20):
        pace.record(text, 1, 10)
    assert round(pace.of(text), 2) == 0.1
    assert pace.of(images) is None


@pytest.mark.parametrize("warm_up", [0, 5])
@pytest.mark.parametrize(
    ("fixed", "each", "settled"),
    [(0, 1, {1}), (0, 0.04, {4, 5}), (2, 0, {32}), (2, 0.02, {8, 9}), (0, 0.0001, {32})],
)
def test_an_unknown_models_batches_grow_only_while_that_costs_little(fixed, each, settled, warm_up):
    curve, now, lengths = CostCurve(), 0, []
    curve.record(1, warm_up + fixed + each, now)
    for _ in range(20):
        lengths.append(min(curve.longest(), 32))
        now += fixed + each * lengths[-1]
        curve.record(lengths[-1], fixed + each * lengths[-1], now)
    assert set(lengths[6:]) <= settled | ({2} if warm_up and each == 1 else set())


def test_one_batch_of_costlier_items_shortens_the_next():
    curve = CostCurve()
    for length in range(1, 33):
        curve.record(length, length / 1000, 0)
    curve.record(32, 3.2, 1)
    assert curve.longest() == 2
