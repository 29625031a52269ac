"""Runs the gRPC server beside the HTTP one, and drains it on the same schedule."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from functools import partial

import grpc

from batchyard.errors import Unauthorized
from batchyard.gateway.grpc import health, messages
from batchyard.gateway.grpc.methods import UnaryMethods
from batchyard.gateway.grpc.rpc import Handler, Rpc, service_handler
from batchyard.gateway.grpc.streams import StreamMethod
from batchyard.gateway.grpc.uploads import WINDOW_BYTES
from batchyard.gateway.service import InferenceService
from batchyard.settings import Settings

log = logging.getLogger(__name__)

MAX_CALLS = 4096
MAX_CONNECTIONS = 4096
MAX_FRAME_BYTES = 2**20
MAX_METADATA_BYTES = 2**16
OVERSIZE_BYTES = 2**20
"""A message may exceed the limit by this much and still get our error. gRPC refuses a larger one unread."""
PING_SECONDS = 60
MIN_CLIENT_PING_SECONDS = 5


@contextlib.asynccontextmanager
async def serving(service: InferenceService, host: str, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Serve gRPC. The drain starts when `stopping` is set, and leaving the block waits for its end."""
    settings, draining = service.settings, asyncio.get_running_loop().create_future()
    checks = health.HealthService(service, draining)
    methods = UnaryMethods(service, checks).handlers() | {"ModelStreamInfer": StreamMethod(service, draining)}
    services = {messages.SERVICE: methods, health.SERVICE: checks.handlers()}
    handlers = [
        service_handler(name, _only_over_ipv4(each) if host == "0.0.0.0" else each)
        for name, each in services.items()
    ]
    server = grpc.aio.server(handlers=handlers, options=_options(settings), maximum_concurrent_rpcs=MAX_CALLS)
    for log_handler in logging.getLogger().handlers:
        log_handler.addFilter(_is_not_about_a_caller_that_left)
    address = f"{f'[{host}]' if ':' in host else host}:{settings.grpc_port}"
    server.add_insecure_port(address)
    await server.start()
    log.info("serving gRPC on %s", address)

    async def drain() -> None:
        await stopping.wait()
        checks.is_stopping = True
        await asyncio.sleep(settings.lame_duck_seconds)
        stopped = asyncio.create_task(server.stop(settings.drain_seconds))
        # Clients are told to go away before their streams end, so that they open new ones elsewhere.
        await asyncio.sleep(0)
        draining.set_result(None)
        await stopped

    drained = asyncio.create_task(drain())
    try:
        yield
    finally:
        stopping.set()
        await drained


def _only_over_ipv4(handlers: Mapping[str, Handler]) -> dict[str, Handler]:
    """Refuse the callers that could not reach HTTP, because gRPC always takes `0.0.0.0` to include IPv6."""

    async def check(handler: Handler, rpc: Rpc) -> None:
        if not rpc.peer.startswith("ipv4:"):
            raise Unauthorized("this gateway serves only IPv4: to add IPv6, start it with the host ::")
        await handler(rpc)

    return {name: partial(check, each) for name, each in handlers.items()}


def _is_not_about_a_caller_that_left(record: logging.LogRecord) -> bool:
    """Drop the traceback that gRPC logs when a caller leaves just as its status is being sent."""
    error = record.exc_info[1] if record.exc_info else None
    return not (record.name.startswith("grpc") and isinstance(error, grpc.aio.InternalError))


def _options(settings: Settings) -> list[tuple[str, int]]:
    seconds = {
        "grpc.server_handshake_timeout_ms": settings.stuck_seconds,
        "grpc.max_connection_idle_ms": settings.keep_alive_seconds,
        "grpc.max_connection_age_ms": settings.grpc_connection_seconds,
        "grpc.keepalive_time_ms": PING_SECONDS,
        "grpc.http2.min_ping_interval_without_data_ms": MIN_CLIENT_PING_SECONDS,
    }
    options = {name: round(1000 * each) for name, each in seconds.items()} | {
        "grpc.so_reuseport": 0,  # Otherwise a second gateway would silently share the port.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.max_allowed_incoming_connections": MAX_CONNECTIONS,
        # By default, gRPC starts to cancel calls at random once a burst has brought a thousand.
        "grpc.server.max_pending_requests": MAX_CALLS,
        "grpc.server.max_pending_requests_hard_limit": MAX_CALLS,
        "grpc.max_metadata_size": MAX_METADATA_BYTES,
        "grpc.max_receive_message_length": settings.max_body_bytes + OVERSIZE_BYTES,
        # The probe would widen every call's window, and with it the memory of messages that are not read yet.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": WINDOW_BYTES,
        "grpc.http2.max_frame_size": MAX_FRAME_BYTES,
    }
    return [(name, min(value, 2**31 - 1)) for name, value in options.items()]
