"""Limits what a connection can cost where no route can see it. The application also runs without this.

uvicorn puts no bound on the size or the time of a request's headers, on pipelined requests, on an answer that
is never read, or on idle connections. This layer adds those bounds, as a subclass of uvicorn's httptools
protocol that is passed in its `http` setting. The subclass uses no private member, but uvicorn does not
document the protocol's attributes either, so pyproject.toml puts an upper bound on uvicorn's version.
"""

from __future__ import annotations

import asyncio
import contextlib
import resource
import secrets
from collections import deque
from types import SimpleNamespace
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from batchyard.errors import BatchyardError, MalformedRequest, Overloaded, TooLarge, TooSlow
from batchyard.gateway.http.errors import error_response
from batchyard.gateway.http.headers import standard_headers
from batchyard.gateway.http.transfer import TransferDeadline

MAX_URL_BYTES = 2**16 - 1
"""This is the longest URL that httptools can parse."""
MAX_HEADER_BYTES = 2**16
MAX_HEADERS = 256
MAX_CONNECTIONS = 16_384
MAX_BUFFERING = 256
"""How many connections may hold long unfinished headers or a backlog of pipelined requests."""
SPARE_FILES = 128
"""How many file descriptors are kept for other uses than connections."""

_SLICE = 8192
"""The parser cannot be paused, so it is fed this many bytes at a time."""
_SHORT_PIPELINE = 16


class UrlTooLong(TooLarge):
    status = 414


class HeadersTooLarge(TooLarge):
    status = 431


