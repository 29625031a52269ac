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

from batchyard.broker import connection
from batchyard.broker.links import AsyncLink
from batchyard.errors import BrokerUnavailable
from batchyard.messages import (
    GatewayStats,
    LoadCommand,
    Payload,
    PoolSnapshot,
    Priority,
    Queue,
    Reply,
    RequestStats,
    Stage,
)
from batchyard.telemetry.overview import WINDOW_SECONDS

EXPIRY_GRACE_MS = 1000
"""An item outlives its deadline by this much, so that its gateway can still ask where it was."""
QUICK_READ_SECONDS = 3
"""A Redis that takes longer over one small read is taken to be away."""

_replies = msgspec.msgpack.Decoder(Reply)


class Submission(NamedTuple):
    """One request's items by id, and the version of the registry that they were addressed from."""

    registry_version: str
    pool: str
    queue: Queue
    timeout: float
    items: dict[str, Payload]
    priority: Priority = Priority.NORMAL
    age: float = 0
    """How many seconds ago the request came."""
    max_queued: int | None = None
    """Of the revision's items that may wait, these among them."""


class SubmitResult(IntEnum):
    ADMITTED = 0
    STALE_REGISTRY = 1
    """The registry has changed since, or is gone."""
    QUEUE_FULL = 2


class ItemLocation(NamedTuple):
    stage: Stage
    claimed: bool


class RunningItems(NamedTuple):
    items: dict[Stage, Counter[str]]
    """Those that each stage's processes hold, by revision."""
    stalled: set[str]
    """The revisions with an item that has long been in one stage, held or queued."""


class GatewayClient:
    """Every method raises BrokerUnavailable when Redis cannot be reached."""

    def __init__(self, url: str, password: str | None) -> None:
        self._redis = connection.connect(redis.asyncio.Redis, url, password)
        self._link = AsyncLink(self._redis)
        self._id = secrets.token_hex(6)
        self._numbers = itertools.count()
        self._few = asyncio.Semaphore(16)
        """Around the calls that any request may make: each in flight takes a connection."""
        self._edition: connection.StoredRegistry | None = None

    def new_item_id(self) -> str:
        """An id that names this gateway, and sorts after its earlier ones within a millisecond."""
        return f"{self._id}-{next(self._numbers):010x}"

    async def submit(self, submissions: Sequence[Submission]) -> list[SubmitResult]:
        """If it raises BrokerFull, none was admitted. After any other error, that is not known."""
        fields: list[object] = [EXPIRY_GRACE_MS]
        for version, pool, queue, seconds, items, priority, age, most in submissions:
            times = math.ceil(seconds * 1000), int(age * 1000)
            fields += [
                version,
                pool,
                connection.queue_name(queue),
                int(priority),
                *times,
                most or 0,
                len(items),
            ]
            for item, payload in items.items():
                body = connection.encode(payload)
                fields += [item, len(body), body]
        return list(map(SubmitResult, await self._run("submit", *fields)))

    async def pop_replies(self) -> list[Reply]:
        """Those that have gathered. Waits a while for the first."""
        key = connection.REPLIES.format(gateway=self._id)
        with connection.reaching_redis():
            popped = await self._link.call("BLMPOP", connection.BLOCK_SECONDS, 1, key, "LEFT", "COUNT", 1024)
        return [_replies.decode(body) for body in popped[1]] if popped else []

    async def cancel(self, items: Sequence[str]) -> None:
        await self._run("cancel", *items)

    async def audit(self, items: Sequence[str]) -> None:
        """Each that Redis no longer has gets the reply `item_lost`, behind any other that it has had."""
        await self._run("audit", *items)

    async def locate(self, item: str) -> ItemLocation | None:
        async with self._few:
            stage, holder = await self._glance("HMGET", connection.ITEM.format(id=item), "stage", "holder")
        return ItemLocation(Stage(stage.decode()), bool(holder)) if stage else None

    async def pool_snapshot(self, pool: str) -> PoolSnapshot:
        async with self._few:
            return connection.read_survey(await self._run("pool_snapshot", pool, *Stage))

    async def running_items(self, pool: str, lingering_seconds: int) -> RunningItems:
        async with self._few:
            held, lingering = await self._run("running_items", pool, lingering_seconds * 1000, *Stage)
        items = {stage: Counter(map(bytes.decode, each)) for stage, each in zip(Stage, held, strict=True)}
        return RunningItems(items, set(map(bytes.decode, lingering)))

    async def send_command(self, pool: str, order: LoadCommand) -> None:
        """Tells the processes that are alive now."""
        async with self._few:
            await self._run("send_command", pool, connection.encode(order), int(order.load))

    async def add_stats(self, by_model: dict[str, RequestStats]) -> None:
        await self._run(
            "request_stats",
            WINDOW_SECONDS * 1000,
            connection.encode(GatewayStats(self.new_item_id(), by_model)),
        )

    async def recent_stats(self) -> list[tuple[float, dict[str, RequestStats]]]:
        """Those that all gateways have added within the window, each with its age in seconds."""
        async with self._few:
            found = await self._run("request_stats", WINDOW_SECONDS * 1000)
        return [(age / 1000, msgspec.msgpack.decode(body, type=GatewayStats).by_model) for age, body in found]

    async def registry_version(self) -> str | None:
        """The registry's, which is much cheaper to read than the registry."""
        version = await self._glance("HGET", connection.REGISTRY, "version")
        return version.decode() if version else None

    async def read_registry(self) -> connection.PublishedRegistry | None:
        """Reads it, and keeps all that `restore` needs."""
        with connection.reaching_redis():
            fields: Any = await self._redis.hmget(connection.REGISTRY, ["version", "models", "keys"])
            version, body, keys = fields
            if (registry := connection.read_registry([version, body])) is None:
                return None
            held = self._edition.values if self._edition else {}
            values = {key: held.get(key, b"") for key in keys.decode().split()}  # none ever changes
            lacking = [key for key, value in values.items() if not value]
            if lacking:
                async with self._redis.pipeline(transaction=False) as pipeline:
                    pipeline.exists(connection.REGISTRY)
                    pipeline.mget(lacking)
                    is_there, found = await pipeline.execute()
                if not is_there:
                    return None
                values |= {key: value for key, value in zip(lacking, found, strict=True) if value}
        self._edition = connection.StoredRegistry(version, body, "", values)
        return registry

    async def restore_registry(self) -> None:
        """Puts back the registry that was last read, unless Redis has one."""
        if self._edition:
            await self._run("publish", *self._edition.arguments(restoring=True))

    async def close(self) -> None:
        await self._redis.aclose()

    async def _glance(self, *command: str) -> Any:
        with connection.reaching_redis():
            try:
                async with asyncio.timeout(QUICK_READ_SECONDS):
                    return await self._redis.execute_command(*command)
            except TimeoutError:
                raise BrokerUnavailable("Redis does not answer") from None

    async def _run(self, script: str, *arguments: Any) -> Any:
        with connection.reaching_redis():
            return await self._link.run(script, *arguments)
