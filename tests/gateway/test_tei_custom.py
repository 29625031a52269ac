"""The API of text-embeddings-inference, on custom models."""

import pytest

from batchyard.tasks.text.modes import MODE, TextMode
from tests.gateway.harness import echo


@pytest.fixture(scope="module", autouse=True)
def models(backend, gateway):
    backend.publish(echo("own", {"answer": [3.0, 4.0, 12.0]}, task="feature-extraction"))
    gateway.get("/models")
    yield
    backend.publish()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, [3 / 13, 4 / 13, 12 / 13]), ({"normalize": False}, [3, 4, 12]), ({"dimensions": 2}, [0.6, 0.8])],
)
def test_the_gateway_finishes_a_custom_models_vectors(gateway, fields, expected):
    for path in ("/embed", "/", "/tei/own"):
        assert (
            gateway.post(path, json={"inputs": ["a", "b"], **fields}).json() == [pytest.approx(expected)] * 2
        )


def test_a_custom_embedder_compares_sentences_and_is_described(gateway):
    inputs = {"source_sentence": "a", "sentences": ["b"]}
    assert gateway.post("/similarity", json={"inputs": inputs}).json() == [pytest.approx(1)]
    info = gateway.get("/info").json()
    assert (info["model_id"], info["max_input_length"]) == ("own", None)


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        ("/tei/own/embed", {"dimensions": 2, "normalize": False}, 422, "only if 'normalize' is true"),
        ("/tei/own/tokenize", {}, 422, "it is a custom model"),
        ("/tei/echo/embed", {}, 422, "a list of numbers"),
        ("/predict", {}, 404, "no model here labels texts"),
    ],
)
def test_what_a_custom_model_cannot_do_is_refused(gateway, path, fields, status, cause):
    response = gateway.post(path, json={"inputs": "a", **fields})
    assert response.status_code == status and cause in response.json()["error"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/models/own", {"inputs": "a"}),
        ("/v1/models/own:predict", {"instances": ["a"]}),
        (
            "/v2/models/own/infer",
            {"inputs": [{"name": "a", "datatype": "BYTES", "shape": [1], "data": ["a"]}]},
        ),
    ],
)
def test_no_caller_can_set_the_mode(gateway, path, body):
    response = gateway.post(path, json=body | {"parameters": {MODE: TextMode.DESCRIBE}})
    assert response.status_code == 422 and "is reserved" in response.json()["error"]
