"""Hands the chunks of a streamed answer to the protocol that sends them."""

import asyncio

from batchyard.gateway.dispatch.chunks import StreamBuffer
from batchyard.gateway.requests import InferenceResult


class InferenceStream:
    """The chunks of one answer, in order. Closing the request's context stops the stream."""

    def __init__(
        self, chunks: StreamBuffer, task: asyncio.Task[InferenceResult], truncated: list[int]
    ) -> None:
        self._chunks, self._task, self._has_ended = chunks, task, False
        self.truncated = truncated
        """The positions of the truncated inputs. They are known only for a model that does not stream."""

    async def read(self) -> list[bytes]:
        """Wait for the next chunks, and return their JSON. Return [] at the end, or raise what ended it."""
        while not (chunks := self._chunks.take()) and not self._task.done():
            await self._chunks.changed.wait()
        if chunks or self._has_ended:
            return chunks
        (reply,) = self._task.result().replies
        self._has_ended = True
        # The whole answer of a model that does not stream is its only chunk.
        return [reply.answer] if reply.chunks is None else []
