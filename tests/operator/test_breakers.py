"""Tests what a model's status and Events say about its circuit breakers."""

import time

import pytest
import redis

from batchyard.broker.breaker_client import RECORDS
from batchyard.broker.encoding import encode
from batchyard.messages import Breaker, CrashRecord

CAUSE = "crashing a process: the infer process exited with code 1"


def store_breaker(world, key, wait, is_open=True):
    breaker = Breaker(key, CAUSE, 60, time.time() + wait, time.time() + 600, is_open)
    with redis.Redis.from_url(world.url) as client:
        client.hset(RECORDS, world.serving("minilm").id, encode(CrashRecord(breakers=(breaker,))))
    world.tick(5)


@pytest.mark.parametrize(
    ("key", "condition", "words"),
    [
        ("", ("Stalled", "BreakerOpen"), f"the model is cut off, because it keeps {CAUSE}"),
        ("etl", ("Ready", "KeyCutOff"), f"the key 'etl' is cut off, because its inputs keep {CAUSE}"),
    ],
)
def test_an_open_breaker_has_a_reason_and_one_event_until_it_closes(world, key, condition, words):
    world.serve("minilm")
    store_breaker(world, key, 60), store_breaker(world, key, 30)
    assert world.condition("minilm") == condition and words in world.message("minilm")
    assert world.events(condition[1]) == [world.message("minilm")]
    store_breaker(world, key, 0, is_open=False)
    assert world.condition("minilm") == ("Ready", "Loaded")


@pytest.mark.parametrize("source", ["file:///models/b", "file:///wrong"], ids=["testing", "rejected"])
def test_an_open_breaker_stays_visible_beside_a_candidate(world, source):
    world.serve("minilm")
    world.serve("minilm", source=source, rollout={"mode": "shadow"})
    condition = world.condition("minilm")
    store_breaker(world, "etl", 60)
    assert world.condition("minilm") == condition and "the key 'etl' is cut off" in world.message("minilm")
    store_breaker(world, "", 60)
    assert world.condition("minilm") == ("Stalled", "BreakerOpen") and world.status("minilm")["rollout"]
    store_breaker(world, "", 0, is_open=False)
    assert world.condition("minilm") == condition
    assert len(world.events("Rejected")) == (condition == ("Stalled", "Rejected"))
