"""What a gateway asks of Redis."""

import asyncio
import itertools
import math
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import redis.asyncio

from batchyard.broker import wire
from batchyard.messages import Order, Payload, Priority, Queue, Reply, Stage

SPARE_MS = 1000
"""An item outlives its deadline by this much, so that its gateway can still ask where it was."""

_replies = msgspec.msgpack.Decoder(Reply)


class Submission(NamedTuple):
    """One request's items by id, and the version of the registry that they were addressed from."""

    version: str
    pool: str
    queue: Queue
    seconds: float
    items: dict[str, Payload]
    priority: Priority = Priority.NORMAL


class Whereabouts(NamedTuple):
    stage: Stage
    claimed: bool


class Intake:
    """Every method raises BrokerUnavailable when Redis cannot be reached."""

    def __init__(self, url: str, password: str | None) -> None:
        self._redis = wire.connect(redis.asyncio.Redis, url, password)
        self._scripts = {
            name: self._redis.register_script(wire.script(name))
            for name in ("submit", "cancel", "survey", "order")
        }
        self._id = secrets.token_hex(6)
        self._numbers = itertools.count()
        self._few = asyncio.Semaphore(16)
        """Around the calls that any request may make: each in flight takes a connection."""

    def new_item(self) -> str:
        """An id that names this gateway, and sorts after its earlier ones within a millisecond."""
        return f"{self._id}-{next(self._numbers):010x}"

    async def submit(self, submissions: Sequence[Submission]) -> list[bool]:
        """Says for each whether it was admitted. It is not if the registry has changed since."""
        fields: list[object] = [SPARE_MS]
        for version, pool, queue, seconds, items, priority in submissions:
            fields += [
                version,
                pool,
                wire.queue_name(queue),
                int(priority),
                math.ceil(seconds * 1000),
                len(items),
            ]
            for item, payload in items.items():
                body = wire.encode(payload)
                fields += [item, len(body), body]
        return [bool(admitted) for admitted in await self._run("submit", *fields)]

    async def replies(self) -> list[Reply]:
        """Those that have gathered. Waits a while for the first."""
        key = wire.REPLIES.format(gateway=self._id)
        with wire.reaching_redis():
            popped: Any = await self._redis.execute_command(
                "BLMPOP", wire.BLOCK_SECONDS, 1, key, "LEFT", "COUNT", 1024
            )
        return [_replies.decode(body) for body in popped[1]] if popped else []

    async def cancel(self, items: Sequence[str]) -> Whereabouts | None:
        """Withdraws items, and says where the first of them was."""
        async with self._few:
            found = await self._run("cancel", *items)
        return Whereabouts(Stage(found[0].decode()), bool(found[1])) if found else None

    async def survey(self, pool: str) -> wire.Survey:
        async with self._few:
            return wire.read_survey(await self._run("survey", pool, *Stage))

    async def order(self, pool: str, order: Order) -> None:
        """Tells the processes that are alive now."""
        async with self._few:
            await self._run("order", pool, wire.encode(order))

    async def version(self) -> str | None:
        """The registry's, which is much cheaper to read than the registry."""
        async with self._few:
            with wire.reaching_redis():
                version: Any = await self._redis.hget(wire.REGISTRY, "version")
        return version.decode() if version else None

    async def registry(self) -> wire.Registry | None:
        async with self._few:
            with wire.reaching_redis():
                return wire.read_registry(await self._redis.hmget(wire.REGISTRY, ["version", "models"]))

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, script: str, *arguments: Any) -> Any:
        with wire.reaching_redis():
            return await self._scripts[script](args=arguments)
