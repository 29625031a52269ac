"""Counts a request's answers as they reach the gateway, and holds a stream's chunks until they are taken."""

import asyncio
import io
from collections import deque

from msgspec.structs import replace

from batchyard.broker.stored_answers import answer_bytes, failed_reply
from batchyard.errors import BatchyardError, TooLarge
from batchyard.gateway.budget import VALUE_BYTES, MemoryReservation
from batchyard.messages import Failure, Reply, StageTiming, chunk_id

TAKE_BYTES = 2**16


class ChunkBuffer:
    """Limits the bytes of answers and chunks that a request holds, for a caller who gets them at the end."""

    has_started = False
    """Whether the caller may have seen a chunk."""

    _TOO_LARGE = "an answer may have {} bytes of chunks: ask for a stream"

    def __init__(self, reservation: MemoryReservation, limit: int) -> None:
        """`limit` is for the chunks. Whole answers are limited only by the reservation."""
        self.reservation, self._limit = reservation, limit
        self._nbytes = self._answer_bytes = 0

    def admit(self, reply: Reply) -> Reply:
        """Count a reply's whole answers, and return it. If there is no room, return a failure instead."""
        if reply.failure or reply.chunks is not None:
            return reply
        try:
            self.reservation.reserve_answers(nbytes := answer_bytes(reply))
        except BatchyardError as error:
            return failed_reply(reply, error)
        self._answer_bytes += nbytes
        return reply

    def reserve(self, nbytes: int) -> None:
        """Count `nbytes` more, or raise if there is no room. One chunk may exceed the limit by itself."""
        if nbytes and self._nbytes and self._nbytes + nbytes > self._limit:
            raise TooLarge(self._TOO_LARGE.format(self._limit))
        self.reservation.reserve_answers(nbytes)
        self._nbytes += nbytes

    def release(self, nbytes: int) -> None:
        self.reservation.release_answers(nbytes)
        self._nbytes -= nbytes

    def clear(self) -> None:
        self.reservation.release_answers(self._nbytes + self._answer_bytes)
        self._nbytes = self._answer_bytes = 0

    def offer(self, chunk: Reply) -> bool:
        """Pass the next chunk to the caller, or return False if it must be kept for the whole answer."""
        return False


class StreamBuffer(ChunkBuffer):
    """Queues the chunks for a caller who reads them as they come.

    Offering a chunk never waits. A slow reader fails at the limit, because pausing its item would pause the
    whole batch.
    """

    _TOO_LARGE = "the stream was read too slowly: {} bytes of it may wait"

    def __init__(self, reservation: MemoryReservation, limit: int) -> None:
        super().__init__(reservation, limit)
        self.first_timings: list[StageTiming] = []
        self.changed = asyncio.Event()
        """This is set when a chunk arrives or the stream ends, and `take` clears it."""
        self._chunks: deque[bytes] = deque()
        self._taken_bytes = self._transcript_room = 0
        self.transcript: list[bytes] | None = None
        """Every chunk so far, if `keep_transcript` has asked for them and they have all fitted."""

    def keep_transcript(self, max_bytes: int) -> None:
        self.transcript, self._transcript_room = [], max_bytes

    def offer(self, chunk: Reply) -> bool:
        self._chunks.append(chunk.answer)
        if self.transcript is not None:
            self.transcript.append(chunk.answer)
            self._transcript_room -= _size(chunk.answer)
            if self._transcript_room < 0:
                self.transcript = None
        self.first_timings, self.has_started = self.first_timings or chunk.timings, True
        self.changed.set()
        return True

    def take(self) -> list[bytes]:
        """Remove and return the oldest chunks. It takes few, because they then leave the memory budget.

        A large chunk takes time to send, so it stays in the budget until the next call.
        """
        self.reservation.release_answers(self._taken_bytes)
        chunks, nbytes = [], 0
        while self._chunks and nbytes < TAKE_BYTES:
            chunks.append(self._chunks.popleft())
            nbytes += _size(chunks[-1])
        self.changed.clear()
        self._taken_bytes = nbytes if nbytes > 2 * TAKE_BYTES else 0
        self._nbytes -= self._taken_bytes
        self.release(nbytes - self._taken_bytes)
        return chunks


class ReorderBuffer:
    """Puts the chunks of one attempt in order, because several workers postprocess them.

    The item's own reply marks the end of the stream and says how many chunks there were, so it is ordered
    after the last chunk, and a missing chunk is noticed.
    """

    def __init__(self, attempt: str, buffer: ChunkBuffer) -> None:
        self._attempt, self._buffer = attempt, buffer
        self._next, self._has_end = 0, False
        self._early: dict[int, Reply] = {}
        """The replies that arrived before their turn, by number."""
        self._kept, self._kept_bytes = io.BytesIO(), 0
        """The unfinished JSON list of the chunks that the caller gets at the end, and their size."""
        self._last = Reply(attempt)

    @property
    def awaited_id(self) -> str:
        """The id of the chunk that later ones have overtaken, or else of the attempt itself."""
        return chunk_id(self._attempt, self._next) if self._early else self._attempt

    def add(self, number: int | None, reply: Reply) -> Reply | None:
        """Add a chunk, or with no number the item's own reply. Return the final reply once there is one."""
        if number is None and reply.chunks is None:
            # The item has failed or is lost. After its end, that report can only be a late audit's.
            return None if self._has_end else self._fail(reply)
        self._has_end |= number is None
        index = reply.chunks if number is None else number
        assert index is not None
        if index >= self._next and index not in self._early:
            try:
                self._buffer.reserve(0 if number is None else _size(reply.answer))
            except BatchyardError as error:
                return self._fail(Reply(self._attempt, failure=Failure.of(error)))
            self._early[index] = reply
        return self._flush()

    def _flush(self) -> Reply | None:
        while self._next in self._early:
            if self._early[self._next].failure:
                return self._fail(self._early[self._next])
            reply = self._early.pop(self._next)
            if reply.chunks is not None:
                self._kept.write(b"]" if self._kept_bytes else b"[]")
                answer = self._kept.getvalue()
                return replace(self._last, item=self._attempt, answer=answer, chunks=reply.chunks)
            self._next, self._last = self._next + 1, replace(reply, answer=b"")
            if not self._buffer.offer(reply):
                self._kept.writelines([b"," if self._kept_bytes else b"[", reply.answer])
                self._kept_bytes += _size(reply.answer)
        return None

    def _fail(self, cause: Reply) -> Reply:
        early = (each.answer for each in self._early.values() if each.chunks is None)
        self._buffer.release(self._kept_bytes + sum(map(_size, early)))
        return replace(cause, item=self._attempt)


def _size(chunk: bytes) -> int:
    return len(chunk) + VALUE_BYTES
