"""Calls real checkpoints with `openai`, LangChain, `cohere`, LiteLLM and `InferenceClient`, as they come."""

import base64
import io

import av
import cohere
import numpy as np
import openai
import pytest
import soundfile
import tritonclient.http as triton
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from langchain_openai import OpenAIEmbeddings

from tests import published
from tests.checkpoints import encoded, photo, picture
from tests.clients.external import ExternalClientError, external_client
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
PROMPTS = {"query": "query: ", "passage": "passage: "}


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
            prompts=PROMPTS if name == "minilm" else {},
        )
        for name, repo in MODELS.items()
    ]
    file = save(tmp_path_factory.mktemp("models") / "models.yaml", model_pool(), *models)
    with serving(file, preload_torch=True) as stack:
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


def test_openai_embeddings_with_a_prompt(ai, stack):
    query, passage = stack.answer([f"{prompt}a cat" for prompt in PROMPTS.values()], "minilm")
    for extra, expected in [({"prompt_name": "query"}, query), ({"input_type": "document"}, passage)]:
        (found,) = ai.embeddings.create(model="minilm", input="a cat", extra_body=extra).data
        np.testing.assert_allclose(found.embedding, expected, atol=1e-5)
    with pytest.raises(openai.UnprocessableEntityError, match="prompt_name must be one of"):
        ai.embeddings.create(model="minilm", input="a cat", extra_body={"prompt_name": "other"})


def as_a_browser_records(file):
    """Return the sound as Opus in WebM, written live, and so with no length in its header."""
    made = io.BytesIO()
    with av.open(file) as source, av.open(made, "w", "webm", {"live": "1"}) as target:
        track = target.add_stream("libopus", 48_000)
        for frame in [*source.decode(audio=0), None]:
            target.mux(track.encode(frame))
    return "recording.webm", made.getvalue(), "audio/webm;codecs=opus"


def test_openai_transcriptions(ai):
    speech, create = published.SHORT_SPEECH, ai.audio.transcriptions.create
    text = create(model="whisper", file=as_a_browser_records(speech), language="en", prompt="A pangram.").text
    assert "quick" in text and "lazy" in text and text == text.strip()
    verbose = create(
        model="whisper", file=speech, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    seconds = soundfile.info(speech).duration
    assert (verbose.language, verbose.duration) == ("english", pytest.approx(seconds, abs=0.01))
    assert "".join(each.text for each in verbose.segments).strip() == verbose.text
    assert seconds - 2 < verbose.segments[-1].end <= verbose.duration
    subtitles = ai.audio.translations.create(model="whisper", file=speech, response_format="srt")
    assert subtitles.startswith("1\n00:00:00,000 --> 00:00:0") and "brown fox" in subtitles.lower()


def test_openai_transcription_errors(ai):
    for kind, message, options in [
        (openai.NotFoundError, "absent", {"model": "absent"}),
        (openai.UnprocessableEntityError, "does not transcribe", {"model": "minilm"}),
        (openai.UnprocessableEntityError, "takes audio, not a JPEG", {"file": photo()}),
        (openai.UnprocessableEntityError, "does not know the language", {"language": "xx"}),
        (openai.BadRequestError, "'include.*is not supported", {"include": ["logprobs"]}),
        (openai.BadRequestError, "'response_format'", {"response_format": "diarized_json"}),
    ]:
        with pytest.raises(kind, match=message) as caught:
            ai.audio.transcriptions.create(**{"model": "whisper", "file": published.SHORT_SPEECH} | options)
        assert caught.value.type == "invalid_request_error"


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


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere_embed(stack, kind):
    def embed(**options):
        return client.embed(**{"model": "minilm", "texts": TEXTS, "input_type": "search_query"} | options)

    def floats(**options):
        found = embed(**options).embeddings
        return found if kind is cohere.Client else found.float_

    client = kind(api_key="unused", base_url=stack.url)
    for input_type, prompt in {
        "search_query": "query: ",
        "search_document": "passage: ",
        "clustering": "",
    }.items():
        expected = np.array(stack.answer([prompt + each for each in TEXTS], "minilm"))
        np.testing.assert_allclose(floats(input_type=input_type), expected, atol=1e-5)
    response = embed(input_type="clustering", embedding_types=["float", "ubinary"])
    assert (
        response.embeddings.ubinary == np.packbits(np.array(response.embeddings.float_) > 0, axis=1).tolist()
    )
    assert (response.texts, response.meta.billed_units.input_tokens) == (TEXTS, 12)
    ends = [floats(texts=[f"{LONG}Income tax."], truncate=each) for each in ("START", "END")]
    assert not np.allclose(*ends, atol=1e-3)
    with pytest.raises(cohere.UnprocessableEntityError, match="shorten it"):
        embed(texts=[LONG], truncate="NONE")
    with pytest.raises(cohere.BadRequestError, match="int8"):
        embed(embedding_types=["int8"])
    with pytest.raises(cohere.NotFoundError) as caught:
        embed(model="absent")
    assert "absent" in caught.value.body["message"]


def test_cohere_embed_on_images(stack):
    client = cohere.ClientV2(api_key="unused", base_url=stack.url)
    url = f"data:image/jpeg;base64,{base64.b64encode(photo()).decode()}"
    parts = [{"type": "text", "text": "a cat"}, {"type": "image_url", "image_url": {"url": url}}]
    mixed = client.embed(
        model="siglip",
        input_type="search_document",
        inputs=[{"content": [each]} for each in parts],
        output_dimension=16,
    )
    expected = stack.answer(["a cat", url], "siglip", parameters={"dimensions": 16, "normalize": True})
    np.testing.assert_allclose(mixed.embeddings.float_, expected, atol=1e-4)
    (vector,) = client.embed(model="dino", input_type="image", images=[url], truncate="END").embeddings.float_
    assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-4)
    with pytest.raises(cohere.UnprocessableEntityError, match="does not embed images"):
        client.embed(model="minilm", input_type="image", images=[url])


