"""Tests how the evidence about a candidate is kept in Redis, and who may add to it."""

import pytest
from msgspec.structs import replace

from batchyard.broker.control_client import ControlClient
from batchyard.broker.rollout_client import RolloutClient
from batchyard.messages import Revision, RolloutCandidate, RolloutCounts, RolloutPhase, ServedModel

REVISION = Revision("r", "m", "pool", "hf://org/m", None, "auto", "auto", 1, None)
PLAIN = ServedModel("m", [], "pool", {}, 120, REVISION)
TESTED = replace(PLAIN, candidate=RolloutCandidate("c", RolloutPhase.TRAFFIC, REVISION))


@pytest.fixture
def gateways(broker, run):
    broker.control.publish([TESTED])
    clients = [RolloutClient(broker.gateway.connections) for _ in range(2)]
    yield clients
    for each in clients:
        run(each.close())


def test_the_counts_of_all_gateways_are_summed(broker, gateways, run):
    run(gateways[0].add("c", RolloutCounts(2, 1, error_codes={"model_error": 1}, latencies={-90: 1})))
    run(gateways[1].add("c", RolloutCounts(3, dropped=4, latencies={-90: 2, -80: 1})))
    total = RolloutCounts(5, 1, dropped=4, error_codes={"model_error": 1}, latencies={-90: 3, -80: 1})
    assert broker.control.evidence()["c"].counts == run(gateways[0].read(["c"]))["c"].counts == total


def test_an_update_that_is_undone_and_made_again_starts_from_nothing(broker, gateways, run):
    run(gateways[0].add("c", RolloutCounts(2)))
    broker.control.publish([PLAIN])
    run(gateways[0].add("c", RolloutCounts(3)))  # This gateway has yet to read the new registry.
    assert broker.redis().keys("*rollout*") == []
    broker.control.publish([TESTED])
    assert broker.control.evidence()["c"].counts == RolloutCounts()


def test_a_new_controller_finds_the_evidence(broker, gateways, run):
    run(gateways[0].add("c", RolloutCounts(2)))
    (successor := ControlClient(broker.url)).publish([TESTED])
    assert successor.evidence()["c"].counts.requests == 2


def test_counting_starts_again_after_a_gateway_has_refilled_an_empty_redis(broker, gateways, run):
    run(gateways[0].add("c", RolloutCounts(2)))
    run(broker.gateway.read_registry())
    broker.redis().flushall()
    run(broker.gateway.restore_registry())
    assert broker.control.evidence() == {}
    run(gateways[0].add("c", RolloutCounts(3)))
    assert broker.control.evidence()["c"].counts.requests == 3


@pytest.mark.parametrize("failure", [None, "examples[0] failed"])
def test_one_gateway_runs_the_examples_and_its_result_is_final(broker, gateways, run, failure):
    first, second = gateways
    assert [run(each.lease_examples("c")) for each in (first, second, first)] == [True, False, True]
    run(second.record_examples("c", "not its turn"))
    assert not broker.control.evidence()["c"].has_run_examples
    run(first.record_examples("c", failure))
    run(first.record_examples("c", "too late"))
    evidence = broker.control.evidence()["c"]
    assert (evidence.has_run_examples, evidence.example_failure) == (True, failure)
    assert not run(first.lease_examples("c"))


def test_another_gateway_takes_over_a_lease_that_has_expired(broker, gateways, run):
    assert run(gateways[0].lease_examples("c"))
    broker.redis().hset("batchyard:rollout:c", "lease", 0)
    assert [run(each.lease_examples("c")) for each in reversed(gateways)] == [True, False]


def test_the_gateways_that_have_copies_are_counted_by_pool_until_their_leases_expire(broker, gateways, run):
    first, second = gateways
    assert [run(each.register_copy_sender("pool")) for each in (first, first, second, first)] == [1, 1, 2, 2]
    assert run(second.register_copy_sender("other")) == 1
    key = "batchyard:pool:copy-senders"
    broker.redis().zadd(key, dict.fromkeys(broker.redis().zrange(key, 0, -1), 0))
    assert run(first.register_copy_sender("pool")) == 1
