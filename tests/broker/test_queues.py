"""The scripts' guarantees, on a real Redis."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from msgspec.structs import replace

from batchyard.broker import gateway_client as intake_module
from batchyard.broker.control_client import ControlClient
from batchyard.broker.gateway_client import GatewayClient, ItemLocation, Submission, SubmitResult
from batchyard.broker.stage_client import ForwardedItem
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import (
    ANY_DOMAIN,
    ItemCounts,
    LoadCommand,
    Priority,
    ProcessReport,
    Queue,
    QueueEntry,
    Reply,
    Stage,
)
from tests.broker.clients import PAYLOAD, QUEUE, Broker, claim_front, is_rung
from tests.servers import eventually, running_redis
from tests.stacks import resource, served


def test_items_are_claimed_in_the_order_they_came(broker):
    items = broker.submit(20) + broker.submit(20)
    assert claim_front(broker.work()) == items


def test_priority_orders_a_queue_in_every_stage(broker):
    low, normal, high = (broker.submit(2, priority=priority) for priority in reversed(Priority))
    work = broker.work()
    assert claim_front(work) == high + normal + low
    work.commit([ForwardedItem(QueueEntry(item, 5), QUEUE, PAYLOAD) for item in low + normal + high])
    assert claim_front(broker.work(Stage.INFER)) == high + normal + low


def test_the_bytes_that_wait_for_a_stage_follow_claims_and_withdrawals(broker):
    work, items = broker.work(), broker.submit(3)
    claim_front(work)
    work.commit(
        [ForwardedItem(QueueEntry(item, 1, 10**size), QUEUE, PAYLOAD) for size, item in enumerate(items, 10)]
    )
    assert work.snapshot().downstream_bytes == {QUEUE: 111 * 10**10}
    claim_front(broker.work(Stage.INFER), 1)
    broker.run(broker.intake.cancel(items[:2]))
    assert work.snapshot().downstream_bytes == {QUEUE: 10**12}
    broker.run(broker.intake.cancel(items))
    assert work.snapshot().downstream_bytes == {}


def test_of_many_who_race_for_an_item_one_gets_it(broker):
    items = broker.submit(2000)

    def race(work):
        won = []
        while work.snapshot().queues:
            won += claim_front(work, 7)
        return won

    with ThreadPoolExecutor(6) as threads:
        shares = list(threads.map(race, [broker.work() for _ in range(6)]))
    assert sorted(item for share in shares for item in share) == items


def test_counts_follow_an_item_and_nothing_of_it_is_left(broker):
    (item,) = broker.submit()
    first, second = broker.work(), broker.work(Stage.INFER)
    assert broker.counts() == ItemCounts(waiting=1)
    claim_front(first)
    assert broker.counts() == ItemCounts(claimed=1)
    first.commit([ForwardedItem(QueueEntry(item, 5), QUEUE, PAYLOAD)])
    assert (broker.counts(), broker.counts(Stage.INFER)) == (ItemCounts(), ItemCounts(waiting=1))
    claim_front(second)
    second.commit([Reply(item, b"2")])
    assert broker.run(broker.intake.pop_replies()) == [Reply(item, b"2")]
    left = {
        key for key in redis.Redis.from_url(broker.url).scan_iter() if not re.search(b":(bell|lease):", key)
    }
    assert left - {b"batchyard:pool:call"} == {b"batchyard:registry"}  # which expires in seconds


def test_only_the_holder_hands_an_item_on_and_only_once(broker):
    (item,) = broker.submit()
    holder, onward = broker.work(), [ForwardedItem(QueueEntry(item, 5), QUEUE, PAYLOAD)]
    claim_front(holder)
    broker.work().commit(onward)
    assert broker.counts(Stage.INFER) == ItemCounts()
    holder.commit(onward)
    claim_front(broker.work(Stage.INFER))
    assert holder.commit(onward) == []
    assert broker.counts(Stage.INFER) == ItemCounts(claimed=1)


def test_items_that_are_put_back_keep_their_places(broker):
    work, items = broker.work(), broker.submit(5)
    claim_front(work, 3)
    broker.work().requeue(items)
    assert broker.counts() == ItemCounts(waiting=2, claimed=3)
    work.requeue(items[1:3])
    assert broker.counts() == ItemCounts(waiting=4, claimed=1)
    assert claim_front(broker.work()) == items[1:]


def test_a_queue_of_one_place_is_hidden_from_the_others(broker):
    (item,) = broker.submit()
    work = broker.work()
    claim_front(work)
    work.commit([ForwardedItem(QueueEntry(item, 5), Queue("here", "revision", "a/b,c"), PAYLOAD)])
    assert claim_front(broker.work(Stage.INFER, "there")) == []
    assert claim_front(broker.work(Stage.INFER, "here")) == [item]


def test_a_neighbour_is_a_live_process_of_the_following_stage_in_the_same_place(broker):
    work, report = broker.work(), ProcessReport(Stage.INFER, "", {})
    broker.work(Stage.INFER, "there").heartbeat(report)
    assert not work.snapshot().local_consumers
    neighbour = broker.work(Stage.INFER, "here")
    neighbour.heartbeat(report)
    assert work.snapshot().local_consumers
    neighbour.deregister()
    assert not work.snapshot().local_consumers


def test_a_cancelled_item_says_where_it_was_and_its_holder_learns_of_it(broker):
    held, waiting = broker.submit(2)
    work = broker.work()
    claim_front(work, 1)
    assert broker.run(broker.intake.locate(waiting)) == ItemLocation(Stage.PREPROCESS, claimed=False)
    assert broker.run(broker.intake.locate(held)) == ItemLocation(Stage.PREPROCESS, claimed=True)
    broker.run(broker.intake.cancel([waiting, held]))
    assert broker.run(broker.intake.locate(held)) is None
    assert broker.counts() == ItemCounts()
    assert work.commit([ForwardedItem(QueueEntry(held, 5), QUEUE, PAYLOAD)]) == [held]
    assert broker.counts(Stage.INFER) == ItemCounts()


def test_the_items_of_a_dead_gateway_expire(broker, monkeypatch):
    monkeypatch.setattr(intake_module, "EXPIRY_GRACE_MS", 1)
    work, expiring, lasting = broker.work(), broker.submit(seconds=0), broker.submit()
    eventually(lambda: work.finished_items(expiring + lasting) == set(expiring))
    assert claim_front(work) == lasting


def test_an_item_past_its_deadline_is_neither_shown_nor_claimed(broker, monkeypatch):
    monkeypatch.setattr(intake_module, "EXPIRY_GRACE_MS", 60_000)
    work = broker.work()
    broker.submit(1500, seconds=0)
    eventually(lambda: not work.snapshot().queues and broker.counts() == ItemCounts())
    lasting, _ = broker.submit(), broker.submit(seconds=0)
    assert claim_front(work) == lasting


def test_new_work_rings_for_all_who_are_free_and_for_none_who_is_busy(broker):
    busy, *free = (broker.work() for _ in range(3))
    broker.submit()
    claim_front(busy)
    assert not [work for work in free if work.snapshot().queues or is_rung(broker, work)]
    broker.submit()
    assert [is_rung(broker, work) for work in (busy, *free)] == [False, True, True]


def test_a_claim_rings_for_the_stage_that_may_be_waiting_for_room(broker):
    work, (first, _) = broker.work(), broker.submit(2)
    claim_front(work, 1)
    work.commit([ForwardedItem(QueueEntry(first, 5), QUEUE, PAYLOAD)])
    work.snapshot()
    assert not is_rung(broker, work)
    claim_front(broker.work(Stage.INFER))
    assert is_rung(broker, work)


def test_a_heartbeat_rings_only_while_work_waits(broker):
    work, report = broker.work(), ProcessReport(Stage.PREPROCESS, "", {})
    work.heartbeat(report)
    assert not is_rung(broker, work)
    broker.submit()
    assert work.wait_for_wakeup()
    work.heartbeat(report)
    assert is_rung(broker, work)


def test_an_order_reaches_each_live_process_once(broker):
    works, order = [broker.work(stage) for stage in Stage], LoadCommand("revision", load=True)
    report = ProcessReport(Stage.INFER, "", {})
    assert [work.heartbeat(report)[1] for work in works] == [[]] * 3
    broker.run(broker.intake.send_command("pool", order))
    assert all(is_rung(broker, work) and work.snapshot().has_commands for work in works)
    assert [work.heartbeat(report)[1] for work in works * 2] == [[order]] * 3 + [[]] * 3


def test_a_config_maps_files_outlive_a_restart_of_redis_or_of_their_publisher(broker):
    model, source, files = served(resource("m", source="configmap://m")), "configmap://m@1", {"a.py": b"\xff"}
    model = replace(model, revision=replace(model.revision, source=source))
    client = redis.Redis.from_url(broker.url)
    broker.control.publish([model], {source: files})
    client.flushall()
    broker.control.publish([model])
    ControlClient(broker.url).publish([replace(model, aliases=["other"])])
    assert broker.work().read_files(source) == files
    assert client.ttl(f"batchyard:files:{source}") == -1


def test_items_addressed_from_an_old_registry_are_not_admitted(broker):
    old = Submission("old", "pool", QUEUE, 60, {broker.intake.new_item_id(): PAYLOAD})
    current = old._replace(registry_version=broker.version, items={broker.intake.new_item_id(): PAYLOAD})
    assert broker.run(broker.intake.submit([old, current])) == [
        SubmitResult.STALE_REGISTRY,
        SubmitResult.ADMITTED,
    ]
    assert claim_front(broker.work()) == list(current.items)


def test_a_replaced_revision_stays_loadable_for_a_while(broker):
    old, new = (served(resource("m", source=s)) for s in ("file:///old", "file:///new"))
    broker.control.publish([old])
    broker.control.publish([new])
    client, work = redis.Redis.from_url(broker.url), broker.work()
    assert work.read_revision(old.revision.id) == old.revision
    assert client.ttl(f"batchyard:revision:{old.revision.id}") > 86_400
    assert client.ttl(f"batchyard:revision:{new.revision.id}") == -1
    with pytest.raises(LoadError, match="no longer in the registry"):
        work.read_revision("other")


def test_a_full_redis_refuses_new_requests_and_finishes_those_it_has(run):
    with running_redis("--maxmemory-policy", "noeviction") as url:
        broker = Broker(url, run)
        (item,), work = broker.submit(), broker.work()
        redis.Redis.from_url(url).config_set("maxmemory", 1)
        with pytest.raises(BrokerUnavailable, match="out of memory"):
            broker.submit()
        assert claim_front(work) == [item]
        work.commit([Reply(item, b"2")])
        assert run(broker.intake.pop_replies()) == [Reply(item, b"2")]
        run(broker.intake.close())


def test_a_models_queue_is_bounded_over_all_stages_and_gateways(broker):
    work, (first, _) = broker.work(), broker.submit(2)
    claim_front(work, 1)
    work.commit([ForwardedItem(QueueEntry(first, 5), Queue("here", "revision", "x"), PAYLOAD)])
    other = GatewayClient(broker.url, None)

    def request(count, queue=QUEUE):
        items = {other.new_item_id(): PAYLOAD for _ in range(count)}
        return Submission(broker.version, "pool", queue, 60, items, max_queued=4)

    group = [request(3), request(2), request(1), request(4, Queue(ANY_DOMAIN, "another", "json"))]
    assert broker.run(other.submit(group)) == [SubmitResult.QUEUE_FULL, SubmitResult.ADMITTED] * 2
    broker.run(other.close())
