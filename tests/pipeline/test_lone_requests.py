"""A request that meets no other takes few trips to Redis."""

import hashlib

from batchyard.broker.connection import script_source
from batchyard.messages import Stage
from tests.servers import eventually

SCRIPTS = {
    hashlib.sha1(script_source(name).encode()).hexdigest(): name
    for name in ("submit", "queue_snapshot", "claim", "commit", "requeue")
}


def scripts_for_one_request(pool, model):
    with pool.redis_client() as client, client.monitor() as monitor:
        assert pool.answer("hello", model)["say"] == "hello"
        client.echo("end")
        commands = iter(lambda: monitor.next_command()["command"], "ECHO end")
        return [SCRIPTS[word] for each in commands for word in each.split(" ", 2)[1:2] if word in SCRIPTS]


def test_each_stage_runs_two_scripts(pool):
    pool.publish(a={}, b={})
    pool.start("gateway", *Stage)
    pool.answer(1, "a"), pool.answer(1, "b")
    expected = ["submit", *["queue_snapshot", "commit"] * 3]
    # A heartbeat or a load may add a snapshot to any one request.
    eventually(lambda: [scripts_for_one_request(pool, name) for name in "ab"] == [expected] * 2, 30)


def test_a_request_for_a_model_that_was_evicted_goes_back_to_its_queue_and_is_answered(pool):
    pool.publish(a={}, b={})
    pool.start("gateway", Stage.PREPROCESS, Stage.POSTPROCESS)
    pool.start(Stage.INFER, max_models=1)
    pool.answer(1, "a"), pool.answer(1, "b")
    eventually(lambda: any("requeue" in scripts_for_one_request(pool, name) for name in "ab"), 30)


def test_a_batch_that_waits_to_fill_is_not_cut_short(pool, callers):
    pool.publish(spec={"batching": {"maxSize": 2, "maxWaitMilliseconds": 10_000}}, probe={})
    pool.start("gateway", *Stage)
    pool.answer([1, 2])
    first = callers.submit(pool.answer, 1)
    eventually(lambda: pool.control.pool_snapshot("shared").counts[Stage.INFER].waiting)
    assert [pool.answer(2)["batch"], first.result()["batch"]] == [2, 2]
