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

from batchyard import monitor, tracing
from batchyard.broker.intake import Intake
from batchyard.errors import BatchyardError
from batchyard.gateway import console, openapi
from batchyard.gateway.calls import Calls, Shortcut
from batchyard.gateway.connections import Connection, Crowd
from batchyard.gateway.directory import Directory
from batchyard.gateway.exchange import Exchange
from batchyard.gateway.keyring import Keyring
from batchyard.gateway.mirror import Mirror
from batchyard.gateway.observing.books import Books
from batchyard.gateway.observing.recorder import Recorder
from batchyard.gateway.observing.watchtower import Watchtower
from batchyard.gateway.orders import Orders
from batchyard.gateway.pipeline import Pipeline
from batchyard.gateway.protocols import inference, openai, rerank
from batchyard.gateway.refusals import refuse
from batchyard.gateway.routes import routes
from batchyard.gateway.visits import Desk
from batchyard.settings import Settings

log = logging.getLogger(__name__)

DOORS = 64
"""uvloop accepts one connection a turn from each listener. In a flood, turns are long and callers many."""
YOUNG_OBJECTS = 10_000
"""At Python's 700, every few requests that come together start a collection."""


def run(settings: Settings, listener: socket.socket) -> None:
    for name in Settings.left_empty("api_keys", "api_keys_file"):
        log.warning("%s is empty, and so asks for no key", name)
    crowd = Crowd(settings.stuck_seconds)
    protocol: Any = functools.partial(Connection, crowd)
    config = uvicorn.Config(
        application(settings, crowd),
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


def application(settings: Settings, crowd: Crowd) -> ASGIApp:
    intake, keyring = Intake(*settings.redis), Keyring(settings)
    mirror, exchange = Mirror(intake), Exchange(intake)
    directory = Directory(intake, mirror, keyring)
    desk = Desk(settings, directory, Pipeline(settings, mirror, directory, exchange))
    calls, orders = Calls(desk), Orders(intake, directory)
    books, tracer = Books(intake), tracing.start("gateway")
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
    for protocol in (openai.routes(desk), rerank.routes(desk), inference.routes(desk, orders)):
        app.include_router(protocol)
    for kind in (BatchyardError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return Recorder(Shortcut(app, calls), mirror, books, tracer)


def _report_end(loop: asyncio.Task[None]) -> None:
    if not loop.cancelled():
        log.error("the gateway has stopped %s", loop.get_name(), exc_info=loop.exception())
