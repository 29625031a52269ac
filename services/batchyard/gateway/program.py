"""Puts the gateway together, and serves it."""

import asyncio
import contextlib
import functools
import gc
import logging
import socket
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import BatchyardError
from batchyard.gateway import console
from batchyard.gateway.dispatch.dispatcher import Dispatcher
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import Desk
from batchyard.gateway.http.errors import handle_error
from batchyard.gateway.http.middleware import Recorder
from batchyard.gateway.models.keys import GlobalKeys
from batchyard.gateway.models.loading import LoadController
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.resolver import ModelResolver
from batchyard.gateway.protocols import openai, rerank
from batchyard.gateway.protocols.native import Calls, Shortcut
from batchyard.gateway.protocols.oip import routes as oip
from batchyard.gateway.routes import routes
from batchyard.gateway.server.connections import ConnectionLimiter, LimitedHttpProtocol
from batchyard.gateway.service import Pipeline
from batchyard.gateway.telemetry.stats import RequestStatsCollector
from batchyard.gateway.telemetry.status import Watchtower
from batchyard.settings import Settings
from batchyard.telemetry import monitor, tracing

log = logging.getLogger(__name__)

DOORS = 64
"""uvloop accepts one connection a turn from each listener. In a flood, turns are long and callers many."""
YOUNG_OBJECTS = 10_000
"""At Python's 700, every few requests that come together start a collection."""


def run(settings: Settings, listener: socket.socket) -> None:
    for name in Settings.left_empty("api_keys", "api_keys_file"):
        log.warning("%s is empty, and so asks for no key", name)
    crowd = ConnectionLimiter(settings.stuck_seconds)
    protocol: Any = functools.partial(LimitedHttpProtocol, crowd)
    config = uvicorn.Config(
        create_app(settings, crowd),
        http=protocol,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than proxies and clients keep theirs, so that they close first
        timeout_lame_duck=settings.lame_duck_seconds,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener, *(listener.dup() for _ in range(DOORS - 1))])


def create_app(settings: Settings, crowd: ConnectionLimiter) -> ASGIApp:
    intake, keyring = GatewayClient(*settings.redis), GlobalKeys(settings)
    mirror, exchange = RegistryCache(intake), Dispatcher(intake)
    directory = ModelResolver(intake, mirror, keyring)
    desk = Desk(settings, directory, Pipeline(settings, mirror, directory, exchange))
    calls, orders = Calls(desk), LoadController(intake, directory)
    books, tracer = RequestStatsCollector(intake), tracing.start("gateway")
    watchtower = Watchtower(desk, intake, books)
    own_port = monitor.open_port(settings)
    duties = {
        "following the registry": mirror.run,
        "exchanging items": exchange.run,
        "watching its keys": keyring.run,
        "watching its connections": crowd.run,
        "counting its requests": books.run,
    }
    loops: list[asyncio.Task[None]] = []

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        for name, duty in duties.items():
            loops.append(asyncio.create_task(duty(), name=name))
            loops[-1].add_done_callback(_report_end)
        if own_port:
            on_the_loop = functools.partial(asyncio.run_coroutine_threadsafe, loop=asyncio.get_running_loop())
            monitor.serve(own_port, {}, lambda: on_the_loop(watchtower.scrape()).result())
        yield
        for loop in loops:
            loop.cancel()
        await intake.close()
        if tracer:
            tracer.close()

    app = openapi.Documented(
        title="Batchyard", version=version("batchyard"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.include_router(routes(directory, calls, orders, loops))
    app.include_router(console.routes())
    app.include_router(watchtower.routes())
    for protocol in (openai.routes(desk), rerank.routes(desk), oip.routes(desk, orders)):
        app.include_router(protocol)
    for kind in (BatchyardError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    return Recorder(Shortcut(app, calls), mirror, books, tracer)


def _report_end(loop: asyncio.Task[None]) -> None:
    if not loop.cancelled():
        log.error("the gateway has stopped %s", loop.get_name(), exc_info=loop.exception())
