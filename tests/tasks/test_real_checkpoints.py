"""Compares our answers with the reference library's on published weights. `pytest -s` prints the margins."""

import functools
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from batchyard.engines import selection
from batchyard.engines.onnx import export, export_queue
from batchyard.system import hardware
from batchyard.tasks import loading
from tests.checkpoints import Pipeline, least_cosine, no_files, photo, revision_of
from tests.published import E5, MINILM, RESNET, SIGLIP, VIT, folder, pinned
from tests.servers import eventually

pytestmark = pytest.mark.usefixtures("inline_export")

TEXTS = [
    "a photo of a cat",
    "",
    "  A cup of COFFEE, on a saucer!\n",
    "Ünïcödé, 日本語 and 🚀 in one line",
    "A rocket stands on its launch pad at dusk, lit from below by floodlights. " * 3,
    "Seventy thousand characters are cut to fit. " * 1600,
]
PHOTOS = [photo("chelsea"), photo("coffee", "PNG"), photo("camera")]


def opened():
    return [Image.open(io.BytesIO(each)).convert("RGB") for each in PHOTOS]


@functools.cache
def reference_sentences(name):
    return SentenceTransformer(folder(name), device="cpu").encode(TEXTS, batch_size=1)


@functools.cache
def reference_siglip():
    path = folder(SIGLIP)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    texts = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    images = transformers.AutoImageProcessor.from_pretrained(path, backend="pil")(
        opened(), return_tensors="pt"
    )
    with torch.inference_mode():
        outputs = transformers.AutoModel.from_pretrained(path)(**texts, **images)
    return outputs.text_embeds.numpy(), outputs.image_embeds.numpy()


@functools.cache
def reference_labels(name):
    processor = transformers.AutoImageProcessor.from_pretrained(folder(name), backend="pil")
    classify = transformers.pipeline(
        "image-classification", folder(name), image_processor=processor, device="cpu"
    )
    return classify(opened())


def assert_estimated(pipeline):
    assert 0.98 <= pipeline.fetched.memory_bytes / pipeline.model.memory_bytes <= 1.01


def assert_same_vectors(pipeline, inputs, expected, least=0.9999):
    cosine = min(least_cosine(found, expected) for found in pipeline.alone_and_together(inputs))
    print(f"1 - cosine: {1 - cosine:.1e}")
    assert cosine >= least


@pytest.mark.parametrize(("name", "engine"), [(MINILM, "torch"), (MINILM, "onnx"), (E5, "torch")])
def test_text_embeddings_equal_those_of_sentence_transformers(name, engine, settings):
    pipeline = Pipeline(pinned(name), settings, engine=engine)
    assert (pipeline.model.engine, pipeline.checked.embeds) == (engine, ("text",))
    assert_estimated(pipeline)
    assert_same_vectors(pipeline, TEXTS, reference_sentences(name))
    assert pipeline.one(TEXTS[0]) == pytest.approx(reference_sentences(name)[0], abs=1e-5)


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_siglip_embeddings_equal_those_of_transformers(engine, settings):
    texts, images = reference_siglip()
    pipeline = Pipeline(pinned(SIGLIP), settings, engine=engine)
    assert (pipeline.model.engine, pipeline.checked.embeds) == (engine, ("text", "image"))
    assert_estimated(pipeline)
    assert_same_vectors(pipeline, TEXTS, texts)
    assert_same_vectors(pipeline, PHOTOS, images)


@pytest.mark.parametrize(("name", "engine"), [(RESNET, "torch"), (RESNET, "onnx"), (VIT, "torch")])
def test_the_top_five_labels_equal_those_of_transformers(name, engine, settings):
    pipeline = Pipeline(pinned(name), settings, engine=engine)
    assert (pipeline.model.engine, pipeline.checked.task) == (engine, "image-classification")
    assert_estimated(pipeline)
    pairs = [
        pair
        for answers in pipeline.alone_and_together(PHOTOS)
        for found, expected in zip(answers, reference_labels(name), strict=True)
        for pair in zip(found, expected, strict=True)
    ]
    assert [found["label"] for found, _ in pairs] == [expected["label"] for _, expected in pairs]
    difference = max(abs(found["score"] - expected["score"]) for found, expected in pairs)
    print(f"score difference: {difference:.1e}")
    assert difference <= 0.001


