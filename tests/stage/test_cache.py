import threading

import pytest

from batchyard.errors import LoadError
from batchyard.messages import ModelState
from batchyard.stage import cache as rules
from batchyard.stage.cache import Cache
from tests.servers import eventually


class Shelf:
    """A cache of two, on a clock that only the test moves."""

    def __init__(self):
        self.now, self.loads, self.closed, self.broken = 0, [], [], set()
        self.may_load = threading.Event()
        self.may_load.set()
        self.cache = Cache(self._load, 2, lambda: None, lambda: self.now)

    def _load(self, name):
        self.loads.append(name)
        self.may_load.wait()
        if name in self.broken:
            raise LoadError("no weights")
        return Resident(name, self.closed)

    def hold(self, name):
        eventually(lambda: self.cache.want(name).state == "loaded")
        assert self.cache.acquire(name)

    def use(self, *names):
        for name in names:
            self.hold(name)
            self.cache.release(name)

    def loaded(self):
        return {name for name, state in self.cache.states().items() if state.state == "loaded"}


class Resident:
    def __init__(self, name, closed):
        self.close = lambda: closed.append(name)

    def state(self):
        return ModelState("loaded")


@pytest.fixture
def shelf():
    return Shelf()


def test_the_least_recently_used_is_closed_and_can_come_back(shelf):
    shelf.use("a", "b", "a", "c")
    assert shelf.loaded() == {"a", "c"}
    eventually(lambda: shelf.closed == ["b"])
    shelf.use("b")
    assert shelf.cache.states()["b"].loads == 2


def test_many_who_want_a_model_cause_one_load_and_none_waits(shelf):
    shelf.may_load.clear()
    assert {shelf.cache.want("a").state for _ in range(50)} == {"loading"}
    shelf.may_load.set()
    shelf.use("a")
    assert shelf.loads == ["a"]


def test_a_model_is_not_closed_while_it_runs(shelf):
    shelf.hold("a")
    shelf.use("b", "c")
    assert shelf.closed == []
    shelf.cache.release("a")
    eventually(lambda: shelf.closed == ["a"])


def test_a_model_is_not_evicted_before_it_has_had_its_chance(shelf):
    eventually(lambda: shelf.cache.want("a").state == "loaded")
    shelf.use("b", "c")
    assert "a" in shelf.loaded()
    shelf.now += rules.FIRST_USE_SECONDS
    shelf.cache.follow(["a", "b", "c"])
    assert shelf.loaded() == {"b", "c"}


def test_a_failed_load_evicts_nothing_and_is_tried_again_later(shelf):
    shelf.use("a", "b")
    shelf.broken.add("c")
    for _ in range(3):
        assert eventually(lambda: shelf.cache.want("c").error) == "no weights"
    assert (shelf.loaded(), shelf.loads) == ({"a", "b"}, ["a", "b", "c"])
    shelf.broken.clear()
    shelf.now += 1
    eventually(lambda: shelf.cache.want("c").state == "loaded")


def test_the_registry_is_loaded_while_there_is_room_and_what_left_it_is_dropped(shelf):
    shelf.cache.follow(["a", "b", "c"])
    eventually(lambda: shelf.loaded() == {"a", "b"})
    shelf.cache.follow(["b", "c"])
    assert shelf.loaded() == {"a", "b"}
    shelf.now += rules.RETIRE_SECONDS + 1
    shelf.cache.follow(["b", "c"])
    eventually(lambda: shelf.loaded() == {"b", "c"})
    assert shelf.closed == ["a"]
