"""Tests each of the model cache's rules on a simulated clock."""

import pytest

from batchyard.policy import cache_policy, evictions
from batchyard.policy.process_activity import RecentUse
from tests.simulation import Toy, World

pytestmark = pytest.mark.usefixtures("simulated")

MIB = 2**20


def toys(names, **fields):
    return [Toy(name, **fields) for name in names]


def test_the_least_recently_used_model_is_evicted_and_can_be_loaded_again():
    world = World(*toys("abc"), models=2)
    world.use("a", "b", "a", "c")
    assert world.loaded() == {"a", "c"}
    world.use("b")
    assert (world.loaded(), world.cache.states()["b"].loads, world.leases) == ({"b", "c"}, 2, 2)


def test_a_memory_limit_evicts_as_few_models_as_possible():
    world = World(Toy("tiny", 5), *toys("abc", nbytes=30), Toy("large", 60), nbytes=100)
    world.use("tiny", "a", "b", "c", "large")
    assert world.loaded() == {"tiny", "c", "large"}


def test_a_model_that_is_larger_than_expected_evicts_others_once_it_is_measured():
    world = World(*toys("ab", nbytes=40), Toy("c", 50, expected_bytes=1), nbytes=100)
    world.use("a", "b", "c")
    assert world.loaded() == {"b", "c"}


def test_many_callers_cause_one_load():
    world = World(Toy("a", load_seconds=3))
    for _ in range(50):
        world.send("a")
        world.run(0.05)
    assert world.cache.states()["a"].state == "loading"
    world.run(5)
    assert (world.loads, [each.runs for each in world.requests]) == (["a"], [1] * 50)


def test_nothing_is_evicted_until_the_download_has_ended():
    world = World(Toy("a"), Toy("b", fetch_seconds=60), models=1)
    world.use("a")
    world.send("b")
    world.run(59)
    assert world.loaded() == {"a"}
    world.run(2)
    assert world.loaded() == {"b"}


def test_a_slow_download_or_a_hung_load_delays_no_other_load_for_long():
    world = World(Toy("far", fetch_seconds=1e6), Toy("hung", load_seconds=1e6), *toys("ab"))
    world.send("far")
    assert world.use("a").seconds < 0.5
    world.send("hung")
    world.run(1)
    assert world.use("b").seconds < cache_policy.OVERTAKE_SECONDS


def test_a_model_from_a_load_command_is_kept_for_its_first_request():
    world = World(*toys("ab"), models=1)
    world.cache.apply_command(world.toys["a"].revision, load=True)
    world.run(1)
    world.send("b")
    world.run(3)
    assert world.use("a").seconds < 0.1
    world.run(1)
    assert (world.loads, world.loaded()) == (["a", "b"], {"b"})


def test_an_unload_waits_for_the_running_batch():
    world = World(Toy("a", item_seconds=5))
    request = world.send("a")
    world.run(1)
    world.cache.apply_command(world.toys["a"].revision, load=False)
    world.run(4)
    assert world.loaded() == {"a"}
    world.run(1)
    assert (world.loaded(), request.runs, world.leases) == (set(), 1, 0)


def test_a_source_that_cannot_be_fetched_evicts_nothing_and_backs_off():
    world = World(Toy("a"), Toy("b", breaks="fetch"), models=1)
    world.use("a")
    assert world.use("b").error == "no such source"
    assert (world.use("b").seconds, world.loaded()) == (0, {"a"})
    world.toys["b"].breaks = None
    world.run(1)
    assert world.use("b").error is None


def test_a_broken_model_that_is_called_all_day_seldom_evicts_another():
    world = World(Toy("a"), Toy("broken", breaks="load"), models=1)
    for _ in range(300):
        assert (world.use("broken").error, world.use("a").error) == ("no weights", None)
    assert world.now > 300
    assert len(world.evictions) <= 7


@pytest.mark.parametrize(("expected", "loads"), [(None, ["a"]), (1, ["a", "huge"])])
def test_a_model_larger_than_the_cache_is_refused_with_both_figures(expected, loads):
    world = World(Toy("a", MIB), Toy("huge", 1536 * MIB, expected), nbytes=512 * MIB)
    world.use("a")
    for _ in range(3):
        assert (
            world.use("huge").error == "it needs 1.5 GiB, and the cache holds 512 MiB: raise cache.maxMemory"
        )
        world.run(60)
    assert (world.loads, world.held, world.cache.states()["huge"].loads) == (loads, {"a"}, 0)


