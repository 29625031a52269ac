"""Keys, limits and deadlines hold on every protocol's routes."""

import json

import pytest

from batchyard.registry.keys import digest
from tests.gateway.harness import echo, head
from tests.servers import eventually

KEY = {"Authorization": "Bearer sesame"}
TENSOR = {"name": "input", "datatype": "BYTES", "shape": [1], "data": ["a"]}
ROUTES = {
    "/v1/embeddings": ("vectors", {"input": "a"}),
    "/v1/rerank": ("scores", {"query": "a", "documents": ["b"]}),
    "/v2/rerank": ("scores", {"query": "a", "documents": ["b"]}),
    "/rerank": ("scores", {"query": "a", "texts": ["b"]}),
    "/v2/models/{}/infer": ("vectors", {"inputs": [TENSOR]}),
    "/v2/models/{}/generate": ("vectors", {"text_input": "a"}),
    "/v2/models/{}/generate_stream": ("vectors", {"text_input": "a"}),
}
KINDS = {"vectors": ([1.0], "feature-extraction"), "scores": (0.5, "text-ranking")}

routes = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(autouse=True)
def _models(backend):
    backend.publish(
        *(
            echo(f"{variant}-{kind}", {"answer": answer}, task=task, **fields)
            for kind, (answer, task) in KINDS.items()
            for variant, fields in {
                "locked": {"keys": (digest(b"sesame"),)},
                "stuck": {"pool": "nobody", "max_queued": 1},
                "roomy": {"pool": "nobody"},
            }.items()
        )
    )
    yield
    backend.publish()


def post(gateway, route, variant, headers=None, **more):
    kind, body = ROUTES[route]
    name = f"{variant}-{kind}"
    named = {} if "{}" in route else {"model": name}
    return gateway.post(route.format(name), json=body | named | more, headers=headers)


def code(response):
    body = response.json()
    return response.status_code, body.get("code") or body["error"]["code"]


@routes
def test_a_key_is_needed_and_high_priority_needs_one_for_all(gateway, route):
    eventually(lambda: post(gateway, route, "locked", KEY).status_code == 200)
    assert code(post(gateway, route, "locked")) == (401, "unauthorized")
    assert code(post(gateway, route, "locked", KEY | {"Batchyard-Priority": "high"})) == (401, "unauthorized")
    if "{}" in route:
        statuses = [
            post(gateway, route, "locked", KEY, parameters={"priority": n}).status_code for n in (1, 2, 9)
        ]
        assert statuses == [401, 200, 200]


@routes
def test_a_deadline_passes_and_a_full_queue_refuses(gateway, route):
    assert code(post(gateway, route, "stuck", {"Batchyard-Timeout": "0.2"})) == (504, "deadline_exceeded")
    name = f"stuck-{ROUTES[route][0]}"
    eventually(lambda: gateway.info(name)["queued"] == 0)
    with gateway.connect(head(f"/models/{name}", 1) + b"a"):
        eventually(lambda: gateway.info(name)["queued"] == 1)
        full = post(gateway, route, "stuck")
    assert (code(full), "retry-after" in full.headers) == ((429, "queue_full"), True)
    eventually(lambda: gateway.info(name)["queued"] == 0)


def test_a_body_is_bounded_and_counts_until_its_answer_and_is_not_read_without_a_key(backend):
    with backend.start_gateway(max_body_bytes=2**20, max_queued_bytes=2**21, api_keys="sesame") as gateway:
        for route in ROUTES:
            assert code(post(gateway, route, "locked", KEY, id="x" * 2**20)) == (413, "too_large")
            with gateway.connect(head(route.format("locked-vectors"), 100)) as caller:
                assert caller.response().status_code == 401
        documents = [{"text": "b", "notes": "x" * 900_000}]
        body = json.dumps(
            {"model": "roomy-scores", "query": "a", "documents": documents, "return_documents": True}
        )
        with gateway.connect(head("/v1/rerank", len(body), "Authorization: Bearer sesame") + body.encode()):
            eventually(lambda: gateway.get("/models/roomy-scores", headers=KEY).json()["queued"] == 1)
            large = post(gateway, "/v1/rerank", "roomy", KEY, documents=["b" * 500_000])
            assert code(large) == (429, "queue_full")


def test_a_stream_says_that_its_input_was_truncated(gateway):
    assert gateway.ask("cut short", "echo", stream=True).headers["batchyard-truncated"] == "0"
