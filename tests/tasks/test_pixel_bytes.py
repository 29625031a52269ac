"""Tests that images cross between stages as bytes, and that stages of release 0.1.0 can serve beside these.

A stage of that release sends, and takes, the `pixel_values` of the checkpoint's processor.
"""

import json

import numpy as np
import pytest
import transformers

from batchyard import Item, Request
from batchyard.errors import ModelError
from batchyard.settings import Settings
from batchyard.tasks.vision import pixel_bytes
from tests.checkpoints import Pipeline, photo, picture, tiny_classifier, tiny_clip, write_json
from tests.tasks.detectors import tiny_detector

pytestmark = pytest.mark.usefixtures("inline_export")

NAMES = "chelsea", "coffee", "rocket"
TASKS = [
    ("vit", "image-classification", {}),
    ("vit", "image-feature-extraction", {}),
    ("clip", "feature-extraction", {}),
    ("clip", "zero-shot-image-classification", {"candidate_labels": ["cat", "cup"]}),
    ("detector", "object-detection", {}),
]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """These tests share one cache, so that each checkpoint is exported once."""
    return Settings(cache_dir=tmp_path_factory.mktemp("cache"), device="cpu", threads=1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    detector = tiny_detector("ConditionalDetr", root / "detector")
    config = json.loads((detector / "config.json").read_text())
    write_json(detector / "config.json", config | {"attn_implementation": "eager"})  # So that it exports.
    varying = {
        "image_processor_type": "DetrImageProcessor",
        "size": {"shortest_edge": 64, "longest_edge": 99},
    }
    write_json(detector / "preprocessor_config.json", varying)
    return {"vit": tiny_classifier(root / "vit"), "clip": tiny_clip(root / "clip"), "detector": detector}


def preprocess(pipeline, parameters):
    return [pipeline.before.preprocess(Request(photo(name, "PNG"), parameters)) for name in NAMES]


def as_released(folder, items):
    """Return the items with transformers' own values in place of their images."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return [
        {name: tensor for name, tensor in item.items() if not name.startswith("pixel_")}
        | {"pixel_values": np.ascontiguousarray(processor(images=picture(name))["pixel_values"][0])}
        for name, item in zip(NAMES, items, strict=True)
    ]


def assert_identical(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_array_equal(ours[name], theirs[name], strict=True)


@pytest.mark.parametrize(
    ("engine", "precision"),
    [
        ("torch", "float32"),
        ("torch", "bfloat16"),
        ("torch", "float16"),
        ("onnx", "float32"),
        ("onnx", "int8"),
    ],
)
@pytest.mark.parametrize(("checkpoint", "task", "parameters"), TASKS)
def test_bytes_and_an_older_workers_values_give_identical_outputs(
    checkpoint, task, parameters, engine, precision, folders, settings
):
    pipeline = Pipeline(folders[checkpoint], settings, task=task, engine=engine, precision=precision)
    items = preprocess(pipeline, parameters)
    assert {item["pixel_bytes"].dtype for item in items} == {np.dtype(np.uint8)}
    assert not any("pixel_values" in item for item in items)
    batches = items, as_released(folders[checkpoint], items)
    assert_identical(*(pipeline.model.predict([Item(item) for item in batch]) for batch in batches))


def test_a_graph_that_was_traced_on_values_takes_bytes_too(folders, settings, monkeypatch):
    with monkeypatch.context() as patched:  # The export runs its own trial, which could fail by chance.
        patched.setattr("batchyard.tasks.vision.resizing.passes", lambda *_: False)
        patched.setattr("batchyard.tasks.checkpoints.shared_parts._parts", {})
        exported = Pipeline(folders["vit"], settings, engine="onnx")
    batches = preprocess(Pipeline(folders["vit"], settings), {}), preprocess(exported, {})
    assert ["pixel_bytes" in batch[0] for batch in batches] == [True, False]
    assert_identical(*(exported.model.predict([Item(item) for item in batch]) for batch in batches))


@pytest.mark.parametrize(("checkpoint", "task", "parameters"), TASKS)
def test_an_older_infer_stage_is_sent_the_processors_values(checkpoint, task, parameters, folders, settings):
    pipeline = Pipeline(folders[checkpoint], settings, task=task)
    items = preprocess(pipeline, parameters)
    assert_identical(map(pipeline.before.for_older_stages, items), as_released(folders[checkpoint], items))


def test_a_text_is_sent_to_an_older_stage_as_it_is(folders, settings):
    processor = Pipeline(folders["clip"], settings).before
    tensors = processor.preprocess(Request("cat", {}))
    assert_identical([processor.for_older_stages(tensors)], [tensors])


def test_a_checkpoint_that_pads_is_exported_to_take_values(tmp_path, settings):
    folder = tiny_classifier(tmp_path)
    padding = {"size": 24, "do_pad": True, "pad_size": {"height": 32, "width": 32}}
    write_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor"} | padding)
    eager, exported = (Pipeline(folder, settings, engine=each) for each in ("torch", "onnx"))
    items = preprocess(exported, {})
    assert_identical(items, as_released(folder, items))
    found, expected = (each.model.predict(list(map(Item, items))) for each in (exported, eager))
    np.testing.assert_allclose(*([row["logits"] for row in each] for each in (found, expected)), atol=1e-4)


def test_values_with_more_levels_than_a_byte_holds_are_refused():
    values = np.linspace(-1, 1, 257, dtype=np.float32).reshape(1, 1, 1, -1)
    assert pixel_bytes.from_values(values[..., 1:])["pixel_bytes"].ravel().tolist() == list(range(256))
    with pytest.raises(ModelError, match="257 levels"):
        pixel_bytes.from_values(values)
