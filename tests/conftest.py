import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis

from batchyard.system.hardware import has_cuda_driver
from tests.roles import Pool
from tests.servers import running_redis
from tests.stacks import Gate

# Several tests' processes share the cores, so torch's idle threads must not spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

LONGEST = (
    "real_tasks",
    "isolation",
    "real_checkpoints",
    "selection",
    "replay",
    "task_clients",
    "examples",
    "compiled",
    "built_in_tasks",
    "serve",
    "install",
    "runs",
)


def pytest_collection_modifyitems(items):
    """Long files go first, or one would be left running alone. Those that compute and that wait alternate."""
    ranks = {f"test_{name}": rank for rank, name in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_cuda_driver():
        pytest.skip("there is no GPU")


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
    monkeypatch.setattr("batchyard.stage.models.memory.release_unused", lambda collect: None)


@pytest.fixture
def callers():
    with ThreadPoolExecutor(70) as threads:
        yield threads


@pytest.fixture
def gate(tmp_path, callers):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def pool(tmp_path, gate):
    with ExitStack() as exits, Pool(tmp_path, exits) as pool:
        yield pool
        gate.open()
