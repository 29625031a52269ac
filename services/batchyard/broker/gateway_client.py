"""The Redis client of a gateway."""

import asyncio
import itertools
import secrets
from collections import Counter
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple

import msgspec

from batchyard.broker import connection, encoding
from batchyard.broker.connection_group import ConnectionGroup
from batchyard.broker.encoding import PublishedRegistry, StoredRegistry
from batchyard.broker.file_errors import FILE_ERRORS, decode_file_errors
from batchyard.broker.large_bodies import BodyWriter, select_large
from batchyard.broker.raw_connections import AsyncRawConnections
from batchyard.broker.stored_answers import AnswerReader
from batchyard.broker.submission import Receipt, Submission, decode_receipts, script_arguments
from batchyard.errors import BrokerFull, BrokerUnavailable
from batchyard.messages import (
    GatewayStats,
    LoadCommand,
    PoolSnapshot,
    Reply,
    RequestStats,
    Stage,
)
from batchyard.telemetry.overview import WINDOW_SECONDS

QUICK_READ_SECONDS = 3
"""The timeout of a small read. A Redis that takes longer counts as unavailable."""
MAX_REPLIES_PER_READ = 128
"""A reply carries at most 256 KiB of answers, so one read takes at most 32 MiB."""
MAX_CONCURRENT_QUERIES = 16
"""The limit on the calls that any HTTP request can cause, since each call in flight takes a connection."""

_reply_decoder = msgspec.msgpack.Decoder(Reply)


class ItemLocation(NamedTuple):
    stage: Stage
    claimed: bool


class RunningItems(NamedTuple):
    items: dict[Stage, Counter[str]]
    """The number of items that each stage's processes have claimed, by revision id."""
    stalled: set[str]
    """The revisions with an item that has been in one stage for long, whether claimed or queued."""


