"""Calls real checkpoints with `openai`, LangChain, `cohere` and `InferenceClient`, on default settings."""

import base64

import cohere
import numpy as np
import openai
import pytest
import tritonclient.http as triton
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from langchain_openai import OpenAIEmbeddings

from tests import published
from tests.checkpoints import encoded, photo, picture
from tests.stacks import model_pool, resource, save, serving

MODELS = {
    "minilm": published.MINILM,
    "reranker": published.RERANKER,
    "sentiment": published.SENTIMENT,
    "ner": published.NER,
    "timm": published.TIMM,
    "detr": published.DETR,
    "siglip": published.SIGLIP,
    "dino": published.DINO,
    "whisper": published.WHISPER,
}
TEXTS = ["a cat", "a kitten", "income tax"]
QUERY, DOCUMENTS = "Which animal purrs?", ["Dogs bark.", "Cats purr when they are content.", "It rains."]
LONG = "A cat sleeps in the sun. " * 2800


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    models = [
        resource(
            name,
            source=published.pinned(repo),
            pool="shared",
            engine="torch",
            aliases=[repo],
            timeoutSeconds=500,
        )
        for name, repo in MODELS.items()
    ]
    with serving(save(tmp_path_factory.mktemp("models") / "models.yaml", model_pool(), *models)) as stack:
        stack.url = str(stack.base_url).rstrip("/")
        yield stack


@pytest.fixture
def hub(stack):
    return lambda name: InferenceClient(f"{stack.url}/models/{name}")


@pytest.fixture
def ai(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="unused") as client:
        yield client


