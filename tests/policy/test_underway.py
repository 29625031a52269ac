from dataclasses import replace

from batchyard.messages import ANYWHERE, CHUNKS, Queue, Ticket, Waiting
from batchyard.policy import runs
from batchyard.policy.runs import Underway

OURS, OTHERS = Queue(ANYWHERE, "ours", "x"), Queue(ANYWHERE, "others", "x")


def underway(items, queue=OURS, is_stepping=False):
    return Underway(Waiting(queue, items, Ticket("a", 1), 0, 9), items, 0, is_stepping, 16, 16)


def test_a_model_has_only_so_many_batches_and_items_under_way():
    assert runs.room([underway(3), underway(30, OTHERS)], OURS, 8) == 5
    assert runs.room([replace(underway(3), fitting=4)], OURS, 8) == 1
    assert runs.room([underway(5), underway(4)], OURS, 8) == 0
    assert runs.room([underway(1)] * runs.MOST_AT_ONCE, OURS, 8) == 0


def test_new_items_wait_for_company_only_while_their_own_model_is_busy():
    assert runs.gathering_seconds([underway(1, OTHERS)], OURS) == 0
    assert runs.gathering_seconds([underway(1), underway(1)], OURS) == 2 * runs.GATHER_SECONDS


def test_a_stream_pauses_while_postprocess_is_far_behind_with_its_model():
    many, large, plain = Queue(ANYWHERE, "ours", CHUNKS), Queue(ANYWHERE, "large", CHUNKS), OTHERS
    nbytes = {many: 1, large: runs.MOST_CHUNK_BYTES, plain: runs.MOST_CHUNK_BYTES}
    jammed = runs.jammed([underway(8)], nbytes, {many: 32, large: 1, plain: 999})
    assert runs.jammed([underway(8)], nbytes, {many: 31}) == set()
    assert runs.jammed([underway(1)], nbytes, {many: 31}) == set(), "as a busier replica would count"
    assert jammed == {"ours", "large"}
    free = underway(1, OTHERS)
    assert runs.able([underway(1), free, underway(1, OTHERS, is_stepping=True)], jammed) == [free]
