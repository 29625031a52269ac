"""The routes that run a model. They are the hot path, so they are plain functions of a request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from batchyard.errors import BatchyardError, MalformedRequest
from batchyard.gateway import bodies, uploads
from batchyard.gateway.attempts import Call
from batchyard.gateway.budget import ITEM_BYTES, Budget, Hold
from batchyard.gateway.directory import Directory
from batchyard.gateway.headers import truncated
from batchyard.gateway.pipeline import Pipeline
from batchyard.gateway.refusals import refusal
from batchyard.gateway.terms import Terms
from batchyard.settings import Settings

log = logging.getLogger(__name__)

SMALL_BYTES = 2**16
"""A body up to this size is parsed on the loop, and such an answer is left to the transport's buffer."""

Reader = Callable[[Request, Hold], Awaitable[bodies.Parsed]]


class Calls:
    def __init__(self, settings: Settings, directory: Directory, pipeline: Pipeline) -> None:
        self._settings, self._directory, self._pipeline = settings, directory, pipeline
        self._budget = Budget(max(settings.max_queued_bytes, settings.max_body_bytes))
        self._parsers = ThreadPoolExecutor(2, "parser")

    async def predict(self, name: str, request: Request) -> Response:
        query(request.scope["query_string"])
        return await self._run(request, name, Terms.read(request.scope["headers"]), self._read)

    async def embed_text(self, request: Request) -> Response:
        given = query(request.scope["query_string"], "text", "model")
        if "text" not in given:
            raise MalformedRequest("the query parameter 'text': Field required")
        if request.headers.get("content-length", "").strip("0"):
            raise _takes_no_body()

        async def read(request: Request, hold: Hold) -> bodies.Parsed:
            if await uploads.read_body(request, hold, self._settings):
                raise _takes_no_body()
            text = msgspec.Raw(msgspec.json.encode(given["text"]))
            return bodies.Parsed(Call([text], False, {"normalize": True}), len(text) + ITEM_BYTES)

        return await self._embed(request, "text", given.get("model"), read)

    async def embed_image(self, request: Request) -> Response:
        async def read(request: Request, hold: Hold) -> bodies.Parsed:
            call, nbytes = await self._read(request, hold)
            if call.is_list or not isinstance(call.inputs[0], bytes):
                raise MalformedRequest("send one image: with curl, write -F file=@PATH")
            return bodies.Parsed(Call(call.inputs, False, call.parameters | {"normalize": True}), nbytes)

        given = query(request.scope["query_string"], "model")
        return await self._embed(request, "image", given.get("model"), read)

    async def _embed(self, request: Request, kind: str, model: str | None, read: Reader) -> Response:
        terms = Terms.read(request.scope["headers"])
        name = await self._directory.embedder(kind, model, terms)
        return await self._run(request, name, terms, read, b'{"vector":%b}')

    async def _read(self, request: Request, hold: Hold) -> bodies.Parsed:
        body = await uploads.read_body(request, hold, self._settings)
        arguments = body, request.headers.get("content-type", ""), self._settings
        if len(body) <= SMALL_BYTES:
            return bodies.parse(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._parsers, bodies.parse, *arguments)

    async def _run(
        self, request: Request, name: str, terms: Terms, read: Reader, wrapper: bytes | None = None
    ) -> Response:
        model = await self._pipeline.expect(name, terms)
        hold = Hold(self._budget, model.name)
        try:
            call, nbytes = await read(request, hold)
            head = sum(len(value) for _, value in request.scope["headers"]) + len(
                request.scope["query_string"]
            )
            hold.grow_to(nbytes + head)
            hang_up = asyncio.ensure_future(request.receive())  # with the body read, nothing else can come
            try:
                answer = await self._pipeline.run(name, call, terms, hang_up)
            finally:
                hang_up.cancel()
        except BaseException as error:
            hold.set(0)
            if isinstance(error, BatchyardError):
                # Its frames hold the body, and a future may hold it in a cycle until the next collection.
                error.__traceback__ = error.__context__ = None
            raise
        request.scope["state"]["timings"] = answer.timings
        return _Answer(wrapper % answer.json if wrapper else answer.json, answer.truncated, hold)


class _Answer(Response):
    """Counts against the budget until its caller has taken it."""

    media_type = "application/json"

    def __init__(self, json: bytes, cut: Sequence[int], hold: Hold) -> None:
        super().__init__(json, headers={"batchyard-truncated": truncated(cut)} if cut else None)
        self._hold = hold
        hold.set(len(json))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_large = len(self.body) > SMALL_BYTES
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self.body, "more_body": is_large})
            if is_large:  # this waits until the transport has drained
                await send({"type": "http.response.body"})
        finally:
            self._hold.set(0)


class Shortcut:
    """Takes calls past FastAPI's router and middleware, which would be most of the cost of a refusal."""

    def __init__(self, app: ASGIApp, calls: Calls) -> None:
        self._app, self._calls = app, calls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = (
            self._route(scope["path"], Request(scope, receive)) if scope.get("method") == "POST" else None
        )
        if answering is None:
            await self._app(scope, receive, send)
            return
        try:
            response = await answering
        except Exception as error:
            if not isinstance(error, BatchyardError):
                log.exception("a request failed")
            response = refusal(error)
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
