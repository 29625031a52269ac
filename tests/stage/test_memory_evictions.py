"""Calls that run out of memory together, as a GPU's two execution slots do, share one eviction."""

import threading
import time
from concurrent.futures import wait
from types import SimpleNamespace

import pytest

from batchyard.policy.cache_entries import CacheLimits, CachePhase
from batchyard.stage.models import out_of_memory
from batchyard.stage.models.cache import ModelCache
from tests.servers import eventually
from tests.simulation import Toy, fetch_nothing


class Models:
    """A cache of loaded models on real threads. The `close` of each blocks until `may_close` is set."""

    def __init__(self):
        self.closed, self.may_close, self.skipped_seconds = [], threading.Event(), 0
        self.cache = ModelCache(fetch_nothing, self._build, CacheLimits(), lambda: None, self.now)

    def now(self):
        return time.monotonic() + self.skipped_seconds

    def load(self, *ids):
        for id in ids:
            self.cache.apply_command(Toy(id).revision, load=True)
            eventually(lambda id=id: self.cache.acquire(id))
            self.cache.release(id)

    def unload(self, id):
        self.cache.apply_command(Toy(id).revision, load=False)
        eventually(lambda: id in self.closed)

    def has_closed(self, id):
        return self.cache._entries[id].phase is CachePhase.COLD

    def _build(self, files):
        def close():
            self.closed.append(files.revision.id)
            self.may_close.wait()

        return SimpleNamespace(memory_bytes=0, base=None, close=close)


@pytest.fixture
def models(monkeypatch, callers):  # It ends before `callers`, which would wait for a blocked `close`.
    monkeypatch.setattr(out_of_memory, "EVICTION_WAIT_SECONDS", 60)
    yield (models := Models())
    models.may_close.set()


@pytest.mark.parametrize("others", [[], ["newer"]], ids=["the only victim", "one of two"])
def test_a_call_waits_for_the_eviction_that_another_has_begun(models, callers, others):
    models.load("oldest", *others, "busy")
    tried_at = time.monotonic()
    first = callers.submit(models.cache.evict_for, "busy", tried_at)
    eventually(lambda: models.closed)
    second = callers.submit(models.cache.evict_for, "busy", tried_at)
    assert not wait([second], 0.2).done
    models.may_close.set()
    assert (first.result(10), second.result(10), models.closed) == (True, True, ["oldest"])


def test_a_call_that_began_before_an_eviction_is_retried_even_after_another_has_given_up(models):
    models.load("oldest", "busy")
    models.may_close.set()
    tried_at = time.monotonic()
    assert models.cache.evict_for("busy", tried_at)
    assert not models.cache.evict_for("busy", time.monotonic())
    assert models.cache.evict_for("busy", tried_at)
    assert models.closed == ["oldest"]


def test_two_models_that_run_out_together_do_not_wait_for_each_other(models, callers):
    models.load("victim", "other")
    models.may_close.set()
    models.cache.acquire("victim")
    models.cache.acquire("other")
    eviction = callers.submit(models.cache.evict_for, "other", time.monotonic())
    eventually(lambda: not models.cache.is_ready("victim"))
    assert not callers.submit(models.cache.evict_for, "victim", time.monotonic()).result(10)
    models.cache.release("victim")
    assert (eviction.result(10), models.closed) == (True, ["victim"])


def test_an_eviction_that_drags_on_neither_delays_later_calls_nor_bars_their_evictions(models, callers):
    models.load("slow", "busy")
    first = callers.submit(models.cache.evict_for, "busy", time.monotonic())
    eventually(lambda: models.closed)
    models.skipped_seconds = 60
    assert not callers.submit(models.cache.evict_for, "busy", models.now()).result(10)
    models.may_close.set()
    assert first.result(10)
    models.load("next")
    assert (models.cache.evict_for("busy", models.now()), models.closed) == (True, ["slow", "next"])


def test_a_call_waits_for_a_model_that_is_being_unloaded(models, callers):
    models.load("unloaded", "busy")
    tried_at = models.now()
    models.unload("unloaded")
    call = callers.submit(models.cache.evict_for, "busy", tried_at)
    assert not wait([call], 0.2).done
    models.may_close.set()
    assert call.result(10)


def test_a_call_is_retried_once_for_an_unload_that_ended_while_it_ran(models):
    models.load("unloaded", "busy")
    tried_at = models.now()
    models.may_close.set()
    models.unload("unloaded")
    eventually(lambda: models.has_closed("unloaded"))
    assert models.cache.evict_for("busy", tried_at)
    assert not models.cache.evict_for("busy", models.now())


def test_an_unload_that_drags_on_neither_delays_a_call_nor_bars_its_later_evictions(models, callers):
    models.load("slow", "busy")
    models.unload("slow")
    models.skipped_seconds = 60
    assert not callers.submit(models.cache.evict_for, "busy", models.now()).result(10)
    models.may_close.set()
    models.load("next")
    assert (models.cache.evict_for("busy", models.now()), models.closed) == (True, ["slow", "next"])


def test_other_models_unloads_do_not_put_off_an_eviction(models):
    models.load("unloaded", "idle", "busy")
    tried_at = models.now()
    models.may_close.set()
    models.unload("unloaded")
    eventually(lambda: models.has_closed("unloaded"))
    assert (models.cache.evict_for("busy", tried_at), models.closed) == (True, ["unloaded", "idle"])
