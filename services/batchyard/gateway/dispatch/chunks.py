"""The chunks of streams, from when they reach the gateway until they are written."""

import asyncio
from collections import deque

from msgspec.structs import replace

from batchyard.errors import BatchyardError, TooLarge
from batchyard.gateway.budget import VALUE_BYTES, MemoryReservation
from batchyard.messages import Failure, Reply, StageTiming, chunk_id

TAKE_BYTES = 2**16


class ChunkBuffer:
    """Bounds the chunks that one request holds. This one's caller gets them all at the end."""

    has_begun = False
    """Whether its caller may have seen a chunk."""

    _EXCESS = "an answer may have {} bytes of chunks: ask for a stream"

    def __init__(self, hold: MemoryReservation, limit: int) -> None:
        self._hold, self._limit, self._nbytes = hold, limit, 0

    def weigh(self, nbytes: int) -> None:
        """Raises if there is no room for so many more."""
        if nbytes > 0 and self._nbytes and self._nbytes + nbytes > self._limit:
            raise TooLarge(self._EXCESS.format(self._limit))
        self._hold.grow_by(nbytes)
        self._nbytes += nbytes

    def pass_on(self, chunk: Reply) -> bool:
        """False if the chunk is to be kept for the answer."""
        return False

    def clear(self) -> None:
        self.weigh(-self._nbytes)


class StreamBuffer(ChunkBuffer):
    """One whose caller reads along. To pass a chunk on never waits, so a slow reader stalls no one."""

    _EXCESS = "the stream was read too slowly: {} bytes of it may wait"

    def __init__(self, hold: MemoryReservation, limit: int) -> None:
        super().__init__(hold, limit)
        self.timings: list[StageTiming] = []
        """Of the first chunk."""
        self.news = asyncio.Event()
        self._chunks: deque[bytes] = deque()

    def pass_on(self, chunk: Reply) -> bool:
        self._chunks.append(chunk.answer)
        self.timings, self.has_begun = self.timings or chunk.timings, True
        self.news.set()
        return True

    def take(self) -> list[bytes]:
        """Not many at a time, since those taken no longer count."""
        chunks, nbytes = [], 0
        while self._chunks and nbytes < TAKE_BYTES:
            chunks.append(self._chunks.popleft())
            nbytes += _weight(chunks[-1])
        self.news.clear()
        self.weigh(-nbytes)
        return chunks


class ReorderBuffer:
    """Puts one attempt's chunks in order, since several workers postprocess them. The end is the last."""

    def __init__(self, item: str, spool: ChunkBuffer) -> None:
        self._item, self._spool = item, spool
        self._next, self._has_end = 0, False
        self._early: dict[int, Reply] = {}
        self._kept: list[bytes] = []
        self._last = Reply(item)

    @property
    def awaited(self) -> str:
        return chunk_id(self._item, self._next) if self._early else self._item

    def take(self, number: int | None, reply: Reply) -> Reply | None:
        """Takes a chunk, or with no number the item's own reply. Returns what ends the attempt, if any."""
        if number is None and reply.chunks is None:  # it is lost, unless it had ended and an audit missed it
            return None if self._has_end else self._give_up(reply)
        self._has_end |= number is None
        place = reply.chunks if number is None else number
        assert place is not None
        if place >= self._next and place not in self._early:
            try:
                self._spool.weigh(0 if number is None else _weight(reply.answer))
            except BatchyardError as error:
                return self._give_up(Reply(self._item, failure=Failure.of(error)))
            self._early[place] = reply
        return self._unwind()

    def _unwind(self) -> Reply | None:
        while self._next in self._early:
            if self._early[self._next].failure:
                return self._give_up(self._early[self._next])
            reply = self._early.pop(self._next)
            if reply.chunks is not None:
                answer = b"[%b]" % b",".join(self._kept)
                return replace(self._last, item=self._item, answer=answer, chunks=reply.chunks)
            self._next, self._last = self._next + 1, reply
            if not self._spool.pass_on(reply):
                self._kept.append(reply.answer)
        return None

    def _give_up(self, cause: Reply) -> Reply:
        early = (each.answer for each in self._early.values() if each.chunks is None)
        self._spool.weigh(-sum(map(_weight, [*self._kept, *early])))
        return replace(cause, item=self._item)


def _weight(chunk: bytes) -> int:
    return len(chunk) + VALUE_BYTES
