"""One gRPC call as its handler sees it: the caller's metadata, raw messages, and the status that ends it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import grpc
from msgspec.structs import replace

from batchyard.errors import BatchyardError, BreakerOpen, CallerLeft, DeadlineExceeded, Overloaded
from batchyard.gateway.http.errors import as_public_error
from batchyard.gateway.http.headers import read_caller, read_options, standard_headers
from batchyard.gateway.requests import RequestOptions
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.telemetry import logs

log = logging.getLogger(__name__)

DEADLINE_MARGIN_SECONDS = 0.05
"""A request times out this long before its call would, so that the caller learns what it was waiting for."""
MAX_ERROR_BYTES = 2000
"""A status travels as percent-encoded metadata, of which clients accept 8 KiB."""

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    415: grpc.StatusCode.INVALID_ARGUMENT,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    499: grpc.StatusCode.CANCELLED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
"""The status code for each HTTP status of a `BatchyardError`. Any other is INTERNAL."""


class GatewayStopping(BatchyardError):
    """This ends a long-lived stream during a drain, so that its caller opens another."""

    status = 503
    code = "gateway_stopping"

    def __init__(self) -> None:
        super().__init__(
            "this gateway is stopping: open a new stream, and send any unanswered requests again"
        )


class Rpc:
    """One call, of any kind. Its metadata is read as HTTP's headers are, and its messages are bytes."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self.headers = {
            name.encode(): value.encode() if isinstance(value, str) else value
            for name, value in context.invocation_metadata()
        }
        self.caller, self.telemetry = read_caller(self.headers.items()), RequestTelemetry(self.headers)
        self.trailers: dict[str, str] = {}
        """The trailing metadata that the call gets besides the standard headers."""
        self.cancelled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """This is done once the call has been cancelled, or its deadline has passed."""

    @property
    def peer(self) -> str:
        """The address and port of the caller's connection."""
        return str(self._context.peer())

    def options(self) -> RequestOptions:
        """Return the options in the metadata, with a timeout that ends before the call's deadline."""
        options = read_options(self.headers.items())
        if (remaining := self._context.time_remaining()) is None:
            return options
        timeout = max(remaining - min(DEADLINE_MARGIN_SECONDS, remaining / 10), 0.001)
        return replace(options, timeout=min(options.timeout, round(timeout, 3)))

    def why_cancelled(self) -> BatchyardError:
        """Tell a missed deadline from a hang-up. gRPC cancels the handler for both."""
        remaining = self._context.time_remaining()
        if remaining is not None and remaining < DEADLINE_MARGIN_SECONDS:
            return DeadlineExceeded("the call's deadline has passed")
        return CallerLeft("the call was cancelled")

    def read(self) -> asyncio.Task[bytes | None]:
        """Start to receive a message. The result is None if the caller has no more, or has left.

        gRPC cannot take back a read, so the task must not be cancelled. It ends when the call does.
        """
        return asyncio.create_task(self._read())

    async def write(self, message: bytes) -> None:
        """Send a message, and wait until the caller's flow control has let all of it through."""
        if not await asyncio.shield(self._write(message)):
            raise self.why_cancelled()

    def end(self, error: BatchyardError | None) -> None:
        """Set the status and the trailing metadata, which are sent when the handler returns."""
        telemetry = self.telemetry
        telemetry.mark_answer_started()
        standard = standard_headers(
            telemetry.request_id, telemetry.timings, telemetry.latency, telemetry.revision
        )
        trailers = {name.decode(): value.decode() for name, value in standard} | self.trailers
        if error:
            self._context.set_code(_CODES.get(error.status, grpc.StatusCode.INTERNAL))
            self._context.set_details(error_text(error))
            trailers |= error_fields(error)
            if seconds := trailers.get("retry-after"):  # A client's retry policy reads this one.
                trailers["grpc-retry-pushback-ms"] = f"{seconds}000"
        self._context.set_trailing_metadata(tuple(trailers.items()))

    async def _read(self) -> bytes | None:
        with suppress(grpc.aio.BaseError):
            if isinstance(message := await self._context.read(), bytes):
                return message
        return None

    async def _write(self, message: bytes) -> bool:
        with suppress(grpc.aio.BaseError):
            await self._context.write(message)
            return True
        return False


Handler = Callable[[Rpc], Awaitable[None]]


def service_handler(service: str, handlers: Mapping[str, Handler]) -> Any:
    """Return gRPC's handler for a service's methods.

    Every method is registered as a stream in both directions, which looks the same on the wire. Otherwise
    gRPC would receive a whole request before its key is checked, and hold a response outside the budget.
    """
    methods = {
        name: grpc.stream_stream_rpc_method_handler(_with_status(each)) for name, each in handlers.items()
    }
    return grpc.method_handlers_generic_handler(service, methods)


def _with_status(handler: Handler) -> Callable[[object, Any], Awaitable[None]]:
    async def handle(_: object, context: Any) -> None:
        rpc = Rpc(context)
        logs.request_id.set(rpc.telemetry.request_id)
        # On Python 3.11 Redis's client can swallow a cancellation, so this task only watches for one.
        handling = asyncio.ensure_future(handler(rpc))
        try:
            await asyncio.wait([handling])
            handling.result()
        except asyncio.CancelledError:
            rpc.cancelled.set_result(None)
            handling.cancel()
            await asyncio.gather(handling, return_exceptions=True)
            raise
        except Exception as error:
            rpc.end(report(error))
        else:
            rpc.end(None)

    return handle


def report(error: Exception) -> BatchyardError:
    """Return the error for the caller, and log one that was not written for callers."""
    if not isinstance(error, BatchyardError):
        log.error("a request failed", exc_info=error)
    return as_public_error(error)


def error_text(error: BatchyardError) -> str:
    return str(error).encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore") or error.code


def error_fields(error: BatchyardError) -> dict[str, str]:
    """Return the error's code and, if waiting would help, the seconds to wait."""
    fields = {"batchyard-error-code": error.code}
    if isinstance(error, Overloaded | BreakerOpen):
        fields["retry-after"] = str(error.retry_after)
    return fields
