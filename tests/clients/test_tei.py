"""Tests the API of text-embeddings-inference on a running stack, against the models' own libraries.

A caller without a key may use one model of each kind, so the root serves those. The rest need `KEY`.
"""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense, Normalize

from tests.checkpoints import tiny_clip, tiny_encoder
from tests.clients.external import ExternalClientError, external_client
from tests.local.declared import secret
from tests.servers import eventually
from tests.stacks import resource, save, serving
from tests.tasks import adapters, retrievers
from tests.tasks.retrievers import densified, encode

KEY = {"Authorization": "Bearer right"}
OPEN = ("dense", "sparse", "labels", "judge")
LABELS = {0: "sad", 1: "calm", 2: "glad"}
TEXTS = ["the cat sat on the mat", "a dog"]
LONG = "the cat " * 30 + "a dog " * 30
DENSE = ["dense", "library", "adapter"]
"""The dense embedders on the fast path, on the library path, and on a shared encoder."""


def classifier(folder):
    options = {"id2label": LABELS, "problem_type": "multi_label_classification"}
    return tiny_encoder(folder, "BertForSequenceClassification", **options)


@pytest.fixture(scope="module")
def frameworks():
    # In its offline mode, `InferenceClient` refuses loopback too. The process still reaches no other host.
    with external_client("frameworks", "tei_frameworks", HF_HUB_OFFLINE="0") as client:
        yield client


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    builders = {
        "dense": lambda folder: retrievers.embedder(folder, Dense(16, 8), Normalize(), max_seq_length=40),
        "sparse": retrievers.splade,
        "labels": classifier,
        "judge": retrievers.reranker,
        "library": retrievers.layer_norm,
        "static": lambda folder: retrievers.static(folder, max_tokens=4),
        "colbert": retrievers.colbert,
        "chat-judge": retrievers.language_reranker,
        "clip": tiny_clip,
    }
    found = {name: build(tmp_path_factory.mktemp(name) / "model") for name, build in builders.items()}
    found["base"], found["adapter"] = (tmp_path_factory.mktemp(name) for name in ("base", "adapter"))
    adapters.save_adapter(found["adapter"], adapters.tiny_base(found["base"]))
    transformers.AutoTokenizer.from_pretrained(found["base"]).save_pretrained(found["adapter"])
    return {name: str(folder) for name, folder in found.items()}


@pytest.fixture(scope="module")
def stack(folders, frameworks, tmp_path_factory):
    """It asks for `frameworks` so that their slow imports run while it starts."""
    specs = {
        name: {"source": f"file://{folder}", "pool": "shared", "engine": "torch"}
        | ({} if name in OPEN else {"apiKeysSecret": "keys"})
        for name, folder in folders.items()
    }
    specs["adapter"] |= {"base": specs.pop("base")["source"], "prompts": retrievers.PROMPTS}
    specs["dense"]["aliases"] = ["org/Dense"]
    specs["labels"]["parameters"] = {"top_k": 1}
    specs["broken"] = specs["static"] | {"source": f"file://{tmp_path_factory.mktemp('empty')}"}
    documents = [resource(name, **spec) for name, spec in specs.items()]
    documents += [secret("keys", stringData={"one": "right"}), resource("shared") | {"kind": "ModelPool"}]
    file = save(tmp_path_factory.mktemp("stack") / "models.yaml", *documents)
    with serving(file, preload_torch=True) as running:
        for name in specs.keys() - {"broken"}:  # The root can choose only once it knows every task.
            assert running.get(f"/tei/{name}/info", headers=KEY).status_code == 200
        yield running


@pytest.fixture(scope="module")
def embedders(folders):
    found = {name: SentenceTransformer(folders[name], device="cpu") for name in ("dense", "library")}
    found["adapter"] = SentenceTransformer(folders["adapter"], prompts=retrievers.PROMPTS, device="cpu")
    return found


def post(stack, path, **body):
    response = stack.post(path, json=body, headers=KEY if path.startswith("/tei") else None)
    assert response.status_code == 200, response.text
    return response.json()


