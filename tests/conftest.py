"""Holds the fixtures that several folders share, and decides which tests run and in what order."""

import ast
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from batchyard.system.hardware import has_cuda_driver
from tests.roles import Pool
from tests.servers import running_redis
from tests.stacks import Gate

TESTS = Path(__file__).parent

# These files take the longest, so they start first: one that started last would be left running alone. Files
# that compute alternate with files that wait for timeouts, which keeps the cores busy.
LONGEST_FILES = (
    "tasks/test_real_tasks.py",
    "recovery/test_isolation.py",
    "tasks/test_real_checkpoints.py",
    "rollouts/test_real_models.py",
    "recovery/test_replay.py",
    "differential/test_random_checkpoints.py",
    "rollouts/test_canary.py",
    "tasks/test_whisper.py",
    "engines/test_selection.py",
    "faults/test_runs.py",
    "faults/test_bad_neighbour.py",
    "recovery/test_bounds.py",
    "test_examples.py",
    "pipeline/test_built_in_tasks.py",
    "pipeline/test_nodes.py",
    "clients/test_task_clients.py",
    "tasks/test_question_answering.py",
    "local/test_serve.py",
    "recovery/test_failover.py",
    "tasks/test_compiled.py",
    "test_quickstart.py",
    "console/test_served.py",
    "compatibility/test_upgrade.py",
    "test_install.py",
    "tasks/test_safeguards.py",
    "sources/test_hub.py",
    "policy/test_traffic.py",
    "local/test_yaml.py",
    "monitoring/test_prometheus.py",
    "policy/test_admission.py",
    "console/test_states.py",
    "pipeline/test_roles.py",
    "tools/test_commands.py",
    "tasks/test_vision_tasks.py",
    "tasks/test_image_limits.py",
    "tasks/test_loading.py",
    "tasks/test_remote_code.py",
    "clients/test_tei.py",
    "tools/test_predict_tables.py",
    "clients/test_kserve.py",
    "gateway/test_openapi.py",
    "gateway/over_grpc/test_calls.py",
    "test_pod_network.py",
    "test_release.py",
)

# `--fast` leaves out each file that imports one of these names, each test that uses one as a fixture, and
# each test that is marked `slow`.
SLOW_NAMES = {
    *("torch", "transformers", "checkpoints", "published", "toy"),  # These mean a checkpoint.
    "sklearn",  # This means a model file.
    *("playwright", "browser"),  # These mean a browser.
    "external_client",  # This means a client library in an environment of its own.
    *("serving", "reading", "BATCHYARD", "stack", "pool", "backend"),  # These mean a running stack.
}


def pytest_addoption(parser):
    parser.addoption(
        "--fast", action="store_true", help="leave out the tests that need a checkpoint, browser or stack"
    )


def pytest_configure():
    """Set up the environment of the xdist workers, and of every process that a test starts."""
    # The processes share a few cores, so their libraries' idle threads must not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Huge pages spare a network most of its page faults, which cost up to a quarter of its time.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Some tests import ONNX Runtime themselves.
    folders = [str(TESTS / "startup"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))


def pytest_ignore_collect(collection_path, config):
    """Leave out slow files under `--fast` without importing them, since torch alone takes seconds."""
    is_test_file = collection_path.match("test_*.py")
    if config.getoption("--fast") and is_test_file and SLOW_NAMES & _imported_names(collection_path):
        return True
    return None  # False would overrule --ignore.


def _imported_names(file):
    """Return every part of every name that a file imports, such as `tests`, `stacks` and `serving`."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
    return {part for name in names for part in name.split(".")}


def pytest_collection_modifyitems(config, items):
    if config.getoption("--fast"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]
    ranks = {TESTS / name: rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def _is_slow(item):
    return item.get_closest_marker("slow") or SLOW_NAMES & set(item.fixturenames)


def pytest_collection_finish():
    """Hide the imported libraries from the garbage collector, which would scan them at each collection."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_cuda_driver():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def _session_redis():
    with running_redis() as url:
        yield url


@pytest.fixture
def redis_url(_session_redis):
    """Return the URL of a real Redis that is empty."""
    with redis.Redis.from_url(_session_redis) as client:
        client.flushall()
    return _session_redis


@pytest.fixture
def simulated(monkeypatch):
    """Skip the release of memory after an eviction, which is slow, for models that hold no real memory."""
    monkeypatch.setattr("batchyard.stage.models.memory.release_unused", lambda collect: None)


@pytest.fixture
def callers():
    """Yield a thread pool for sending requests at the same time."""
    with ThreadPoolExecutor(70) as threads:
        yield threads


@pytest.fixture
def gate(tmp_path, callers):
    """Yield a `Gate`. It opens before `callers` waits for its threads, so a failed test cannot hang."""
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def pool(tmp_path, gate):
    """Yield a `Pool` that has a Redis and no other process yet."""
    with ExitStack() as exits, Pool(tmp_path, exits) as pool:
        yield pool
        gate.open()
