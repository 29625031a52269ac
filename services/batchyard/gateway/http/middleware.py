"""Gives every HTTP request an id, and every response the standard headers."""

import logging

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchyard.gateway.http.headers import standard_headers
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.telemetry import logs

log = logging.getLogger(__name__)


class StandardHeadersMiddleware:
    """Puts a request's `RequestTelemetry` in its state, and adds the standard headers from it.

    They are `X-Request-Id`, `Server-Timing` and, once the request has gone to a model, `Batchyard-Revision`.
    It wraps the whole application, so that no route can forget them, and even the response to an unexpected
    error has them. It also logs such an error, because the server would log it without the request's id.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        scope.setdefault("state", {})["telemetry"] = telemetry = RequestTelemetry(headers)
        is_answered = False

        async def send_with_headers(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start":
                telemetry.mark_answer_started()
                added = standard_headers(
                    telemetry.request_id, telemetry.timings, telemetry.latency, telemetry.revision
                )
                if b"expect" in headers and message["status"] >= 300:
                    # The caller may never send its body, and the next request would be mistaken for it.
                    added.append((b"connection", b"close"))
                message["headers"] = [*message["headers"], *added]
            await send(message)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")

        token = logs.request_id.set(telemetry.request_id)
        try:
            return await self._app(scope, receive, send_with_headers)
        except Exception:
            log.exception("a request failed")
            if not is_answered:  # The server must close the connection, so that the caller sees the cut.
                raise
        finally:
            logs.request_id.reset(token)