def error_of(response):
    body = response.json()
    return response.status_code, body["error_type"], body["error"]


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def unnormalized(model, texts):
    return SentenceTransformer(modules=list(model)[:-1], device="cpu").encode(texts)


def test_the_three_dense_models_take_three_paths(stack):
    def paths():
        infos = [stack.get(f"/models/{name}", headers=KEY).json() for name in DENSE]
        return [(each["engine"], bool(each["base"])) for each in infos]

    assert eventually(lambda: paths() == [("torch", False), ("library", False), ("torch", True)])


@pytest.mark.parametrize("name", DENSE)
def test_embed_gives_the_librarys_vectors(stack, embedders, name):
    theirs, path = embedders[name], f"/tei/{name}/embed"
    assert_close(post(stack, path, inputs=TEXTS), theirs.encode(TEXTS, normalize_embeddings=True))
    expected = theirs.encode(TEXTS[:1], prompt_name="query", truncate_dim=4, normalize_embeddings=True)
    assert_close(post(stack, path, inputs=TEXTS[0], prompt_name="query", dimensions=4), expected)


@pytest.mark.parametrize("name", DENSE)
def test_embed_all_gives_the_encoders_vector_for_each_token(stack, embedders, name):
    found = post(stack, f"/tei/{name}/embed_all", inputs=[*TEXTS, LONG], prompt_name="query")
    expected = embedders[name].encode([*TEXTS, LONG], prompt_name="query", output_value="token_embeddings")
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs.numpy())


@pytest.mark.parametrize("name", ["dense", "library"])
def test_a_long_text_is_truncated_as_asked(stack, embedders, name):
    path, room = f"/tei/{name}/embed", embedders[name].max_seq_length - 2
    response = stack.post(path, json={"inputs": ["a", LONG]}, headers=KEY)
    assert response.headers["batchyard-truncated"] == "1"
    assert response.headers["x-compute-tokens"] == str(3 + room + 2)
    assert_close(response.json()[1], embedders[name].encode(LONG))
    kept_end = embedders[name].encode([" ".join(LONG.split()[-room:])])
    assert_close(post(stack, path, inputs=LONG, truncate=True, truncation_direction="Left"), kept_end)
    status, _, message = error_of(stack.post(path, json={"inputs": LONG, "truncate": False}, headers=KEY))
    assert status == 422 and f"over this model's {room + 2} tokens" in message


def test_similarity_gives_cosines(stack, embedders):
    vectors = embedders["dense"].encode(["a cat", *TEXTS], prompt_name="query")
    inputs = {"source_sentence": "a cat", "sentences": TEXTS}
    found = post(stack, "/similarity", inputs=inputs, parameters={"prompt_name": "query"})
    assert_close(found, vectors[1:] @ vectors[0])


def test_sparse_and_multi_vector_models_answer_on_their_routes_and_their_base_urls(stack, folders):
    expected = encode(SparseEncoder(folders["sparse"], device="cpu"), TEXTS[0], "query")
    for path in ("/embed_sparse", "/tei/sparse/embed_sparse", "/tei/sparse"):
        (found,) = post(stack, path, inputs=TEXTS[0], prompt_name="query")
        assert_close(densified(found), expected)
    expected = encode(MultiVectorEncoder(folders["colbert"], device="cpu"), TEXTS[0], "query")
    for path in ("/tei/colbert/embed_all", "/tei/colbert/"):
        assert_close(post(stack, path, inputs=TEXTS[0], prompt_name="query"), [expected])


def logits_of(folder, *texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return model(
            **transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
        ).logits[0]


def as_labels(scores, names=LABELS):
    ranked = sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1])
    return [{"score": pytest.approx(score, abs=2e-4), "label": names[at]} for at, score in ranked]


