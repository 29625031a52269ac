"""Tests image classification against transformers, on tiny weights."""

import pytest
import transformers
from PIL import Image

from batchyard.errors import InvalidInput
from tests.checkpoints import Pipeline, encoded, photo, picture, tiny_classifier


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        ({}, {}),
        ({}, {"top_k": 2}),
        ({}, {"top_k": 100}),
        ({}, {"function_to_apply": "none"}),
        ({"labels": 1}, {}),
        ({"problem_type": "multi_label_classification"}, {}),
        ({"problem_type": "regression"}, {}),
    ],
)
def test_scores_are_those_of_the_transformers_pipeline(config, parameters, tmp_path, settings):
    folder = tiny_classifier(tmp_path / "model", **config)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    classify = transformers.pipeline(
        "image-classification", str(folder), image_processor=processor, device="cpu"
    )
    expected = classify(picture(), **parameters)
    found = Pipeline(folder, settings).one(photo(format="PNG"), **parameters)
    assert found == [{**each, "score": pytest.approx(each["score"], abs=1e-5)} for each in expected]


def test_images_as_small_as_their_channels_are_not_misread(tmp_path, settings):
    pipeline = Pipeline(tiny_classifier(tmp_path / "model"), settings)
    sizes = [(32, 32), (1, 1), (3, 3), (40, 3), (1, 40)]
    usual, *others = (pipeline.one(encoded(Image.new("RGB", size, "orange"))) for size in sizes)
    assert others == [usual] * 4


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"top_k": 0}, "top_k must be a whole number"),
        ({"top_k": True}, "top_k must be a whole number"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"topk": 1}, "unknown parameter 'topk'"),
        ({"function_to_apply": "relu"}, "one of: softmax, sigmoid, none"),
    ],
)
def test_bad_parameters_are_named(parameters, message, tmp_path, settings):
    with pytest.raises(InvalidInput, match=message):
        Pipeline(tiny_classifier(tmp_path / "model"), settings).one(photo(), **parameters)
