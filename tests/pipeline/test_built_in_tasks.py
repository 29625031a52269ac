"""Compares real checkpoints behind the gateway, on default settings, with the reference libraries."""

import base64
import io
import time

import numpy as np
import pytest
from PIL import Image

from tests.checkpoints import least_cosine, photo
from tests.stacks import BATCHYARD, model_pool, refusal, resource, save, serving

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIGLIP = "google/siglip-base-patch16-224"
RESNET = "microsoft/resnet-50"
TEXTS = [
    " ".join(["A cat sleeps in the sun."] * count) + f" {count}" for count in (1, 2, 3, 9, 10, 40, 41, 90)
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    one_each = {stage: {"maxReplicas": 1} for stage in ("preprocess", "postprocess")}  # A test counts them.
    file = save(
        tmp_path_factory.mktemp("models") / "models.yaml",
        resource("minilm", source=f"hf://{MINILM}", dedicatedPool=one_each),
        model_pool(**one_each),
        resource("siglip", source=f"hf://{SIGLIP}", engine="torch", pool="shared", pinned=True),
        resource("resnet", source=f"hf://{RESNET}", engine="torch", pool="shared", pinned=True),
    )
    with serving(file, program=BATCHYARD) as stack:
        stack.wait_until_loaded("minilm", "siglip", "resnet")
        yield stack


def opened(jpeg):
    return Image.open(io.BytesIO(jpeg))


def test_callers_get_the_reference_vectors_while_the_engine_is_being_chosen(models, callers):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(MINILM, device="cpu").encode(TEXTS)

    def check(rows):
        found = list(callers.map(lambda row: models.answer(TEXTS[row], "minilm"), rows))
        assert least_cosine(found, expected[rows]) >= 0.9999

    crowd = [*range(len(TEXTS))] * 8
    check(crowd)
    while models.info("minilm")["optimizing"]:
        # The export runs at low priority, and long texts or constant requests would starve it.
        check([0, 1, 2])
        time.sleep(0.2)
    check(crowd)
    assert models.info("minilm")["task"] == "feature-extraction"


def test_text_and_images_are_embedded_by_every_route(models):
    import torch
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

    text, jpeg = "a photo of a cat", photo()
    tokens = AutoTokenizer.from_pretrained(SIGLIP)([text], padding="max_length", return_tensors="pt")
    pixels = AutoImageProcessor.from_pretrained(SIGLIP, backend="pil")(opened(jpeg), return_tensors="pt")
    with torch.inference_mode():
        output = AutoModel.from_pretrained(SIGLIP)(**tokens, **pixels)
    expected = torch.cat([output.text_embeds, output.image_embeds])

    routed = [
        models.post("/embed-text", params={"text": text, "model": "siglip"}).json()["vector"],
        models.post("/embed-image", files={"file": jpeg}).json()["vector"],
    ]
    np.testing.assert_allclose(routed, expected, atol=1e-4)
    mixed = models.answer([text, f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"], "siglip")
    assert least_cosine(mixed, expected) >= 0.9999


def test_an_embedding_route_says_when_the_model_is_unclear_or_wrong(models):
    assert refusal(models.post("/embed-text?text=a"))[2].endswith("add ?model= with one of minilm, siglip")
    wrong = models.post("/embed-image?model=minilm", files={"file": photo()})
    assert refusal(wrong) == (422, "invalid_input", "the model 'minilm' does not embed images")
    assert refusal(models.post("/embed-image", json={"inputs": "a"}))[:2] == (400, "malformed_request")


def test_photos_get_the_reference_labels_and_a_damaged_one_harms_no_other(models, callers):
    import transformers

    jpegs = [photo(name) for name in ("chelsea", "coffee", "rocket")]
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET, backend="pil")
    reference = transformers.pipeline("image-classification", RESNET, image_processor=processor, device="cpu")
    *responses, damaged = callers.map(
        lambda body: models.post("/models/resnet", content=body), [*jpegs, jpegs[0][:2000]]
    )
    for response, jpeg in zip(responses, jpegs, strict=True):
        assert response.json() == [pytest.approx(each, abs=0.001) for each in reference(opened(jpeg))]
        assert "shared memory" in response.headers["server-timing"]
    status, code, message = refusal(damaged)
    assert (status, code, "truncated" in message) == (422, "invalid_input", True)


@pytest.mark.parametrize("name", ["minilm", "siglip"])
def test_a_caller_is_told_when_its_text_was_truncated_or_may_forbid_that(models, name):
    long = "A cat sleeps in the sun. " * 2800
    path = f"/models/{name}"
    for wrapped in (lambda text: text, lambda text: ["a", text]):
        assert "batchyard-truncated" in models.post(path, json={"inputs": wrapped(long)}).headers
        assert "batchyard-truncated" not in models.post(path, json={"inputs": wrapped("a cat")}).headers
        whole = models.post(path, json={"inputs": wrapped(long), "parameters": {"truncate": False}})
        assert refusal(whole)[:2] == (422, "invalid_input")


def test_empty_and_raw_texts_get_their_own_vectors(models):
    alone = [models.answer(text, "minilm") for text in ("café", "", "a\0b")]
    assert least_cosine(models.answer(["café", "", "a\0b"], "minilm"), alone) >= 0.9999
    raw = models.post(
        "/models/minilm", content="café".encode("utf-16"), headers={"content-type": "text/plain"}
    )
    assert least_cosine([raw.json()], alone[:1]) >= 0.9999


def test_workers_hold_no_weights_and_postprocess_no_model_library(models):
    workers = models.workers("process")
    assert len(workers) == 4
    for process in workers:
        mapped = " ".join(each.path for each in process.memory_maps())
        assert "onnxruntime" not in mapped
        assert "libtorch" not in mapped or "preprocess" in process.cmdline()
    siglip_bytes = models.info("siglip")["memory_bytes"]
    assert max(each.memory_full_info().uss for each in workers) < siglip_bytes