def test_predict_takes_a_text_a_pair_or_a_batch_and_gives_a_softmax_of_every_label(stack, folders):
    one, pair = logits_of(folders["labels"], TEXTS[0]), logits_of(folders["labels"], *TEXTS)
    assert post(stack, "/predict", inputs=TEXTS[0]) == as_labels(one.softmax(0))
    assert post(stack, "/tei/labels", inputs=TEXTS[:1]) == as_labels(one.softmax(0))
    assert post(stack, "/tei/labels/invocations", inputs=TEXTS) == as_labels(pair.softmax(0))
    batch = post(stack, "/tei/labels/predict", inputs=[TEXTS[:1], TEXTS], raw_scores=True)
    assert batch == [as_labels(one), as_labels(pair)]


def test_a_reranker_scores_pairs_on_predict_and_reranks_at_its_base_url(stack, folders):
    logit = logits_of(folders["judge"], *TEXTS)
    assert post(stack, "/tei/judge/predict", inputs=TEXTS) == as_labels(logit.sigmoid(), ["LABEL_0"])
    for path in ("/", "/tei/judge"):
        found = post(stack, path, query=TEXTS[0], texts=TEXTS[1:], raw_scores=True)
        assert found == [{"index": 0, "score": pytest.approx(logit.item(), abs=2e-4)}]


@pytest.mark.parametrize("name", [*DENSE, "sparse", "labels", "judge"])
def test_tokenize_and_decode_use_the_models_tokenizer(stack, folders, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[name])
    texts = ["the 猫 cat", LONG]
    found = post(stack, f"/tei/{name}/tokenize", inputs=texts)
    ids = [[token["id"] for token in each] for each in found]
    assert ids == tokenizer(texts)["input_ids"]
    assert [(each["text"], each["special"], each["start"], each["stop"]) for each in found[0]] == [
        ("[CLS]", True, None, None),
        ("the", False, 0, 3),
        ("猫", False, 4, 7),
        ("cat", False, 8, 11),
        ("[SEP]", True, None, None),
    ]
    assert post(stack, f"/tei/{name}/decode", ids=ids) == tokenizer.batch_decode(
        ids, skip_special_tokens=True
    )
    whole = post(stack, f"/tei/{name}/decode", ids=ids[0], skip_special_tokens=False)
    assert whole == [tokenizer.decode(ids[0])]


@pytest.mark.parametrize("name", DENSE)
def test_tokenize_adds_the_prompt_and_may_leave_out_special_tokens(stack, name):
    body = {"inputs": "a cat", "prompt_name": "query", "add_special_tokens": False}
    (found,) = post(stack, f"/tei/{name}/tokenize", **body)
    assert [each["text"] for each in found] == ["query", ":", "a", "cat"]


def test_a_very_long_text_is_tokenized_whole_on_the_library_path(stack):
    found = post(stack, "/tei/library/tokenize", inputs=["cat " * 9000, "dog " * 9001])
    assert list(map(len, found)) == [9002, 9003]


def test_clip_embeds_text_as_on_its_own_route(stack):
    assert_close(
        post(stack, "/tei/clip/embed", inputs=TEXTS),
        stack.post("/models/clip", json={"inputs": TEXTS}, headers=KEY).json(),
    )


def test_tokenizing_leaves_a_static_models_truncation_as_it_was(stack, folders):
    assert len(post(stack, "/tei/static/tokenize", inputs=LONG)[0]) == 120
    expected = SentenceTransformer(folders["static"], device="cpu").encode([LONG], normalize_embeddings=True)
    assert_close(post(stack, "/tei/static/embed", inputs=LONG), expected)