@pytest.fixture(scope="module")
def litellm():
    with external_client("frameworks", "litellm_providers") as client:
        yield client


@pytest.mark.parametrize(
    ("provider", "path", "prompt", "options"),
    [
        ("openai", "/v1", "", {}),
        ("hosted_vllm", "/v1", "", {}),
        ("infinity", "", "", {}),
        ("infinity", "/infinity", "", {}),
        ("cohere", "/v2/embed", "passage: ", {}),
        ("huggingface", "/tei/{}", "", {"input_type": "feature-extraction"}),
    ],
)
def test_litellm_embedding(litellm, stack, provider, path, prompt, options):
    def embed(name):
        return litellm.call("embed", f"{provider}/{name}", stack.url + path.format(name), TEXTS, **options)

    expected = stack.answer([prompt + each for each in TEXTS], "minilm")
    np.testing.assert_allclose(embed("minilm"), expected, atol=1e-5)
    with pytest.raises(ExternalClientError, match="'absent"):
        embed("absent")


@pytest.mark.parametrize(
    ("provider", "path"),
    [
        ("cohere", ""),
        ("jina_ai", ""),
        ("hosted_vllm", ""),
        ("infinity", "/infinity"),
        ("huggingface", "/tei/{}"),
    ],
)
def test_litellm_rerank(litellm, stack, provider, path):
    def rerank(name):
        return litellm.call("rerank", f"{provider}/{name}", stack.url + path.format(name), QUERY, DOCUMENTS)

    best = rerank("reranker")[0]
    assert (best["index"], best["document"]) == (1, {"text": DOCUMENTS[1]})
    with pytest.raises(ExternalClientError, match="'absent"):
        rerank("absent")


def test_litellm_transcription(litellm, stack):
    base, file = f"{stack.url}/v1", str(published.SHORT_SPEECH)
    assert "brown fox" in litellm.call("transcribe", "openai/whisper", base, file).lower()
    with pytest.raises(ExternalClientError, match="NotFoundError"):
        litellm.call("transcribe", "openai/absent", base, file)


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
