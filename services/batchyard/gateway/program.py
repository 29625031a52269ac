"""Puts the gateway together, and serves it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from batchyard.broker.intake import Intake
from batchyard.errors import BatchyardError, MalformedRequest
from batchyard.gateway.directory import Directory
from batchyard.gateway.exchange import Exchange
from batchyard.gateway.headers import StampAnswers
from batchyard.gateway.mirror import Mirror
from batchyard.gateway.orders import Orders
from batchyard.gateway.pipeline import Pipeline
from batchyard.gateway.routes import routes
from batchyard.settings import Settings

DRAIN_SECONDS = 25
"""How long open requests get after SIGTERM: a little less than Kubernetes gives a pod."""


def run(settings: Settings, listener: socket.socket) -> None:
    config = uvicorn.Config(
        _app(settings),
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than proxies and clients keep theirs, so that they close first
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _app(settings: Settings) -> ASGIApp:
    intake = Intake(*settings.redis)
    mirror, exchange = Mirror(intake), Exchange(intake)
    directory = Directory(intake, mirror)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        loops = [asyncio.create_task(each.run()) for each in (mirror, exchange)]
        yield
        for loop in loops:
            loop.cancel()
        await intake.close()

    app = FastAPI(title="Batchyard", version=version("batchyard"), lifespan=lifespan, redoc_url=None)
    pipeline, orders = Pipeline(settings, directory, exchange), Orders(intake, directory)
    app.include_router(routes(settings, directory, pipeline, orders))
    for kind in (BatchyardError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return StampAnswers(app)


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    """Every error has one shape, and none a traceback."""
    if isinstance(error, HTTPException):
        status = HTTPStatus(error.status_code)
        message = (
            f"{request.method} {request.url.path[:200]}: {status.phrase.lower()}. /docs lists the routes"
        )
        return _error(message, status.name.lower(), status, error.headers)
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = MalformedRequest(f"the {fault['loc'][0]} parameter {fault['loc'][-1]!r}: {fault['msg']}")
    elif isinstance(error, ClientDisconnect):
        error = MalformedRequest("the body was cut short")
    if not isinstance(error, BatchyardError):
        error = BatchyardError("the gateway failed: its log has the cause")
    return _error(str(error), error.code, error.status)


def _error(message: str, code: str, status: int, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"error": message, "code": code}, status, headers)