ONE_SCORE = {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
THREE_LABELS = {
    "id2label": {str(at): label for at, label in LABELS.items()},
    "label2id": {label: at for at, label in LABELS.items()},
}


@pytest.mark.parametrize(
    ("name", "model_type", "max_input_length"),
    [
        ("org/Dense", {"embedding": {"pooling": "mean"}}, 40),
        ("library", {"embedding": {"pooling": "mean"}}, 48),
        ("adapter", {"embedding": {"pooling": "mean"}}, 48),
        ("static", {"embedding": {"pooling": None}}, 4),
        ("sparse", {"embedding": {"pooling": "splade"}}, 48),
        ("clip", {"embedding": {"pooling": None}}, None),
        ("labels", {"classifier": THREE_LABELS}, 48),
        ("judge", ONE_SCORE, 48),
        ("chat-judge", ONE_SCORE, 48),
    ],
)
def test_info_describes_the_checkpoint(stack, name, model_type, max_input_length):
    info = stack.get(f"/tei/{name}/info", headers=KEY).json()
    assert (info["model_type"], info["max_input_length"]) == (model_type, max_input_length)
    assert (info["model_id"], info["auto_truncate"]) == (name.lower().removeprefix("org/"), True)


def test_health_reports_on_the_model_and_the_root_keeps_its_console(stack):
    for path in ("/health", "/ping", "/tei/dense/health", "/tei/org/Dense/ping", "/tei/dense/"):
        assert (stack.get(path).status_code, stack.get(path).content) == (200, b"")
    assert error_of(stack.get("/tei/broken/health", headers=KEY))[:2] == (503, "model_unavailable")
    assert error_of(stack.get("/tei/library/health"))[:2] == (401, "unauthorized")
    assert stack.get("/").headers["content-type"].startswith("text/html")


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/embed", {"inputs": "a"}, 400, "several models embed texts: use the base URL /tei/NAME"),
        ("/", {"inputs": "a"}, 400, "several models"),
        ("/embed", {"inputs": "a", "model": "absent"}, 404, "absent"),
        ("/tei/absent/embed", {"inputs": "a"}, 404, "absent"),
        ("/tei/broken", {"inputs": "a"}, 503, "cannot be loaded"),
        ("/tei/dense/embed", {"inputs": []}, 400, "empty list"),
        ("/tei/dense/embed", {"inputs": [[2, 5, 3]]}, 400, "token ids"),
        ("/tei/dense/embed", {"inputs": "a", "normalise": True}, 400, "normalise"),
        ("/tei/dense/embed", {"inputs": "a", "dimensions": 9}, 422, "dimensions may be 8 at most"),
        ("/tei/dense/embed", {"inputs": "a", "prompt_name": "poem"}, 422, "prompt_name must be one of"),
        ("/tei/dense/embed_sparse", {"inputs": "a"}, 422, "its task is feature-extraction"),
        ("/tei/dense/embed_all", {"inputs": LONG, "truncate": False}, 422, "40 tokens"),
        ("/tei/dense/similarity", {"inputs": {"source_sentence": "a", "sentences": []}}, 400, "empty"),
        ("/tei/dense/decode", {"ids": [2, 99]}, 422, "no token with the id 99"),
        ("/tei/dense/decode", {"ids": [2, [3]]}, 400, "'ids' must be"),
        ("/tei/library/decode", {"ids": [-1]}, 422, "no token with the id -1"),
        ("/tei/library/tokenize", {"inputs": "a", "prompt_name": "poem"}, 422, "prompt_name must be one of"),
        ("/tei/labels/tokenize", {"inputs": "a", "prompt_name": "query"}, 422, "has no prompt_name"),
        ("/tei/static/embed_all", {"inputs": "a"}, 422, "no vector for each token"),
        ("/tei/clip/tokenize", {"inputs": "a"}, 422, "does not tokenise"),
        ("/tei/sparse", {"inputs": "a", "normalize": True}, 400, "normalize"),
        ("/tei/labels/predict", {"inputs": ["a", "b", "c"]}, 400, "a list of its own"),
        ("/tei/labels/predict", {"inputs": [["a"], "b"]}, 400, "a list of its own"),
        ("/tei/judge/predict", {"inputs": "a"}, 422, "does not label texts"),
    ],
)
def test_a_refusal_names_its_cause(stack, path, body, status, cause):
    found, _, message = error_of(stack.post(path, json=body, headers=KEY))
    assert found == status and cause in message, message


BASE_URLS = ["", "/tei/dense", "/tei/org/Dense/"]


