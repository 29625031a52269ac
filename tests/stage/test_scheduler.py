from hypothesis import given
from hypothesis import strategies as st

from batchyard.messages import Queue, Ticket, Waiting
from batchyard.stage import scheduler
from batchyard.stage.scheduler import Pace, cut_batch, cut_group, line_of, next_queue, trim_to_time


def tickets(*sizes):
    return [Ticket(str(number), size) for number, size in enumerate(sizes)]


def sizes(batch):
    return [ticket.size for ticket in batch]


def waiting(revision, oldest, place="any"):
    return Waiting(Queue(place, revision, "x"), oldest, tickets(1))


def test_models_take_turns_however_old_a_flood_is():
    queues, last_turn, served = [waiting("flood", 0), waiting("a", 900), waiting("b", 800)], {}, []
    for turn in range(6):
        chosen = next_queue(queues, last_turn).queue
        last_turn[line_of(chosen)] = turn
        served.append(chosen.revision)
    assert served == ["flood", "b", "a"] * 2


def test_of_one_models_places_the_longest_waiting_goes_first():
    assert next_queue([waiting("a", 5), waiting("a", 3, "here")], {("a", "x"): 1}).queue.place == "here"


def test_a_batch_is_the_oldest_item_and_those_most_like_it():
    assert sizes(cut_batch(tickets(100, 10, 250, 95, 110, 100), 4)) == [100, 100, 95, 110]


def test_items_of_one_size_go_in_the_order_they_came():
    assert cut_batch(tickets(*[7] * 10), 4) == tickets(7, 7, 7, 7)


def test_a_batch_stops_short_of_a_long_run():
    assert len(trim_to_time(tickets(*[100] * 32), scheduler.BATCH_SECONDS / 450)) == 4


def test_work_of_unknown_or_great_cost_goes_one_item_at_a_time():
    queue = tickets(5, 5, 5)
    assert trim_to_time(queue, None) == trim_to_time(queue, 10) == queue[:1]
    assert cut_group(queue, None) == cut_group(queue, 10) == queue[:1]


def test_a_group_is_capped_by_time_count_and_size():
    assert len(cut_group(tickets(*[1] * 999), scheduler.GROUP_SECONDS / 5)) == 5
    assert len(cut_group(tickets(*[1] * 999), 0)) == scheduler.GROUP_ITEMS
    assert len(cut_group(tickets(*[scheduler.GROUP_SIZE // 3] * 9), 0)) == 3


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=80), st.integers(1, 64), st.floats(0, 1e-3))
def test_every_batch_holds_the_oldest_item_and_keeps_its_limits(lengths, max_size, pace):
    queue = tickets(*lengths)
    batch = trim_to_time(cut_batch(queue, max_size), pace)
    assert batch[0] == queue[0]
    assert len(set(batch)) == len(batch) <= max_size
    assert len(batch) == 1 or sum(sizes(batch)) * pace <= scheduler.BATCH_SECONDS + 1e-9


def test_pace_follows_a_change_and_is_kept_for_each_line():
    pace, text, images = Pace(), Queue("any", "a", "text"), Queue("any", "a", "pixels")
    pace.record(text, 10, 10)
    for _ in range(20):
        pace.record(text, 1, 10)
    assert round(pace.of(text), 2) == 0.1
    assert pace.of(images) is None
