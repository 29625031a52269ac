"""The gateway's copy of the registry. It stands in while Redis is away, and is put back if Redis loses it."""

import asyncio
import contextlib
import math
import time

from batchyard.broker.intake import Intake
from batchyard.errors import BrokerUnavailable
from batchyard.logs import Trouble
from batchyard.registry.naming import Catalog

FOLLOW_SECONDS = 1


class Mirror:
    """Redis refuses items addressed from a stale copy, so it may lag."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self.catalog: Catalog | None = None
        self._read_at = -math.inf
        self._reading = asyncio.Lock()
        self._trouble = Trouble("reading the registry")

    async def run(self) -> None:
        while True:
            with self._trouble:
                await self.refresh()
            await asyncio.sleep(FOLLOW_SECONDS)

    async def recent(self, max_age: float) -> Catalog:
        """No older than that if Redis can be reached, and otherwise as it was."""
        if time.monotonic() - self._read_at >= max_age and not self._trouble.error:
            with contextlib.suppress(BrokerUnavailable):
                await self.refresh()
        return self.catalog or await self.refresh()

    async def refresh(self) -> Catalog:
        """Of many callers that find it changed, one reads it."""
        version = await self._intake.version()
        async with self._reading:
            if self.catalog is None or self.catalog.version != version:
                registry = await self._intake.registry()
                if registry is None:
                    raise BrokerUnavailable(
                        "the list of models has not been published yet: is the operator running?"
                    )
                self.catalog = Catalog(*registry)
        self._read_at = time.monotonic()
        return self.catalog
