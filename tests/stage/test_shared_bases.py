"""Tests the model cache's rules for fine-tunes that share a base, on a simulated clock."""

import itertools
from collections import Counter

import pytest

from batchyard.messages import SharedBase
from batchyard.policy.cache_entries import CacheEntry, CacheLimits, CachePhase
from batchyard.policy.cache_policy import without_settled
from tests.simulation import Toy, World

pytestmark = pytest.mark.usefixtures("simulated")

BASE = SharedBase("base", "hf://org/base", 100)


def tunes(names, **fields):
    return [Toy(name, **{"nbytes": 1, "load_seconds": 0.005, "base": BASE} | fields) for name in names]


def test_a_base_counts_once_and_its_fine_tunes_take_one_place():
    world = World(*tunes("abcde"), Toy("other"), models=2, nbytes=205)
    world.use("other", *"abcde")
    assert (world.loaded(), world.evictions) == ({"other", *"abcde"}, [])


def test_a_fine_tune_is_evicted_by_itself():
    world = World(*tunes("abcd"), nbytes=103)
    world.use(*"abcad")
    assert world.loaded() == set("acd")


def test_a_base_stays_while_a_fine_tune_is_in_use_and_a_colder_model_can_go():
    world = World(*tunes("abc"), Toy("cold"), Toy("new"), models=2)
    world.use("a", "b", "cold", "c", "new")
    assert world.loaded() == {*"abc", "new"}


@pytest.mark.parametrize("limits", [{"models": 1}, {"nbytes": 150}])
def test_every_fine_tune_goes_when_the_bases_room_is_needed(limits):
    world = World(*tunes("abc"), Toy("other"), **limits)
    world.use(*"abc", "other")
    assert world.loaded() == {"other"}


def test_a_model_that_waits_for_the_bases_place_gets_it_during_a_flood_of_fine_tunes():
    names = [f"t{number}" for number in range(200)]
    world, turn = World(*tunes(names), Toy("other"), models=1), iter(names * 100)
    late = []
    world.at(3, lambda: late.append(world.send("other")))
    world.keep_calling(lambda: next(turn), callers=16, seconds=15)
    assert late[0].seconds < 8
    assert {request.error for request in world.requests} == {None}


def test_a_pinned_fine_tune_keeps_the_base_but_not_its_siblings():
    world = World(*tunes("pab"), Toy("other"), nbytes=102)
    world.pinned = ["p"]
    world.run(2)
    world.use("a", "b")
    assert world.loaded() == {"p", "b"}
    assert "of which pinned models take 101 B" in world.use("other").error


def test_a_base_that_is_too_large_is_refused_with_its_size():
    assert "it needs 101 B with its base" in World(*tunes("a"), nbytes=50).use("a").error


def test_a_fine_tune_of_a_loaded_base_does_not_wait_for_another_models_load():
    world = World(*tunes("ab"), Toy("slow", load_seconds=8))
    world.use("a")
    world.send("slow")
    world.run(1)
    assert world.use("b").seconds < 0.1


def test_running_out_of_memory_evicts_a_whole_base_and_never_ones_own():
    world = World(*tunes("abc"), *tunes("x", breaks="memory"), Toy("greedy", breaks="memory"))
    world.use(*"abcx")
    assert world.loaded() == set("abc")
    world.use("greedy")
    assert world.loaded() == set()


def test_a_model_that_was_loaded_alone_makes_way_once_fine_tunes_hold_its_weights():
    world = World(Toy("plain", base_id=BASE.id), *tunes("a"))
    sources = {world.toys["plain"].revision.source}
    world.use("plain")
    world.cache.evict_unshared_copies(sources)
    world.use("a")
    world.cache.evict_unshared_copies(())
    world.run(2)
    assert world.loaded() == {"plain", "a"}
    world.cache.evict_unshared_copies(sources)
    world.run(2)
    assert world.loaded() == {"a"}


@pytest.mark.parametrize("limits", [{"models": 1}, {"nbytes": 150}])
def test_a_pinned_base_that_was_loaded_alone_makes_room_and_is_then_counted_once(limits):
    base = SharedBase("base", "", 100)  # Its source is that of every toy.
    world = World(plain := Toy("plain", base_id=base.id), *tunes("a", base=base), **limits)
    world.pinned = ["plain"]
    world.run(3)
    plain.base, plain.base_id, plain.nbytes = base, None, 0
    assert (world.use("a").error, world.use("plain").error) == (None, None)
    assert world.loaded() == {"a", "plain"}


def test_a_base_gets_as_long_a_turn_in_a_crowded_cache_as_a_whole_model():
    names = [f"t{number}" for number in range(100)]
    world = World(*tunes(names), Toy("other", load_seconds=5), models=1)
    turn, start = itertools.cycle(names), world._start

    def start_slowly_without_the_base(work):
        for name in names:
            world.toys[name].load_seconds = 0.005 if world.held & set(names) else 5
        start(work)

    def call(pick):
        world.send(pick(), then=lambda: world.at(0.01, lambda: call(pick)))

    world.cache._start = start_slowly_without_the_base
    for pick in (lambda: next(turn), lambda: "other") * 2:
        call(pick)
    world.run(120)
    answered = Counter(each.model == "other" for each in world.requests if each.ended)
    assert 0.5 < answered[True] / answered[False] < 2


def test_settled_fine_tunes_are_left_out_of_a_plan_only_while_everything_fits():
    entries = [CacheEntry(toy.revision, 0, CachePhase.LOADED, nbytes=1, base=BASE) for toy in tunes("abcd")]
    entries[3].unload_requested = True
    assert without_settled(entries, CacheLimits(nbytes=104)) == [entries[0], entries[3]]
    assert without_settled(entries, CacheLimits(nbytes=103)) == entries
