"""What every client needs to reach Redis: the connection, the names of keys, the scripts and the errors."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

import redis
import redis.asyncio

from batchyard.broker.address import RedisAddress
from batchyard.errors import BrokerFull, BrokerUnavailable

Client = TypeVar("Client", redis.Redis, redis.asyncio.Redis)

# These are the keys that Python names. scripts/parts/keys.lua describes them, and most others.
REGISTRY = "batchyard:registry"
REVISION = "batchyard:revision:{id}"
FILES = "batchyard:files:{source}"
ITEM = "batchyard:item:{id}"
REPLIES = "batchyard:replies:{gateway}"
QUEUE = "batchyard:{pool}:{stage}:tickets:{name}"
WAKEUP_QUEUE = "batchyard:bell:{process}"

TIMEOUT_SECONDS = 30
"""How long a command waits for a Redis that is busy or frozen. A failover is noticed much sooner."""
BLOCKING_READ_SECONDS = 10
"""The longest that a blocking read waits. Until then, nothing shows if its connection alone is silent."""
CONNECT_SECONDS = 2
"""An attempt to reach a host that has vanished hangs for this long, even if another takes its address."""

KEEPALIVE = {
    getattr(socket, name): value
    for name, value in {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 5000}.items()
    if hasattr(socket, name)
}
"""TCP options that end a connection within 5 s if Redis's host vanishes without closing it.

The kernel answers the probes, so they do not wake an idle Redis.
"""

_COMMON_PARTS = ("keys", "processes", "queues", "items")
"""The files in `scripts/parts` with which every script begins. Each may use those before it."""
_EXTRA_PARTS = {
    "submit": ("memory", "waiting", "limits", "fair_queueing"),
    "reserve_answer": ("memory",),
    **{f"rollout_{verb}": ("rollout_keys",) for verb in ("open", "read", "count", "examples")},
}
"""The further parts that some scripts need."""

_SIGNS_OF_FAILOVER = ("UNBLOCKED", "Timeout reading", "Timeout writing")
"""The beginnings of errors for which redis-py has no class of their own."""


def connect(
    client_type: type[Client], url: str, password: str | None, timeout: float = TIMEOUT_SECONDS, **extra: Any
) -> Client:
    """Return a client that never retries a command, since a script that ran twice could change state twice.

    `from_url` makes such a client, whereas redis-py's constructor turns retries on.
    """
    # Every program parses the URL, so that all of them refuse one that the Celery workers could not use.
    address = RedisAddress.parse(url, password)
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": min(timeout, CONNECT_SECONDS),
    }
    if not address.path:
        options |= {"socket_keepalive": True, "socket_keepalive_options": KEEPALIVE}
    options |= (address.tls or {}) | extra
    client: Client = client_type.from_url(url, password=password, max_connections=1024, **options)
    return client


@cache
def script_source(name: str) -> str:
    """Return the text of a Lua script, with its parts in front of it, since Redis's Lua has no imports."""
    folder = files(__package__) / "scripts"
    parts = [folder / "parts" / f"{part}.lua" for part in (*_COMMON_PARTS, *_EXTRA_PARTS.get(name, ()))]
    return "".join(file.read_text() for file in (*parts, folder / f"{name}.lua"))


@contextmanager
def translate_errors(on_failover: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Turn redis-py's and the socket's errors into `BrokerUnavailable`, or its subclass `BrokerFull`.

    `on_failover` is called first if the server has become a replica, or an open connection has gone silent.
    """
    try:
        yield
    except redis.OutOfMemoryError:
        raise BrokerFull("Redis is out of memory: try again when the queues have drained") from None
    except (redis.RedisError, OSError) as error:
        if isinstance(error, redis.ReadOnlyError) or str(error).startswith(_SIGNS_OF_FAILOVER):
            on_failover()
        raise BrokerUnavailable(f"Redis cannot be used: {error}") from None
