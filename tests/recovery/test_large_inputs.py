"""An input of several megabytes is answered whole, whatever happens to it on its way to a worker."""

import hashlib
import random

import pytest

from batchyard.broker.stage_client import StageClient
from batchyard.messages import Failure, Reply, Stage, StageTiming
from tests.roles import PASSWORD
from tests.servers import eventually
from tests.stacks import refusal

DATA = random.Random(0).randbytes(5 * 2**20 + 1)
DIGEST = hashlib.sha256(DATA).hexdigest()
TEXT = DATA[: 2**21].hex()


@pytest.fixture(autouse=True)
def published(pool):
    pool.publish(probe={})


def post(pool):
    return pool.post("/models/probe", content=DATA, headers={"content-type": "application/octet-stream"})


def claim_next(worker):
    (head,) = eventually(lambda: worker.snapshot().queues)
    (claimed,) = worker.claim(worker.open_claim(), head.queue, [head.front])
    return claimed


def fail_as_release_0_1_0(worker, claimed):
    timings = [StageTiming(Stage.PREPROCESS, 0, 0, 0, False)]
    worker.commit([Reply(claimed.item, failure=Failure(400, "malformed", "no JSON"), timings=timings)])


def test_large_inputs_keep_their_bytes_their_order_and_their_parameters(pool, callers):
    pool.start("gateway", *Stage)
    pool.publish(probe={}, other={})
    eventually(lambda: pool.info("other").get("name"))
    media = [callers.submit(post, pool) for _ in range(3)]
    texts = [TEXT, "short", TEXT[::-1]]
    answers = pool.answer(texts, "other", parameters={"k": 1})
    assert [(each["say"], each["parameters"]) for each in answers] == [(text, {"k": 1}) for text in texts]
    assert [each.result().json()["say"] for each in media] == [DIGEST] * 3


def test_a_large_input_that_fails_in_preprocess_runs_once(pool):
    pool.start("gateway", *Stage)
    response = pool.ask({"preprocess": "refuse", "say": TEXT})
    assert refusal(response) == (422, "invalid_input", "preprocess cannot take this")
    with pool.redis_client() as client:
        assert len(TEXT) < client.info("stats")["total_net_input_bytes"] < 2 * len(TEXT)


def test_an_input_that_has_lost_a_piece_is_sent_again(pool, callers):
    pool.start("gateway", "infer", "postprocess")
    response = callers.submit(post, pool)
    eventually(lambda: pool.control.pool_snapshot("shared").counts[Stage.PREPROCESS].waiting)
    with pool.redis_client() as client:
        assert client.hdel(*client.keys("batchyard:item:*"), "piece:2") == 1
    pool.start("preprocess")
    assert response.result().json()["say"] == DIGEST


def test_an_input_that_release_0_1_0_cannot_read_is_sent_whole_and_only_once_more(pool, callers):
    pool.start("gateway")
    older = StageClient(pool.url, PASSWORD, "shared", Stage.PREPROCESS, "here", "older")
    response = callers.submit(post, pool)
    first = claim_next(older)
    assert (first.payload.parameters, first.payload.media) == (b"", None)
    fail_as_release_0_1_0(older, first)
    second = claim_next(older)
    assert (second.payload.parameters, second.payload.media) == (b"{}", DATA)
    fail_as_release_0_1_0(older, second)
    assert refusal(response.result()) == (400, "malformed", "no JSON")
