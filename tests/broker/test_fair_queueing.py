"""The order in which the requests of several callers are served, tested on a real Redis."""

from collections import Counter

import pytest

from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.stage_client import ForwardedItem
from batchyard.messages import ANY_DOMAIN, Priority, Queue, QueueEntry, Quota, Reply, Stage, count_items
from tests.broker.clients import PAYLOAD, QUEUE, claim_front
from tests.broker.tenants import request, send, serve


def forward(worker, entries):
    items = claim_front(worker, entries)
    worker.commit([ForwardedItem(QueueEntry(item, 5), QUEUE, PAYLOAD) for item in items])


@pytest.mark.parametrize("block", [1, 25])
@pytest.mark.parametrize(
    ("bulk_key", "live_key"), [("bulk", "live"), ("bulk", "bulk"), ("bulk", ""), ("", "")]
)
def test_a_single_request_goes_ahead_of_a_long_list_in_every_stage(broker, block, bulk_key, live_key):
    worker, infer = broker.stage_client(), broker.stage_client(Stage.INFER)
    send(broker, bulk_key, 2000, block=block)
    forward(worker, 1000 // block)
    for _ in range(5):
        serve(infer, 100 // block)
        single = send(broker, live_key, 1)
        forward(worker, 1)
        assert serve(infer, 1) == single


@pytest.mark.parametrize("length", [200, 1000])
def test_a_single_request_goes_ahead_of_the_items_that_are_still_in_preprocess(broker, length):
    worker, _ = broker.stage_client(), send(broker, "bulk", length)
    group, single = claim_front(worker, 200), send(broker, "live", 1)
    worker.commit([ForwardedItem(QueueEntry(item, 5), QUEUE, PAYLOAD) for item in group])
    forward(worker, 1)
    assert single[0] in serve(broker.stage_client(Stage.INFER), 2)


@pytest.mark.parametrize(("size", "block"), [(1, 1), (20, 1), (200, 1), (200, 8)])
def test_busy_keys_are_served_by_their_weights_through_two_gateways(broker, size, block):
    worker, other, weights = broker.stage_client(), GatewayClient(broker.url, None), {"a": 3, "b": 1}
    owners, queued, served = {}, Counter(), Counter()
    while served.total() < 2400:
        for gateway, key in [(broker.gateway, "a"), (other, "b"), (other, "a"), (broker.gateway, "b")]:
            count = max(0, 300 - queued[key]) // size
            group = [
                request(broker, key, size, block=block, quota=Quota(weight=weights[key]))
                for _ in range(count)
            ]
            broker.results(group, gateway)
            owners |= {item: key for each in group for item in each.items}
            queued[key] += count * size
        for item in serve(worker, 32 // block):
            served[owners[item]] += count_items(item)
            queued[owners[item]] -= count_items(item)
    assert served["a"] / served["b"] == pytest.approx(3, rel=0.05)
    broker.run(other.close())


def test_a_key_gains_no_share_by_sending_both_lists_and_single_inputs(broker):
    worker, plain = broker.stage_client(), set(send(broker, "plain", 3000))
    served = []
    send(broker, "mixed", 100)
    for _ in range(10):
        send(broker, "mixed", 50)
        broker.results([request(broker, "mixed", 1) for _ in range(50)])
        served += serve(worker, 200)
    assert len(plain.intersection(served)) == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize("ending", ["answered", "cancelled"])
def test_a_key_owes_nothing_for_a_list_that_has_ended(broker, ending):
    worker, earlier = broker.stage_client(), send(broker, "a", 1000)
    if ending == "answered":
        serve(worker, 999)
    send(broker, "b", 1000)
    broker.run(broker.gateway.cancel(earlier))
    later = set(send(broker, "a", 100))
    assert len(later.intersection(serve(worker, 100))) == pytest.approx(50, abs=2)


def test_a_key_earns_nothing_by_staying_away(broker):
    worker = broker.stage_client()
    send(broker, "b", 40)
    send(broker, "a", 2000)
    serve(worker, 1000)
    later = set(send(broker, "b", 500))
    assert len(later.intersection(serve(worker, 100))) == pytest.approx(50, abs=2)


@pytest.mark.parametrize(("size", "share"), [(1, 0.45), (2, 0.04)])
def test_a_stream_of_small_requests_does_not_starve_a_list_without_a_key(broker, size, share):
    worker, listed, served = broker.stage_client(), set(send(broker, "", 2000)), []
    for _ in range(40):  # The small requests alone would keep the worker busy.
        broker.results([request(broker, "", size) for _ in range(16 // size)])
        served += serve(worker, 16)
    assert share < len(listed.intersection(served)) / len(served) < 0.55


def test_lists_without_a_key_take_turns(broker):
    first, second = send(broker, "", 1000), send(broker, "", 40)
    served = serve(broker.stage_client(), 82)
    assert [item for item in served if item not in first] == second


def test_priority_is_strict_whatever_the_weights_and_the_backlogs(broker):
    low = send(broker, "a", 5, priority=Priority.LOW, quota=Quota(weight=1000))
    normal = send(broker, "b", 500, quota=Quota(weight=0.01))
    high = send(broker, "b", 50, priority=Priority.HIGH, quota=Quota(weight=0.01))
    assert serve(broker.stage_client(), 1000) == high + normal + low


def test_replayed_items_return_to_their_places_among_another_keys(broker):
    other, listed = send(broker, "b", 40), request(broker, "a", 40)
    (receipt,), ids = broker.run(broker.gateway.submit([listed])), list(listed.items)
    broker.run(broker.gateway.cancel([ids[0], ids[30]]))
    ids[0], ids[30] = send(
        broker, "a", 2, is_replay=True, virtual_time=receipt.virtual_time, positions=[0, 30]
    )
    assert serve(broker.stage_client(), 80) == [
        item for pair in zip(ids, other, strict=True) for item in pair
    ]


def test_a_single_request_does_not_wait_for_a_replayed_list_that_is_behind_the_clock(broker):
    listed = request(broker, "a", 500)
    (receipt,) = broker.run(broker.gateway.submit([listed]))
    broker.run(broker.gateway.cancel(list(listed.items)))
    send(broker, "b", 40)
    send(broker, "a", 500, is_replay=True, virtual_time=receipt.virtual_time)
    single = send(broker, "c", 1)
    assert serve(broker.stage_client(), 1) == single


def test_the_oldest_entry_stays_in_front_while_a_batch_waits_to_fill(broker):
    (oldest,) = send(broker, "a", 1, max_batch=8)
    for key in ("b", "c", ""):
        send(broker, key, 1, max_batch=8)
    assert [head.front.item for head in broker.stage_client().snapshot().queues] == [oldest]


def test_the_newest_request_goes_first_when_the_gateway_asks(broker):
    earlier = send(broker, "a", 3)
    first, second = send(broker, "a", 1, goes_first=True), send(broker, "a", 1, goes_first=True)
    assert serve(broker.stage_client(), 5) == second + first + earlier


def test_after_a_quiet_moment_scores_are_real_times_as_in_the_first_release(broker):
    with broker.redis() as client:
        before = client.time()[0]
        (item,) = send(broker, "a", 1)
        seconds = (float(client.hget(f"batchyard:item:{item}", "score")) - Priority.NORMAL * 1e13) / 1000
        assert before <= seconds <= client.time()[0] + 1


@pytest.mark.parametrize("weights", [(0.03, 0.01), (600, 200), (1000, 700)])
def test_extreme_weights_hold_for_requests_that_arrive_one_by_one(broker, weights):
    ids = {"a": [], "b": []}
    for _ in range(200):
        for key, weight in zip(ids, weights, strict=True):
            ids[key] += send(broker, key, 1, priority=Priority.LOW, quota=Quota(weight=weight))
    share = len(set(ids["a"]).intersection(serve(broker.stage_client(), 250))) / 250
    assert share == pytest.approx(weights[0] / sum(weights), abs=0.012)


def test_flows_are_kept_while_a_gateway_waits_for_a_stage_that_claims_nothing(broker):
    waiting = send(broker, "a", 40)
    with broker.redis() as client:
        (flows,) = client.keys("batchyard:flows:*")
        client.persist(flows)
        broker.run(broker.gateway.audit(waiting))
        assert client.pttl(flows) > 0  # Each audit starts the time anew.


def test_a_key_owes_little_for_what_it_was_served_while_another_queue_held_the_clock_back(broker):
    send(broker, "slow", 2, queue=Queue(ANY_DOMAIN, QUEUE.revision, "media"))
    worker = broker.stage_client()

    def serve_json(count):
        (head,) = [each for each in worker.snapshot().queues if each.queue == QUEUE]
        items = [item for item, *_ in worker.claim(worker.open_claim(), QUEUE, worker.peek(head, count))]
        worker.commit([Reply(item) for item in items])
        return items

    send(broker, "a", 100, block=100)
    for _ in range(10):
        send(broker, "a", 1000, block=100)
        serve_json(10)
    later = set(send(broker, "a", 100, block=100))
    send(broker, "b", 10_000, block=100)
    assert later.intersection(serve_json(20))


@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("size", [1, 8])
def test_without_keys_a_small_request_joins_the_next_two_batches_of_a_list(broker, size, is_replayed, block):
    worker, listed = broker.stage_client(), request(broker, "", 640, block=block)
    (receipt,) = broker.run(broker.gateway.submit([listed]))
    if is_replayed:  # The clock moves to the list's end while the list is lost.
        broker.run(broker.gateway.cancel(list(listed.items)))
        broker.run(broker.gateway.cancel(send(broker, "", 1)))
        send(broker, "", 640, block=block, is_replay=True, virtual_time=receipt.virtual_time)
    serve(worker, 64 // block)
    small = send(broker, "", size)
    assert set(small) <= set(serve(worker, size + 32 // block))


@pytest.mark.parametrize("key", ["", "a"])
def test_a_submit_takes_three_commands_for_each_entry(broker, key):
    with broker.redis() as client:
        client.config_resetstat()
        send(broker, key, 1000)
        assert sum(each["calls"] for each in client.info("commandstats").values()) < 3050
