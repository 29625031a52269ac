"""Tests the retrieval tasks through a running `batchyard serve`, on each protocol."""

import io
import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder

from tests.checkpoints import picture
from tests.stacks import model_pool, refusal, resource, save, serving
from tests.tasks import retrievers
from tests.tasks.retrievers import densified, encode

PROMPTS = {"query": "the dog : "}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    builders = {
        "dense": retrievers.routed,
        "sparse": retrievers.splade,
        "tokens": retrievers.stanford,
        "judge": retrievers.language_reranker,
        "clip": retrievers.clip,
    }
    return {name: str(build(tmp_path_factory.mktemp(name) / "model")) for name, build in builders.items()}


@pytest.fixture(scope="module")
def stack(folders, tmp_path_factory):
    models = [resource(name, source=f"file://{folder}", pool="shared") for name, folder in folders.items()]
    for model in models[1:]:
        model["spec"]["engine"] = "torch"  # This spares each an export in the background.
    models[0]["spec"]["prompts"] = PROMPTS
    file = save(tmp_path_factory.mktemp("stack") / "models.yaml", model_pool(), *models)
    with serving(file, preload_torch=True) as running:
        yield running


def test_a_library_embedder_answers_on_the_native_and_the_openai_route(stack, folders):
    theirs = SentenceTransformer(folders["dense"], prompts=PROMPTS, device="cpu")
    found = stack.answer(["a cat", "the mat"], "dense", parameters={"prompt_name": "query"})
    np.testing.assert_allclose(found, theirs.encode_query(["a cat", "the mat"]), atol=1e-5)
    body = stack.post("/v1/embeddings", json={"model": "dense", "input": "a cat"}).json()
    expected = encode(theirs, "a cat", normalize_embeddings=True)
    np.testing.assert_allclose(body["data"][0]["embedding"], expected, atol=1e-5)
    assert body["usage"]["total_tokens"] == 4
    scores = stack.answer({"source_sentence": "a cat", "sentences": ["a cat", "a dog"]}, "dense")
    assert scores[0] == pytest.approx(1) and scores[1] < 0.9999
    info = stack.info("dense")
    assert (info["engine"], info["engine_reason"]) == ("library", "its modules are Router")


def test_a_very_long_text_answers_beside_short_ones(stack, folders):
    texts = ["a cat", "the dog sat " * 5000, "the mat"]
    found = stack.answer(texts, "dense", parameters={"prompt_name": "query"})
    theirs = SentenceTransformer(folders["dense"], prompts=PROMPTS, device="cpu")
    np.testing.assert_allclose(found, theirs.encode_query(texts), atol=1e-4)


def test_a_saved_clip_answers_on_the_route_for_images(stack, folders):
    picture().save(file := io.BytesIO(), "PNG")
    found = stack.post("/embed-image?model=clip", content=file.getvalue()).json()["vector"]
    expected = SentenceTransformer(folders["clip"], device="cpu").encode(picture(), normalize_embeddings=True)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_truncation_is_reported_or_refused(stack):
    assert "batchyard-truncated" not in stack.ask("a", "sparse").headers
    assert "batchyard-truncated" in stack.ask("a " * 60, "sparse").headers
    status, _, message = refusal(stack.ask(["a", "a " * 60], "sparse", parameters={"truncate": False}))
    assert status == 422 and "over this model's 48 tokens" in message


@pytest.mark.parametrize(
    ("name", "library", "convert"),
    [("sparse", SparseEncoder, densified), ("tokens", MultiVectorEncoder, np.array)],
)
def test_other_vectors_come_as_json_and_never_as_dense_ones(name, library, convert, stack, folders):
    texts, theirs = ["a cat", "the dog sat"], library(folders[name], device="cpu")
    tensor = {"name": "input", "datatype": "BYTES", "shape": [2], "data": texts}
    (output,) = stack.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]}).json()["outputs"]
    for answers in (stack.answer(texts, name), map(json.loads, output["data"])):
        for text, found in zip(texts, answers, strict=True):
            np.testing.assert_allclose(convert(found), encode(theirs, text), atol=1e-5)
    response = stack.post("/v1/embeddings", json={"model": name, "input": "a cat"})
    assert response.status_code in (400, 422) and f"POST /models/{name}" in response.text


def test_a_language_model_answers_on_the_rerank_route(stack, folders):
    documents = ["a dog sat", "the cat", "on the mat " * 30]
    expected = CrossEncoder(folders["judge"], device="cpu").rank("a cat", documents, batch_size=1)
    results = stack.post("/v2/rerank", json={"query": "a cat", "documents": documents}).json()["results"]
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    assert [each["relevance_score"] for each in results] == pytest.approx(
        [each["score"] for each in expected], abs=1e-4
    )
