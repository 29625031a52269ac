"""The gateway's copy of the registry. It stands in while Redis is away, and is put back if Redis loses it."""

import asyncio
import logging
from collections.abc import Callable

from batchyard.broker.gateway_client import GatewayClient
from batchyard.errors import BrokerUnavailable
from batchyard.registry.naming import RegistrySnapshot
from batchyard.telemetry.logs import SuppressAndLogOnce

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 1
RETRY_SECONDS = 0.2


class RegistryCache:
    """Redis refuses items addressed from a stale copy, so it may lag."""

    def __init__(self, intake: GatewayClient) -> None:
        self._intake = intake
        self.catalog: RegistrySnapshot | None = None
        self.on_change: Callable[[RegistrySnapshot], None] = lambda _: None
        self._reading: asyncio.Task[None] | None = None
        self._trouble = SuppressAndLogOnce("reading the registry")

    @property
    def error(self) -> str | None:
        """Why the last read failed, if it did."""
        return self._trouble.error

    async def run(self) -> None:
        while True:
            await self._read()
            await asyncio.sleep(RETRY_SECONDS if self.error else FOLLOW_SECONDS)

    async def latest(self) -> RegistrySnapshot:
        """As it is now, or as it was if Redis is away."""
        if not self.error:
            await self._read()
        return self.catalog or await self.refresh()

    async def refresh(self) -> RegistrySnapshot:
        await self._read()
        if self.error or self.catalog is None:
            raise BrokerUnavailable(self.error)
        return self.catalog

    async def _read(self) -> None:
        """Waits for a read that began after this call. All who ask meanwhile share it."""
        if self._reading and not self._reading.done():
            await asyncio.shield(self._reading)
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._follow())
        await asyncio.shield(self._reading)

    async def _follow(self) -> None:
        with self._trouble:
            version = await self._intake.registry_version()
            if self.catalog and version is None:
                log.warning("Redis has lost the registry: putting it back")
                await self._intake.restore_registry()
            elif self.catalog is None or self.catalog.version != version:
                registry = await self._intake.read_registry()
                if registry is None:
                    raise BrokerUnavailable(
                        "the list of models has not been published yet: is the operator running?"
                    )
                self.catalog = RegistrySnapshot(*registry)
                self.on_change(self.catalog)
