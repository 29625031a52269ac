"""How the model cache gives up on a load that overruns, on a simulated clock."""

import dataclasses
import math
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from batchyard.engines.libraries import using_transformers
from batchyard.policy import cache_policy
from batchyard.policy.cache_entries import CacheLimits
from batchyard.policy.process_activity import ProcessActivity
from batchyard.stage.models.cache import ModelCache
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.stage.supervisor.cache_events import CacheSupervision
from batchyard.stage.supervisor.state_file import CrashStateFile
from tests.servers import eventually
from tests.simulation import Toy, World, fetch_nothing

pytestmark = pytest.mark.usefixtures("simulated")

HUNG = "its load took over 600 s (BATCHYARD_LOAD_SECONDS allows more)"


def bounded_world(*toys, **limits):
    world = World(*toys, **limits)
    world.cache.set_limits(dataclasses.replace(world.limits, load_seconds=600))
    return world


@pytest.fixture
def restarts(monkeypatch):
    reasons = []
    monkeypatch.setattr(CacheSupervision, "restart", lambda _, why: reasons.append(why))
    return reasons


@pytest.mark.parametrize("pinned", [[], ["hung"]])
def test_a_hung_load_gives_up_its_place_long_before_its_callers_are_refused(pinned, restarts):
    world = bounded_world(Toy("hung", load_seconds=math.inf), Toy("cold"), models=1)
    world.pinned, hung = pinned, world.send("hung")
    world.run(32)
    neighbour = world.use("cold")
    assert (neighbour.error, neighbour.seconds < 1, hung.ended) == (None, True, None)
    world.run(569)
    assert (hung.error, restarts) == (HUNG, [])


def test_a_slow_load_keeps_its_memory_and_is_waited_for():
    world = bounded_world(Toy("slow", 80, load_seconds=400), Toy("cold", 80), nbytes=100)
    slow = world.send("slow")
    world.run(1)
    assert (world.use("cold").error, slow.error, world.most_bytes) == (None, None, 80)


def test_a_model_that_waits_for_the_memory_of_a_hung_load_holds_up_no_smaller_one():
    toys = Toy("hung", 60, load_seconds=math.inf), Toy("large", 60), Toy("small", 30)
    world = bounded_world(*toys, nbytes=100)
    world.send("hung")
    world.run(31)
    large = world.send("large")
    world.run(10)
    assert (world.use("small").seconds < 1, large.ended) == (True, None)
    world.run(560)
    assert (large.ended is not None, large.error) == (True, None)


def test_a_load_that_is_known_to_be_slow_keeps_its_place_and_is_not_abandoned():
    world = bounded_world(Toy("slow", load_seconds=500), Toy("cold"), models=1)
    world.use("slow", "cold")
    world.toys["slow"].load_seconds, world.most_models = 900, 0
    slow = world.send("slow")
    world.run(5)
    assert (world.use("cold").error, slow.error, world.most_models) == (None, None, 1)


def test_a_load_that_returns_after_it_was_abandoned_is_used():
    world = bounded_world(Toy("slow", load_seconds=900))
    assert world.use("slow").error == HUNG
    world.run(305)
    assert (world.use("slow").error, world.loads, world.leases) == (None, ["slow"], 1)


def test_the_load_of_a_deleted_model_is_abandoned_early_and_closed_if_it_returns():
    world = bounded_world(Toy("gone", load_seconds=100), Toy("cold"), models=1)
    world.pinned = ["gone"]
    world.run(2)
    world.pinned, world.declared = [], {"cold"}
    world.run(1)
    assert world.use("cold").seconds <= cache_policy.OVERTAKE_SECONDS
    world.run(30)
    assert (set(world.cache.states()), world.held) == ({"cold"}, {"cold", "gone"})
    world.run(100)
    assert (world.held, world.leases, set(world.cache.states())) == ({"cold"}, 1, {"cold"})


def test_deleting_a_large_model_while_it_loads_for_a_short_time_restarts_nothing(restarts):
    world = bounded_world(Toy("gone", 80, load_seconds=20), Toy("cold", 80), nbytes=100)
    world.pinned = ["gone"]
    world.run(2)
    world.pinned, world.declared = [], {"cold"}
    world.run(1)
    assert (world.use("cold").error, restarts, world.most_bytes) == (None, [], 80)


