"""The rules that cut a list into blocks, and that fit blocks into batches."""

from hypothesis import given
from hypothesis import strategies as st

from batchyard.messages import QueueEntry, Stage, StageTiming, block_id
from batchyard.policy import batches
from batchyard.policy.blocks import MAX_INPUT_BYTES, BlockPlanner, overrun_seconds
from batchyard.policy.costs import CostModel


def timings(preprocess=0.1, infer=0.1, batch_size=1):
    """Return the timings of an answer, from each stage's work in milliseconds."""
    return [
        StageTiming(Stage.PREPROCESS, 0, preprocess, 1, False),
        StageTiming(Stage.INFER, 0, infer, batch_size, False),
    ]


def taught(**work):
    planner = BlockPlanner()
    planner.record_answer([100], timings(**work), now=0)
    return planner


def lengths(planner, sizes, max_batch=32, now=0):
    return [len(run) for run in planner.plan(sizes, max_batch, now)]


def test_no_block_is_made_before_an_item_has_been_measured():
    assert lengths(BlockPlanner(), [100] * 5) == [1] * 5


def test_cheap_items_form_blocks_that_can_be_joined_into_full_batches():
    assert lengths(taught(), [100] * 85) == [32, 32, 16, 4, 1]
    assert lengths(taught(), [100] * 20, max_batch=12) == [12, 6, 1, 1]


def test_items_that_are_costly_in_any_stage_travel_singly():
    assert lengths(taught(preprocess=5), [100] * 4) == [1] * 4
    assert lengths(taught(infer=5), [100] * 4) == [1] * 4


def test_an_item_bears_only_its_share_of_its_batch():
    assert lengths(taught(infer=20, batch_size=32), [100] * 32) == [32]


def test_a_block_is_limited_in_time_and_in_bytes():
    assert lengths(taught(preprocess=3), [100] * 32) == [16, 16]
    assert lengths(taught(preprocess=0, infer=0), [MAX_INPUT_BYTES // 4] * 8) == [4, 4]


def test_blocks_are_smaller_for_a_while_after_a_stage_has_kept_a_turn_short():
    planner = taught(preprocess=1)
    planner.record_short_turn(now=0)
    assert [lengths(planner, [100] * 32, now=now) for now in (9, 10)] == [[8] * 4, [32]]


def test_a_long_input_among_short_ones_travels_singly():
    assert lengths(taught(), [100] * 4 + [50_000] + [100] * 8) == [4, 1, 8]


def test_the_planner_follows_a_change_of_cost():
    planner = taught()
    for _ in range(3):
        planner.record_answer([100] * 32, timings(preprocess=10), now=0)
    assert lengths(planner, [100] * 2) == [1, 1]
    for _ in range(200):
        planner.record_answer([100], timings(), now=0)
    assert lengths(planner, [100] * 2) == [2]


def test_refusals_pause_blocks_for_longer_and_longer_until_one_is_answered():
    planner = taught()

    def pause_after_refusal(now):
        planner.record_refusal(now)
        planner.record_refusal(now)  # A request's blocks are refused together, and count once.
        return next(seconds for seconds in range(999) if lengths(planner, [1, 1], now=now + seconds) == [2])

    assert [pause_after_refusal(1000 * n) for n in range(11)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    planner.record_answer([1, 1], timings(), now=20_000)
    assert pause_after_refusal(20_000) == 1


@given(st.lists(st.integers(0, 10**6)), st.integers(1, 100), st.floats(0, 10))
def test_every_item_is_planned_once_and_in_order(sizes, max_batch, work):
    runs = taught(preprocess=work).plan(sizes, max_batch, 0)
    assert [index for run in runs for index in run] == list(range(len(sizes)))
    assert all(0 < len(run) <= max_batch for run in runs)


def entries(*counts):
    return [QueueEntry(block_id(f"a-{index}", count), 10 * count) for index, count in enumerate(counts)]


def test_a_batch_takes_whole_blocks_up_to_its_size():
    assert [each.count for each in batches.select_batch(entries(16, 32, 8, 16, 4, 4, 2), 32)] == [16, 8, 4, 4]


def test_a_block_is_claimed_whole_even_where_there_is_room_for_less():
    assert [each.count for each in batches.first_items(entries(8, 2), 4)] == [8]
    assert [each.count for each in batches.first_items(entries(8, 2, 2), 11)] == [8, 2]


def test_a_worker_gives_a_block_as_long_as_repeating_the_earlier_stages_would_take():
    assert overrun_seconds(timings(), 32) == 0.2
    assert overrun_seconds(timings(preprocess=0, infer=3000, batch_size=64), 32) == 1.5


def measured(*calls):
    costs = CostModel()
    for size, seconds in calls:
        costs.record(size, seconds)
    return costs


def test_infer_refuses_a_block_only_for_time_that_it_has_measured():
    assert not measured().refuses_block(320)
    assert not measured((10, 0.05)).refuses_block(320)
    assert not measured((1, 0.2), (256, 0.4)).refuses_block(32)
    assert measured((1, 0.04), (3, 0.12)).refuses_block(32)


def test_slow_blocks_are_refused_even_if_the_model_has_run_nothing_smaller():
    for costs in measured((32, 1.3)), measured((32, 0.01), (32, 1.3)):
        assert costs.refuses_block(32) and costs.refuses_block(32)
        assert costs.fitting([1] * 32) == 1
