"""Declares and updates models in a running stack, and sends them traffic whose every answer is checked."""

import itertools
import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis

from tests.servers import eventually, free_port, running_redis
from tests.stacks import model_pool, resource, save, serving

SOURCE = f"file://{Path(__file__).with_name('versioned')}"
PRIVATE = "a-private-text"
"""This is in every input, and must be in no log and no evidence."""


def versioned(model="Echo", **options):
    """Return the spec of a model in `versioned/versioned.py`."""
    custom = {"model": f"versioned:{model}", "processor": "versioned:Numbers", "options": options}
    return {"source": SOURCE, "custom": custom}


class RestartableRedis:
    def __init__(self, exits):
        self._port, self._running = free_port(), exits.enter_context(ExitStack())
        self.restart()

    def restart(self):
        self._running.close()
        self.url = self._running.enter_context(running_redis(port=self._port))

    def evidence(self):
        """Return the hash of each candidate, by its key."""
        with redis.Redis.from_url(self.url, decode_responses=True) as client:
            return {key: client.hgetall(key) for key in client.scan_iter("batchyard:rollout:*")}


@contextmanager
def updating(folder, preload_torch=False, **pool):
    """Run a stack with one pool, and yield a function that declares a model in it."""
    save(folder / "pool.yaml", model_pool(**pool))
    with ExitStack() as exits:
        server = RestartableRedis(exits)
        stack = exits.enter_context(serving(folder, "--redis-url", server.url, preload_torch=preload_torch))
        names = (f"model-{number}" for number in itertools.count())
        yield lambda **spec: UpdatedModel(stack, server, folder, next(names), spec)


class UpdatedModel:
    """A model in the stack. `old` is the name of its first revision, and `new` that of its candidate."""

    def __init__(self, stack, server, folder, name, spec):
        self.stack, self.redis, self.name, self._file = stack, server, name, folder / f"{name}.yaml"
        self._spec, self._numbers, self.new = {"pool": "shared"}, itertools.count(1), None
        self.edit(**spec)
        self.old = eventually(lambda: self.revision)

    def edit(self, **changes):
        self._spec |= changes
        save(self._file, resource(self.name, **self._spec))

    def update(self, mode, rollout=None, **changes):
        """Start a rollout, and wait until it takes traffic."""
        before = set(self.redis.evidence())
        self.edit(rollout={"mode": mode, "percent": 100, "minRequests": 40} | (rollout or {}), **changes)
        self.new = eventually(lambda: (name := (self.rollout or {}).get("revision")) != self.new and name)
        eventually(lambda: self.state == "rejected" or "traffic" in self.rollout["message"])
        (self._key,) = set(self.redis.evidence()) - before

    def remove(self):
        self._file.unlink()
        eventually(lambda: "name" not in self.stack.info(self.name))

    @property
    def revision(self):
        return self.stack.info(self.name).get("revision")

    @property
    def rollout(self):
        return self.stack.info(self.name)["rollout"]

    @property
    def state(self):
        return (self.rollout or {}).get("state")

    def count(self, name):
        """Return a field of the candidate's `RolloutCounts`."""
        return int(self.redis.evidence().get(self._key, {}).get(f"n:{name}", 0))

    def wait_for_count(self, name, count):
        eventually(lambda: self.count(name) >= count, 30)
        assert self.count(name) == count

    def held_bytes(self):
        """Return the bytes that the gateway holds, for all models."""
        return float(
            re.search(r"^batchyard_gateway_held_bytes (.*)", self.stack.get("/metrics").text, re.M)[1]
        )

    def ask(self, number, **options):
        return self.stack.ask({"n": number, "text": PRIVATE}, self.name, **options)

    def echo(self):
        """Send the next number, check the answer, and return the revision that gave it."""
        response = self.ask(number := next(self._numbers))
        assert (response.status_code, response.json()) == (200, {"n": number})
        return revision_of(response)

    def stream(self, number, on_chunk=lambda: None):
        """Return a stream's revision, its numbers, and its last event, which is `end` or `error`."""
        body, numbers, event = {"inputs": {"n": number}, "stream": True}, [], None
        with self.stack.stream("POST", f"/models/{self.name}", json=body) as response:
            assert response.status_code == 200
            for line in response.iter_lines():
                if line.startswith("event: "):
                    event = line.removeprefix("event: ")
                elif line.startswith("data: ") and not event:
                    numbers.append(json.loads(line.removeprefix("data: "))["n"])
                    on_chunk()
        return revision_of(response), numbers, event

    def load_until(self, condition, send=None, callers=8, pause=0):
        """Call `send` from several threads until the condition holds. Count what the calls return.

        Each thread waits for `pause` seconds between its calls.
        """
        stop = threading.Event()

        def call():
            results = Counter()
            while not stop.wait(pause):
                results[(send or self.echo)()] += 1
            return results

        with ThreadPoolExecutor(callers) as threads:
            calls = [threads.submit(call) for _ in range(callers)]
            try:
                eventually(lambda: any(each.done() for each in calls) or condition(), 90)
            finally:
                stop.set()
        return sum((each.result() for each in calls), Counter())

    def load_until_rejected(self, **options):
        """Return the reason, and the number of answers by revision."""
        answers = self.load_until(lambda: self.state in ("rejected", None), **options)
        assert self.revision == self.old
        return self.rollout["error"], answers


def revision_of(response):
    return response.headers["batchyard-revision"]