@pytest.mark.parametrize(
    ("engine", "precision", "least"), [("torch", "bfloat16", 0.999), ("onnx", "int8", 0.97)]
)
def test_lower_precisions_stay_close_in_less_memory(engine, precision, least, settings):
    minilm = Pipeline(pinned(MINILM), settings, engine=engine, precision=precision)
    # This needs no second export, and `assert_estimated` holds it to the size in float32 on either engine.
    full = loading.fetch(revision_of(pinned(MINILM)), settings, no_files, weights=True)
    assert minilm.model.memory_bytes < 0.69 * full.memory_bytes
    assert_same_vectors(minilm, TEXTS, reference_sentences(MINILM), least)
    assert least_cosine(*minilm.alone_and_together([TEXTS[0], TEXTS[2], TEXTS[3]])) >= 0.999
    assert_same_best_labels(Pipeline(pinned(VIT), settings, engine=engine, precision=precision), VIT)


def on_openvino(name, settings, monkeypatch):
    """Start a model on its bfloat16 export. A CPU without the instructions runs that in float32."""
    pytest.importorskip("openvino")
    monkeypatch.setattr(hardware, "has_x86_bfloat16", lambda: True)
    monkeypatch.setattr(export, "_speedup", lambda *_: 2.0)
    monkeypatch.setattr(export_queue, "build", selection.build)
    pipeline = Pipeline(pinned(name), settings, engine="auto", precision="bfloat16")
    eventually(lambda: not pipeline.model.optimizing, 300)
    assert pipeline.model.engine == "openvino"
    return pipeline


def test_bfloat16_on_openvino_gives_the_same_vectors(settings, monkeypatch):
    assert_same_vectors(on_openvino(MINILM, settings, monkeypatch), TEXTS, reference_sentences(MINILM))


def test_bfloat16_on_openvino_gives_the_same_best_labels(settings, monkeypatch):
    assert_same_best_labels(on_openvino(RESNET, settings, monkeypatch), RESNET)


def assert_same_best_labels(pipeline, name):
    pairs = [(a[0], b[0]) for a, b in zip(pipeline.batch(PHOTOS), reference_labels(name), strict=True)]
    print(
        f"score difference: {max(abs(found['score'] - expected['score']) for found, expected in pairs):.1e}"
    )
    assert [found["label"] for found, _ in pairs] == [expected["label"] for _, expected in pairs]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("engine", "precision"), [("torch", "auto"), ("torch", "bfloat16"), ("compile", "auto")]
)
def test_on_cuda_answers_stay_close_with_both_execution_slots_busy(engine, precision, settings):
    def start(name):
        on_gpu = settings.model_copy(update={"device": "cuda"})
        pipeline = Pipeline(pinned(name), on_gpu, engine=engine, precision=precision)
        eventually(lambda: not pipeline.model.optimizing, 300)
        assert pipeline.model.engine == engine
        return pipeline

    before, minilm = torch.cuda.memory_allocated(), start(MINILM)
    assert torch.cuda.memory_allocated() - before >= minilm.model.memory_bytes
    with ThreadPoolExecutor(minilm.model.concurrency) as slots:
        found = list(slots.map(minilm.one, TEXTS * 50))
    assert least_cosine(found, [*reference_sentences(MINILM)] * 50) >= 0.999
    siglip = start(SIGLIP)
    for inputs, expected in zip((TEXTS, PHOTOS), reference_siglip(), strict=True):
        assert_same_vectors(siglip, inputs, expected, least=0.995)
    assert_same_best_labels(start(RESNET), RESNET)
