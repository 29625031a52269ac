"""The chunks of a stream are put in order, and their memory is released however the stream ends."""

from hypothesis import given, strategies

from batchyard.errors import ItemLost
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.dispatch.chunks import ChunkBuffer, ReorderBuffer, StreamBuffer
from batchyard.messages import Failure, Reply, chunk_id

LOST = Failure.of(ItemLost("gone"))
CHUNKS = [(number, Reply(chunk_id("a", number), b"%d" % number)) for number in range(5)]
END = (None, Reply("a", chunks=5))


def reorder_buffer(kind=ChunkBuffer):
    budget = MemoryBudget(10_000)
    chunks = kind(MemoryReservation(budget, "model"), 1000)
    return ReorderBuffer("a", chunks), chunks, budget


@given(strategies.permutations([*CHUNKS, END]))
def test_chunks_are_passed_on_in_order_however_they_come(arrivals):
    live, stream, budget = reorder_buffer(StreamBuffer)
    *earlier, ending = [live.add(*each) for each in arrivals]
    assert (earlier, ending.chunks, stream.take()) == ([None] * 5, 5, [b"0", b"1", b"2", b"3", b"4"])
    assert budget.total == 0
    whole, _, _ = reorder_buffer()
    assert [whole.add(*each) for each in arrivals][-1].answer == b"[0,1,2,3,4]"


def test_an_audit_that_arrives_after_a_reply_changes_nothing():
    whole, _, _ = reorder_buffer()
    for each in (CHUNKS[0], *CHUNKS[2:], END):
        whole.add(*each)
    assert whole.awaited_id == chunk_id("a", 1)
    for number in (0, 2, None):
        assert whole.add(number, Reply("a", failure=LOST)) is None
    assert whole.add(*CHUNKS[1]).answer == b"[0,1,2,3,4]"


def test_a_lost_attempt_releases_its_memory():
    whole, _, budget = reorder_buffer()
    for each in (CHUNKS[0], CHUNKS[3]):
        whole.add(*each)
    assert budget.total > 0
    assert whole.add(1, Reply(chunk_id("a", 1), failure=LOST)) == Reply("a", failure=LOST)
    assert budget.total == 0
