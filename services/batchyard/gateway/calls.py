"""What a protocol's translation needs from a request, whether the request came over HTTP or gRPC."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from batchyard.gateway.requests import InferenceRequest, InferenceResult, Render
from batchyard.gateway.service import InferenceService, RequestContext

T = TypeVar("T")

INLINE_BYTES = 2**16
"""Up to this many bytes are parsed or rendered on the event loop. More would delay the other requests."""
LARGE_BYTES = 4 * 2**20
"""Work on more bytes runs one call at a time. That bounds its copies, and smaller work never waits for it."""

_threads, _large_thread = ThreadPoolExecutor(2, "parser"), ThreadPoolExecutor(1, "large-parser")


class ModelCall:
    """One request that runs a model. A transport's subclass reads its body, and sends its response.

    This class keeps the request's headers and body in the memory budget, and moves work on large ones off the
    event loop.
    """

    def __init__(self, service: InferenceService, context: RequestContext, head_bytes: int) -> None:
        self.service, self.context = service, context
        self._head_bytes, self._body_bytes = head_bytes, 0
        context.overhead_bytes = head_bytes

    async def translate(self, function: Callable[[], T], extra_bytes: int = 0) -> T:
        """Run a function that works on the parsed body, and makes about `extra_bytes` more of it.

        The protocol keeps the parsed body until it answers, so the body's size stays reserved.
        """
        self.context.overhead_bytes = self._head_bytes + self._body_bytes
        return await offload(self._body_bytes + extra_bytes, function)

    async def convert(self, result: InferenceResult, function: Callable[[InferenceResult], T]) -> T:
        """Run a function that works on the answers."""
        return await offload(result.answer_bytes, function, result)

    async def answer(self, request: InferenceRequest, respond: Render[T]) -> T:
        """Run the model and `respond`. If a canary's answers do not fit, the serving revision answers."""
        return await self.context.answer(request, respond)


async def offload(nbytes: int, function: Callable[..., T], *arguments: object) -> T:
    """Call a function that works on `nbytes` of data, on a thread if that is much."""
    if nbytes <= INLINE_BYTES:
        return function(*arguments)
    executor = _large_thread if nbytes > LARGE_BYTES else _threads
    return await asyncio.get_running_loop().run_in_executor(executor, function, *arguments)
