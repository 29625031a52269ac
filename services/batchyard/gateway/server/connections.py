"""Bounds what a connection costs outside a route: in its headers, in a pipeline, and with an unread answer.

uvicorn has no such limits, so this extends its protocol.
"""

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
from batchyard.gateway.http.headers import stamps
from batchyard.gateway.http.transfer import TransferDeadline

MAX_URL_BYTES = 2**16 - 1
"""The most that httptools parses."""
MAX_HEADER_BYTES = 2**16
MAX_HEADERS = 256
MAX_CONNECTIONS = 16_384
MAX_BUFFERING = 256
"""How many connections may each keep more than a slice of what is not yet a request."""
SPARE_FILES = 128

_SLICE = 8192
"""The parser cannot be stopped, so it is given this much at a time."""


class UrlTooLong(TooLarge):
    status = 414


class HeadersTooLarge(TooLarge):
    status = 431


class ConnectionLimiter:
    """All connections. Each dictionary is an ordered set, oldest first."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.limit = min(MAX_CONNECTIONS, max(_allow_files() - SPARE_FILES, SPARE_FILES))
        self.everyone: set[LimitedHttpProtocol] = set()
        self.idle: dict[LimitedHttpProtocol, None] = {}
        """Those with no request under way, which make way for newcomers."""
        self.laden: dict[LimitedHttpProtocol, None] = {}

    async def run(self) -> None:
        """One look at all now and then is cheaper than timers that each request sets and cancels."""
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(min(self.patience / 4, 1))
            now = clock()
            for connection in list(self.everyone):
                connection.look(now)

    def forget(self, connection: "LimitedHttpProtocol") -> None:
        self.everyone.discard(connection)
        self.idle.pop(connection, None)
        self.laden.pop(connection, None)


def _allow_files() -> int:
    """The usual soft limit of 1,024 files would be the real limit on callers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + SPARE_FILES
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class _Flow(FlowControl):
    """Reads no further while requests wait their turn. uvicorn would, at each `receive`."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class LimitedHttpProtocol(HttpToolsProtocol):
    """It gives a request's `state` the future `hang_up`, and `has_arrived` once the body has come whole."""

    def __init__(self, crowd: ConnectionLimiter, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._crowd = crowd
        self._unparsed = memoryview(b"")
        self._undelivered = 0
        """About how many bytes the parser has taken since it last gave a head or some of a body."""
        self._in_head = self._in_body = self._is_parting = False
        self._running: RequestResponseCycle | None = None
        self._due: float | None = self.loop.time() + crowd.patience
        """When the caller must have sent its head, or the rest of a request that has been answered."""
        self._reader: TransferDeadline | None = None
        self._unsent = 0
        self._hang_up = self.loop.create_future()
        self.app_state = self.app_state | {"hang_up": self._hang_up}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        crowd = self._crowd
        while len(crowd.everyone) >= crowd.limit and crowd.idle:
            next(iter(crowd.idle))._drop()
        crowd.everyone.add(self)
        crowd.idle[self] = None
        if len(crowd.everyone) > crowd.limit:
            self._refuse(Overloaded(f"the gateway has {crowd.limit} requests open: try again shortly"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._crowd.forget(self)
        self._abandon()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self._is_parting and not self._running:  # refused, and only being drained
            self.transport.close()
        else:
            super().shutdown()

    def look(self, now: float) -> None:
        """Ends the connection if its caller has kept it waiting for too long."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if unsent := self._unsent:
            if self._reader is None or unsent > before:  # another answer
                self._reader = TransferDeadline(self._crowd.patience, now, -unsent)
            self._reader.note(-unsent, now)
            if now > self._reader.due:
                self._drop()
        elif self._due is None or self._running:
            return
        elif now > self._due and self._in_head and not self._is_parting:
            self._refuse(TooSlow(f"the headers did not come within {self._crowd.patience:g} s"))
        elif now > self._due:
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        if not self._is_parting:
            self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
            self._parse()

    def _parse(self) -> None:
        while self._unparsed and not self.pipeline:
            piece, self._unparsed = self._unparsed[:_SLICE], self._unparsed[_SLICE:]
            self._undelivered += len(piece)
            try:
                self.parser.feed_data(piece)
                if self._undelivered > _SLICE:
                    self._check_head()
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(piece[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._refuse(cause if isinstance(cause, BatchyardError) else _not_http(error))
            except BatchyardError as error:
                self._refuse(error)
        self._unparsed = self._unparsed or memoryview(b"")  # an empty view keeps all of its bytes alive
        laden = self._crowd.laden
        if self._unparsed or len(self.pipeline) > 16 or self._undelivered > _SLICE:
            laden[self] = None
            if len(laden) > MAX_BUFFERING:
                next(iter(laden))._drop()
        elif laden:
            laden.pop(self, None)

    def _check_head(self) -> None:
        headers = self.headers or ()
        if len(getattr(self, "url", b"")) > MAX_URL_BYTES:
            raise UrlTooLong(f"a URL may have {MAX_URL_BYTES} bytes: send long texts as JSON to /models/NAME")
        if (
            len(headers) > MAX_HEADERS
            or sum(len(name) + len(value) for name, value in headers) > MAX_HEADER_BYTES
            or self._undelivered > MAX_URL_BYTES + MAX_HEADER_BYTES + 2 * _SLICE  # one that has not ended
        ):
            raise HeadersTooLarge(
                f"a request may have {MAX_HEADERS} headers, of {MAX_HEADER_BYTES} bytes in all"
            )

    def _decline_upgrade(self, rest: memoryview) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and the parser would lose the body that follows."""
        lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._unparsed = memoryview(b"\r\n".join([*lines, b"", b"".join([rest, self._unparsed])]))
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._unset_keepalive_if_required()
        self._in_head, self._due = True, self.loop.time() + self._crowd.patience

    def on_headers_complete(self) -> None:
        if self._undelivered > _SLICE or len(self.headers) > MAX_HEADERS:
            self._check_head()
        if self.parser.get_method() == b"CONNECT":
            raise MalformedRequest("this is not a proxy")
        self._undelivered = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # else trailers, which no proxy has looked at, would pass for headers
            self._in_head, self._in_body, self._due = False, True, None

    def on_body(self, body: bytes) -> None:
        self._undelivered = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body, self._due, self._undelivered = False, None, 0
            super().on_message_complete()
            self.scope["state"]["has_arrived"] = True
            self.flow.resume_reading()  # or a hang-up after a large body would go unseen

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        self._crowd.idle.pop(self, None)
        wire = self.transport
        cycle.transport = SimpleNamespace(write=wire.write, is_closing=wire.is_closing, close=self._close)  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self._running = self._reader = None
        super().on_response_complete()
        if self._in_head or self._in_body:
            self._due = self.loop.time() + self._crowd.patience
        if self._in_head:
            self._unset_keepalive_if_required()
        if not self._running and self in self._crowd.everyone:
            self._crowd.idle[self] = None
        if (self._unparsed or self in self._crowd.laden) and not self.transport.is_closing():
            self._parse()

    def _refuse(self, error: BatchyardError) -> None:
        """Answers what no route will see. Requests ahead of it in a pipeline are answered, and it is not."""
        ahead = [self._running, *(cycle for cycle, _ in reversed(self.pipeline))] if self._running else []
        if self._in_body and self.cycle in ahead:  # the fault is in its body
            ahead.pop()
            if self.pipeline:
                self.pipeline.popleft()
        if ahead:
            ahead[-1].keep_alive = False
            self._is_parting, self._unparsed = True, memoryview(b"")
            return
        if not (self._in_body and self.cycle.response_started):
            response = error_response(
                error, getattr(self, "url", b"")[:100].decode("latin-1").partition("?")[0]
            )
            headers = dict(
                [*response.raw_headers, *stamps(secrets.token_hex(8), (), 0), (b"connection", b"close")]
            )
            lines = b"".join(b"%b: %b\r\n" % header for header in headers.items())
            self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[error.status], lines, bytes(response.body)))
        self._part()

    def _close(self) -> None:
        if self._in_head or self._in_body or self._is_parting or self.pipeline:
            self._part()
        else:
            self.transport.close()

    def _part(self) -> None:
        """To close on a caller that is still sending would reset the connection, and lose it the answer."""
        self._abandon()
        self._is_parting, self._due = True, self.loop.time() + self._crowd.patience
        self._undelivered = 0
        self._crowd.laden.pop(self, None)
        if not self.transport.is_closing():
            self._crowd.idle[self] = None
            self.transport.write_eof()
            self.flow.resume_reading()

    def _abandon(self) -> None:
        """uvicorn tells only the last request of a pipeline that its caller has gone."""
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        if not self._hang_up.done():
            self._hang_up.set_result(None)
        self._running, self._unparsed = None, memoryview(b"")
        self.pipeline.clear()

    def _drop(self) -> None:
        self._crowd.forget(self)
        self.transport.abort()


def _not_http(error: Exception) -> MalformedRequest:
    """The parser's own reasons are fixed phrases, which quote nothing."""
    reason = "its URL cannot be read" if isinstance(error, httptools.HttpParserCallbackError) else error
    return MalformedRequest(f"the request is not valid HTTP/1.1: {reason}")
