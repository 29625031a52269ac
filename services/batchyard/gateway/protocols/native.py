"""The native routes that run a model. They are the hot path, so they are plain functions of a request."""

import logging
from collections.abc import Awaitable
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from batchyard.errors import BatchyardError, MalformedRequest
from batchyard.gateway.budget import ITEM_BYTES
from batchyard.gateway.dispatch.inflight import InferenceRequest
from batchyard.gateway.http.call import Desk, Visit
from batchyard.gateway.http.errors import handle_error
from batchyard.gateway.http.responses import EventFormat
from batchyard.gateway.parsing import bodies

log = logging.getLogger(__name__)

_EVENTS = EventFormat(lambda chunk: chunk, error=b"event: error\n", end=b"event: end\n\n")


class Calls:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    async def predict(self, name: str, request: Request) -> Response:
        with Visit(self._desk, request, name) as visit:
            query(request.scope["query_string"])
            await visit.expect(name)
            parsed = await visit.read(bodies.parse)
            if parsed.stream:
                return await visit.stream(name, parsed, _EVENTS)
            answer = await visit.run(name, parsed)
            text = b",".join(reply.answer for reply in answer.replies)
            # Hugging Face's clients expect one text's labels in a list, as if several had been sent.
            is_list = parsed.call.is_list or answer.model.task == "text-classification"
            return visit.respond(b"[%b]" % text if is_list else text, answer)

    async def embed_text(self, request: Request) -> Response:
        with Visit(self._desk, request) as visit:
            given = query(request.scope["query_string"], "text", "model")
            if "text" not in given:
                raise MalformedRequest("the query parameter 'text': Field required")
            if request.headers.get("content-length", "").strip("0"):
                raise _takes_no_body()
            name = await visit.expect_embedder("text", given.get("model"))
            if await visit.read(lambda body, *_: body):
                raise _takes_no_body()
            text = msgspec.Raw(msgspec.json.encode(given["text"]))
            return await _embed(visit, name, InferenceRequest([text], False, {}), len(text) + ITEM_BYTES)

    async def embed_image(self, request: Request) -> Response:
        with Visit(self._desk, request) as visit:
            given = query(request.scope["query_string"], "model")
            name = await visit.expect_embedder("image", given.get("model"))
            call, nbytes, _ = await visit.read(bodies.parse)
            if call.is_list or not isinstance(call.inputs[0], bytes):
                raise MalformedRequest("send one image: with curl, write -F file=@PATH")
            return await _embed(visit, name, call, nbytes)


async def _embed(visit: Visit, name: str, call: InferenceRequest, nbytes: int) -> Response:
    call = InferenceRequest(call.inputs, False, call.parameters | {"normalize": True})
    answer = await visit.run(name, bodies.Parsed(call, nbytes))
    return visit.respond(b'{"vector":%b}' % answer.replies[0].answer, answer)


class Shortcut:
    """Takes calls past FastAPI's router and middleware, which would be most of the cost of a refusal."""

    def __init__(self, app: ASGIApp, calls: Calls) -> None:
        self._app, self._calls = app, calls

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
        if path.startswith("/models/"):
            name = path.removeprefix("/models/")
            return None if name.endswith(("/load", "/unload")) else self._calls.predict(name, request)
        if path == "/embed-text":
            return self._calls.embed_text(request)
        return self._calls.embed_image(request) if path == "/embed-image" else None


def query(text: bytes, *known: str) -> dict[str, str]:
    """What would have no effect is refused, lest its sender think that it had."""
    try:
        pairs = parse_qsl(text.decode(), keep_blank_values=True, errors="strict") if text else []
    except UnicodeError:
        raise MalformedRequest("the query is not UTF-8: é is written %C3%A9") from None
    given = dict(pairs)
    for name, value in pairs:
        if name not in known:
            advice = f"this route takes {' and '.join(known)}" if known else 'put it in "parameters"'
            raise MalformedRequest(f"unknown query parameter {name[:80]!r}: {advice}")
        if value != given[name]:
            raise MalformedRequest(f"the query has {name!r} twice, with different values")
    return given


def _takes_no_body() -> MalformedRequest:
    return MalformedRequest("this route takes no body: send JSON to /models/NAME")
