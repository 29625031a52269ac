import pytest

from batchyard_operator.scaling import autoscaler
from tests.operator.world import World


@pytest.fixture(autouse=True)
def no_head_start(monkeypatch):
    """Turn off infer's head start. No scheduler runs here, so the workers would wait a tick in vain."""
    monkeypatch.setattr(autoscaler, "HEAD_START_SECONDS", 0)


@pytest.fixture
def world(redis_url):
    return World(redis_url)


@pytest.fixture
def shared(world):
    """Return a world in which the ModelPool `shared` is running."""
    world.declare_pool("shared")
    world.start_pods("shared")
    return world