class ConnectionLimiter:
    """Tracks all connections, on the event loop. It caps their number, and times out those that stall."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        """The seconds for which a caller may keep the gateway waiting."""
        self.limit = min(MAX_CONNECTIONS, max(_raise_file_limit() - SPARE_FILES, SPARE_FILES))
        self._all: set[LimitedHttpProtocol] = set()
        # These two dictionaries are ordered sets, with the oldest connection first.
        self._idle: dict[LimitedHttpProtocol, None] = {}
        self._buffering: dict[LimitedHttpProtocol, None] = {}

    async def run(self) -> None:
        """Check every connection periodically, which is cheaper than a timer for each request."""
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(min(self.timeout / 4, 1))
            now = clock()
            for connection in list(self._all):
                connection.check_deadlines(now)

    def add(self, connection: LimitedHttpProtocol) -> bool:
        """Add a connection, dropping idle ones to make room. Return whether it is within the limit."""
        while len(self._all) >= self.limit and self._idle:
            next(iter(self._idle)).drop()
        self._all.add(connection)
        self._idle[connection] = None
        return len(self._all) <= self.limit

    def remove(self, connection: LimitedHttpProtocol) -> None:
        self._all.discard(connection)
        self._idle.pop(connection, None)
        self._buffering.pop(connection, None)

    def set_idle(self, connection: LimitedHttpProtocol, is_idle: bool) -> None:
        if not is_idle:
            self._idle.pop(connection, None)
        elif connection in self._all:
            self._idle[connection] = None

    def set_buffering(self, connection: LimitedHttpProtocol, is_buffering: bool) -> None:
        if not is_buffering:
            self._buffering.pop(connection, None)
            return
        self._buffering[connection] = None
        if len(self._buffering) > MAX_BUFFERING:
            next(iter(self._buffering)).drop()

    def is_buffering(self, connection: LimitedHttpProtocol) -> bool:
        return connection in self._buffering


def _raise_file_limit() -> int:
    """Raise the soft limit on open files, which is often only 1,024, and return the limit to work with."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + SPARE_FILES
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class _PipelineFlowControl(FlowControl):
    """Keeps reading paused while pipelined requests wait. uvicorn would resume it at every `receive`."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class LimitedHttpProtocol(HttpToolsProtocol):
    """One connection, within the limits. uvicorn calls a request and its response a cycle.

    It also puts two hints in each request's ASGI state, which save the application a task and a timer:
    the future `disconnected`, and `body_has_arrived` once the whole body has been received.
    """

    def __init__(self, limiter: ConnectionLimiter, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._limiter = limiter
        self._unparsed = memoryview(b"")
        self._parser_bytes = 0
        """About how many bytes the parser has taken since it last produced a head or a piece of a body."""
        self._in_head = self._in_body = False
        self._is_draining = False
        """Whether the connection is ending, so that whatever else the caller sends is discarded."""
        self._running: RequestResponseCycle | None = None
        self._read_deadline: float | None = self.loop.time() + limiter.timeout
        """When the caller must have sent its head, or the rest of a request that is already answered."""
        self._write_deadline: TransferDeadline | None = None
        self._written = 0
        """The bytes of responses that the transport has been given, including those that it still holds."""
        self._disconnected = self.loop.create_future()
        self.app_state = self.app_state | {"disconnected": self._disconnected}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        if not self._limiter.add(self):
            self._reject(
                Overloaded(f"the gateway has {self._limiter.limit} requests open: try again shortly")
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.remove(self)
        self._abandon_requests()
        self._cancel_keep_alive()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._is_draining and not self._running:
            self.transport.close()
        else:
            super().shutdown()

    def drop(self) -> None:
        self._limiter.remove(self)
        self.transport.abort()

    def check_deadlines(self, now: float) -> None:
        """End the connection if its caller is too slow to read its answer or to send its request."""
        if unsent := self.transport.get_write_buffer_size():
            if self._write_deadline is None:
                self._write_deadline = TransferDeadline(self._limiter.timeout, now, self._written - unsent)
            self._write_deadline.record_progress(self._written - unsent, now)
            if now > self._write_deadline.at:
                self.drop()
            return
        self._write_deadline = None
        if self._read_deadline is not None and now > self._read_deadline and not self._running:
            if self._in_head and not self._is_draining:
                self._reject(TooSlow(f"the headers did not come within {self._limiter.timeout:g} s"))
            else:
                self.transport.close()

    def data_received(self, data: bytes) -> None:
        if not self._is_draining:
            self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
            self._parse()
        if len(data) > _SLICE and (self._is_draining or (self._in_body and not self._running)):
            self._yield_to_other_connections()

    def _yield_to_other_connections(self) -> None:
        """Read no more in this pass of the event loop, which would otherwise discard megabytes at once."""
        self.flow.pause_reading()
        self.loop.call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _parse(self) -> None:
        """Feed the parser in slices, and stop as soon as a pipelined request is waiting for its turn."""
        while self._unparsed and not self.pipeline:
            piece, self._unparsed = self._unparsed[:_SLICE], self._unparsed[_SLICE:]
            self._parser_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
                if self._parser_bytes > _SLICE:
                    self._check_head()
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(piece[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._reject(cause if isinstance(cause, BatchyardError) else _invalid_http(error))
            except BatchyardError as error:
                self._reject(error)
        self._unparsed = self._unparsed or memoryview(b"")  # Even an empty view keeps its buffer alive.
        has_backlog = bool(self._unparsed) or len(self.pipeline) > _SHORT_PIPELINE
        self._limiter.set_buffering(self, has_backlog or self._parser_bytes > _SLICE)

    def _check_head(self) -> None:
        headers = self.headers or ()
        if len(getattr(self, "url", b"")) > MAX_URL_BYTES:
            raise UrlTooLong(f"a URL may have {MAX_URL_BYTES} bytes: send long texts as JSON to /models/NAME")
        has_endless_header = self._parser_bytes > MAX_URL_BYTES + MAX_HEADER_BYTES + 2 * _SLICE
        if (
            len(headers) > MAX_HEADERS
            or sum(len(name) + len(value) for name, value in headers) > MAX_HEADER_BYTES
            or has_endless_header
        ):
            raise HeadersTooLarge(
                f"a request may have {MAX_HEADERS} headers, of {MAX_HEADER_BYTES} bytes in all"
            )

    def _decline_upgrade(self, rest: memoryview) -> None:
        """Parse the request again without its `Upgrade` header.

        Java's client and `curl --http2` offer HTTP/2 in that header, and the parser would skip their body.
        """
        lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._unparsed = memoryview(b"\r\n".join([*lines, b"", b"".join([rest, self._unparsed])]))
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._cancel_keep_alive()
        self._in_head, self._read_deadline = True, self.loop.time() + self._limiter.timeout

    def on_headers_complete(self) -> None:
        if self._parser_bytes > _SLICE or len(self.headers) > MAX_HEADERS:
            self._check_head()
        if self.parser.get_method() == b"CONNECT":
            raise MalformedRequest("this is not a proxy")
        self._parser_bytes = 0
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        if not self.pipeline:  # uvicorn has started the request, and has not queued it.
            self._on_request_started(self.cycle)
        self.headers = []  # Otherwise trailers, which no proxy has checked, would be added to the headers.
        self._in_head, self._in_body, self._read_deadline = False, True, None

    def on_body(self, body: bytes) -> None:
        self._parser_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body, self._read_deadline, self._parser_bytes = False, None, 0
            super().on_message_complete()
            self.scope["state"]["body_has_arrived"] = True
            self.flow.resume_reading()  # Otherwise a disconnect after a large body would go unnoticed.

    def on_response_complete(self) -> None:
        self._running = self._write_deadline = None
        if self.pipeline and not self.transport.is_closing():  # uvicorn is about to start the next request.
            self._on_request_started(self.pipeline[-1][0])
        super().on_response_complete()
        if self._in_head or self._in_body:
            self._read_deadline = self.loop.time() + self._limiter.timeout
        if self._in_head:
            self._cancel_keep_alive()
        if not self._running:
            self._limiter.set_idle(self, True)
        if (self._unparsed or self._limiter.is_buffering(self)) and not self.transport.is_closing():
            self._parse()

    def _on_request_started(self, cycle: RequestResponseCycle) -> None:
        self._running = cycle
        self._limiter.set_idle(self, False)
        # The cycle gets a stand-in for the transport, so that it goes through `_write` and `_close`.
        is_closing = self.transport.is_closing
        cycle.transport = SimpleNamespace(write=self._write, is_closing=is_closing, close=self._close)  # type: ignore[assignment]

    def _write(self, data: bytes) -> None:
        self._written += len(data)
        self.transport.write(data)

    def _cancel_keep_alive(self) -> None:
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()
            self.timeout_keep_alive_task = None

    def _reject(self, error: BatchyardError) -> None:
        """Send an error for a request that no route will answer, and end the connection.

        If earlier requests of a pipeline are unanswered, they get their answers, and this one gets none.
        """
        earlier = [self._running, *(cycle for cycle, _ in reversed(self.pipeline))] if self._running else []
        if self._in_body and self.cycle in earlier:  # The fault is in the body of the newest cycle.
            earlier.pop()
            if self.pipeline:
                self.pipeline.popleft()
        if earlier:
            earlier[-1].keep_alive = False
            self._is_draining, self._unparsed = True, memoryview(b"")
            return
        if not (self._in_body and self.cycle.response_started):
            path = getattr(self, "url", b"")[:100].decode("latin-1").partition("?")[0]
            self.transport.write(_raw_error_response(error, path))
        self._drain_and_close()

    def _close(self) -> None:
        if self._in_head or self._in_body or self._is_draining or self.pipeline:
            self._drain_and_close()
        else:
            self.transport.close()

    def _drain_and_close(self) -> None:
        """Close our half of the connection, and discard the caller's bytes until it closes or times out.

        Closing both halves while the caller is still sending would reset the connection, and lose the answer.
        """
        self._abandon_requests()
        self._is_draining, self._read_deadline = True, self.loop.time() + self._limiter.timeout
        self._parser_bytes = 0
        self._limiter.set_buffering(self, False)
        if not self.transport.is_closing():
            self._limiter.set_idle(self, True)
            self.transport.write_eof()
            self.flow.resume_reading()

    def _abandon_requests(self) -> None:
        """Tell the running request that its caller has left. uvicorn tells only a pipeline's last request."""
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        if not self._disconnected.done():
            self._disconnected.set_result(None)
        self._running, self._unparsed = None, memoryview(b"")
        self.pipeline.clear()


def _raw_error_response(error: BatchyardError, path: str) -> bytes:
    response = error_response(error, path)
    added = [*standard_headers(secrets.token_hex(8), (), 0), (b"connection", b"close")]
    lines = b"".join(b"%b: %b\r\n" % header for header in dict([*response.raw_headers, *added]).items())
    return b"%b%b\r\n%b" % (STATUS_LINE[error.status], lines, bytes(response.body))


def _invalid_http(error: Exception) -> MalformedRequest:
    """Return the error for bytes that do not parse. The parser's reasons are fixed, and quote no input."""
    reason = "its URL cannot be read" if isinstance(error, httptools.HttpParserCallbackError) else error
    return MalformedRequest(f"the request is not valid HTTP/1.1: {reason}")
