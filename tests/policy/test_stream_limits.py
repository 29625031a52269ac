"""When a streaming batch may start, and when backpressure pauses it."""

from dataclasses import replace

from batchyard.messages import ANY_DOMAIN, CHUNKS, Queue, QueueEntry, QueueHead
from batchyard.policy import stream_limits
from batchyard.policy.stream_limits import StreamingBatchProgress

OURS, OTHERS = Queue(ANY_DOMAIN, "ours", "x"), Queue(ANY_DOMAIN, "others", "x")


def running(items, queue=OURS, is_stepping=False):
    return StreamingBatchProgress(
        QueueHead(queue, items, QueueEntry("a", 1), 0, 9), items, 0, is_stepping, 16, 16
    )


def test_a_model_has_only_so_many_batches_and_items_running():
    assert stream_limits.admissible_items([running(3), running(30, OTHERS)], OURS, 8) == 5
    assert stream_limits.admissible_items([replace(running(3), safe_size=4)], OURS, 8) == 1
    assert stream_limits.admissible_items([running(5), running(4)], OURS, 8) == 0
    assert stream_limits.admissible_items([running(1)] * stream_limits.MAX_CONCURRENT_BATCHES, OURS, 8) == 0


def test_new_streams_wait_to_batch_only_while_their_own_model_is_busy():
    assert stream_limits.batching_delay([running(1, OTHERS)], OURS) == 0
    assert (
        stream_limits.batching_delay([running(1), running(1)], OURS)
        == 2 * stream_limits.BATCHING_DELAY_SECONDS
    )


def test_a_stream_pauses_while_postprocess_is_far_behind_with_its_model():
    many, large, plain = Queue(ANY_DOMAIN, "ours", CHUNKS), Queue(ANY_DOMAIN, "large", CHUNKS), OTHERS
    nbytes = {many: 1, large: stream_limits.MAX_CHUNK_BYTES, plain: stream_limits.MAX_CHUNK_BYTES}
    backpressured = stream_limits.backpressured_revisions(
        [running(8)], nbytes, {many: 32, large: 1, plain: 999}
    )
    assert stream_limits.backpressured_revisions([running(8)], nbytes, {many: 31}) == set()
    assert stream_limits.backpressured_revisions([running(1)], nbytes, {many: 31}) == set(), (
        "The limit must be the same as a busier replica's."
    )
    assert backpressured == {"ours", "large"}
    free = running(1, OTHERS)
    assert stream_limits.runnable(
        [running(1), free, running(1, OTHERS, is_stepping=True)], backpressured
    ) == [free]
