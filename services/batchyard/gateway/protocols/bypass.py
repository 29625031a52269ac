"""Calls the three busiest routes directly, without FastAPI's router and middleware."""

import logging
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from batchyard.errors import BatchyardError
from batchyard.gateway.http.errors import handle_error
from batchyard.gateway.protocols import native
from batchyard.gateway.service import InferenceService

log = logging.getLogger(__name__)


class RouterBypass:
    """Answers the native routes that run a model, and passes every other request to the application."""

    def __init__(self, app: ASGIApp, service: InferenceService) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive) if scope.get("method") == "POST" else None
        answering = None if request is None else self._route(scope["path"], request)
        if request is None or answering is None:
            await self._app(scope, receive, send)
            return
        try:
            response = await answering
        except Exception as error:
            if not isinstance(error, BatchyardError):
                log.exception("a request failed")
            response = await handle_error(request, error)
        await response(scope, receive, send)

    def _route(self, path: str, request: Request) -> Awaitable[Response] | None:
        if path.startswith("/models/") and not path.removeprefix("/models/").endswith(("/load", "/unload")):
            return native.run_model(self._service, path.removeprefix("/models/"), request)
        if path == "/embed-text":
            return native.run_embed_text(self._service, request)
        return native.run_embed_image(self._service, request) if path == "/embed-image" else None
