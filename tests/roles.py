"""Starts a pool's processes one by one, as pods start them, so that a test can kill or freeze each."""

import os
from contextlib import ExitStack, contextmanager, suppress

import psutil
import redis

from batchyard.broker.control_client import ControlClient
from tests.forks import fork_role
from tests.servers import eventually, find, free_port, is_listening, running_redis, stopped_at_exit
from tests.stacks import Client, probe, served

PASSWORD = "p@ss/word"
LARGE = 100_000
"""A tensor of this length is large enough to travel through shared memory."""


class Pool(Client):
    """The pool `shared`, on a Redis with a password, and an HTTP client of its gateway.

    No operator runs: the test starts the processes and publishes the registry itself. Every process stops
    when `exits` closes.
    """

    def __init__(self, folder, exits):
        super().__init__(free_port())
        self._folder, self._exits, self.redis_port = folder, exits, free_port()
        self.redis = exits.enter_context(ExitStack())
        self.control = ControlClient(self.start_redis(), PASSWORD)

    def start_redis(self):
        self.url = self.redis.enter_context(running_redis("--requirepass", PASSWORD, port=self.redis_port))
        return self.url

    def start(self, *roles, env=None, pod="tmp", **settings):
        """Start a process for each role, and return them. `settings` become BATCHYARD_* variables.

        Processes with the same `pod` share a temporary folder, as the restarts of one container do.
        """
        (self._folder / pod).mkdir(exist_ok=True)
        settings = {"redis_url": self.url, "redis_password": PASSWORD, "pool": "shared"} | settings
        settings = {"port": self.port, "shm_dir": self._folder / "shm"} | settings
        env = (
            os.environ
            | {"TMPDIR": str(self._folder / pod)}
            | (env or {})
            | {f"BATCHYARD_{name.upper()}": str(value) for name, value in settings.items()}
        )
        processes = [self._exits.enter_context(stopped_at_exit(fork_role(role, env))) for role in roles]
        eventually(lambda: "gateway" not in roles or is_listening(settings["port"]))
        return processes

    def publish(self, pinned=False, spec=None, **options_by_name):
        """Replace the registry with one probe model for each keyword, whose value is its options."""
        self.control.publish(
            [
                served(probe(name, options, pool="shared", **spec or {}), pinned=pinned)
                for name, options in options_by_name.items()
            ]
        )

    def wait_for_processes(self, count):
        eventually(lambda: len(self.control.pool_snapshot("shared").reports) == count)

    def wait_for_count(self, stage, count):
        eventually(lambda: self.control.pool_snapshot("shared").counts[stage] == count)

    def redis_client(self):
        return redis.Redis.from_url(self.url, password=PASSWORD)

    def tensor_files(self):
        return find(self._folder, "*.tensors")


def worker_of(supervisor):
    """Return the child of a stage's supervisor, which is the process that does the work."""
    (worker,) = eventually(psutil.Process(supervisor.pid).children)
    return worker


@contextmanager
def frozen(*pids):
    """Suspend these processes for the length of a `with` block."""
    processes = list(map(psutil.Process, pids))
    try:
        for process in processes:
            process.suspend()
        # On a busy machine, a process's other threads run on until one of them has taken the signal.
        eventually(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
