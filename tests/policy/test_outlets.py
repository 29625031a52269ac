import pytest

from batchyard.messages import OtherDomains, Queue
from batchyard.policy.backpressure import choose_route


def outlet(here, in_redis=0, neighbours=1, **elsewhere):
    lengths = {Queue("here", "a", "x"): here, Queue("any", "a", "x"): in_redis, Queue("here", "b", "x"): 999}
    return choose_route("a", 8, lengths, neighbours, OtherDomains(**elsewhere))


@pytest.mark.parametrize("neighbours", [0, 1])
def test_with_no_choice_of_node_nothing_is_held_back(neighbours):
    items, is_local = outlet(10_000, neighbours=neighbours, total=1 - neighbours)
    assert items > 10_000 and is_local == bool(neighbours)


def test_with_several_nodes_each_neighbour_gets_two_batches_and_never_part_of_one():
    assert [outlet(here, total=1).items for here in (0, 15, 16)] == [16, 8, 0]
    assert outlet(16, neighbours=2, total=1) == (16, True)


def test_a_replica_that_is_alone_gets_what_is_beyond_one_batch_through_redis():
    assert outlet(7, total=1, without_producer=1) == (8, True)
    assert outlet(8, total=1, without_producer=1) == (16, False)
    assert outlet(8, in_redis=16, total=1, without_producer=1).items == 0
