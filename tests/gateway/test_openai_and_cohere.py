"""OpenAI's, Cohere's and the rerank routes, on models that need no checkpoint."""

import pytest

from tests.gateway.harness import echo


@pytest.fixture(scope="module", autouse=True)
def models(backend):
    backend.publish(echo("ranker", {"answer": 0.5}, aliases=["org/Ranker"], task="text-ranking"))
    yield
    backend.publish()


def test_the_url_can_name_the_reranker(gateway):
    gateway.get("/models")
    body = {"query": "q", "texts": ["a"], "model": "absent"}
    assert gateway.post("/tei/org/Ranker/rerank", json=body).json() == [{"index": 0, "score": 0.5}]
    assert gateway.post("/tei/absent/rerank", json=body).json()["error_type"] == "unknown_model"


def test_the_list_of_models_also_answers_kserve(gateway):
    assert "ranker" in gateway.get("/v1/models").json()["models"]
    described = gateway.get("/v1/models/org/Ranker").json()
    assert (described["id"], described["name"], described["ready"]) == ("org/Ranker", "org/Ranker", True)
