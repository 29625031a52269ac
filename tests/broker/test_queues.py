"""The scripts' guarantees, on a real Redis."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from batchyard.broker import intake as intake_module
from batchyard.broker.control import Control
from batchyard.broker.intake import Intake, Submission, Whereabouts
from batchyard.broker.work import Onward, Work
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import ANYWHERE, Count, Payload, Queue, Reply, Report, Stage, Ticket
from batchyard.registry.entries import entry
from batchyard.registry.pins import Pin
from batchyard.resources.specs import parse_model
from tests.servers import eventually, running_redis

QUEUE = Queue(ANYWHERE, "revision", "json")
PAYLOAD = Payload(b"{}", b"1")


class Broker:
    def __init__(self, url, run):
        self.url, self.run, self.intake, self.control = url, run, Intake(url, None), Control(url)
        self.control.publish([])
        self.version = run(self.intake.registry()).version

    def submit(self, count=1, seconds=60, payload=PAYLOAD):
        items = {self.intake.new_item(): payload for _ in range(count)}
        assert self.run(self.intake.submit([Submission(self.version, "pool", QUEUE, seconds, items)])) == [
            True
        ]
        return list(items)

    def work(self, stage=Stage.PREPROCESS, place="here"):
        return Work(self.url, None, "pool", stage, place)

    def counts(self, stage=Stage.PREPROCESS):
        return self.control.survey("pool").counts[stage]


def claim_front(work, depth=100):
    return [
        item for each in work.snapshot(depth).queues for item, _, _ in work.claim(each.queue, each.tickets)
    ]


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def broker(redis_url, run):
    broker = Broker(redis_url, run)
    yield broker
    run(broker.intake.close())


def test_items_are_claimed_in_the_order_they_came(broker):
    items = broker.submit(20) + broker.submit(20)
    assert claim_front(broker.work()) == items


def test_of_many_who_race_for_an_item_one_gets_it(broker):
    items = broker.submit(2000)

    def race(work):
        won = []
        while work.snapshot(1).queues:
            won += claim_front(work, 7)
        return won

    with ThreadPoolExecutor(6) as threads:
        shares = list(threads.map(race, [broker.work() for _ in range(6)]))
    assert sorted(item for share in shares for item in share) == items


def test_counts_follow_an_item_and_nothing_of_it_is_left(broker):
    (item,) = broker.submit()
    first, second = broker.work(), broker.work(Stage.INFER)
    assert broker.counts() == Count(waiting=1)
    claim_front(first)
    assert broker.counts() == Count(held=1)
    first.advance([Onward(Ticket(item, 5), QUEUE, PAYLOAD)])
    assert (broker.counts(), broker.counts(Stage.INFER)) == (Count(), Count(waiting=1))
    claim_front(second)
    second.advance([Reply(item, b"2")])
    assert broker.run(broker.intake.replies()) == [Reply(item, b"2")]
    left = {key for key in redis.Redis.from_url(broker.url).scan_iter() if b":bell:" not in key}
    assert left == {b"batchyard:registry"}


def test_only_the_holder_hands_an_item_on_and_only_once(broker):
    (item,) = broker.submit()
    holder, onward = broker.work(), [Onward(Ticket(item, 5), QUEUE, PAYLOAD)]
    claim_front(holder)
    broker.work().advance(onward)
    assert broker.counts(Stage.INFER) == Count()
    holder.advance(onward)
    claim_front(broker.work(Stage.INFER))
    assert holder.advance(onward) == []
    assert broker.counts(Stage.INFER) == Count(held=1)


def test_a_queue_of_one_place_is_hidden_from_the_others(broker):
    (item,) = broker.submit()
    work = broker.work()
    claim_front(work)
    work.advance([Onward(Ticket(item, 5), Queue("here", "revision", "a/b,c"), PAYLOAD)])
    assert claim_front(broker.work(Stage.INFER, "there")) == []
    assert claim_front(broker.work(Stage.INFER, "here")) == [item]


def test_a_neighbour_is_a_live_process_of_the_following_stage_in_the_same_place(broker):
    work, report = broker.work(), Report(Stage.INFER, "", {})
    broker.work(Stage.INFER, "there").beat(report)
    assert not work.snapshot(1).neighbour
    neighbour = broker.work(Stage.INFER, "here")
    neighbour.beat(report)
    assert work.snapshot(1).neighbour
    neighbour.leave()
    assert not work.snapshot(1).neighbour


def test_a_cancelled_item_says_where_it_was_and_its_holder_learns_of_it(broker):
    held, waiting = broker.submit(2)
    work = broker.work()
    claim_front(work, 1)
    assert broker.run(broker.intake.cancel([waiting])) == Whereabouts(Stage.PREPROCESS, claimed=False)
    assert broker.run(broker.intake.cancel([waiting, held])) == Whereabouts(Stage.PREPROCESS, claimed=True)
    assert broker.counts() == Count()
    assert work.advance([Onward(Ticket(held, 5), QUEUE, PAYLOAD)]) == [held]
    assert broker.counts(Stage.INFER) == Count()


def test_the_items_of_a_dead_gateway_expire(broker, monkeypatch):
    monkeypatch.setattr(intake_module, "SPARE_MS", 1)
    work, expiring, lasting = broker.work(), broker.submit(seconds=0), broker.submit()
    eventually(lambda: work.ended(expiring + lasting) == set(expiring))
    assert claim_front(work) == lasting


def test_a_lost_call_is_made_again_while_work_waits(broker):
    work, client = broker.work(), redis.Redis.from_url(broker.url)
    broker.submit(3)
    broker.submit(3)
    assert client.llen(work.bells[1]) == 1
    for ring_again in (lambda: work.beat(Report(Stage.PREPROCESS, "", {})), lambda: claim_front(work, 1)):
        client.delete(*work.bells)
        ring_again()
        assert client.llen(work.bells[1]) == 1


def test_items_addressed_from_an_old_registry_are_not_admitted(broker):
    old = Submission("old", "pool", QUEUE, 60, {broker.intake.new_item(): PAYLOAD})
    current = old._replace(version=broker.version, items={broker.intake.new_item(): PAYLOAD})
    assert broker.run(broker.intake.submit([old, current])) == [False, True]
    assert claim_front(broker.work()) == list(current.items)


def test_a_replaced_revision_stays_loadable_for_a_while(broker):
    old, new = (entry("m", parse_model("m", {"source": s}), Pin(s)) for s in ("file:///old", "file:///new"))
    broker.control.publish([old])
    broker.control.publish([new])
    client, work = redis.Redis.from_url(broker.url), broker.work()
    assert work.revision(old.revision.id) == old.revision
    assert client.ttl(f"batchyard:revision:{old.revision.id}") > 86_400
    assert client.ttl(f"batchyard:revision:{new.revision.id}") == -1
    with pytest.raises(LoadError, match="no longer in the registry"):
        work.revision("other")


def test_a_full_redis_refuses_new_requests_and_finishes_those_it_has(run):
    with running_redis("--maxmemory-policy", "noeviction") as url:
        broker = Broker(url, run)
        (item,), work = broker.submit(), broker.work()
        redis.Redis.from_url(url).config_set("maxmemory", 1)
        with pytest.raises(BrokerUnavailable, match="out of memory"):
            broker.submit()
        assert claim_front(work) == [item]
        work.advance([Reply(item, b"2")])
        assert run(broker.intake.replies()) == [Reply(item, b"2")]
        run(broker.intake.close())
