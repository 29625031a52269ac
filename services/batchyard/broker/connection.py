"""What the clients share: the connection, the scripts, and how their answers are read."""

import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import msgspec
import redis
import redis.asyncio

from batchyard.broker.address import RedisAddress
from batchyard.errors import BrokerFull, BrokerUnavailable
from batchyard.messages import ItemCounts, PoolSnapshot, ProcessReport, Queue, ServedModel, Stage

Client = TypeVar("Client", redis.Redis, redis.asyncio.Redis)

# The keys that are read without a script. scripts/prelude.lua names them all.
REGISTRY = "batchyard:registry"
REVISION = "batchyard:revision:{id}"
FILES = "batchyard:files:{source}"
ITEM = "batchyard:item:{id}"
REPLIES = "batchyard:replies:{gateway}"
QUEUE = "batchyard:{pool}:{stage}:tickets:{name}"
BELL = "batchyard:bell:{process}"

BLOCK_SECONDS = 25
"""The longest blocking read. It ends before the socket's timeout."""

KEEPALIVE = {
    getattr(socket, name): value
    for name, value in {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 5000}.items()
    if hasattr(socket, name)
}
"""A host that has vanished closes no connection. These end one within 5 s, and wake no idle Redis."""

encode = msgspec.msgpack.encode
"""For all but the registry, which holds users' JSON and so is JSON itself."""


class PublishedRegistry(NamedTuple):
    version: str
    models: list[ServedModel]


class StoredRegistry(NamedTuple):
    """The registry as Redis holds it."""

    version: bytes
    body: bytes
    pools: str
    values: dict[str, bytes]
    """The revisions and the ConfigMaps' files, by key."""

    def arguments(self, *, restoring: bool) -> list[Any]:
        pairs = (each for pair in self.values.items() for each in pair)
        return [int(restoring), self.version, self.body, self.pools, *pairs]


def connect(kind: type[Client], url: str, password: str | None, seconds: float = 30) -> Client:
    """A client that never repeats a command on its own, as `from_url` makes them."""
    address = RedisAddress.parse(
        url, password
    )  # refuses, in every role, a URL that the workers could not follow
    options: dict[str, Any] = {"socket_timeout": seconds, "socket_connect_timeout": min(seconds, 3)}
    if not address.path:
        options |= {"socket_keepalive": True, "socket_keepalive_options": KEEPALIVE}
    options |= address.tls or {}
    client: Client = kind.from_url(url, password=password, max_connections=1024, **options)
    return client


@cache
def script(name: str) -> str:
    folder = files(__package__) / "scripts"
    return (folder / "prelude.lua").read_text() + (folder / f"{name}.lua").read_text()


@contextmanager
def reaching_redis() -> Iterator[None]:
    try:
        yield
    except redis.OutOfMemoryError:
        raise BrokerFull("Redis is out of memory: try again when the queues have drained") from None
    except (redis.RedisError, OSError) as error:
        raise BrokerUnavailable(f"Redis cannot be used: {error}") from None


def queue_name(queue: Queue) -> str:
    return f"{queue.shm_domain}/{queue.revision}/{queue.kind}"


def read_registry(fields: list[Any]) -> PublishedRegistry | None:
    """Reads the `version` and `models` fields. None: no registry has been published."""
    version, models = fields
    if version is None:
        return None
    return PublishedRegistry(version.decode(), msgspec.json.decode(models, type=list[ServedModel]))


def read_survey(answer: list[Any]) -> PoolSnapshot:
    counts, queues, reports, last_call, shared_bytes = answer
    waiting = {stage: Counter[str]() for stage in Stage}
    for stage, revision, length in queues:
        waiting[stage.decode()][revision.decode()] += length
    return PoolSnapshot(
        {stage: ItemCounts(*count) for stage, count in zip(Stage, counts, strict=True)},
        waiting,
        [msgspec.msgpack.decode(report, type=ProcessReport) for report in reports],
        last_call,
        shared_bytes,
    )
