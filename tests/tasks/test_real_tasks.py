"""Compares each task with its reference library, alone and in a batch. `pytest -s` prints the margins."""

import io

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import ExifTags, Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.checkpoints import Pipeline, assert_same, encoded, least_cosine, photo, picture
from tests.published import (
    DETR,
    DINO,
    LONG_SPEECH,
    MINILM,
    NER,
    RERANKER,
    SENTIMENT,
    SHORT_SPEECH,
    SIGLIP,
    WAV2VEC,
    WHISPER,
    folder,
    pinned,
)

pytestmark = pytest.mark.usefixtures("inline_export")

TEXTS = [
    "I loved it.",
    "",
    "Wolfgang Amadeus Mozart left Salzburg for Vienna, where Schikaneder's Freihaustheater paid him badly.",
    "Ünïcödé in 日本語: Zoë Kravitz met 🚀 Elon at the U.N. in New York",
    "Angela Merkel and the European Commission met in Strasbourg, but nothing came of it. " * 40,
]
PHOTOS = [photo("chelsea"), photo("coffee", "PNG"), photo("camera")]


def opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def reference(task, name, *, images=False):
    more = {}
    if images:
        more["image_processor"] = transformers.AutoImageProcessor.from_pretrained(folder(name), backend="pil")
    return transformers.pipeline(task, folder(name), device="cpu", **more)


def served(name, task, settings):
    pipeline = Pipeline(pinned(name), settings)
    assert pipeline.checked.task == task
    return pipeline


def assert_matches(pipeline, inputs, expected, **parameters):
    for found in pipeline.alone_and_together(inputs, **parameters):
        print(f"score difference: {assert_same(found, expected):.1e}")


def test_text_classification(settings):
    ours = served(SENTIMENT, "text-classification", settings)
    theirs = reference("text-classification", SENTIMENT)
    inputs = [*TEXTS, {"text": "It was long.", "text_pair": "Every minute was a joy."}]
    assert_matches(ours, inputs, [theirs([each], top_k=None, truncation=True)[0] for each in inputs])
    options = {"top_k": 1, "function_to_apply": "none"}
    assert_matches(ours, TEXTS[:1], theirs(TEXTS[:1], **options), **options)


def test_token_classification(settings):
    ours, theirs = served(NER, "token-classification", settings), reference("token-classification", NER)
    expected = [theirs(text, aggregation_strategy="simple") for text in TEXTS]
    assert [each["word"] for each in expected[2][:2]] == ["Wolfgang Amadeus Mozart", "Salzburg"]
    assert_matches(ours, TEXTS, expected)
    for options in [
        *({"aggregation_strategy": each} for each in ("none", "first", "average", "max")),
        {"aggregation_strategy": "simple", "ignore_labels": ["PER"]},
    ]:
        assert_same(ours.batch(TEXTS[2:4], **options), [theirs(text, **options) for text in TEXTS[2:4]])
    options, texts = {"aggregation_strategy": "first", "stride": 32}, [TEXTS[4], f"{TEXTS[3]} {TEXTS[4]}"]
    windowed = [theirs(text, **options) for text in texts]
    assert len(windowed[0]) >= 3 * 40 > len(expected[4])
    assert_same(ours.batch(texts, **options), windowed)


def test_reranking_on_both_engines(settings):
    pairs = [
        *(["Where did Mozart go?", text] for text in TEXTS),
        [TEXTS[4], "Merkel"],
        [TEXTS[4], TEXTS[4] * 2],
    ]
    theirs = CrossEncoder(folder(RERANKER), device="cpu")
    logits = theirs.predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())
    scores = torch.tensor(logits).sigmoid().tolist()
    for engine in ("torch", "onnx"):
        ours = Pipeline(pinned(RERANKER), settings, engine=engine)
        assert (ours.checked.task, ours.model.engine) == ("text-ranking", engine)
        assert_matches(ours, [{"text": a, "text_pair": b} for a, b in pairs], scores)
        assert_matches(ours, pairs, logits.tolist(), function_to_apply="none")


