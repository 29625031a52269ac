"""What every route that runs a model does with its request: admits it, reads it, runs it and answers."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchyard.errors import BatchyardError
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.dispatch.chunks import ChunkBuffer, StreamBuffer
from batchyard.gateway.http import uploads
from batchyard.gateway.http.headers import truncated
from batchyard.gateway.http.responses import EventFormat, EventStreamResponse
from batchyard.gateway.models.resolver import ModelResolver
from batchyard.gateway.parsing.bodies import Parsed
from batchyard.gateway.requests import Deadline, RequestOptions
from batchyard.gateway.service import Caller, InferenceResult, Pipeline
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import ServedModel
from batchyard.settings import Settings

T = TypeVar("T")

SMALL_BYTES = 2**16
"""A body up to this size is parsed on the loop, and such an answer is left to the transport's buffer."""


class Desk:
    """What visits share."""

    def __init__(self, settings: Settings, directory: ModelResolver, pipeline: Pipeline) -> None:
        self.settings, self.directory, self.pipeline = settings, directory, pipeline
        self.budget = MemoryBudget(max(settings.max_queued_bytes, settings.max_body_bytes))
        self.parsers = ThreadPoolExecutor(2, "parser")


class Visit:
    """One request. Its bytes count against the budget until it fails, or its response has been taken."""

    def __init__(self, desk: Desk, request: Request, name: str | None = "") -> None:
        """`name` is the model's, as far as it is known yet, or None if the route runs none."""
        self._desk, self._request = desk, request
        self._trail: RequestTelemetry = request.scope["state"]["trail"]
        if name is not None:
            self._trail.begin_call(name)
        self.terms = RequestOptions.read(request.scope["headers"])
        self._hold, self._body_bytes, self._kept_bytes = MemoryReservation(desk.budget, ""), 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self.close()
        if isinstance(error, BatchyardError):
            # Its frames hold the body, and a future may hold it in a cycle until the next collection.
            error.__traceback__ = error.__context__ = None

    def close(self) -> None:
        """For one that gets no response from here."""
        self._hold.set(0)

    async def expect(self, name: str) -> ServedModel:
        """Refuses a request that would be refused whatever its body. Call it as soon as the name is known."""
        self._trail.name = name
        model = await self._desk.pipeline.expect(name, self.terms)
        self._hold.move_to(model.name)
        return model

    async def expect_checked(self, name: str) -> ServedModel:
        """The same, for a route that must know what kind of model it is."""
        model = await self.expect(name)
        if model.revision is None:
            deadline = Deadline(min(model.timeout, self.terms.timeout))
            model = await self._desk.directory.checked(name, self.terms)
            self.terms = replace(self.terms, timeout=round(max(deadline.left(), 0.01), 2))
        return model

    async def expect_embedder(self, kind: str, name: str | None) -> str:
        """The same, for a route that picks the model if none is named. Returns its name."""
        self._trail.name = name or ""
        await self.expect(name := await self._desk.directory.embedder(kind, name, self.terms))
        return name

    async def read(self, parse: Callable[[bytes, str, Settings], T]) -> T:
        """`parse` is given the body, its Content-Type and the settings."""
        settings = self._desk.settings
        body = await uploads.read_body(self._request, self._hold, settings)
        self._body_bytes, content_type = len(body), self._request.headers.get("content-type", "")
        return await self._compute(len(body), parse, body, content_type, settings)

    async def translate(self, make: Callable[[], T], growth: int = 0) -> T:
        """For a route that keeps what it read, and works on it. `growth` is about what that adds."""
        self._kept_bytes = self._body_bytes
        return await self._compute(self._body_bytes + growth, make)

    async def render(self, answer: InferenceResult, make: Callable[[], T]) -> T:
        return await self._compute(sum(len(reply.answer) for reply in answer.replies), make)

    async def run(self, name: str, parsed: Parsed, spool: ChunkBuffer | None = None) -> InferenceResult:
        request, spool = self._request, spool or ChunkBuffer(self._hold, self._desk.settings.max_body_bytes)
        head = sum(len(value) for _, value in request.scope["headers"]) + len(request.scope["query_string"])
        self._hold.grow_to(parsed.nbytes + self._kept_bytes + head)
        caller = Caller(self.terms, request.scope["state"]["hang_up"], spool, self._trail)
        return await self._desk.pipeline.run(name, parsed.call, caller)

    async def stream(self, name: str, parsed: Parsed, framing: EventFormat) -> Response:
        feed = StreamBuffer(self._hold, self._desk.settings.max_body_bytes)
        running = asyncio.create_task(self.run(name, parsed, feed))
        running.add_done_callback(lambda _: feed.news.set())
        try:
            await feed.news.wait()
        except asyncio.CancelledError:
            running.cancel()
            raise
        if feed.has_begun:
            self._trail.timings = feed.timings
        return EventStreamResponse(
            feed, running, framing, self._hold, {} if feed.has_begun else _notes(running.result())
        )

    def respond(
        self, body: bytes, answer: InferenceResult, headers: Mapping[str, str] | None = None
    ) -> Response:
        return _Held(body, {**(headers or {}), **_notes(answer)} or None, self._hold)

    async def _compute(self, nbytes: int, function: Callable[..., T], *arguments: object) -> T:
        if nbytes <= SMALL_BYTES:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._desk.parsers, function, *arguments)


def _notes(answer: InferenceResult) -> dict[str, str]:
    return {"batchyard-truncated": truncated(cut)} if (cut := answer.truncated) else {}


class _Held(Response):
    """Counts against the budget until its caller has taken it."""

    media_type = "application/json"

    def __init__(self, body: bytes, headers: Mapping[str, str] | None, hold: MemoryReservation) -> None:
        super().__init__(body, headers=headers)
        self._hold = hold
        hold.set(len(body))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_large = len(self.body) > SMALL_BYTES
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self.body, "more_body": is_large})
            if is_large:  # this waits until the transport has drained
                await send({"type": "http.response.body"})
        finally:
            self._hold.set(0)
