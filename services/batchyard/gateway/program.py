"""`batchyard gateway`: serves the application on uvicorn, with the connection limits, and gRPC beside it."""

import asyncio
import contextlib
import functools
import gc
import logging
import socket
from typing import Any

import uvicorn

from batchyard.gateway import allocator
from batchyard.gateway.app import OtherServer, create_app
from batchyard.gateway.connections import ConnectionLimiter, LimitedHttpProtocol
from batchyard.settings import Settings
from batchyard.system import gil
from batchyard.system.listening import check_port

log = logging.getLogger(__name__)

LISTENERS = 64
"""How many copies of the listening socket are served.

uvloop accepts one connection from each listener in each pass of its loop. In a flood the passes are long, and
new callers would wait behind a single listener.
"""
GC_THRESHOLD = 10_000
"""At Python's default of 700 new objects, every few concurrent requests would start a garbage collection."""


class _NotifyingServer(uvicorn.Server):
    """Sets `stopping` when the shutdown starts, so that gRPC drains at the same time as HTTP."""

    def __init__(self, config: uvicorn.Config, stopping: asyncio.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        await super().shutdown(sockets)


def run(settings: Settings, listener: socket.socket) -> None:
    for name in Settings.left_empty("api_keys", "api_keys_file"):
        log.warning("%s is empty, and so asks for no key", name)
    limiter = ConnectionLimiter(settings.stuck_seconds)
    protocol: Any = functools.partial(LimitedHttpProtocol, limiter)
    stopping = asyncio.Event()
    config = uvicorn.Config(
        create_app(
            settings, {"watching its connections": limiter.run}, _grpc_server(settings, listener, stopping)
        ),
        http=protocol,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=settings.keep_alive_seconds,
        timeout_lame_duck=settings.lame_duck_seconds,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    allocator.configure()
    gil.shorten_switch_interval()
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    with contextlib.suppress(KeyboardInterrupt):
        _NotifyingServer(config, stopping).run([listener, *(listener.dup() for _ in range(LISTENERS - 1))])


def _grpc_server(settings: Settings, listener: socket.socket, stopping: asyncio.Event) -> OtherServer:
    """Return what serves gRPC on the listener's address. Without a port, the library is not even imported."""
    if not settings.grpc_port:
        return contextlib.nullcontext
    from batchyard.gateway.grpc.server import serving

    check_port(settings.host, settings.grpc_port, "--grpc-port")
    return functools.partial(serving, host=listener.getsockname()[0], stopping=stopping)
