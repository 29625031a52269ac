"""How Redis comes to tell a gateway that an attempt is lost. Leases are ended by hand, not waited out."""

import pytest
import redis
from msgspec.structs import replace

from batchyard.broker.stage_client import ForwardedItem
from batchyard.broker.supervisor_client import SupervisorClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Blame, ItemCounts, ProcessReport, Queue, QueueEntry, Reply, Stage
from tests.broker.clients import PAYLOAD, claim_front
from tests.stacks import resource, served

REPORT = ProcessReport(Stage.PREPROCESS, "", {})


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


def patrol(client, work):
    client.set(f"batchyard:pool:{work.stage}:patrol", 0)
    work.heartbeat(REPORT)


def losses(broker):
    replies = broker.run(broker.intake.pop_replies())
    assert {(reply.failure.status, reply.failure.code) for reply in replies} == {(503, "item_lost")}
    return {reply.item: reply.blame for reply in replies}


def test_a_silent_process_loses_its_items_and_its_late_results_count_for_nothing(broker, client):
    (lost, _), silent, alive = broker.submit(2), broker.work(), broker.work()
    claim_front(silent, 1)
    claim_front(alive)
    client.delete(f"batchyard:lease:{silent.process}")
    patrol(client, alive)
    assert losses(broker) == {lost: Blame.NONE}
    assert silent.commit([Reply(lost, b"1")]) == [lost]
    assert broker.counts() == ItemCounts(claimed=1)


def test_after_a_gap_of_redis_own_every_process_gets_time_to_renew_its_lease(broker, client):
    broker.submit()
    holder = broker.work()
    claim_front(holder)
    client.delete(f"batchyard:lease:{holder.process}")
    broker.work().heartbeat(REPORT)
    assert broker.counts() == ItemCounts(claimed=1)


def test_a_live_process_loses_only_what_it_holds_under_a_closed_claim(broker, client):
    (forgotten, _), work = broker.submit(2), broker.work()
    claim_front(work, 1, closed := work.open_claim())
    claim_front(work)
    patrol(client, work)
    assert broker.counts() == ItemCounts(claimed=2)
    work.close_claim(closed)
    patrol(client, work)
    assert losses(broker) == {forgotten: Blame.NONE}


def test_items_that_no_live_process_can_reach_are_lost(broker, client):
    (stranded, reachable), work, infer = broker.submit(2), broker.work(), broker.work(Stage.INFER)
    claim_front(work)
    places = {stranded: "gone", reachable: "here"}
    work.commit(
        [ForwardedItem(QueueEntry(item, 1), Queue(places[item], "revision", "x"), PAYLOAD) for item in places]
    )
    patrol(client, infer)
    assert losses(broker) == {stranded: Blame.NONE}
    assert claim_front(infer) == [reachable]
    assert broker.counts(Stage.INFER) == ItemCounts(claimed=1)


def test_a_supervisors_word_frees_a_dead_process_items_and_leaves_no_key_of_it(broker, client):
    (culprit, bystander, _), dead = broker.submit(3), broker.work()
    claim_front(dead, 2)
    dead.heartbeat(REPORT)
    claim_front(broker.work())
    witness = SupervisorClient(broker.url, None, "pool", Stage.PREPROCESS)
    witness.report_death("here", dead.process, "it died", Blame.NONE, (culprit, Blame.KILLED))
    assert losses(broker) == {culprit: Blame.KILLED, bystander: Blame.NONE}
    assert client.keys(f"*{dead.process}*") == []


def test_a_supervisor_renews_a_lease_and_learns_whether_others_wait(broker, client):
    broker.submit()
    work, witness = broker.work(), SupervisorClient(broker.url, None, "pool", Stage.PREPROCESS)
    claim_front(work)
    client.delete(f"batchyard:lease:{work.process}")
    assert not witness.renew_lease("here", work.process)
    patrol(client, broker.work())
    assert broker.counts() == ItemCounts(claimed=1)
    broker.submit()
    assert witness.renew_lease("here", work.process)
    claim_front(work)
    assert witness.renew_lease("here", work.process)


def test_an_audit_reports_what_redis_forgot_behind_the_replies_that_are_on_their_way(broker, client):
    (answered, forgotten, waiting), work = broker.submit(3), broker.work()
    claim_front(work, 1)
    work.commit([Reply(answered, b"1")])
    client.delete(f"batchyard:item:{forgotten}")
    broker.run(broker.intake.audit([answered, forgotten, waiting]))
    replies = [(reply.item, bool(reply.failure)) for reply in broker.run(broker.intake.pop_replies())]
    assert replies == [(answered, False), (answered, True), (forgotten, True)]


def test_an_item_that_is_sent_again_keeps_its_turn(broker):
    later, again = broker.submit(), broker.submit(age=30)
    assert claim_front(broker.work()) == again + later


def test_a_gateway_puts_back_a_lost_registry_with_its_files_but_replaces_no_other(broker, client):
    model, source, files = served(resource("m", source="configmap://m")), "configmap://m@1", {"a.py": b"\xff"}
    model, work = replace(model, revision=replace(model.revision, source=source)), broker.work()
    broker.control.publish([model], {source: files})
    registry = broker.run(broker.intake.read_registry())
    client.flushall()
    with pytest.raises(BrokerUnavailable, match="not been put back yet"):
        work.read_files(source)
    broker.run(broker.intake.restore_registry())
    assert (work.read_registry(), work.read_revision(model.revision.id)) == (registry, model.revision)
    assert work.read_files(source) == files
    broker.control.publish([])
    broker.run(broker.intake.restore_registry())
    assert work.read_registry().models == []