def test_a_load_command_ends_when_its_model_is_deleted():
    world = bounded_world(Toy("gone", load_seconds=math.inf))
    world.cache.apply_command(world.toys["gone"].revision, load=True)
    world.run(2)
    world.declared = set()
    world.run(100)
    assert (world.loads, world.cache.states()) == (["gone"], {})


def test_an_abandoned_load_that_returns_does_not_reset_the_back_off_of_its_retry():
    state_file, activity, revision = CrashStateFile("retry-test"), ProcessActivity("p"), Toy("a").revision
    state_file.remove()
    recorder = ActivityRecorder(state_file, activity)
    with ExitStack() as first:
        first.enter_context(recorder.loading("a"))
        recorder.abandon_load(revision, HUNG, 600)
        with recorder.loading("a"):
            first.close()
            recorder.abandon_load(revision, HUNG, 600)
            assert activity.hung_loads["a"].count == 2
    assert recorder.load_backoff_reason("a") is None


def test_a_model_that_is_deleted_and_created_again_has_no_back_off():
    world = bounded_world(Toy("a", breaks="load"))
    for _ in range(6):
        world.run(31)
        world.use("a")
    world.toys["a"].breaks, world.declared = None, set()
    world.run(1)
    world.declared = {"a"}
    assert world.use("a").error is None


def test_the_process_restarts_when_abandoned_memory_is_needed_and_not_before(restarts):
    world = bounded_world(Toy("hung", 60, load_seconds=math.inf), Toy("a", 60), Toy("b", 30), nbytes=100)
    world.use("hung", "a")
    assert restarts == []
    world.use("b")
    assert restarts[0] == "60 B is held by loads and closes that never returned, such as those of hung"


def test_the_process_restarts_when_too_many_threads_are_abandoned(restarts):
    toys = [Toy(str(number), load_seconds=math.inf) for number in range(cache_policy.MAX_ABANDONED + 1)]
    world = bounded_world(*toys)
    world.cache.set_limits(dataclasses.replace(world.limits, load_seconds=20))
    for toy in toys:
        assert restarts == []
        world.use(toy.id)
    assert restarts[0] == "9 loads and closes never returned, such as those of 0, 1, 2"


class ThreadedCache:
    """A cache whose loads run `build` on real threads, while the test moves its clock."""

    def __init__(self, build, load_seconds):
        self.now, limits = 0, CacheLimits(load_seconds=load_seconds)
        self.cache = ModelCache(fetch_nothing, build, limits, lambda: None, lambda: self.now)

    def pin(self, *ids, after=0):
        self.now += after
        self.cache.set_registry(ids, [Toy(id).revision for id in ids], ())


def test_the_process_restarts_when_an_abandoned_load_holds_a_lock_that_another_needs(restarts):
    entered, end = threading.Event(), threading.Event()

    def build(_):
        with using_transformers():
            entered.set()
            end.wait()
        return SimpleNamespace(memory_bytes=0, base=None, close=lambda: None)

    threaded = ThreadedCache(build, load_seconds=1)
    try:
        threaded.pin("hung")
        assert entered.wait(60)
        threaded.pin(after=20)
        threaded.pin(after=20)
        assert restarts == []
        eventually(lambda: threaded.pin("cold") or restarts)
        assert restarts[0] == "the load of hung never returned, and other loads wait for it"
    finally:
        end.set()


def test_the_close_of_an_abandoned_load_is_abandoned_too_and_only_once(monkeypatch):
    loading, returns, closing, end = (threading.Event() for _ in range(4))
    abandoned = []
    monkeypatch.setattr(CacheSupervision, "abandon_close", lambda _, each: abandoned.append(each.id))

    def build(_):
        loading.set()
        returns.wait()
        return SimpleNamespace(memory_bytes=0, base=None, close=lambda: closing.set() or end.wait())

    threaded = ThreadedCache(build, load_seconds=600)
    threaded.pin("gone")
    assert loading.wait(60)
    threaded.pin(after=40)
    returns.set()
    assert closing.wait(60)
    threaded.pin(after=20)
    threaded.pin(after=20)
    end.set()
    assert abandoned == ["gone"]