def test_a_pinned_model_is_preloaded_and_never_evicted():
    world = World(*toys("pab"), models=2)
    world.pinned = ["p"]
    world.run(2)
    assert world.loaded() == {"p"}
    world.use("a", "b", "a", "b")
    assert (world.loaded(), world.loads.count("p")) == ({"p", "b"}, 1)


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"models": 2}, "pinned models take all 2 places in the cache"),
        ({"nbytes": 250}, "it needs 100 B, and the cache holds 250 B, of which pinned models take 200 B"),
    ],
)
def test_when_pins_leave_no_room_callers_are_told_so(limits, cause):
    world = World(*toys("pqa"), **limits)
    world.pinned = ["p", "q"]
    world.run(3)
    assert world.use("a").error.startswith(cause)


def test_an_update_is_loaded_beside_its_model_and_the_old_revision_is_evicted_later():
    world = World(*toys(["a@1", "a@2", "b"]), models=2)
    world.use("b", "a@1")
    world.successors = ["a@2"]
    world.run(2)
    assert world.loaded() == {"a@1", "a@2", "b"}
    world.successors, world.declared = [], {"a@2", "b"}
    world.run(evictions.RETIRE_SECONDS + 2)
    assert (world.loaded(), set(world.cache.states())) == ({"a@2", "b"},) * 2


@pytest.mark.parametrize("breaks", [None, "load"])
def test_a_pinned_model_with_no_room_for_two_revisions_is_evicted_for_its_update_once(breaks):
    world = World(Toy("a@1", 60), Toy("a@2", 60, breaks=breaks), nbytes=100)
    world.pinned = ["a@1"]
    world.use("a@1")
    world.successors = ["a@2"]
    world.run(1000)
    assert (world.loads, world.loaded()) == (["a@1", "a@2", "a@1"], {"a@1"})


def test_a_load_that_always_runs_out_of_memory_seldom_empties_the_cache():
    world = World(Toy("a"), Toy("b@1"), Toy("b@2", breaks="memory"))
    world.use("a", "b@1")
    world.successors = ["b@2"]
    while world.now < 250:
        assert world.use("a", "b@1").error is None
    assert (world.loads.count("a"), world.loads.count("b@2") > 2) == (2, True)


def test_an_update_that_failed_in_a_full_cache_is_tried_again():
    world = World(Toy("a"), Toy("b@2", breaks="load"), models=1)
    world.use("a")
    world.successors = ["b@2"]
    world.run(3)
    world.toys["b@2"].breaks = None
    world.use("a")
    world.run(15)
    assert world.cache.states()["b@2"].loads == 1


def test_updates_of_cold_models_do_not_evict_one_that_is_called():
    world = World(Toy("hot"), *toys("abcdef"), models=2)
    world.use("hot")
    world.successors = list("abcdef")
    for _ in range(100):
        world.send("hot")
        world.run(0.2)
    assert sorted(world.loads) == [*"abcdef", "hot"]


def test_a_custom_model_that_was_measured_too_large_is_measured_again():
    world = World(Toy("a", 500, expected_bytes=0, custom=True), nbytes=100)
    assert world.use("a").error.startswith("it needs 500 B")
    world.toys["a"].nbytes = 10
    world.run(1)
    assert world.use("a").error is None


def test_downloads_wait_for_disk_space_and_fail_only_if_none_is_freed():
    world = World(*toys("abcdefgh", load_seconds=5), models=2, downloads=3)
    for name in world.toys:
        world.send(name)
    world.run(60)
    assert [(each.runs, each.error) for each in world.requests] == [(1, None)] * 8
    full = World(*toys("ab"), downloads=1)
    assert full.use("a", "b").error == "the disk is full"


def test_a_thousand_updates_do_not_delay_a_caller():
    names = [str(number) for number in range(1000)]
    world = World(*toys(names), Toy("asked"), models=50)
    world.successors = names
    world.run(20)
    assert len(world.loads) > 50
    assert world.use("asked").seconds < 1


