import pytest

from tests.operator.world import World


@pytest.fixture
def world(redis_url):
    return World(redis_url)


@pytest.fixture
def shared(world):
    """A world in which the ModelPool `shared` runs."""
    world.declare_pool("shared")
    world.start_pods("shared")
    return world
