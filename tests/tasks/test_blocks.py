"""A built-in processor gives a block the results that it gives each item alone."""

import json

import numpy as np
import pytest

from batchyard import InvalidInput, Item, Request
from batchyard.stage.json_values import encode_vector, to_json
from tests.checkpoints import TEXTS, Pipeline, tiny_encoder

ODD_TEXTS = [*TEXTS, "a", "half an emoji \ud83d", "the " * 100, "the " * 5000, *TEXTS * 4]
PAIRS = [{"text": one, "text_pair": other} for one, other in zip(ODD_TEXTS, reversed(ODD_TEXTS), strict=True)]
CHECKPOINTS = {
    "encoder": ("BertModel", {}),
    "classifier": ("BertForSequenceClassification", {"num_labels": 3}),
    "ranker": ("BertForSequenceClassification", {"num_labels": 1}),
}


def pipeline_for(name, folder, settings, **fields):
    architecture, config = CHECKPOINTS[name]
    return Pipeline(tiny_encoder(folder / name, architecture, **config), settings, **fields)


@pytest.mark.parametrize(
    ("name", "task", "inputs", "parameters"),
    [
        ("encoder", None, ODD_TEXTS, {}),
        ("encoder", None, ODD_TEXTS, {"normalize": True, "dimensions": 5, "truncation_direction": "left"}),
        ("classifier", None, ODD_TEXTS, {"top_k": 2}),
        ("classifier", None, PAIRS, {"function_to_apply": "sigmoid", "truncation_direction": "left"}),
        ("ranker", "text-ranking", PAIRS, {"max_tokens_per_doc": 3}),
        ("classifier", "text-ranking", PAIRS, {}),
    ],
)
def test_tensors_states_and_answers_are_the_same(name, task, inputs, parameters, tmp_path, settings):
    pipeline = pipeline_for(name, tmp_path, settings, task=task)
    singles, block = ([Request(each, parameters) for each in inputs] for _ in range(2))
    tensors = list(map(pipeline.before.preprocess, singles))
    np.testing.assert_equal(pipeline.before.preprocess_block(block), tensors)
    assert [each.state for each in block] == [each.state for each in singles]
    outputs = pipeline.model.predict([Item(each, parameters) for each in tensors])
    expected = list(map(pipeline.after.postprocess, singles, outputs))
    np.testing.assert_equal(pipeline.after.postprocess_block(parameters, outputs), expected)


@pytest.mark.parametrize("name", ["encoder", "classifier"])
@pytest.mark.parametrize(
    ("bad", "parameters"), [(3, {}), ("the " * 5000, {"truncate": False}), ("a", {"unknown": 1})]
)
def test_a_block_with_an_input_that_would_be_refused_alone_gets_no_result(
    name, bad, parameters, tmp_path, settings
):
    with pytest.raises(InvalidInput):
        requests = [Request(each, parameters) for each in ("a", bad)]
        pipeline_for(name, tmp_path, settings).before.preprocess_block(requests)


def test_a_vector_is_written_with_digits_that_give_back_every_float32():
    rows = np.random.default_rng(0).normal(size=(2, 999)).astype(np.float32) * np.float32([[1], [1e-12]])
    for vector in (*rows, rows[0, ::2]):
        text = to_json(encode_vector(vector), "a test")
        np.testing.assert_array_equal(np.float32(json.loads(text)), vector)
        assert len(text) < 0.7 * len(to_json(vector, "a test"))
