"""Answers `grpc.health.v1`, for Kubernetes' probes, load balancers and clients."""

import asyncio
from contextlib import suppress
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from batchyard.errors import BrokerUnavailable, UnknownModel
from batchyard.gateway.budget import MemoryBudget
from batchyard.gateway.grpc import messages
from batchyard.gateway.grpc.open_calls import OpenCallLimiter
from batchyard.gateway.grpc.rpc import GatewayStopping, Handler, Rpc
from batchyard.gateway.grpc.uploads import UploadLimiter
from batchyard.gateway.service import InferenceService

SERVICE = "grpc.health.v1.Health"
POLL_SECONDS = 0.5
MAX_WATCHES = 2048
"""Watches need no key and never end, so they may have only a part of the server's calls."""
UPLOADS, WAITING_BYTES = 2, 16 * 2**20
"""Health checks need no key, so they have turns and a budget of their own, and take none from inference."""


class HealthService:
    """Reports SERVING while `/readyz` would succeed, until the gateway is told to stop.

    The library's own servicer does not fit: its watches would never end, and so would hold up every drain.
    """

    def __init__(self, service: InferenceService, draining: asyncio.Future[None]) -> None:
        self._service, self._draining = service, draining
        self._uploads = UploadLimiter(service, UPLOADS, MemoryBudget(WAITING_BYTES))
        self._watches = OpenCallLimiter(MAX_WATCHES, "health watches")
        self.is_stopping = False
        """Whether the gateway has had its signal to stop. It still takes calls until `draining` is done."""

    def handlers(self) -> dict[str, Handler]:
        return {"Check": self._check, "Watch": self._watch}

    async def is_ready(self) -> bool:
        with suppress(BrokerUnavailable):
            await self._service.registry.require_readable()
            return not self.is_stopping
        return False

    async def _check(self, rpc: Rpc) -> None:
        request = await self._uploads.receive_small(rpc, HealthCheckRequest)
        response = await self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise UnknownModel(
                f"there is no service {request.service[:80]!r}: ask for {messages.SERVICE}, or none"
            )
        await rpc.write(response.SerializeToString())

    async def _watch(self, rpc: Rpc) -> None:
        request, last = await self._uploads.receive_small(rpc, HealthCheckRequest), None
        with self._watches.holding(rpc.caller):
            while True:
                if (response := await self._status(request.service)) != last:
                    await rpc.write((last := response).SerializeToString())
                elif self._draining.done():
                    raise GatewayStopping
                await asyncio.wait([self._draining], timeout=POLL_SECONDS)

    async def _status(self, service: str) -> Any:
        if service not in ("", messages.SERVICE):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if await self.is_ready() else "NOT_SERVING")
