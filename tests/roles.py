"""The role programs started one by one, as pods start them, on a Redis with a password."""

import os
from contextlib import ExitStack, contextmanager, suppress

import psutil
import redis

from batchyard.broker.control_client import ControlClient
from tests.servers import eventually, free_port, is_listening, running, running_redis
from tests.stacks import BATCHYARD, Client, probe, served

PASSWORD = "p@ss/word"
LARGE = 100_000
"""A tensor length that crosses in shared memory."""


class Pool(Client):
    def __init__(self, folder, exits):
        super().__init__(free_port())
        self._folder, self._exits, self.redis_port = folder, exits, free_port()
        self.redis = exits.enter_context(ExitStack())
        self.control = ControlClient(self.start_redis(), PASSWORD)

    def start_redis(self):
        self.url = self.redis.enter_context(running_redis("--requirepass", PASSWORD, port=self.redis_port))
        return self.url

    def start(self, *roles, env=None, pod="tmp", **settings):
        """Those with one `pod` share a temporary folder, as a container does with its restarts."""
        (self._folder / pod).mkdir(exist_ok=True)
        settings = {"redis_url": self.url, "redis_password": PASSWORD, "pool": "shared"} | settings
        settings = {"port": self.port, "shm_dir": self._folder / "shm"} | settings
        env = (
            os.environ
            | {"TMPDIR": str(self._folder / pod)}
            | (env or {})
            | {f"BATCHYARD_{name.upper()}": str(value) for name, value in settings.items()}
        )
        processes = [self._exits.enter_context(running([BATCHYARD, role], env=env)) for role in roles]
        eventually(lambda: "gateway" not in roles or is_listening(settings["port"]))
        return processes

    def publish(self, pinned=False, spec=None, **options_by_name):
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
        return list(self._folder.rglob("*.tensors"))


def worker_of(supervisor):
    """The process that does a stage's work, under the one that was started."""
    (worker,) = eventually(psutil.Process(supervisor.pid).children)
    return worker


@contextmanager
def frozen(*pids):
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
