"""The scheduler and the cache policy together, under simulated traffic on a simulated clock."""

import itertools
import random
from collections import Counter, OrderedDict
from dataclasses import replace
from functools import partial

import pytest

from batchyard.messages import Priority
from batchyard.policy import cache_policy, evictions, scheduler
from batchyard.policy.costs import BATCH_SECONDS
from tests.simulation import Toy, World

pytestmark = pytest.mark.usefixtures("simulated")


def random_world(rng, preloads):
    """Return a world with random models, limits and requests, and `preloads` load commands and updates."""
    toys = [
        Toy(
            f"m{number}",
            nbytes=rng.choice([10, 30, 50, 70, 300]),
            fetch_seconds=rng.choice([0, 0.01, 2]),
            load_seconds=rng.choice([0.01, 0.3, 2]),
            item_seconds=rng.choice([0.001, 0.02, 0.3]),
            max_batch=rng.choice([1, 8, 32]),
            max_wait=rng.choice([0, 0, 0.1]),
            breaks=rng.choice([None] * 8 + ["fetch", "load"]),
        )
        for number in range(rng.randint(2, 12))
    ]
    world = World(Toy("pinned", 20), *toys, models=rng.randint(2, 6), nbytes=rng.choice([100, 200]))
    world.pinned = ["pinned"]
    for _ in range(rng.randint(20, 150)):
        send = partial(
            world.send, rng.choice(list(world.toys)), rng.choice([1, 1, 5, 60]), rng.choice(list(Priority))
        )
        world.at(rng.uniform(2, 40), send)
    for toy in rng.choices(toys, k=preloads):
        world.at(
            rng.uniform(2, 40), partial(world.cache.apply_command, toy.revision, load=rng.random() < 0.5)
        )
        world.at(rng.uniform(2, 40), partial(update, world, toy, rng.choice([None, None, "load"])))
    return world


def update(world, toy, breaks):
    if (id := f"{toy.id}@2") not in world.toys:
        world.toys[id] = replace(toy, id=id, breaks=breaks)
        world.declared.add(id)
        world.successors.append(id)


@pytest.mark.parametrize("preloads", [0, 4])
@pytest.mark.parametrize("seed", range(50))
def test_nothing_is_lost_or_run_twice_and_limits_and_waits_are_bounded(seed, preloads):
    world = random_world(random.Random(seed), preloads)
    while world.now < 40 or any(each.ended is None for each in world.requests):
        world.run(10)
        assert world.now < 5000
    assert {each.runs for each in world.requests} == {1}
    for each in world.requests:
        toy = world.toys[each.model]
        assert bool(each.error) == bool(toy.breaks or toy.nbytes > world.limits.nbytes - 20)
    assert world.most_models <= world.limits.models and world.most_bytes <= world.limits.nbytes
    assert all(length <= world.toys[id].max_batch for _, id, length in world.batches)
    assert all(id != "pinned" and (batches_run or preloads) for id, batches_run in world.evictions)
    world.successors = []
    world.run(30)
    assert world.leases == len(world.held)

    # Each other model can go first once: it loads, stays for its minimum residency, and ends a batch.
    longest_rotation = sum(
        t.load_seconds + evictions.min_residency(t.load_seconds) + 0.5 for t in world.toys.values()
    )
    assert (
        longest_unserved(world)
        <= 2 + cache_policy.OVERDUE_SECONDS + scheduler.OVERDUE_SECONDS + longest_rotation
    )


def longest_unserved(world):
    """Return the longest time for which any model had items queued and none answered."""
    longest = 0
    for model in world.toys:
        requests = sorted(
            (each for each in world.requests if each.model == model), key=lambda each: each.ended
        )
        for before, each in itertools.pairwise([None, *requests]):
            longest = max(longest, each.ended - max(each.sent, before.ended if before else 0))
    return longest


@pytest.mark.parametrize("floods", [1, 3])
def test_a_quiet_model_waits_for_one_batch_of_a_flood(floods):
    world = World(Toy("quiet"), *(Toy(f"busy{number}", item_seconds=0.07) for number in range(floods)))
    world.use(*world.toys)
    for number in range(floods):
        world.send(f"busy{number}", 5000)
    world.run(2)
    rng, quiet = random.Random(0), []
    for _ in range(300):
        quiet.append(world.send("quiet"))
        world.run(rng.uniform(0.2, 0.4))
    assert max(each.seconds for each in quiet) <= BATCH_SECONDS + 0.01


def test_a_flood_of_low_priority_is_still_served_among_urgent_ones():
    world = World(Toy("low", item_seconds=0.1), *(Toy(name, item_seconds=0.1) for name in "abcd"))
    world.use(*world.toys)
    for name in world.toys:
        world.send(name, 2000, Priority.LOW if name == "low" else Priority.HIGH)
    world.run(60)
    served_at = [when for when, id, _ in world.batches if id == "low"][1:]
    assert (
        max(b - a for a, b in itertools.pairwise([*served_at, world.now])) <= scheduler.OVERDUE_SECONDS + 0.11
    )
    assert len(served_at) < Counter(id for _, id, _ in world.batches)["a"] / 3


def test_two_floods_share_the_time_however_long_their_batches_are():
    world = World(Toy("short", item_seconds=0.001, max_batch=8), Toy("long", item_seconds=0.15))
    world.send("short", 50_000)
    world.send("long", 1000)
    world.run(30)
    assert 1 / 3 < sum(length for _, id, length in world.batches if id == "short") * 0.001 / 30 < 2 / 3


def test_a_batch_that_may_wait_gathers_a_trickle():
    world = World(Toy("a", max_wait=0.5, item_seconds=0.001))
    world.use("a")
    for _ in range(20):
        world.send("a")
        world.run(0.11)
    world.run(1)
    assert [length for _, _, length in world.batches[1:]] == [5] * 4


def test_three_busy_models_with_room_for_two_take_turns_and_seldom_load():
    world = World(*(Toy(name, load_seconds=1) for name in "abc"), models=2)
    for name in "abc":
        world.send(name, 20_000)
    world.run(60)
    served = Counter(each.model for each in world.requests if each.ended)
    assert len(world.loads) <= 2 * 60 / (1 + evictions.min_residency(1))
    assert min(served.values()) > 0.9 * 60 / 0.005 / 4


def test_zipf_traffic_over_more_models_than_room_goes_three_times_as_fast_as_in_order_of_arrival():
    toys, rng = [Toy(f"m{number}") for number in range(12)], random.Random(0)
    world = World(*toys, models=4)

    def pick():
        return rng.choices(toys, [1 / rank for rank in range(1, 13)])[0].id

    world.keep_calling(pick, callers=64, seconds=120)
    seconds, held = 0, OrderedDict()
    for request in world.requests:
        seconds += toys[0].item_seconds + (0 if held.pop(request.model, False) else toys[0].load_seconds)
        held[request.model] = True
        if len(held) > 4:
            held.popitem(last=False)
    assert seconds >= 3 * max(each.ended for each in world.requests)
    assert max(each.seconds for each in world.requests) < 2 * cache_policy.OVERDUE_SECONDS
