from hypothesis import given, strategies

from batchyard.errors import ItemLost
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.dispatch.chunks import ChunkBuffer, ReorderBuffer, StreamBuffer
from batchyard.messages import Failure, Reply, chunk_id

LOST = Failure.of(ItemLost("gone"))
CHUNKS = [(number, Reply(chunk_id("a", number), b"%d" % number)) for number in range(5)]
END = (None, Reply("a", chunks=5))


def reel(kind=ChunkBuffer):
    budget = MemoryBudget(10_000)
    spool = kind(MemoryReservation(budget, "model"), 1000)
    return ReorderBuffer("a", spool), spool, budget


@given(strategies.permutations([*CHUNKS, END]))
def test_chunks_are_passed_on_in_order_however_they_come(arrivals):
    live, feed, budget = reel(StreamBuffer)
    *earlier, ending = [live.take(*each) for each in arrivals]
    assert (earlier, ending.chunks, feed.take()) == ([None] * 5, 5, [b"0", b"1", b"2", b"3", b"4"])
    assert budget.total == 0
    kept, _, _ = reel()
    assert [kept.take(*each) for each in arrivals][-1].answer == b"[0,1,2,3,4]"


def test_an_audit_that_comes_behind_a_reply_changes_nothing():
    kept, _, _ = reel()
    for each in (CHUNKS[0], *CHUNKS[2:], END):
        kept.take(*each)
    assert kept.awaited == chunk_id("a", 1)
    for number in (0, 2, None):
        assert kept.take(number, Reply("a", failure=LOST)) is None
    assert kept.take(*CHUNKS[1]).answer == b"[0,1,2,3,4]"


def test_a_lost_attempt_gives_back_its_room():
    kept, _, budget = reel()
    for each in (CHUNKS[0], CHUNKS[3]):
        kept.take(*each)
    assert budget.total > 0
    assert kept.take(1, Reply(chunk_id("a", 1), failure=LOST)) == Reply("a", failure=LOST)
    assert budget.total == 0
