"""What a gateway asks of Redis."""

import asyncio
import itertools
import math
import secrets
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
import redis.asyncio

from batchyard.broker import wire
from batchyard.broker.links import AsyncLink
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Order, Payload, Priority, Queue, Reply, Stage, Survey, Tallies, Tally
from batchyard.overview import WINDOW_SECONDS

SPARE_MS = 1000
"""An item outlives its deadline by this much, so that its gateway can still ask where it was."""
GLANCE_SECONDS = 3
"""A Redis that takes longer over one small read is taken to be away."""

_replies = msgspec.msgpack.Decoder(Reply)


class Submission(NamedTuple):
    """One request's items by id, and the version of the registry that they were addressed from."""

    version: str
    pool: str
    queue: Queue
    seconds: float
    items: dict[str, Payload]
    priority: Priority = Priority.NORMAL
    age: float = 0
    """How many seconds ago the request came."""
    most: int | None = None
    """Of the revision's items that may wait, these among them."""


class Entrance(IntEnum):
    ADMITTED = 0
    STALE = 1
    """The registry has changed since, or is gone."""
    FULL = 2


class Whereabouts(NamedTuple):
    stage: Stage
    claimed: bool


class Running(NamedTuple):
    items: dict[Stage, Counter[str]]
    """Those that each stage's processes hold, by revision."""
    lingering: set[str]
    """The revisions with an item that has long been in one stage, held or queued."""


class Intake:
    """Every method raises BrokerUnavailable when Redis cannot be reached."""

    def __init__(self, url: str, password: str | None) -> None:
        self._redis = wire.connect(redis.asyncio.Redis, url, password)
        self._link = AsyncLink(self._redis)
        self._id = secrets.token_hex(6)
        self._numbers = itertools.count()
        self._few = asyncio.Semaphore(16)
        """Around the calls that any request may make: each in flight takes a connection."""
        self._edition: wire.Edition | None = None

    def new_item(self) -> str:
        """An id that names this gateway, and sorts after its earlier ones within a millisecond."""
        return f"{self._id}-{next(self._numbers):010x}"

    async def submit(self, submissions: Sequence[Submission]) -> list[Entrance]:
        """If it raises BrokerFull, none was admitted. After any other error, that is not known."""
        fields: list[object] = [SPARE_MS]
        for version, pool, queue, seconds, items, priority, age, most in submissions:
            times = math.ceil(seconds * 1000), int(age * 1000)
            fields += [version, pool, wire.queue_name(queue), int(priority), *times, most or 0, len(items)]
            for item, payload in items.items():
                body = wire.encode(payload)
                fields += [item, len(body), body]
        return list(map(Entrance, await self._run("submit", *fields)))

    async def replies(self) -> list[Reply]:
        """Those that have gathered. Waits a while for the first."""
        key = wire.REPLIES.format(gateway=self._id)
        with wire.reaching_redis():
            popped = await self._link.call("BLMPOP", wire.BLOCK_SECONDS, 1, key, "LEFT", "COUNT", 1024)
        return [_replies.decode(body) for body in popped[1]] if popped else []

    async def cancel(self, items: Sequence[str]) -> None:
        await self._run("cancel", *items)

    async def audit(self, items: Sequence[str]) -> None:
        """Each that Redis no longer has gets the reply `item_lost`, behind any other that it has had."""
        await self._run("audit", *items)

    async def whereabouts(self, item: str) -> Whereabouts | None:
        async with self._few:
            stage, holder = await self._glance("HMGET", wire.ITEM.format(id=item), "stage", "holder")
        return Whereabouts(Stage(stage.decode()), bool(holder)) if stage else None

    async def survey(self, pool: str) -> Survey:
        async with self._few:
            return wire.read_survey(await self._run("survey", pool, *Stage))

    async def running(self, pool: str, lingering_seconds: int) -> Running:
        async with self._few:
            held, lingering = await self._run("running", pool, lingering_seconds * 1000, *Stage)
        items = {stage: Counter(map(bytes.decode, each)) for stage, each in zip(Stage, held, strict=True)}
        return Running(items, set(map(bytes.decode, lingering)))

    async def order(self, pool: str, order: Order) -> None:
        """Tells the processes that are alive now."""
        async with self._few:
            await self._run("order", pool, wire.encode(order), int(order.load))

    async def add_tallies(self, by_model: dict[str, Tally]) -> None:
        await self._run("tallies", WINDOW_SECONDS * 1000, wire.encode(Tallies(self.new_item(), by_model)))

    async def tallies(self) -> list[tuple[float, dict[str, Tally]]]:
        """Those that all gateways have added within the window, each with its age in seconds."""
        async with self._few:
            found = await self._run("tallies", WINDOW_SECONDS * 1000)
        return [(age / 1000, msgspec.msgpack.decode(body, type=Tallies).by_model) for age, body in found]

    async def version(self) -> str | None:
        """The registry's, which is much cheaper to read than the registry."""
        version = await self._glance("HGET", wire.REGISTRY, "version")
        return version.decode() if version else None

    async def registry(self) -> wire.Registry | None:
        """Reads it, and keeps all that `restore` needs."""
        with wire.reaching_redis():
            fields: Any = await self._redis.hmget(wire.REGISTRY, ["version", "models", "keys"])
            version, body, keys = fields
            if (registry := wire.read_registry([version, body])) is None:
                return None
            held = self._edition.values if self._edition else {}
            values = {key: held.get(key, b"") for key in keys.decode().split()}  # none ever changes
            lacking = [key for key, value in values.items() if not value]
            if lacking:
                async with self._redis.pipeline(transaction=False) as pipeline:
                    pipeline.exists(wire.REGISTRY)
                    pipeline.mget(lacking)
                    is_there, found = await pipeline.execute()
                if not is_there:
                    return None
                values |= {key: value for key, value in zip(lacking, found, strict=True) if value}
        self._edition = wire.Edition(version, body, "", values)
        return registry

    async def restore(self) -> None:
        """Puts back the registry that was last read, unless Redis has one."""
        if self._edition:
            await self._run("publish", *self._edition.arguments(restoring=True))

    async def close(self) -> None:
        await self._redis.aclose()

    async def _glance(self, *command: str) -> Any:
        with wire.reaching_redis():
            try:
                async with asyncio.timeout(GLANCE_SECONDS):
                    return await self._redis.execute_command(*command)
            except TimeoutError:
                raise BrokerUnavailable("Redis does not answer") from None

    async def _run(self, script: str, *arguments: Any) -> Any:
        with wire.reaching_redis():
            return await self._link.run(script, *arguments)
