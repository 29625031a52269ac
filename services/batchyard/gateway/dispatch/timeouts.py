"""Explains a missed deadline, by asking Redis what the request was waiting for."""

import asyncio
import contextlib

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import BatchyardError, BrokerUnavailable
from batchyard.gateway.models.resolver import UNRESOLVED
from batchyard.gateway.requests import Deadline
from batchyard.gateway.telemetry.request import RequestTelemetry

LOCATE_SECONDS = 0.5
"""How long a request that has timed out may wait for Redis to say where its item was."""


async def timeout_error(
    deadline: Deadline,
    attempt: str | None,
    broker: GatewayClient,
    redis_error: str | None,
    telemetry: RequestTelemetry,
) -> BatchyardError:
    """Return the error for a request that got no answer. `attempt` is None if it was never sent."""
    reason = UNRESOLVED if attempt is None else None
    if attempt is not None and not redis_error:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOCATE_SECONDS):
                    reason = await _locate(attempt, broker, telemetry)
        except BrokerUnavailable as error:
            redis_error = str(error)
    if warning := broker.connections.server.warning:
        reason = f"{reason}; {warning}" if reason else warning
    missed = deadline.no_answer_error(redis_error or reason)
    return BrokerUnavailable(str(missed)) if redis_error else missed


async def _locate(attempt: str, broker: GatewayClient, telemetry: RequestTelemetry) -> str | None:
    telemetry.missed_at = where = await broker.locate(attempt)
    if where is None:
        return None
    if where.claimed:
        return f"it was still running in {where.stage}"
    return f"it was still waiting for {where.stage}, which is loading the model, busy or not running"