def test_openai_embeddings(ai, stack):
    expected = np.array(stack.answer(TEXTS, "minilm"))
    response = ai.embeddings.create(model=published.MINILM, input=TEXTS)
    np.testing.assert_allclose([each.embedding for each in response.data], expected, atol=1e-5)
    assert [each.index for each in response.data] == [0, 1, 2]
    assert (response.model, response.usage.prompt_tokens, response.usage.total_tokens) == (
        published.MINILM,
        12,
        12,
    )
    (cut,) = ai.embeddings.create(model="minilm", input=TEXTS[0], dimensions=8, encoding_format="float").data
    np.testing.assert_allclose(cut.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)
    raw = stack.post(
        "/v1/embeddings", json={"model": "minilm", "input": [TEXTS[0], LONG], "encoding_format": "base64"}
    )
    vector = np.frombuffer(base64.b64decode(raw.json()["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(vector, expected[0], atol=1e-5)
    assert (raw.headers["batchyard-truncated"], raw.json()["usage"]["prompt_tokens"]) == ("1", 4 + 256)


def test_openai_models_and_errors(ai):
    assert {each.id for each in ai.models.list()} == {*MODELS, *MODELS.values()}
    assert ai.models.retrieve(published.MINILM).object == "model"
    for kind, code, message, options in [
        (openai.NotFoundError, "unknown_model", "absent", {"model": "absent"}),
        (openai.BadRequestError, "malformed_request", "empty list", {"input": []}),
        (
            openai.BadRequestError,
            "malformed_request",
            "check_embedding_ctx_length=False",
            {"input": [[1, 2]]},
        ),
        (openai.UnprocessableEntityError, "invalid_input", "384 at most", {"dimensions": 385}),
        (openai.UnprocessableEntityError, "invalid_input", "does not embed text", {"model": "reranker"}),
    ]:
        with pytest.raises(kind, match=message) as caught:
            ai.embeddings.create(**{"model": "minilm", "input": "a"} | options)
        assert (caught.value.code, caught.value.type) == (code, "invalid_request_error")
    with pytest.raises(openai.NotFoundError):
        ai.models.retrieve("absent")


def test_langchain(stack):
    def embedder(model):
        return OpenAIEmbeddings(
            model=model, base_url=f"{stack.url}/v1", api_key="unused", check_embedding_ctx_length=False
        )

    expected = stack.answer(TEXTS, "minilm")
    np.testing.assert_allclose(embedder("minilm").embed_documents(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(embedder("minilm").embed_query(TEXTS[0]), expected[0], atol=1e-5)
    with pytest.raises(openai.NotFoundError):
        embedder("absent").embed_query("a")


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere(stack, kind):
    client = kind(api_key="unused", base_url=stack.url)
    scores = stack.answer([[QUERY, each] for each in DOCUMENTS], "reranker")
    results = client.rerank(model="reranker", query=QUERY, documents=DOCUMENTS).results
    assert [each.index for each in results] == np.argsort(scores)[::-1].tolist() and results[0].index == 1
    assert [each.relevance_score for each in results] == pytest.approx(sorted(scores, reverse=True), abs=1e-5)
    assert len(client.rerank(model="reranker", query=QUERY, documents=DOCUMENTS, top_n=2).results) == 2
    if kind is cohere.ClientV2:
        assert (
            client.rerank(model="reranker", query=QUERY, documents=DOCUMENTS, priority=1).results[0].index
            == 1
        )
    with pytest.raises(cohere.NotFoundError) as caught:
        client.rerank(model="absent", query=QUERY, documents=DOCUMENTS)
    assert "absent" in caught.value.body["message"]
    with pytest.raises(cohere.UnprocessableEntityError, match="does not rerank"):
        client.rerank(model="minilm", query=QUERY, documents=DOCUMENTS)


def test_the_other_forms_of_rerank(stack):
    def rerank(path, **body):
        return stack.post(path, json={"query": QUERY} | body)

    objects = [{"text": each, "id": at} for at, each in enumerate(DOCUMENTS)]
    best = rerank(
        "/v1/rerank", model="reranker", documents=objects, top_n=None, return_documents=True
    ).json()["results"][0]
    assert (best["index"], best["document"]) == (1, objects[1])
    bare = rerank("/rerank", texts=DOCUMENTS, raw_scores=True, return_text=True).json()
    assert (bare[0]["index"], bare[0]["text"], bare[0]["score"] > 1) == (1, DOCUMENTS[1], True)
    assert 1 / (1 + np.exp(-bare[0]["score"])) == pytest.approx(best["relevance_score"], abs=1e-5)
    cut = rerank("/v2/rerank", documents=["Dogs bark. Cats purr."], max_tokens_per_doc=3).json()["results"]
    assert cut[0]["relevance_score"] == pytest.approx(
        stack.answer([[QUERY, "Dogs bark."]], "reranker")[0], rel=1e-3
    )
    assert rerank("/v2/rerank", documents=[]).json()["results"] == []
    assert rerank("/rerank", texts=["a", LONG]).headers["batchyard-truncated"] == "1"
    assert (
        rerank("/rerank", texts=["a", LONG], truncate=False)
        .json()["error"]
        .startswith("inputs[1]: the text is over")
    )
    assert (
        rerank("/v1/rerank", documents=[{"title": "a"}]).json()["message"]
        == "documents[0] has no text under 'text'"
    )


def test_inference_client_on_text(hub, stack):
    vectors = hub("minilm").feature_extraction(TEXTS)
    np.testing.assert_allclose(vectors, stack.answer(TEXTS, "minilm"), atol=1e-5)
    options = {"normalize": True, "truncate": True, "truncation_direction": "left", "dimensions": 4}
    end = hub("minilm").feature_extraction(f"{LONG}Income tax.", **options)
    assert (end.shape, np.linalg.norm(end)) == ((4,), pytest.approx(1))
    assert not np.allclose(
        end, hub("minilm").feature_extraction(f"{LONG}Income tax.", dimensions=4), atol=1e-3
    )
    assert hub("minilm").sentence_similarity(TEXTS[0], TEXTS[1:]) == pytest.approx(
        vectors[1:] @ vectors[0], abs=1e-5
    )

    assert [each.label for each in hub("sentiment").text_classification("I loved it.")] == [
        "POSITIVE",
        "NEGATIVE",
    ]
    assert [each.label for each in hub("sentiment").text_classification("Dreadful.", top_k=1)] == ["NEGATIVE"]
    both = stack.answer(["Fine!", "Dreadful."], "sentiment")
    assert [each[0]["label"] for each in both] == ["POSITIVE", "NEGATIVE"]
    found = hub("ner").token_classification("Ada Lovelace lived in London", aggregation_strategy="first")
    assert [(e.entity_group, e.word, e.start, e.end) for e in found] == [
        ("PER", "Ada Lovelace", 0, 12),
        ("LOC", "London", 22, 28),
    ]


def test_inference_client_on_images_and_audio(hub, stack, tmp_path):
    (file := tmp_path / "cat.jpg").write_bytes(photo())
    labels = hub("timm").image_classification(file)
    assert len(labels) == 5 and "cat" in labels[0].label
    assert hub("timm").image_classification(photo(), top_k=1)[0].label == labels[0].label
    (cat,) = hub("detr").object_detection(encoded(picture().resize((451, 451))), threshold=0.9)
    assert cat.label == "cat" and isinstance(cat.box.xmin, int) and cat.box.xmax > 300
    ranked = hub("siglip").zero_shot_image_classification(photo(), ["a rocket", "a cat"])
    assert [each.label for each in ranked] == ["a cat", "a rocket"]
    assert "brown fox" in hub("whisper").automatic_speech_recognition(published.SHORT_SPEECH).text.lower()
    timed = hub("whisper").automatic_speech_recognition(
        published.LONG_SPEECH.read_bytes(), extra_body={"return_timestamps": True, "num_beams": 1}
    )
    assert timed.chunks[-1].timestamp[1] > 30 and "Thank you for listening" in timed.text
    url = f"data:image/jpeg;base64,{base64.b64encode(photo()).decode()}"
    vector = stack.post("/embed-image?model=dino", content=photo()).json()["vector"]
    np.testing.assert_allclose(hub("dino").feature_extraction(url, normalize=True), vector, atol=1e-5)


def test_inference_client_on_errors(hub):
    for status, message, call in [
        (404, "absent", lambda: hub("absent").text_classification("a")),
        (422, "shorten it", lambda: hub("minilm").feature_extraction(LONG, truncate=False)),
        (422, "damaged", lambda: hub("timm").image_classification(photo()[:2000])),
        (422, "takes audio, not a JPEG file", lambda: hub("whisper").automatic_speech_recognition(photo())),
        (
            422,
            "threshold must be a number from 0 to 1",
            lambda: hub("detr").object_detection(photo(), threshold=2),
        ),
    ]:
        with pytest.raises(HfHubHTTPError, match=message) as caught:
            call()
        assert caught.value.response.status_code == status


def test_tritonclient_gets_vectors_from_a_built_in_task(stack):
    with triton.InferenceServerClient(f"127.0.0.1:{stack.port}") as client:
        described = client.get_model_metadata("minilm")
        texts = triton.InferInput(described["inputs"][0]["name"], [3], "BYTES").set_data_from_numpy(
            np.array(TEXTS, object)
        )
        vectors = client.infer("minilm", [texts]).as_numpy(described["outputs"][0]["name"])
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, stack.answer(TEXTS, "minilm"), atol=1e-5)
