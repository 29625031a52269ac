"""Builds the gateway's ASGI application.

It needs nothing from our connection layer, so it also runs as
`uvicorn --factory batchyard.gateway.app:create_app`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from batchyard.errors import BatchyardError
from batchyard.gateway import console, operations
from batchyard.gateway.http.errors import handle_error
from batchyard.gateway.http.middleware import StandardHeadersMiddleware
from batchyard.gateway.http.openapi import DocumentedApp
from batchyard.gateway.protocols import cohere, kserve_v1, native, oip, openai, rerank, tei
from batchyard.gateway.service import BackgroundLoops, InferenceService
from batchyard.settings import Settings
from batchyard.telemetry import monitor

OtherServer = Callable[[InferenceService], contextlib.AbstractAsyncContextManager[object]]
"""Serves another transport from the same service, which keeps running until that server has stopped."""


def create_app(
    settings: Settings | None = None,
    extra_loops: BackgroundLoops | None = None,
    other_server: OtherServer = contextlib.nullcontext,
) -> ASGIApp:
    """Return the application. By default, its settings come from the environment."""
    service = InferenceService(settings or Settings.read())
    monitor_socket = monitor.open_port(service.settings)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with service.running(extra_loops), other_server(service):
            if monitor_socket:
                loop = asyncio.get_running_loop()

                def metrics_from_thread() -> bytes:
                    return asyncio.run_coroutine_threadsafe(service.status.metrics(), loop).result()

                monitor.serve(monitor_socket, {}, metrics_from_thread)
            yield

    app = DocumentedApp(
        title="Batchyard",
        version=version("batchyard"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        # The service records requests itself. FastAPI's spans would hold the URL, which may quote an input.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    # An included router costs extra searches on every request, so the busiest routes are added directly.
    native.add_routes(app.router, service)
    app.include_router(console.routes())
    for module in (operations, kserve_v1, openai, cohere, rerank, tei, oip):
        app.include_router(module.routes(service))
    for kind in (BatchyardError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    return StandardHeadersMiddleware(app)
