"""Starts one Redis and one pool of stages, which the gateways of all these tests share."""

from contextlib import ExitStack

import pytest

from batchyard.broker.control_client import ControlClient
from batchyard.messages import Stage
from tests.forks import fork_role
from tests.gateway.harness import echo, embedder, environment, running_gateway
from tests.servers import running_redis, stopped_at_exit

MODELS = [
    echo(aliases=["org/Echo"]),
    embedder("vectors"),
    echo("terse", {"answer": 1}),
    echo("wordy", {"pad": 30 * 2**20}),
    echo("unserved", pool="nobody"),
]


class Backend:
    """Redis and the stages behind a gateway. No process serves the pool `nobody`, so its items only wait."""

    def __init__(self, url, folder):
        self.url, self._folder, self._control = url, folder, ControlClient(url, None)

    def publish(self, *more):
        self._control.publish([*MODELS, *more])

    def start_gateway(self, **settings):
        return running_gateway(self.url, self._folder, **settings)


@pytest.fixture(scope="package")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with ExitStack() as exits:
        backend = Backend(exits.enter_context(running_redis()), folder)
        backend.publish()
        env = environment(redis_url=backend.url, pool="shared", shm_dir=folder, cache_dir=folder / "cache")
        for stage in Stage:
            exits.enter_context(stopped_at_exit(fork_role(stage.value, env)))
        yield backend


@pytest.fixture(scope="package")
def gateway(backend):
    """Yield a gateway that has the default settings."""
    with backend.start_gateway() as gateway:
        yield gateway
