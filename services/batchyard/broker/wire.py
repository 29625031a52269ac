"""What the three clients share: the connection, the scripts, and how their answers are read."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import msgspec
import redis
import redis.asyncio

from batchyard.broker.address import Address
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Count, Queue, Report, ServedModel, Stage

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
"""The longest blocking read. It ends before the socket's timeout, which is what finds a dead connection."""

encode = msgspec.msgpack.encode
"""For all but the registry, which holds users' JSON and so is JSON itself."""


class Registry(NamedTuple):
    version: str
    models: list[ServedModel]


class Survey(NamedTuple):
    counts: dict[Stage, Count]
    """Read from the queues and claims themselves, so they cannot drift."""
    queued: Counter[str]
    """By revision: the items that wait in any stage."""
    reports: list[Report]
    """The last heartbeat of each live process."""


def connect(kind: type[Client], url: str, password: str | None) -> Client:
    """A client that never repeats a command on its own, as `from_url` makes them."""
    Address.of(url, password)  # refuses, in every role, a URL that the workers could not follow
    client: Client = kind.from_url(
        url, password=password, socket_timeout=30, socket_connect_timeout=3, max_connections=1024
    )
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
        raise BrokerUnavailable("Redis is out of memory: try again when the queues have drained") from None
    except redis.RedisError as error:
        raise BrokerUnavailable(f"Redis cannot be used: {error}") from None


def queue_name(queue: Queue) -> str:
    return f"{queue.place}/{queue.revision}/{queue.kind}"


def read_registry(fields: list[Any]) -> Registry | None:
    """Reads the `version` and `models` fields. None: no registry has been published."""
    version, models = fields
    if version is None:
        return None
    return Registry(version.decode(), msgspec.json.decode(models, type=list[ServedModel]))


def read_survey(answer: list[Any]) -> Survey:
    counts, queues, reports = answer
    queued = Counter[str]()
    for revision, length in queues:
        queued[revision.decode()] += length
    return Survey(
        {stage: Count(*count) for stage, count in zip(Stage, counts, strict=True)},
        queued,
        [msgspec.msgpack.decode(report, type=Report) for report in reports],
    )
