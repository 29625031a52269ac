import pytest
import redis

from tests.servers import running_redis


@pytest.fixture(scope="session")
def _session_redis():
    with running_redis() as url:
        yield url


@pytest.fixture
def redis_url(_session_redis):
    """A real Redis, empty."""
    with redis.Redis.from_url(_session_redis) as client:
        client.flushall()
    return _session_redis


@pytest.fixture
def simulated(monkeypatch):
    """Simulated models hold no memory, and to give it back would take most of a test's time."""
    monkeypatch.setattr("batchyard.stage.memory.give_back", lambda collect: None)
