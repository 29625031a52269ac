"""Tests CLIP's vectors and zero-shot labels against transformers, on tiny weights."""

import base64

import numpy as np
import pytest
import torch
import transformers

from batchyard.errors import InvalidInput
from batchyard.settings import Settings
from tests.checkpoints import TEXTS, Pipeline, assert_same, photo, picture, tiny_clip

pytestmark = pytest.mark.usefixtures("inline_export")

NAMES = ["chelsea", "coffee", "rocket"]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """These tests share one cache, so that the checkpoint is exported once."""
    return Settings(cache_dir=tmp_path_factory.mktemp("cache"), device="cpu", threads=1)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_clip_embeddings_equal_those_of_transformers(engine, clip, settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(clip)
    texts = tokenizer(TEXTS, padding=True, truncation=True, max_length=77, return_tensors="pt")
    processor = transformers.AutoImageProcessor.from_pretrained(clip, backend="pil")
    images = processor([picture(name) for name in NAMES], return_tensors="pt")
    with torch.inference_mode():
        expected = transformers.CLIPModel.from_pretrained(clip)(**texts, **images)

    pipeline = Pipeline(clip, settings, engine=engine)
    for found in pipeline.alone_and_together(TEXTS):
        np.testing.assert_allclose(found, expected.text_embeds, atol=1e-5)
    for found in pipeline.alone_and_together([photo(name, "PNG") for name in NAMES]):
        np.testing.assert_allclose(found, expected.image_embeds, atol=1e-5)


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_clip_gives_labels_as_transformers_does(engine, clip, settings):
    images = transformers.AutoImageProcessor.from_pretrained(clip, backend="pil")
    theirs = transformers.pipeline(
        "zero-shot-image-classification", str(clip), image_processor=images, device="cpu"
    )
    ours = Pipeline(clip, settings, task="zero-shot-image-classification", engine=engine)
    for labels in (["cat", "a cup", "rocket"], ["rocket", "dog"]):
        expected = [theirs(picture(name), candidate_labels=labels) for name in ("chelsea", "coffee")]
        assert_same(
            ours.batch([photo(name, "PNG") for name in ("chelsea", "coffee")], candidate_labels=labels),
            expected,
        )
    with pytest.raises(InvalidInput, match="give the labels"):
        ours.one(photo())


def test_a_data_url_is_an_image_and_any_other_string_is_text(clip, settings):
    pipeline = Pipeline(clip, settings)
    url = f"data:image/jpeg;base64,{base64.b64encode(photo()).decode()}"
    assert pipeline.one(url) == pipeline.one(photo())
    assert pipeline.one("data: the new oil, they say") == pipeline.one("DATA: the new oil, they say")


def test_vectors_have_unit_length_unless_told_otherwise(clip, settings):
    pipeline = Pipeline(clip, settings)
    assert np.linalg.norm(pipeline.one("cat")) == pytest.approx(1)
    assert np.linalg.norm(pipeline.one("cat", normalize=False)) != pytest.approx(1)


def test_bad_requests_are_told_why(clip, settings):
    pipeline = Pipeline(clip, settings)
    with pytest.raises(InvalidInput, match="takes text or an image, not a number"):
        pipeline.one(1.5)
    with pytest.raises(InvalidInput, match="unknown parameter 'labels'"):
        pipeline.one(photo(), labels=["cat"])
    with pytest.raises(InvalidInput, match="77 tokens"):
        pipeline.one("cat " * 80, truncate=False)
