"""A snapshot claims an entry when there is nothing to choose."""

import pytest

from batchyard.broker.stage_client import ForwardedItem
from batchyard.messages import ANY_DOMAIN, QUARANTINE, ItemCounts, Queue, QueueEntry, Reply, Stage
from tests.broker.clients import PAYLOAD, QUEUE, claim_front, is_notified

WANTED = ["other", QUEUE.revision]


def queue_for_infer(broker, *queues):
    worker = broker.stage_client()
    items = broker.submit(len(queues))
    claim_front(worker)
    pairs = zip(items, queues, strict=True)
    worker.commit([ForwardedItem(QueueEntry(item, 5), queue, PAYLOAD) for item, queue in pairs])


def test_a_lone_entry_goes_to_one_process_which_is_still_notified_of_the_next(broker):
    worker, (item,) = broker.stage_client(), broker.submit()
    snapshot = worker.snapshot(WANTED)
    assert (snapshot.queues, snapshot.lone.head.queue, snapshot.lone.item[:2]) == ([], QUEUE, (item, PAYLOAD))
    assert broker.counts() == ItemCounts(claimed=1)
    assert broker.stage_client().snapshot(WANTED).lone is None
    worker.commit([Reply(item, b"1")])
    assert broker.run(broker.gateway.pop_replies()) == [Reply(item, b"1")]
    assert not is_notified(broker, worker)
    broker.submit()
    assert is_notified(broker, worker)


@pytest.mark.parametrize("revisions", [[], ["other"], [QUEUE.revision + "s"]])
def test_an_entry_of_another_revision_is_left(broker, revisions):
    broker.submit()
    assert broker.stage_client().snapshot(revisions).lone is None
    assert broker.counts() == ItemCounts(waiting=1)


@pytest.mark.parametrize(
    ("queues", "is_claimed"),
    [
        ([QUEUE], True),
        ([QUEUE, QUEUE], False),
        ([QUEUE, Queue(ANY_DOMAIN, "other", "json")], False),
        ([Queue(ANY_DOMAIN, QUEUE.revision, QUARANTINE)], False),
    ],
)
def test_nothing_is_claimed_if_there_is_a_choice_or_a_suspect(broker, queues, is_claimed):
    queue_for_infer(broker, *queues)
    assert bool(broker.stage_client(Stage.INFER).snapshot(WANTED).lone) == is_claimed
    assert broker.counts(Stage.INFER).claimed == is_claimed


def test_nothing_is_claimed_while_backpressure_may_apply(broker):
    queue_for_infer(broker, QUEUE)
    broker.submit()
    assert broker.stage_client().snapshot(WANTED).lone is None
