"""OpenAI's, Cohere's and the rerank routes, on models that need no checkpoint."""

import base64
import struct

import msgspec
import openai
import pytest

from batchyard.gateway.protocols.dense_vectors import EmbeddingJob, prompt_parameters
from batchyard.gateway.protocols.openai.audio_form import AudioForm
from batchyard.settings import Settings
from tests.gateway.harness import echo

SPEECH = "automatic-speech-recognition"
CHUNKS = [
    {"text": " Fish & <chips>.", "timestamp": [0, 1.5]},
    {"text": " ", "timestamp": [1.5, 2]},
    {"text": " Two\n\nlines.", "timestamp": [59.9996, 3601.02]},
]
TRANSCRIPT = {"text": " Hello.", "chunks": CHUNKS, "language": "french", "duration": 3602}
VECTOR = [0.5, -0.5, 0, 0.5, 0, 0, 0, 0, 0.5]


@pytest.fixture(scope="module", autouse=True)
def models(backend):
    backend.publish(
        echo("ranker", {"answer": 0.5}, aliases=["org/Ranker"], task="text-ranking"),
        echo("nine", {"answer": VECTOR}, aliases=["org/Nine"], task="feature-extraction"),
        echo("scribe", {"answer": TRANSCRIPT}, task=SPEECH),
        echo("untimed", {"answer": {"text": "HELLO"}}, task=SPEECH),
    )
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


def test_only_infinitys_path_returns_a_document_as_bare_text(gateway):
    body = {"model": "ranker", "query": "q", "documents": ["a"], "return_documents": True}
    for path, document in {"/rerank": {"text": "a"}, "/infinity/rerank": "a"}.items():
        assert gateway.post(path, json=body).json()["results"][0]["document"] == document


@pytest.mark.parametrize("path", ["/tei/org/Nine/v1/embeddings", "/tei/org/Nine/embeddings"])
def test_the_url_can_name_the_embedder(gateway, path):
    for named in ({}, {"model": "absent"}):
        answer = gateway.post(path, json={"input": "a"} | named).json()
        assert (answer["model"], answer["data"][0]["embedding"]) == ("org/Nine", VECTOR)


def test_a_callers_choice_of_prompt_replaces_the_models_default(gateway):
    model = msgspec.structs.replace(echo(), parameters={"prompt_name": "query"})
    job = EmbeddingJob([("text", "a")], True, None, prompt_parameters("search_document"))
    assert job.to_request(model, Settings()).parameters == {
        "prompt_name": None,
        "input_type": "search_document",
    }
    both = {"model": "nine", "input": "a", "input_type": "query", "prompt_name": "query"}
    assert "send only one" in gateway.post("/embeddings", json=both).json()["error"]["message"]


def test_cohere_gets_each_type_of_vector(gateway):
    types = ["float", "base64", "binary", "ubinary", "float"]
    answer = gateway.post("/v2/embed", json={"model": "nine", "texts": ["a"], "embedding_types": types})
    assert answer.json()["embeddings"] == {
        "float": [VECTOR],
        "base64": [base64.b64encode(struct.pack("<9f", *VECTOR)).decode()],
        "binary": [[0b1001_0000 - 128, 0]],
        "ubinary": [[0b1001_0000, 0b1000_0000]],
    }
    short = gateway.post("/v2/embed", json={"model": "nine", "texts": ["a"], "output_dimension": 1})
    assert short.json()["embeddings"] == {"float": [[1]]}


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"texts": []}, 400, "exactly one of"),
        ({"images": ["data:,"]}, 400, "exactly one of"),
        ({"max_tokens": 8}, 400, "'max_tokens'"),
        ({"input_type": "poem"}, 400, "'input_type' must be one of"),
        ({"truncate": "MIDDLE"}, 400, "truncate"),
        ({"output_dimension": 10}, 422, "9 at most"),
        ({"texts": None, "images": ["cat.jpg"]}, 422, "as a data: URL"),
        ({"texts": None, "inputs": [{"content": [{"type": "text", "text": "a"}] * 2}]}, 400, "not combined"),
        ({"model": "ranker"}, 422, "does not embed text"),
    ],
)
def test_cohere_is_told_what_cannot_be_done(gateway, fields, status, message):
    response = gateway.post("/v2/embed", json={"model": "nine", "texts": ["a"]} | fields)
    assert response.status_code == status and message in response.json()["message"]


