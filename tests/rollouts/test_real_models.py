"""Rollouts of built-in tasks, fine-tunes and model files, whose answers are compared by their task."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import stand_ins, tiny_fine_tunes
from tests import checkpoints, published
from tests.files.helpers import save_onnx
from tests.rollouts.updates import revision_of

ENDLESS = {"minRequests": 1_000_000}
# A busy pool gives shadow copies a fortieth of its time, which is slow for a model of real size.
LIGHT_LOAD = {"callers": 1, "pause": 0.3}
REVIEWS = {"A wonderful film.": "POSITIVE", "A dull, awful mess.": "NEGATIVE", "I loved it.": "POSITIVE"}


def with_swapped_labels(source, folder):
    for file in Path(source).iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    swapped = {"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}, "label2id": {"POSITIVE": 0, "NEGATIVE": 1}}
    checkpoints.write_json(folder / "config.json", config | swapped)
    return f"file://{folder}"


def test_swapped_labels_are_rejected_and_another_engine_is_promoted(declare, tmp_path):
    model = declare(source=published.pinned(published.SENTIMENT), engine="torch")
    reviews = itertools.cycle(REVIEWS.items())

    def classify():
        text, label = next(reviews)
        response = model.stack.ask(text, model.name)
        assert response.json()[0][0]["label"] == label
        return revision_of(response)

    swapped = with_swapped_labels(published.folder(published.SENTIMENT), tmp_path)
    model.update("shadow", {"minRequests": 6}, source=swapped)
    why, answers = model.load_until_rejected(send=classify, **LIGHT_LOAD)
    assert "(0.0%) agreed" in why and answers.keys() == {model.old}

    model.update("shadow", {"minRequests": 6}, source=published.pinned(published.SENTIMENT), engine="onnx")
    model.load_until(lambda: model.revision == model.new, classify, **LIGHT_LOAD)
    assert classify() == model.new


def test_a_fine_tune_is_replaced_by_its_canary(declare):
    folders, texts = tiny_fine_tunes.folders(6)[4:], tiny_fine_tunes.texts(3)
    expected = tiny_fine_tunes.answers(folders, texts)
    tiny_fine_tunes.require_distinct(expected)
    model = declare(source=f"file://{folders[0]}", base=f"file://{stand_ins.tiny_bert()}", engine="torch")
    model.update("canary", {"percent": 50}, source=f"file://{folders[1]}")

    def classify():
        response = model.stack.ask(texts, model.name)
        assert tiny_fine_tunes.is_right(expected[revision_of(response) == model.new], response.json())
        return revision_of(response)

    assert model.load_until(lambda: model.revision == model.new, classify).keys() == {model.old, model.new}


def test_a_canary_gets_a_routes_parameters_for_its_own_defaults_and_no_inspection(declare, tmp_path):
    source = f"file://{checkpoints.tiny_encoder(tmp_path)}"
    model = declare(source=source, engine="torch", parameters={"normalize": False})

    def length():
        response = model.stack.post("/v1/embeddings", json={"model": model.name, "input": "the cat"})
        return revision_of(response), np.linalg.norm(response.json()["data"][0]["embedding"])

    assert length()[1] > 2
    model.update("canary", ENDLESS, parameters={})
    assert length() == (model.new, pytest.approx(1, abs=1e-3))

    base_url = f"/tei/{model.name}"
    inspections = [
        model.stack.get(f"{base_url}/info"),
        model.stack.post(f"{base_url}/tokenize", json={"inputs": "the cat"}),
        model.stack.post(f"{base_url}/decode", json={"ids": [2]}),
    ]
    assert {(each.status_code, revision_of(each)) for each in inspections} == {(200, model.old)}
    assert revision_of(model.stack.post(f"{base_url}/embed_all", json={"inputs": "the cat"})) == model.new
    model.wait_for_count("requests", 2)
    assert model.count("serving_requests") == 0


def test_rows_that_were_split_for_the_serving_graph_never_reach_one_that_mixes_them(declare, tmp_path):
    def softmax(axis):
        graph = f"g (float[N, 2] x) => (float[N, 2] y) {{ y = Softmax<axis = {axis}>(x) }}"
        save_onnx(graph, path := tmp_path / f"{axis}.onnx")
        return f"file://{path}"

    def infer():
        rows = {"name": "x", "datatype": "FP32", "shape": [3, 2], "data": [1] * 6}
        response = model.stack.post(f"/v2/models/{model.name}/infer", json={"inputs": [rows]})
        assert response.json()["outputs"][0]["data"] == [0.5] * 6
        return revision_of(response)

    model = declare(source=softmax(1))
    model.update("canary", ENDLESS, source=softmax(-1))
    assert infer() == model.new
    model.update("canary", {"minRequests": 5}, source=softmax(0))
    why, answers = model.load_until_rejected(send=infer, callers=2)
    assert "interface_changed" in why and answers.keys() == {model.old}