@pytest.mark.parametrize("path", BASE_URLS)
def test_llama_index_and_haystack_embed(stack, frameworks, embedders, path):
    url, texts = f"http://127.0.0.1:{stack.port}{path}", [*TEXTS, LONG]
    assert_close(frameworks.call("llama_index_embed", url, texts), embedders["dense"].encode(texts))
    for function in ("haystack_embed_texts", "haystack_embed_documents"):  # These turn `normalize` off.
        assert_close(frameworks.call(function, url, texts), unnormalized(embedders["dense"], texts))


@pytest.mark.parametrize("path", ["", "/tei/judge"])
@pytest.mark.parametrize("function", ["llama_index_rerank", "haystack_rerank"])
def test_llama_index_and_haystack_rerank(stack, frameworks, folders, function, path):
    theirs = CrossEncoder(folders["judge"], device="cpu").rank("a cat", TEXTS)
    expected = [[TEXTS[each["corpus_id"]], pytest.approx(each["score"], abs=2e-4)] for each in theirs]
    assert frameworks.call(function, f"http://127.0.0.1:{stack.port}{path}", "a cat", TEXTS) == expected


def test_haystacks_ranker_calls_the_root_whatever_its_url(stack, frameworks):
    url = f"http://127.0.0.1:{stack.port}/tei/absent"
    assert len(frameworks.call("haystack_rerank", url, "a cat", TEXTS)) == len(TEXTS)


def test_haystack_embeds_a_sparse_vector(stack, frameworks):
    found = frameworks.call("haystack_embed_sparse", f"http://127.0.0.1:{stack.port}/tei/sparse", TEXTS[0])
    entries = stack.answer(TEXTS[0], "sparse")
    assert found["indices"] == [each["index"] for each in entries]
    assert_close(found["values"], [each["value"] for each in entries])


def test_the_frameworks_send_keys_and_raise_on_errors(stack, frameworks, embedders):
    url = f"http://127.0.0.1:{stack.port}/tei/"
    found = frameworks.call("llama_index_embed", f"{url}library", TEXTS, "right")
    assert_close(found, embedders["library"].encode(TEXTS))
    assert len(frameworks.call("haystack_embed_documents", f"{url}library", TEXTS, "right")) == 2
    for name, cause in (
        ("library", "the key is not one for"),
        ("absent", "absent"),
        ("judge", "wrong shape"),
    ):
        with pytest.raises(ExternalClientError, match=cause):
            frameworks.call("haystack_embed_texts", url + name, TEXTS, "wrong")
    with pytest.raises(ExternalClientError, match="the key is not"):
        frameworks.call("llama_index_embed", f"{url}library", TEXTS, "wrong")


@pytest.mark.parametrize("path", BASE_URLS[1:])
def test_inference_client_embeds_and_compares_at_a_base_url(stack, embedders, path):
    client, theirs = InferenceClient(f"http://127.0.0.1:{stack.port}{path}"), embedders["dense"]
    assert_close(client.feature_extraction(TEXTS[0]), theirs.encode(TEXTS[:1]))
    vectors = theirs.encode(["a cat", *TEXTS])
    assert_close(client.sentence_similarity("a cat", TEXTS), vectors[1:] @ vectors[0])
    with pytest.raises(HfHubHTTPError, match="over this model's 40 tokens"):
        client.feature_extraction(LONG, truncate=False)


def test_inference_client_finds_the_model_that_fits_at_the_root(stack, folders, embedders):
    client = InferenceClient(f"http://127.0.0.1:{stack.port}")
    assert_close(client.feature_extraction(TEXTS, normalize=True), embedders["dense"].encode(TEXTS))
    found = [
        {"score": each.score, "label": each.label} for each in client.text_classification(TEXTS[0], top_k=2)
    ]
    assert found == as_labels(logits_of(folders["labels"], TEXTS[0]).sigmoid())[:2]
    with pytest.raises(HfHubHTTPError, match="with one of dense, labels, sparse"):
        client.feature_extraction(TEXTS)
