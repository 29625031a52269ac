"""Tests how gateways share and retry the examples of candidates, with real stages and no controller."""

from msgspec.structs import replace

from batchyard.gateway.rollouts.examples import MAX_STARTING_TESTS
from batchyard.messages import Example, RolloutCandidate, RolloutPhase
from tests.servers import eventually, free_port
from tests.stacks import probe, served

STAGES = "preprocess", "infer", "postprocess"


def awaiting(name, *examples, pool="shared", **options):
    """Return the entry of a first revision that waits for its examples. The candidate's id is its name."""
    model = served(probe(name, options, pool=pool))
    candidate = RolloutCandidate(name, RolloutPhase.EXAMPLES, model.revision, examples=examples)
    return replace(model, revision=None, successor=model.revision, candidate=candidate)


def verdict(pool, id, seconds=60):
    eventually(lambda: (found := pool.control.evidence().get(id)) and found.has_run_examples, seconds)
    return pool.control.evidence()[id].example_failure


def test_two_gateways_run_the_examples_once_even_if_they_outlast_a_lease(pool, tmp_path):
    journal = tmp_path / "journal"
    pool.start("gateway", *STAGES)
    pool.start("gateway", port=free_port())
    examples = Example({"say": "slow", "infer": 7.5}), Example("quick")
    pool.control.publish([awaiting("model", *examples, journal=str(journal))])
    assert verdict(pool, "model") is None
    assert journal.read_text().split() == ["slow", "quick"]


def test_sleeping_pools_hold_up_no_other_and_are_tested_when_they_wake(pool):
    pool.start("gateway", *STAGES)
    example = Example("a", expect={"say": "a"})
    asleep = [awaiting(f"asleep-{at}", example, pool=f"pool-{at}") for at in range(MAX_STARTING_TESTS + 1)]
    pool.control.publish([*asleep, awaiting("awake", example)])
    assert verdict(pool, "awake") is None
    assert not pool.control.evidence()["asleep-0"].has_run_examples
    pool.start(*STAGES, pool="pool-0", pod="other")
    assert verdict(pool, "asleep-0") is None


def test_a_restart_of_redis_during_an_example_is_no_failure(pool, gate):
    pool.start("gateway", *STAGES)
    models = [awaiting("model", Example({"infer": gate.path}))]
    pool.control.publish(models)
    gate.reached()
    pool.redis.close()
    pool.start_redis()
    gate.open()
    pool.control.publish(models)
    assert verdict(pool, "model") is None


def test_a_hang_is_a_failure_after_one_restart(pool, tmp_path):
    journal = tmp_path / "journal"
    pool.start("gateway", *STAGES)
    model = awaiting("model", Example({"infer": 3600.0}), journal=str(journal))
    pool.control.publish([replace(model, timeout=1)])
    assert "this input hung the model" in verdict(pool, "model")
    assert len(journal.read_text().splitlines()) == 1