@pytest.fixture
def audio(gateway):
    with openai.OpenAI(base_url=str(gateway.base_url.join("/v1")), api_key="unused") as client:
        yield client.audio


def test_a_transcript_in_each_format(audio):
    def written(format, model="scribe", route=audio.transcriptions):
        return route.create(model=model, file=b"sound", response_format=format)

    assert (written("json").to_dict(), written("text")) == ({"text": "Hello."}, "Hello.\n")
    assert written("srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nFish & <chips>.\n\n"
        "2\n00:01:00,000 --> 01:00:01,020\nTwo lines.\n\n"
    )
    assert written("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nFish &amp; &lt;chips&gt;.\n\n"
        "00:01:00.000 --> 01:00:01.020\nTwo lines.\n\n"
    )
    verbose = written("verbose_json")
    assert (verbose.language, verbose.duration, len(verbose.segments)) == ("french", 3602, 3)
    assert verbose.segments[0].to_dict() == {"id": 0, "start": 0, "end": 1.5, "text": " Fish & <chips>."}
    assert written("verbose_json", route=audio.translations).language == "english"
    bare = written("verbose_json", "untimed")
    assert (bare.text, bare.language, bare.duration, bare.segments) == ("HELLO", None, None, None)
    with pytest.raises(openai.UnprocessableEntityError, match="no timestamps"):
        written("vtt", "untimed")
    with pytest.raises(openai.UnprocessableEntityError, match="must answer with"):
        written("json", "echo")


def test_a_transcript_as_a_stream(audio):
    delta, done = audio.transcriptions.create(model="scribe", file=b"sound", stream=True)
    assert (delta.delta, done.type, done.text) == ("Hello.", "transcript.text.done", "Hello.")


def test_the_route_and_the_form_replace_a_models_defaults():
    model = msgspec.structs.replace(echo(), parameters={"task": "translate", "num_beams": 3})
    found = AudioForm(b"", "echo", temperature=0.5).parameters_for(model, translates=False)
    assert found == {"task": "transcribe", "temperature": 0.5, "num_beams": 1}
    assert AudioForm(b"", "echo").parameters_for(echo(), translates=True) == {"task": "translate"}
    sampling = msgspec.structs.replace(echo(), parameters={"temperature": 0.5})
    cold = AudioForm(b"", "echo", temperature=0)
    assert cold.parameters_for(sampling, translates=False) == {"temperature": 0}
    assert cold.parameters_for(echo(), translates=False) == {}
    assert AudioForm(b"", "echo").parameters_for(sampling, translates=False) == {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": ""}, "the form has no 'model'"),
        ({"language": ["en", "fr"]}, "'language' twice"),
        ({"temperature": "2"}, "'temperature' has a bad value"),
        ({"temperature": "nan"}, "'temperature' has a bad value"),
        ({"chunking_strategy[type]": "server_vad"}, "'chunking_strategy[type]' is not supported"),
        ({"timestamp_granularities[]": ["segment", "word"]}, "cannot hold word"),
        ({"timestamp_granularities[]": "segment"}, "needs the response_format verbose_json"),
        ({"stream": "true", "response_format": "srt"}, "'stream' needs"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(gateway, fields, message):
    response = gateway.post(
        "/v1/audio/transcriptions", data={"model": "scribe"} | fields, files={"file": b"a"}
    )
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_a_recording_must_come_in_a_form(gateway):
    response = gateway.post("/v1/audio/transcriptions", json={"model": "scribe"})
    assert "-F file=@PATH" in response.json()["error"]["message"]
