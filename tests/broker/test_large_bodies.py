"""A large body passes through no script, leaves nothing in Redis, and holds up no small request."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from batchyard.broker.stage_client import ForwardedItem
from batchyard.broker.submission import Submission, SubmitResult
from batchyard.errors import BrokerFull
from batchyard.gateway.dispatch.dispatcher import Dispatcher
from batchyard.messages import Payload, Stage
from tests.broker.clients import PAYLOAD, QUEUE, Broker
from tests.servers import eventually, running_redis

LARGE = Payload(b"{}", media=bytes(range(256)) * 2**14 + b"end")
LARGE_JSON = Payload(b'{"k": 1}', json=b'"%b"' % (b"abc" * 2**20))
MEDIUM = Payload(b"{}", media=bytes(range(256)) * 2**12)


def submission(broker, *payloads, **options):
    items = {broker.gateway.new_item_id(): each for each in payloads}
    return Submission(broker.version, "pool", QUEUE, 600, items, **options)


def item_keys(broker):
    return broker.redis().keys("batchyard:item:*")


def stored_values(broker):
    return [value for key in item_keys(broker) for value in broker.redis().hvals(key)]


def claim_all(worker):
    (head,) = worker.snapshot().queues
    entries = worker.peek(head, 100)
    return entries, worker.claim(worker.open_claim(), QUEUE, entries)


def contents(payload):
    return payload.parameters, payload.media or payload.json, payload.json is not None


def read_contents(worker, claimed):
    if stored := claimed.payload.stored:
        return stored.parameters, worker.bodies.read_input(claimed.item, stored), stored.is_json
    return contents(claimed.payload)


@pytest.mark.parametrize("may_store", [True, False])
def test_large_and_small_bodies_arrive_whole_and_in_order(broker, may_store):
    sent = LARGE, PAYLOAD, LARGE_JSON, MEDIUM
    assert broker.results([submission(broker, *sent, may_store=may_store)]) == [SubmitResult.ACCEPTED]
    assert all(broker.redis().ttl(key) > 400 for key in item_keys(broker))
    entries, claimed = claim_all(worker := broker.stage_client())
    assert all(
        0 < entry.size - len(contents(each)[1]) < 200 for entry, each in zip(entries, sent, strict=True)
    )
    assert [each.payload.stored is not None for each in claimed] == [may_store, False, may_store, False]
    assert [read_contents(worker, each) for each in claimed] == list(map(contents, sent))


def test_no_value_of_a_stored_input_is_over_a_mebibyte(broker):
    broker.results([submission(broker, LARGE)])
    assert 2**19 < max(map(len, stored_values(broker))) <= 2**20


@pytest.mark.parametrize(("count", "nbytes"), [(1, 2**17), (3, 2**20), (80, 2**15)])
def test_the_script_gets_no_large_body_and_none_of_a_large_list(broker, monkeypatch, count, nbytes):
    run, lengths = broker.gateway._run, []

    def measure_and_run(script, *arguments):
        lengths.extend(len(each) for each in arguments if isinstance(each, bytes))
        return run(script, *arguments)

    monkeypatch.setattr(broker.gateway, "_run", measure_and_run)
    sent = [Payload(b"{}", media=bytes([number]) * nbytes) for number in range(count)]
    assert broker.results([submission(broker, *sent)]) == [SubmitResult.ACCEPTED]
    assert 0 < sum(lengths) < 1000
    assert [each.payload for each in claim_all(broker.stage_client())[1]] == sent


def test_requests_that_are_submitted_together_mix_written_and_inline_bodies(broker):
    first, second = (Payload(b"{}", media=bytes([number]) * 2**17) for number in (1, 2))
    requests = [submission(broker, first, PAYLOAD), submission(broker, PAYLOAD, second)]
    assert broker.results(requests) == [SubmitResult.ACCEPTED] * 2
    sent = {id: payload for each in requests for id, payload in each.items.items()}
    assert {each.item: each.payload for each in claim_all(broker.stage_client())[1]} == sent


def test_the_written_bodies_are_removed_if_redis_refuses_the_whole_submit(broker, monkeypatch):
    monkeypatch.setattr(broker.gateway, "_run", mock.AsyncMock(side_effect=BrokerFull("full")))
    with pytest.raises(BrokerFull):
        broker.results([submission(broker, MEDIUM)])
    assert item_keys(broker) == []


def test_a_snapshot_claims_a_lone_large_body(broker):
    broker.results([submission(broker, LARGE)])
    worker = broker.stage_client()
    assert read_contents(worker, worker.snapshot([QUEUE.revision]).lone.item) == contents(LARGE)


def test_the_pieces_survive_a_requeue_and_are_deleted_by_a_commit(broker):
    broker.results([submission(broker, LARGE)])
    first, second = broker.stage_client(), broker.stage_client()
    _, (claimed,) = claim_all(first)
    first.requeue([claimed.item])
    assert first.bodies.read_input(claimed.item, claimed.payload.stored) is None
    (entry,), (claimed,) = claim_all(second)
    assert read_contents(second, claimed) == contents(LARGE)
    second.commit([ForwardedItem(entry, QUEUE, PAYLOAD)])
    assert broker.counts(Stage.INFER).waiting == 1
    assert sum(map(len, stored_values(broker))) < 1000


def test_an_input_that_lacks_a_piece_is_not_read(broker):
    broker.results([submission(broker, LARGE)])
    _, (claimed,) = claim_all(worker := broker.stage_client())
    assert broker.redis().hdel(*item_keys(broker), "piece:3") == 1
    assert worker.bodies.read_input(claimed.item, claimed.payload.stored) is None


def test_a_refused_body_is_removed(broker):
    assert broker.results([submission(broker, LARGE, LARGE, max_queued=1)]) == [SubmitResult.QUEUE_FULL]
    assert item_keys(broker) == []


def test_a_request_whose_body_is_lost_before_it_is_queued_is_returned(broker, monkeypatch):
    write = broker.gateway._bodies.write

    async def write_and_lose(items, **options):
        await write(items, **options)
        return broker.redis().delete(max(item_keys(broker))) == 1

    monkeypatch.setattr(broker.gateway._bodies, "write", write_and_lose)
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
        held = sum(map(len, stored_values(broker)))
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
    write, is_writing, may_write = broker.gateway._bodies.write, asyncio.Event(), asyncio.Event()

    async def write_later(items, **options):
        is_writing.set()
        await may_write.wait()
        return await write(items, **options)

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

    monkeypatch.setattr(broker.gateway._bodies, "write", write_later)
    broker.run(check_while_running())
