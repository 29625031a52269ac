"""Limits the memory that gRPC holds for messages that are still arriving."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any
from weakref import WeakValueDictionary

from batchyard.errors import TooLarge, TooSlow
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.grpc import messages
from batchyard.gateway.grpc.messages import Message
from batchyard.gateway.grpc.open_calls import share_of_one_key
from batchyard.gateway.grpc.rpc import Rpc
from batchyard.gateway.service import InferenceService

WINDOW_BYTES = 2**17
"""How much of a call's message its caller may send before the gateway asks for it."""


class UploadLimiter:
    """Receives the message of each unary call, for at most `limit` calls at a time.

    gRPC shows nothing of a message until all of it has arrived, so each may have the largest size that
    is allowed. A call that waits for its turn holds one flow-control window, which is counted in `budget`.
    One connection gets at most half of the turns, and one key three quarters, so neither stalls the others.
    """

    def __init__(self, service: InferenceService, limit: int, budget: MemoryBudget) -> None:
        self._service, self._budget, self._turns = service, budget, asyncio.Semaphore(limit)
        self._turns_per_peer, self._turns_per_key = max(limit // 2, 1), share_of_one_key(limit)
        self._by_peer: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._by_key: WeakValueDictionary[str | None, asyncio.Semaphore] = WeakValueDictionary()

    async def receive(self, rpc: Rpc) -> bytes:
        needed = (
            self._by_peer.setdefault(rpc.peer, asyncio.Semaphore(self._turns_per_peer)),
            self._by_key.setdefault(rpc.caller.key_digest, asyncio.Semaphore(self._turns_per_key)),
            self._turns,
        )
        async with AsyncExitStack() as held:
            window = MemoryReservation(self._budget)
            held.callback(window.release)
            if any(turns.locked() for turns in needed):
                window.grow_to(WINDOW_BYTES)
            for turns in needed:
                await held.enter_async_context(turns)
            return await self._read(rpc)

    async def receive_small(self, rpc: Rpc, kind: Any) -> Message:
        """Receive and parse a request that holds no tensors, and so is too small to count in the budget."""
        if len(data := await self.receive(rpc)) > messages.UNCOUNTED_BYTES:
            raise TooLarge(f"a {kind.DESCRIPTOR.name} may have {messages.UNCOUNTED_BYTES} bytes")
        return messages.parse(kind, data, self._service.settings)

    async def _read(self, rpc: Rpc) -> bytes:
        seconds = self._service.settings.stuck_seconds
        try:
            async with asyncio.timeout(seconds):
                message = await asyncio.shield(rpc.read())
        except TimeoutError:
            raise TooSlow(f"the message did not arrive within {seconds:g} s") from None
        if message is None:
            raise rpc.why_cancelled()
        return message
