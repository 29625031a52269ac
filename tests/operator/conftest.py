import pytest

from batchyard_operator.scaling import autoscaler
from tests.operator.world import World


@pytest.fixture(autouse=True)
def no_head_start(monkeypatch):
    """No scheduler runs here, so each new pool's workers would wait a tick in vain."""
    monkeypatch.setattr(autoscaler, "HEAD_START_SECONDS", 0)


@pytest.fixture
def world(redis_url):
    return World(redis_url)


@pytest.fixture
def shared(world):
    """A world in which the ModelPool `shared` runs."""
    world.declare_pool("shared")
    world.start_pods("shared")
    return world
