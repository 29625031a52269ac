from batchyard.messages import Queue
from batchyard.policy.backpressure import TensorQuota


def shares(**taken):
    return TensorQuota({Queue("here", revision, "x"): nbytes for revision, nbytes in taken.items()}, 1200)


def test_a_model_alone_leaves_half_for_the_next():
    assert [shares(flood=taken).capacity("flood", 100).items for taken in (0, 450, 550, 900)] == [6, 1, 0, 0]
    assert shares(flood=600).capacity("quiet", 100).items == 3


def test_floods_that_never_drain_stay_within_the_budget_together():
    taken = {}
    for name in "abcdefgh":
        taken[name] = shares(**taken).capacity(name, 1).items
    assert sum(taken.values()) < 1200 and min(taken.values()) > 1


def test_an_item_larger_than_any_share_goes_when_its_model_has_none_waiting():
    assert shares(other=1200).capacity("a", 5000).items == 1
    assert shares(a=1).capacity("a", 5000).items == 0


def test_tensors_in_redis_count_toward_a_share_and_not_toward_the_folder():
    both = TensorQuota({Queue("here", "a", "x"): 200, Queue("any", "a", "x"): 400}, 1200)
    assert (both.capacity("a", None).items, both.remaining_shm("here")) == (0, 1000)
