"""The fair share of the memory between two stages, and the choice between shared memory and Redis."""

import pytest

from batchyard.messages import OtherDomains, Queue
from batchyard.policy.backpressure import TensorQuota, choose_route


def quota(**queued):
    """Return the quota of a 1,200-byte budget, given the bytes that each revision has queued."""
    return TensorQuota({Queue("here", revision, "x"): nbytes for revision, nbytes in queued.items()}, 1200)


def test_a_model_alone_leaves_half_for_the_next():
    assert [quota(flood=queued).capacity("flood", 100).items for queued in (0, 450, 550, 900)] == [6, 1, 0, 0]
    assert quota(flood=600).capacity("quiet", 100).items == 3


def test_floods_that_never_drain_stay_within_the_budget_together():
    queued = {}
    for name in "abcdefgh":
        queued[name] = quota(**queued).capacity(name, 1).items
    assert sum(queued.values()) < 1200 and min(queued.values()) > 1


def test_an_item_larger_than_any_share_goes_when_its_model_has_none_waiting():
    assert quota(other=1200).capacity("a", 5000).items == 1
    assert quota(a=1).capacity("a", 5000).items == 0


def test_tensors_in_redis_count_toward_a_share_and_not_toward_the_folder():
    both = TensorQuota({Queue("here", "a", "x"): 200, Queue("any", "a", "x"): 400}, 1200)
    assert (both.capacity("a", None).items, both.remaining_shm("here")) == (0, 1000)


def route(here, in_redis=0, local_receivers=1, **other_domains):
    lengths = {Queue("here", "a", "x"): here, Queue("any", "a", "x"): in_redis, Queue("here", "b", "x"): 999}
    return choose_route("a", 8, lengths, local_receivers, OtherDomains(**other_domains))


@pytest.mark.parametrize("local_receivers", [0, 1])
def test_with_no_choice_of_node_nothing_is_held_back(local_receivers):
    items, is_local = route(10_000, local_receivers=local_receivers, total=1 - local_receivers)
    assert items > 10_000 and is_local == bool(local_receivers)


def test_with_several_nodes_each_local_receiver_gets_two_batches_and_never_part_of_one():
    assert [route(here, total=1).items for here in (0, 15, 16)] == [16, 8, 0]
    assert route(16, local_receivers=2, total=1) == (16, True)


def test_a_replica_with_no_local_producer_gets_what_is_beyond_one_batch_through_redis():
    assert route(7, total=1, without_producer=1) == (8, True)
    assert route(8, total=1, without_producer=1) == (16, False)
    assert route(8, in_redis=16, total=1, without_producer=1).items == 0