def test_sentence_similarity(settings):
    ours, theirs = Pipeline(pinned(MINILM), settings), SentenceTransformer(folder(MINILM), device="cpu")
    questions = [("Mozart in Vienna", TEXTS), ("I hated it.", TEXTS[:1]), ("A summit", TEXTS * 6)]
    expected = [
        theirs.similarity(theirs.encode([one]), theirs.encode(many))[0].tolist() for one, many in questions
    ]
    assert_matches(ours, [{"source_sentence": one, "sentences": many} for one, many in questions], expected)


def test_image_embeddings(settings):
    ours = served(DINO, "image-feature-extraction", settings)
    theirs = reference("image-feature-extraction", DINO, images=True)
    expected = [theirs(opened(each), pool=True)[0] for each in PHOTOS]
    assert_matches(ours, PHOTOS, expected)
    assert least_cosine(ours.batch(PHOTOS, normalize=True), expected) >= 0.9999


def test_zero_shot_image_classification(settings):
    ours = Pipeline(pinned(SIGLIP), settings)
    theirs = reference("zero-shot-image-classification", SIGLIP, images=True)
    options = {
        "candidate_labels": ["a cup of coffee", "a cat", "a man"],
        "hypothesis_template": "a photo of {}",
    }
    expected = [theirs(opened(each), **options) for each in PHOTOS[:2]]
    assert [each[0]["label"] for each in expected] == ["a cat", "a cup of coffee"]
    assert_matches(ours, PHOTOS[:2], expected, **options)


def test_object_detection_with_boxes_in_upright_coordinates(settings):
    ours = served(DETR, "object-detection", settings)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = encoded(picture("coffee").transpose(Image.Transpose.ROTATE_90), exif=exif)
    theirs = reference("object-detection", DETR, images=True)
    coffee, man = (theirs(opened(each), threshold=0.3) for each in PHOTOS[1:])
    assert {"cup", "spoon"} <= {each["label"] for each in coffee}
    found = ours.batch([PHOTOS[1], PHOTOS[2], on_its_side], threshold=0.3)
    print(f"score difference: {assert_same(found, [coffee, man, coffee]):.1e}")
    assert_same(ours.one(PHOTOS[2]), [each for each in man if each["score"] > 0.5])


def recordings():
    """Return the short recording and the long one, as files and as samples."""
    paths = SHORT_SPEECH, LONG_SPEECH
    return [path.read_bytes() for path in paths], [soundfile.read(path, dtype="float32")[0] for path in paths]


def test_whisper_on_a_clip_and_on_more_than_thirty_seconds(settings):
    ours = served(WHISPER, "automatic-speech-recognition", settings)
    theirs = reference("automatic-speech-recognition", WHISPER)
    files, (short, long) = recordings()
    clip = theirs(short)
    assert "brown fox" in clip["text"].lower() and ours.one(files[0]) == clip
    greedy = {"num_beams": 1}  # Five beams would take minutes.
    timed = [theirs(each, return_timestamps=True, generate_kwargs=dict(greedy)) for each in (short, long)]
    assert "Thank you for listening" in timed[1]["text"]
    together = ours.batch(files, return_timestamps=True, **greedy)
    assert [each["text"] for each in together] == [each["text"] for each in timed]
    assert ours.one(files[1], **greedy) == {"text": timed[1]["text"]}
    chunks, timed = together[1]["chunks"], timed[1]
    assert [each["text"] for each in chunks] == [each["text"] for each in timed["chunks"]]
    np.testing.assert_allclose(
        [each["timestamp"] for each in chunks], [each["timestamp"] for each in timed["chunks"]], atol=0.02
    )
    options = {"language": "german", "task": "translate", "num_beams": 1}
    assert ours.batch(files[:1] * 2, **options) == [theirs(short, generate_kwargs=dict(options))] * 2


def test_wav2vec2_on_a_clip_and_on_more_than_thirty_seconds(settings):
    ours = served(WAV2VEC, "automatic-speech-recognition", settings)
    theirs = reference("automatic-speech-recognition", WAV2VEC)
    files, (short, long) = recordings()
    expected = [theirs(short), theirs(long, chunk_length_s=30)]
    assert "WEATHER" in expected[1]["text"]
    assert ours.batch(files) == expected
    assert ours.one(files[0]) == expected[0]
