"""Provides an HTTP client that never retries, and is cheap enough to overload a server on shared cores."""

import asyncio
import time
from collections.abc import Mapping
from typing import Self, cast

import httptools

from benchmarks.faults.outcomes import Outcome
from benchmarks.load import REQUEST_TIMEOUT_SECONDS, CheckedRequest

IDLE_SECONDS = 30
"""How long an idle connection is reused. The server would close it only later."""
MAX_CONNECTIONS = 8000


class _ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[tuple[int, dict[bytes, bytes], bytes]] | None = None
        self.used_at = 0.0

    def send(self, raw_request: bytes) -> asyncio.Future[tuple[int, dict[bytes, bytes], bytes]]:
        self._headers, self._chunks = dict[bytes, bytes](), list[bytes]()
        self._reply = asyncio.get_running_loop().create_future()
        self.transport.write(raw_request)
        return self._reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionError(f"the connection ended: {error}"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result((self._parser.get_status_code(), self._headers, b"".join(self._chunks)))
        if not self._parser.should_keep_alive():
            self.transport.close()


class RawHttpClient:
    """Sends requests over a pool of keep-alive connections, from one event loop."""

    def __init__(self, port: int, headers: Mapping[str, str] | None = None) -> None:
        self._port = port
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        self._idle: list[_ClientConnection] = []
        self.open = 0
        """The number of requests that are in flight."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    async def send(self, request: CheckedRequest, due: float) -> Outcome:
        """Send a request that was due at `due`. A network error is returned as an outcome with status 0."""
        head = (
            f"POST /models/{request.model} HTTP/1.1\r\nhost: 127.0.0.1\r\n{self._headers}"
            f"content-type: {request.content_type}\r\ncontent-length: {len(request.body)}\r\n\r\n"
        )
        connection, sent = None, float("inf")
        self.open += 1
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                connection = await self._connect()
                sent = time.perf_counter()
                status, headers, body = await connection.send(head.encode() + request.body)
            connection.used_at = answered = time.perf_counter()
            self._idle.append(connection)
            connection = None
        except OSError as error:
            return Outcome(request, due, sent, time.perf_counter(), 0, repr(error).encode())
        finally:
            self.open -= 1
            if connection:
                connection.transport.abort()
        timing, retry_after = (headers.get(name, b"").decode() for name in (b"server-timing", b"retry-after"))
        return Outcome(request, due, sent, answered, status, body, timing, retry_after)

    async def _connect(self) -> _ClientConnection:
        while self._idle:
            connection = self._idle.pop()
            if (
                not connection.transport.is_closing()
                and time.perf_counter() < connection.used_at + IDLE_SECONDS
            ):
                return connection
            connection.transport.abort()
        if self.open > MAX_CONNECTIONS:
            raise ConnectionError(f"not sent, since {MAX_CONNECTIONS} requests are open")
        _, connection = await asyncio.get_running_loop().create_connection(
            _ClientConnection, "127.0.0.1", self._port
        )
        return connection
