"""The responses that carry a model's answer. Each closes its request's context once it has been sent."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchyard.errors import BatchyardError, ItemLost
from batchyard.gateway.budget import SMALL_ANSWER_BYTES
from batchyard.gateway.http.errors import as_public_error, error_body
from batchyard.gateway.http.headers import truncation_header
from batchyard.gateway.http.pieces import Piece, writes
from batchyard.gateway.service import RequestContext
from batchyard.gateway.streams import InferenceStream

log = logging.getLogger(__name__)

_EVENT_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Without this, nginx would buffer the chunks.
}


class AnswerResponse(Response):
    """A whole answer, which counts against the memory budget until its caller has read it."""

    media_type = "application/json"

    def __init__(
        self, pieces: Sequence[Piece], headers: Mapping[str, str] | None, context: RequestContext
    ) -> None:
        self._pieces, self._nbytes, self._context = pieces, sum(map(len, pieces)), context
        super().__init__(headers={**(headers or {}), "content-length": str(self._nbytes)})
        context.reservation.resize(0)
        if memoryview not in map(type, pieces):  # A view would keep all that it is a part of in memory.
            context.reservation.resize_answers(self._nbytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if self._nbytes <= SMALL_ANSWER_BYTES:
                await send({"type": "http.response.body", "body": b"".join(self._pieces)})
            else:
                for body in writes(self._pieces):
                    # The server makes each message wait until its buffer has drained.
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    await asyncio.sleep(0)  # A quick reader never makes it wait, and others need their turns.
                await send({"type": "http.response.body"})
        finally:
            self._pieces = ()
            self._context.close()


class EventFormat(NamedTuple):
    """How a protocol writes a stream as server-sent events."""

    data: Callable[[bytes], Iterable[Piece]]
    """This turns the JSON of a chunk into the data of its event."""
    error_prefix: bytes = b""
    """The lines that go before the data of an error."""
    end: bytes = b""
    """The event that follows the last chunk."""


class EventStreamResponse(Response):
    """A stream as server-sent events. A failure after the first chunk is sent as the last event.

    Starlette's `StreamingResponse` does not fit, because it cannot send an event when it is cancelled.
    """

    def __init__(self, stream: InferenceStream, format: EventFormat, context: RequestContext) -> None:
        super().__init__()
        headers = _EVENT_STREAM_HEADERS | truncation_header(stream.truncated)
        self.raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._stream, self._format, self._context = stream, format, context
        self._is_in_event = False
        """Whether the caller may have got only a part of an event."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure: BatchyardError | None = None
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            failure = await self._send_chunks(send)
            await send({"type": "http.response.body", "body": self._last_event(failure)})
        except asyncio.CancelledError:
            failure = ItemLost("the stream was cut, because its gateway was stopped")
            if not self._is_in_event:  # A client discards an unfinished event, unless another follows it.
                await send({"type": "http.response.body", "body": self._last_event(failure)})
            raise
        finally:
            self._context.close(failure)

    async def _send_chunks(self, send: Send) -> BatchyardError | None:
        """Send every chunk, and return the error that ended the stream early, if there was one."""
        try:
            while chunks := await self._stream.read():
                for body in writes(self._events(chunks)):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    self._is_in_event = not body.endswith(b"\n\n")
                    if self._is_in_event:
                        await asyncio.sleep(0)
        except Exception as error:
            if self._is_in_event:
                raise
            if not isinstance(error, BatchyardError):
                log.exception("a stream failed")
            return as_public_error(error)
        return None

    def _events(self, chunks: Iterable[bytes]) -> Iterator[Piece]:
        for chunk in chunks:
            yield b"data: "
            yield from self._format.data(chunk)
            yield b"\n\n"

    def _last_event(self, failure: BatchyardError | None) -> bytes:
        if failure is None:
            return self._format.end
        return b"%bdata: %b\n\n" % (self._format.error_prefix, error_body(failure))
