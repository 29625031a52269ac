"""Calls the tasks that run on transformers' pipelines through a running stack, with `InferenceClient`."""

import base64
import json

import huggingface_hub as hub
import numpy as np
import pytest

from tests import published
from tests.checkpoints import assert_same, encoded, picture
from tests.stacks import model_pool, refusal, resource, save, serving
from tests.tasks import pipeline_checkpoints as tiny

MASKED = "distilbert/distilbert-base-uncased"
IMAGE = picture().resize((120, 80))
FILE = encoded(IMAGE)
TEXT = base64.b64encode(FILE).decode()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "zero-shot-classification": tiny.tiny_text_model(new("nli"), "Bert", "ForSequenceClassification"),
        "image-segmentation": tiny.tiny_segmenter(new("segments"), "Segformer"),
        "depth-estimation": tiny.tiny_depth_model(new("depth"), "DepthAnything"),
        "zero-shot-object-detection": tiny.tiny_open_detector(new("owl"), "OwlViT"),
        "audio-classification": tiny.tiny_audio_classifier(new("sounds"), "Wav2Vec2"),
    }


@pytest.fixture(scope="module")
def stack(folders, tmp_path_factory):
    """Each model is named after its task."""
    sources = {task: f"file://{folder}" for task, folder in folders.items()}
    sources["fill-mask"] = published.pinned(MASKED)
    models = [resource(task, source=source, task=task, pool="shared") for task, source in sources.items()]
    file = save(tmp_path_factory.mktemp("stack") / "models.yaml", model_pool(), *models)
    with serving(file, preload_torch=True) as running:
        yield running


def client(stack, task):
    return hub.InferenceClient(str(stack.base_url.join(f"/models/{task}")))


def test_zero_shot_classification(stack, folders):
    task, labels = "zero-shot-classification", ["cat", "dog", "mat"]
    found = client(stack, task).zero_shot_classification("the cat sat", labels, multi_label=True)
    expected = tiny.reference(task, folders[task])("the cat sat", labels, multi_label=True)
    assert [each.label for each in found] == expected["labels"]
    assert_same([each.score for each in found], expected["scores"])
    assert stack.info(task)["engine"] == "library"
    response = stack.ask(["a cat", "a dog " * 50], task, parameters={"candidate_labels": labels})
    assert list(map(len, response.json())) == [3, 3] and "batchyard-truncated" in response.headers


def test_fill_mask_on_a_published_checkpoint(stack):
    library, ours = tiny.reference("fill-mask", published.folder(MASKED)), client(stack, "fill-mask")
    text = "Paris is the [MASK] of France."
    assert ours.fill_mask(text)[0].token_str == "capital"
    for parameters in ({}, {"top_k": 2, "targets": ["heart", "capital", "cheese"]}):
        found, expected = ours.fill_mask(text, **parameters), library(text, **parameters)
        assert_same([{key: each[key] for key in expected[0]} for each in found], expected)
    texts = [text, "[MASK] is the capital of [MASK]."]
    assert_same(stack.answer(texts, "fill-mask"), library(texts))
    with pytest.raises(hub.errors.HfHubHTTPError, match="the text has no mask") as caught:
        ours.fill_mask("Paris is the capital of France.")
    assert caught.value.response.status_code == 422


def test_image_segmentation(stack, folders):
    task = "image-segmentation"
    expected = tiny.reference(task, folders[task])(IMAGE)
    for parameters in ({}, {"subtask": "semantic"}):
        found = client(stack, task).image_segmentation(FILE, **parameters)
        assert [(each.label, each.score) for each in found] == [(each["label"], None) for each in expected]
        assert np.array_equal([each.mask for each in found], [each["mask"] for each in expected])
    assert refusal(stack.ask(TEXT, task, parameters={"subtask": "instance"}))[:2] == (422, "invalid_input")


def test_depth_estimation(stack, folders):
    task = "depth-estimation"
    found = hub.DepthEstimationOutput.parse_obj_as_instance(
        stack.post(f"/models/{task}", content=FILE).content
    )
    expected = tiny.reference(task, folders[task])(IMAGE)
    np.testing.assert_allclose(tiny.png(found.depth), np.asarray(expected["depth"], int), atol=1)
    np.testing.assert_allclose(found.predicted_depth, expected["predicted_depth"], atol=1e-5)


def test_zero_shot_object_detection(stack, folders):
    task, parameters = "zero-shot-object-detection", {"candidate_labels": ["cat", "dog"], "top_k": 4}
    answer = stack.answer(TEXT, task, parameters=parameters)
    assert_same(answer, tiny.reference(task, folders[task])(IMAGE, **parameters))
    assert (
        hub.ZeroShotObjectDetectionOutputElement.parse_obj_as_list(answer)[3].box.xmax
        == answer[3]["box"]["xmax"]
    )
    too_many = stack.ask(TEXT, task, parameters={"candidate_labels": ["cat"] * 1000, "threshold": 0})
    assert refusal(too_many) == (
        422,
        "invalid_input",
        "over 10,000 boxes were found: raise threshold, or set top_k",
    )


def test_audio_classification(stack, folders):
    task, sound = "audio-classification", tiny.tone(1)
    for parameters in ({}, {"top_k": 2, "function_to_apply": "sigmoid"}):
        found = client(stack, task).audio_classification(tiny.wav(sound), **parameters)
        assert_same(list(map(dict, found)), tiny.reference(task, folders[task])(sound, **parameters))


@pytest.mark.parametrize(
    ("task", "sent"), [("fill-mask", "A [MASK] day."), ("image-segmentation", TEXT)], ids=["text", "image"]
)
def test_the_open_inference_protocol_gives_each_answer_as_json(task, sent, stack):
    tensor = {"name": "input", "datatype": "BYTES", "shape": [2], "data": [sent, sent]}
    (output,) = stack.post(f"/v2/models/{task}/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert_same(list(map(json.loads, output["data"])), [stack.answer(sent, task)] * 2)
