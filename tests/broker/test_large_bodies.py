"""A large body passes through no script, leaves nothing in Redis, and holds up no small request."""

import asyncio
from types import SimpleNamespace

import pytest

from batchyard.broker.submission import Submission, SubmitResult
from batchyard.gateway.dispatch.dispatcher import Dispatcher
from batchyard.messages import Payload
from tests.broker.clients import PAYLOAD, QUEUE, Broker
from tests.servers import eventually, running_redis

LARGE = Payload(b"{}", media=bytes(range(256)) * 2**14)


def submission(broker, *payloads, **options):
    items = {broker.gateway.new_item_id(): each for each in payloads}
    return Submission(broker.version, "pool", QUEUE, 600, items, **options)


def item_keys(broker):
    return broker.redis().keys("batchyard:item:*")


def test_large_and_small_bodies_arrive_whole_and_in_order(broker):
    assert broker.results([submission(broker, LARGE, PAYLOAD, LARGE)]) == [SubmitResult.ACCEPTED]
    assert all(broker.redis().ttl(key) > 400 for key in item_keys(broker))
    worker = broker.stage_client()
    (head,) = worker.snapshot().queues
    entries = worker.peek(head, 3)
    assert [each.size > len(LARGE.media) for each in entries] == [True, False, True]
    claimed = worker.claim(worker.open_claim(), QUEUE, entries)
    assert [each.payload for each in claimed] == [LARGE, PAYLOAD, LARGE]


def test_a_snapshot_claims_a_lone_large_body(broker):
    broker.results([submission(broker, LARGE)])
    assert broker.stage_client().snapshot([QUEUE.revision]).lone.item.payload == LARGE


def test_a_refused_body_is_removed(broker):
    assert broker.results([submission(broker, LARGE, LARGE, max_queued=1)]) == [SubmitResult.QUEUE_FULL]
    assert item_keys(broker) == []


def test_a_request_whose_body_is_lost_before_it_is_queued_is_returned(broker, monkeypatch):
    write = broker.gateway._write_body

    async def write_and_lose(item, body):
        await write(item, body)
        broker.redis().delete(*item_keys(broker))

    monkeypatch.setattr(broker.gateway, "_write_body", write_and_lose)
    assert broker.results([submission(broker, PAYLOAD, LARGE)]) == [SubmitResult.STALE_REGISTRY]
    assert item_keys(broker) == []


@pytest.mark.parametrize(
    ("is_replay", "result"), [(False, SubmitResult.MEMORY_FULL), (True, SubmitResult.ACCEPTED)]
)
def test_a_full_redis_takes_only_a_replay(run, is_replay, result):
    with running_redis("--maxmemory", "40mb") as url:
        broker = Broker(url, run)
        client = broker.redis()
        while client.info("memory")["used_memory"] < 37 * 2**20:
            client.rpush("filler", bytes(2**19))
        assert broker.results([submission(broker, LARGE, is_replay=is_replay)]) == [result]
        held = sum(client.hstrlen(key, "body") for key in item_keys(broker))
        assert held > len(LARGE.media) if is_replay else held == 0
        run(broker.gateway.close())


class Sender:
    """The part of an in-flight request that the dispatcher needs in order to submit it."""

    def __init__(self, broker, payload):
        self._submission, self.accepted = submission(broker, payload), asyncio.Event()
        size = 1, len(payload.media or b"")
        self.items = SimpleNamespace(sent={}, awaiting_blame={}, unsent_size=lambda: size)

    def take_submission(self, new_id):
        self.items.sent = dict.fromkeys(self._submission.items)
        return self._submission

    def on_accepted(self, submission, receipt):
        self.accepted.set()


def test_a_small_request_and_a_cancellation_overtake_a_large_request(broker, monkeypatch):
    write, is_writing, may_write = broker.gateway._write_body, asyncio.Event(), asyncio.Event()

    async def write_later(item, body):
        is_writing.set()
        await may_write.wait()
        await write(item, body)

    async def check(dispatcher):
        dispatcher.send(large := Sender(broker, LARGE))
        await is_writing.wait()
        dispatcher.withdraw(large)
        dispatcher.send(small := Sender(broker, PAYLOAD))
        await small.accepted.wait()
        may_write.set()
        await large.accepted.wait()
        await asyncio.to_thread(eventually, lambda: len(item_keys(broker)) == 1)
        assert await broker.gateway.locate(*small.items.sent)

    async def check_while_running():
        dispatcher = Dispatcher(broker.gateway, print)
        task = asyncio.create_task(dispatcher.run())
        try:
            await asyncio.wait_for(check(dispatcher), 60)
        finally:
            task.cancel()

    monkeypatch.setattr(broker.gateway, "_write_body", write_later)
    broker.run(check_while_running())
