"""Writes a stream as server-sent events."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from batchyard.errors import BatchyardError, ItemLost
from batchyard.gateway.budget import MemoryReservation
from batchyard.gateway.dispatch.chunks import StreamBuffer
from batchyard.gateway.http.errors import as_public_error, error_body
from batchyard.gateway.service import InferenceResult
from batchyard.gateway.telemetry.request import RequestTelemetry

log = logging.getLogger(__name__)

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the chunks back
]


class EventFormat(NamedTuple):
    """How a protocol writes a stream."""

    data: Callable[[bytes], bytes]
    """From a chunk's JSON to its event's."""
    error: bytes = b""
    """What goes before the data of an error."""
    end: bytes = b""


class EventStreamResponse(Response):
    """Made once there is a first chunk, so that an earlier error has its own status."""

    def __init__(
        self,
        feed: StreamBuffer,
        running: asyncio.Task[InferenceResult],
        framing: EventFormat,
        hold: MemoryReservation,
        headers: Mapping[str, str],
    ) -> None:
        super().__init__()
        self.raw_headers = [*_HEADERS, *((name.encode(), value.encode()) for name, value in headers.items())]
        self._feed, self._running, self._framing, self._hold = feed, running, framing, hold

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        trail: RequestTelemetry = scope["state"]["trail"]
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while (chunks := self._feed.take()) or not self._running.done():
                if chunks:
                    await send(
                        {"type": "http.response.body", "body": self._framed(chunks), "more_body": True}
                    )
                else:
                    await self._feed.news.wait()
            await send({"type": "http.response.body", "body": self._ending(trail)})
        except asyncio.CancelledError:
            last = self._failure(ItemLost("the stream was cut, because its gateway was stopped"), trail)
            await send({"type": "http.response.body", "body": last})
            raise
        finally:
            self._running.cancel()
            self._running.add_done_callback(lambda _: self._hold.set(0))

    def _framed(self, chunks: list[bytes]) -> bytes:
        return b"".join(b"data: %b\n\n" % self._framing.data(chunk) for chunk in chunks)

    def _ending(self, trail: RequestTelemetry) -> bytes:
        if error := self._running.exception():
            if not isinstance(error, BatchyardError):
                log.error("a stream failed", exc_info=error)
            return self._failure(as_public_error(error), trail)
        (reply,) = self._running.result().replies
        whole = [reply.answer] if reply.chunks is None else []  # a model that does not stream gives one chunk
        return self._framed(whole) + self._framing.end

    def _failure(self, error: BatchyardError, trail: RequestTelemetry) -> bytes:
        trail.fail(error)
        return b"%bdata: %b\n\n" % (self._framing.error, error_body(error))