def test_a_model_with_an_open_stream_is_evicted_last_though_it_was_used_first():
    world = World(*toys("abc"), models=2)
    world.use("a")
    id = world.toys["a"].revision.id
    assert world.cache.acquire(id)
    world.cache.count_streams(id, 1)
    for _ in range(20):
        world.use("b")
    world.use("c")
    assert world.loaded() == {"a", "c"}


def restore(world, *names):
    toys = (world.toys[name] for name in names)
    world.cache.restore((toy.revision, RecentUse(toy.load_seconds, world.now)) for toy in toys)


def working_set(world):
    return {id: use.load_seconds for id, use in world.cache.working_set().items()}


def test_a_working_set_holds_the_loaded_models_that_have_run_lately():
    world = World(Toy("old"), Toy("a", load_seconds=2), Toy("unloaded"), Toy("broken", breaks="load"))
    world.use("old")
    world.run(cache_policy.WORKING_SET_SECONDS)
    world.use("a", "unloaded", "broken")
    world.cache.apply_command(world.toys["unloaded"].revision, load=False)
    assert working_set(world) == {"a": pytest.approx(2)}
    world.run(cache_policy.WORKING_SET_SECONDS)
    assert working_set(world) == {}


def test_a_hung_batch_does_not_empty_the_working_set():
    world = World(Toy("a"), Toy("hung", item_seconds=1e6))
    world.use("a")
    world.send("hung")
    world.run(100)
    assert working_set(world).keys() == {"a", "hung"}


def test_a_reload_passes_a_model_on_but_does_not_count_as_a_use():
    world = World(Toy("a", load_seconds=8), Toy("broken", breaks="fetch"))
    restore(world, "a", "broken")
    world.run(5)
    assert working_set(world) == {"a": 8}
    world.run(6)
    assert (world.loaded(), working_set(world)) == ({"a"}, {})


def test_a_far_shorter_load_goes_first_even_if_only_the_long_one_has_callers():
    world = World(Toy("slow", load_seconds=3), Toy("quick", load_seconds=0.1, fetch_seconds=0.2))
    restore(world, "slow", "quick")
    assert world.use("slow").seconds < 3.5
    assert world.loads == ["quick", "slow"]


@pytest.mark.parametrize(("seconds", "wait"), [(8, 2), (120, cache_policy.OVERDUE_SECONDS)])
def test_a_load_waits_for_a_shorter_one_for_only_a_part_of_its_own_time(seconds, wait):
    world = World(Toy("slow", load_seconds=seconds), Toy("far", load_seconds=0.1, fetch_seconds=1e6))
    restore(world, "slow", "far")
    assert wait <= world.use("slow").seconds - seconds < wait + 0.2


def test_a_restored_model_evicts_none_that_is_in_use():
    world = World(*toys("ab"), models=1)
    world.use("a")
    world.send("a", 2000)
    restore(world, "b")
    world.run(8)
    assert world.loads == ["a"]


def test_no_other_long_load_takes_the_place_of_one_that_waits_for_a_shorter_one():
    slow, quick = Toy("slow", load_seconds=8), Toy("quick", load_seconds=1, fetch_seconds=0.5)
    world = World(slow, quick, Toy("idle", load_seconds=3, fetch_seconds=0.2))
    restore(world, "slow", "quick", "idle")
    world.use("slow")
    assert world.loads[:2] == ["quick", "slow"]


def test_a_restored_model_is_cold_until_its_load_begins_and_is_given_up_after_a_while():
    world = World(*toys("abc", load_seconds=8))
    restore(world, *"abc")
    world.run(5)
    assert [each.state for each in world.cache.states().values()] == ["loading", "cold", "cold"]
    world.run(60)
    assert world.loads == ["a", "b"]


def test_restored_models_leave_room_for_a_callers_download_and_go_after_pinned_ones():
    names = [f"m{number}" for number in range(cache_policy.MAX_WORKING_SET)]
    world = World(*toys(names, fetch_seconds=1e6), Toy("called"), Toy("pinned"))
    restore(world, *names)
    world.pinned.append("pinned")
    world.run(8)
    assert world.use("called").seconds < 0.5
    assert world.loaded() == {"called", "pinned"}


def test_a_restored_model_that_is_never_called_gives_way_at_once():
    world = World(Toy("restored", load_seconds=5), Toy("called"), models=1)
    restore(world, "restored")
    world.run(6.5)
    assert world.loaded() == {"restored"}
    assert world.use("called").seconds < 0.5