class GatewayClient:
    """Submits items and receives their replies. It also reads the registry and the state of pools.

    Any number of coroutines on one event loop may share it. The client has a random id, which begins the id
    of each of its items and names the list on which their replies arrive. No command is ever retried, and
    every method raises `BrokerUnavailable` when Redis cannot be reached.
    """

    def __init__(self, url: str, password: str | None) -> None:
        self.connections = ConnectionGroup(url, password)
        self._redis = self.connections.async_client()
        self._raw = AsyncRawConnections(self.connections, self._redis)
        self.answers = AnswerReader(self.connections, self._raw)
        self._bodies = BodyWriter(self.connections, self._raw)
        self._id = secrets.token_hex(6)
        self._item_numbers = itertools.count()
        self._query_limit = asyncio.Semaphore(MAX_CONCURRENT_QUERIES)
        self._last_registry: StoredRegistry | None = None

    def new_item_id(self) -> str:
        """Return an id that names this gateway.

        Later ids sort after earlier ones, which keeps the order of items that are queued in one millisecond.
        """
        return f"{self._id}-{next(self._item_numbers):010x}"

    async def submit(self, submissions: Sequence[Submission]) -> list[Receipt]:
        """Queue the requests for preprocess, and return a receipt for each.

        After `BrokerFull`, none was admitted. After any other error, the caller cannot know which were.
        """
        large = {id: payload for each in submissions for id, payload in select_large(each.items).items()}
        if large and not await self._bodies.write(
            large, may_store=all(each.may_store for each in submissions)
        ):
            large = {}  # Redis has no room for the bodies, so the script gets them, and decides about them.
        try:
            return decode_receipts(await self._run("submit", *script_arguments(submissions, large)))
        except BrokerFull:
            await self._bodies.discard(large)
            raise

    async def pop_replies(self) -> list[Reply]:
        """Take the replies that have arrived. If there are none, wait some seconds for the first."""
        key = connection.REPLIES.format(gateway=self._id)
        command = "BLMPOP", connection.BLOCKING_READ_SECONDS, 1, key, "LEFT", "COUNT", MAX_REPLIES_PER_READ
        with self.connections.guard():
            popped = await self._raw.execute(*command, blocks_for=connection.BLOCKING_READ_SECONDS)
        return [_reply_decoder.decode(body) for body in popped[1]] if popped else []

    async def cancel(self, items: Sequence[str]) -> None:
        """Remove the items from Redis, whether they are queued or claimed."""
        await self._run("cancel", *items)

    async def audit(self, items: Sequence[str]) -> None:
        """Have the reply `item_lost` sent for each of the items that Redis no longer has.

        That reply arrives after any real reply to the same item.
        """
        await self._run("audit", *items)

    async def locate(self, item: str) -> ItemLocation | None:
        """Return where an item is, or None if Redis does not have it."""
        key = connection.ITEM.format(id=item)
        async with self._query_limit:
            stage, holder = await self._quick_read(self._redis.hmget(key, ["stage", "holder"]))
        return ItemLocation(Stage(stage.decode()), bool(holder)) if stage else None

    async def pool_snapshot(self, pool: str) -> PoolSnapshot:
        async with self._query_limit:
            return encoding.decode_pool_snapshot(await self._run("pool_snapshot", pool, *Stage))

    async def running_items(self, pool: str, stalled_seconds: int) -> RunningItems:
        """Count a pool's claimed items, and find those that have been in one stage for `stalled_seconds`."""
        async with self._query_limit:
            claimed, stalled = await self._run("running_items", pool, stalled_seconds * 1000, *Stage)
        items = {stage: Counter(map(bytes.decode, each)) for stage, each in zip(Stage, claimed, strict=True)}
        return RunningItems(items, set(map(bytes.decode, stalled)))

    async def send_command(self, pool: str, command: LoadCommand) -> None:
        """Send a command to each of the pool's processes that is alive now."""
        async with self._query_limit:
            await self._run("send_command", pool, encoding.encode(command), int(command.load))

    async def add_stats(self, by_model: dict[str, RequestStats]) -> None:
        """Share this gateway's statistics of the last second with the other gateways."""
        body = encoding.encode(GatewayStats(self.new_item_id(), by_model))
        await self._run("request_stats", WINDOW_SECONDS * 1000, body)

    async def recent_stats(self) -> list[tuple[float, dict[str, RequestStats]]]:
        """Return the statistics that all gateways added in the last `WINDOW_SECONDS`, with their ages."""
        async with self._query_limit:
            found = await self._run("request_stats", WINDOW_SECONDS * 1000)
        return [(ms / 1000, msgspec.msgpack.decode(body, type=GatewayStats).by_model) for ms, body in found]

    async def file_errors(self) -> list[str]:
        """Return the mistakes in the files that `batchyard serve` was given."""
        async with self._query_limit:
            return decode_file_errors(await self._quick_read(self._redis.get(FILE_ERRORS)))

    async def registry_version(self) -> str | None:
        """Return the registry's version, which is much cheaper to read than the registry itself."""
        version = await self._quick_read(self._redis.hget(connection.REGISTRY, "version"))
        return version.decode() if version else None

    async def read_registry(self) -> PublishedRegistry | None:
        """Return the registry, or None if Redis has none, or an older one than was last read.

        The client keeps a copy for `restore_registry`.
        """
        with self.connections.guard():
            fields: Any = await self._redis.hmget(
                connection.REGISTRY, ["version", "models", "keys", "published"]
            )
            version, body, keys, published_at = fields
            last = self._last_registry
            if published_at and last and int(published_at) < (last.published_at or 0):
                return None
            if (registry := encoding.decode_registry([version, body])) is None:
                return None
            # The value of a revision's or a ConfigMap's key never changes, so only new keys are read.
            known = last.values if last else {}
            values = {key: known.get(key, b"") for key in keys.decode().split()}
            if missing := [key for key, value in values.items() if not value]:
                async with self._redis.pipeline(transaction=False) as pipeline:
                    pipeline.exists(connection.REGISTRY)
                    pipeline.mget(missing)
                    has_registry, found = await pipeline.execute()
                if not has_registry:
                    return None
                values |= {key: value for key, value in zip(missing, found, strict=True) if value}
        self._last_registry = StoredRegistry(version, body, "", values, int(published_at or 0))
        return registry

    async def restore_registry(self) -> None:
        """Write back the registry that was last read, unless Redis has one that is no older."""
        if self._last_registry:
            await self._run("publish", *self._last_registry.script_arguments())

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, script: str, *arguments: Any) -> Any:
        with self.connections.guard():
            return await self._raw.run_script(script, *arguments)

    async def _quick_read(self, command: Awaitable[Any]) -> Any:
        with self.connections.guard():
            try:
                async with asyncio.timeout(QUICK_READ_SECONDS):
                    return await command
            except TimeoutError:
                raise BrokerUnavailable("Redis does not answer") from None
