"""How a gateway learns that an item is lost. The tests end leases by deleting their keys, not by waiting."""

import pytest
import redis
from msgspec.structs import replace

from batchyard.broker.stage_client import ForwardedItem
from batchyard.broker.submission import Submission
from batchyard.broker.supervisor_client import SupervisorClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Blame, ItemCounts, ProcessReport, Queue, QueueEntry, Reply, Stage
from tests.broker.clients import PAYLOAD, QUEUE, claim_front
from tests.stacks import resource, served

REPORT = ProcessReport(Stage.PREPROCESS, "", {})


@pytest.fixture
def raw_redis(redis_url):
    with redis.Redis.from_url(redis_url) as raw_redis:
        yield raw_redis


def scan_for_lost_items(raw_redis, worker):
    """Make the stage's scan due, and send the heartbeat that runs it."""
    raw_redis.set(f"batchyard:pool:{worker.stage}:patrol", 0)
    worker.heartbeat(REPORT)


def losses(broker):
    """Return the blame of each item that the gateway has been told is lost."""
    replies = broker.run(broker.gateway.pop_replies())
    assert {(reply.failure.status, reply.failure.code) for reply in replies} == {(503, "item_lost")}
    return {reply.item: reply.blame for reply in replies}


def test_an_expired_lease_loses_the_items_and_late_results_are_ignored(broker, raw_redis):
    (lost, _), silent, alive = broker.submit(2), broker.stage_client(), broker.stage_client()
    claim_front(silent, 1)
    claim_front(alive)
    raw_redis.delete(f"batchyard:lease:{silent.process}")
    scan_for_lost_items(raw_redis, alive)
    assert losses(broker) == {lost: Blame.NONE}
    assert silent.commit([Reply(lost, b"1")]) == [lost]
    assert broker.counts() == ItemCounts(claimed=1)


def test_after_redis_has_paused_every_process_gets_time_to_renew_its_lease(broker, raw_redis):
    broker.submit()
    holder = broker.stage_client()
    claim_front(holder)
    raw_redis.delete(f"batchyard:lease:{holder.process}")
    broker.stage_client().heartbeat(REPORT)
    assert broker.counts() == ItemCounts(claimed=1)


def test_a_live_process_loses_only_what_it_holds_under_a_closed_claim(broker, raw_redis):
    (forgotten, _), worker = broker.submit(2), broker.stage_client()
    claim_front(worker, 1, closed := worker.open_claim())
    claim_front(worker)
    scan_for_lost_items(raw_redis, worker)
    assert broker.counts() == ItemCounts(claimed=2)
    worker.close_claim(closed)
    scan_for_lost_items(raw_redis, worker)
    assert losses(broker) == {forgotten: Blame.NONE}


def test_items_that_no_live_process_can_reach_are_lost(broker, raw_redis):
    (stranded, reachable), worker, infer = (
        broker.submit(2),
        broker.stage_client(),
        broker.stage_client(Stage.INFER),
    )
    claim_front(worker)
    domains = {stranded: "gone", reachable: "here"}
    worker.commit(
        [
            ForwardedItem(QueueEntry(item, 1), Queue(domains[item], "revision", "x"), PAYLOAD)
            for item in domains
        ]
    )
    scan_for_lost_items(raw_redis, infer)
    assert losses(broker) == {stranded: Blame.NONE}
    assert claim_front(infer) == [reachable]
    assert broker.counts(Stage.INFER) == ItemCounts(claimed=1)


def test_a_reported_death_frees_the_items_and_leaves_no_key_of_the_process(broker, raw_redis):
    (culprit, bystander, _), dead = broker.submit(3), broker.stage_client()
    claim_front(dead, 2)
    dead.heartbeat(REPORT)
    claim_front(broker.stage_client())
    supervisor = SupervisorClient(broker.url, None, "pool", Stage.PREPROCESS)
    supervisor.report_death("here", dead.process, "it died", Blame.NONE, (culprit, Blame.CRASHED))
    assert losses(broker) == {culprit: Blame.CRASHED, bystander: Blame.NONE}
    assert raw_redis.keys(f"*{dead.process}*") == []


def test_a_supervisor_renews_a_lease_and_learns_whether_others_wait(broker, raw_redis):
    broker.submit()
    worker, supervisor = broker.stage_client(), SupervisorClient(broker.url, None, "pool", Stage.PREPROCESS)
    claim_front(worker)
    raw_redis.delete(f"batchyard:lease:{worker.process}")
    assert not supervisor.renew_lease("here", worker.process)
    scan_for_lost_items(raw_redis, broker.stage_client())
    assert broker.counts() == ItemCounts(claimed=1)
    broker.submit()
    assert supervisor.renew_lease("here", worker.process)
    claim_front(worker)
    assert supervisor.renew_lease("here", worker.process)


def test_an_audit_reports_what_redis_forgot_after_the_replies_that_were_already_sent(broker, raw_redis):
    (answered, forgotten, waiting), worker = broker.submit(3), broker.stage_client()
    claim_front(worker, 1)
    worker.commit([Reply(answered, b"1")])
    raw_redis.delete(f"batchyard:item:{forgotten}")
    broker.run(broker.gateway.audit([answered, forgotten, waiting]))
    replies = [(reply.item, bool(reply.failure)) for reply in broker.run(broker.gateway.pop_replies())]
    assert replies == [(answered, False), (answered, True), (forgotten, True)]


def test_a_replayed_item_keeps_its_position(broker):
    lost = Submission(broker.version, "pool", QUEUE, 60, {broker.gateway.new_item_id(): PAYLOAD})
    (receipt,), later = broker.run(broker.gateway.submit([lost])), broker.submit()
    broker.run(broker.gateway.cancel(list(lost.items)))
    again = broker.submit(virtual_time=receipt.virtual_time, is_replay=True)
    assert claim_front(broker.stage_client()) == again + later


def test_a_gateway_restores_a_lost_registry_with_its_files_but_replaces_no_other(broker, raw_redis):
    model, source, files = served(resource("m", source="configmap://m")), "configmap://m@1", {"a.py": b"\xff"}
    model, worker = replace(model, revision=replace(model.revision, source=source)), broker.stage_client()
    broker.control.publish([model], {source: files})
    registry = broker.run(broker.gateway.read_registry())
    raw_redis.flushall()
    with pytest.raises(BrokerUnavailable, match="not been put back yet"):
        worker.read_files(source)
    broker.run(broker.gateway.restore_registry())
    assert (worker.read_registry(), worker.read_revision(model.revision.id)) == (registry, model.revision)
    assert worker.read_files(source) == files
    broker.control.publish([])
    broker.run(broker.gateway.restore_registry())
    assert worker.read_registry().models == []
