"""The application serves on plain `uvicorn`, without our connection layer."""

import pytest

from tests.gateway.harness import head, request
from tests.monitoring.prometheus import total
from tests.servers import eventually
from tests.stacks import refusal

MIB = 2**20


@pytest.fixture(scope="module", params=["httptools", "h11"])
def stock(backend, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UVICORN_HTTP", request.param)
        with backend.start_gateway(stock_uvicorn=True, max_body_bytes=MIB, stuck_seconds=1) as gateway:
            yield gateway


def test_every_protocol_answers(stock):
    assert stock.get("/readyz").headers["server"] == "uvicorn"
    response = stock.ask(["a", "b"], "echo")
    assert [each["sent"] for each in response.json()] == ["a", "b"]
    assert "x-request-id" in response.headers and "infer;dur=" in response.headers["server-timing"]
    assert stock.ask(1, "terse", stream=True).text == "data: 1\n\nevent: end\n\n"
    assert stock.post("/models/terse", content=bytes(MIB)).json() == 1
    assert stock.post("/embed-text?text=a").json() == {"vector": [1.0]}
    assert stock.post("/v1/embeddings", json={"model": "vectors", "input": "a"}).json()["data"]
    assert stock.post("/v2/models/terse/generate", json={"text_input": "a"}).json()["text_output"] == "1"


def test_a_request_is_refused_before_its_body_is_sent(stock):
    for path, length, status in [("/models/absent", 10, 404), ("/models/echo", 2 * MIB, 413)]:
        with stock.connect(head(path, length, "Expect: 100-continue")) as caller:
            assert caller.response().status_code == status


def test_a_body_that_stalls_gets_a_408(stock):
    with stock.connect(head("/models/echo", 10)) as caller:
        assert refusal(caller.response())[:2] == (408, "request_timeout")


def test_the_items_of_a_caller_who_leaves_are_withdrawn(stock):
    for body in (b'{"inputs": 1}', b'{"inputs": 1, "stream": true}'):
        with stock.connect(request(body, "/models/unserved")):
            eventually(lambda: stock.info("unserved")["queued"] == 1)
        eventually(lambda: stock.info("unserved")["queued"] == 0, 20)
    metrics = stock.get("/metrics").text
    assert total(metrics, "requests_total", outcome="caller_left") == 2
    assert total(metrics, "gateway_held_bytes") == 0
    assert "Traceback" not in stock.log()
