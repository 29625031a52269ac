"""Serves a file of each format from one running stack, and calls it as users of other servers do."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import lightgbm
import numpy as np
import pytest
import torch
import tritonclient.http as triton
import xgboost
from sklearn.ensemble import RandomForestClassifier

from batchyard.local import documents
from batchyard.tasks.files.formats import SUFFIXES
from tests.files import helpers
from tests.files.helpers import (
    CHURNED,
    NAMES,
    PEOPLE,
    WEIGHTS,
    X,
    Y,
    churn_pipeline,
    forward,
    network,
    records,
)
from tests.servers import eventually
from tests.stacks import model_pool, refusal, resource, save, serving

ROWS = X[:40].astype(np.float32)
TABULAR, TENSOR = ("forest", "xgb", "lgb"), ("linear", "exported", "traced", "scripted")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Save the files, and return their folder with what each one's library predicts for `ROWS`."""
    folder = tmp_path_factory.mktemp("files")
    forest, churn = RandomForestClassifier(5).fit(X, NAMES), churn_pipeline().fit(PEOPLE, CHURNED)
    helpers.save_skops(forest, folder / "forest.skops")
    helpers.save_skops(churn, folder / "churn.skops")
    (xgb := xgboost.XGBRegressor(n_estimators=3).fit(X, Y)).save_model(folder / "xgb.json")
    (lgb := lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, Y), 3)).save_model(folder / "lgb.txt")
    helpers.linear_onnx(folder / "linear.onnx")
    helpers.save_onnx(
        "g (float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis = 0>(x) }", folder / "mix.onnx"
    )
    helpers.save_exported(network(), folder / "exported.pt2")
    torch.jit.trace(network(), torch.ones(1, 4)).save(folder / "traced.pt")
    torch.jit.script(network()).save(folder / "scripted.pt")
    (folder / "cut.ubj").write_bytes(xgb.get_booster().save_raw()[:500])
    expected = dict.fromkeys(TENSOR, forward(network(), ROWS)) | {"linear": ROWS @ WEIGHTS}
    expected |= {"forest": forest.predict(ROWS), "xgb": xgb.predict(ROWS), "lgb": lgb.predict(ROWS)}
    return SimpleNamespace(folder=folder, expected=expected, forest=forest, churn=churn)


@pytest.fixture(scope="module")
def stack(models):
    files = [resource(each.stem, source=f"file://{each}", pool="shared") for each in models.folder.iterdir()]
    with serving(save(models.folder / "models.yaml", model_pool(), *files), preload_torch=True) as stack:
        yield stack


def assert_equal(found, expected):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, atol=1e-5)
    else:
        assert np.asarray(found).tolist() == expected.tolist()


def tensor(name, array, datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": np.shape(array), "data": np.ravel(array).tolist()}


def infer(stack, model, *inputs, **body):
    response = stack.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **body})
    assert response.status_code == 200, response.text
    return {each["name"]: np.reshape(each["data"], each["shape"]) for each in response.json()["outputs"]}


@pytest.mark.parametrize("name", TABULAR)
def test_a_tabular_file_answers_as_its_library(name, stack, models):
    for _ in range(2):  # The second list travels in blocks.
        assert_equal(stack.answer(ROWS.tolist(), name), models.expected[name])
    assert_equal(infer(stack, name, tensor("input-0", ROWS))["predict"], models.expected[name])
    assert stack.info(name)["task"] == "tabular"


@pytest.mark.parametrize("name", TENSOR)
def test_a_tensor_file_answers_as_its_library(name, stack, models):
    given, output = ("x", "y") if name == "linear" else ("input", "output")
    assert_equal(infer(stack, name, tensor(given, ROWS))[output], models.expected[name])
    assert_equal([each[output] for each in stack.answer(ROWS.tolist(), name)], models.expected[name])
    assert_equal(stack.answer({given: ROWS[0].tolist()}, name)[output], models.expected[name][0])
    assert stack.info(name)["task"] == "tensor"


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("linear", "x FP32 [-1, 4]", "y FP32 [-1, 3]"),
        ("exported", "input FP32 [-1, 4]", "output FP32 [-1, 2]"),
        ("traced", "input FP32 [-1, 4]", "output FP32 [-1, 2]"),
        ("mix", "x FP32 [-1, 4]", "y FP32 [-1, 4]"),
        ("forest", "input FP64 [-1, 4]", "predict BYTES [-1]; predict_proba FP64 [-1, 3]"),
        (
            "churn",
            "age in years FP64 [-1]; plan BYTES [-1]; shop INT64 [-1]",
            "predict BOOL [-1]; predict_proba FP64 [-1, 2]",
        ),
    ],
)
def test_metadata_comes_from_the_file(name, inputs, outputs, stack):
    found = stack.get(f"/v2/models/{name}").json()
    for key, expected in (("inputs", inputs), ("outputs", outputs)):
        assert "; ".join("{name} {datatype} {shape}".format(**each) for each in found[key]) == expected


def test_a_graph_that_mixes_rows_gets_a_requests_tensor_whole(stack):
    assert_equal(infer(stack, "mix", tensor("x", ROWS))["y"], torch.tensor(ROWS).softmax(0).numpy())
    assert stack.get("/v2/models/mix/config").json()["max_batch_size"] == 0
    assert "runs alone" in stack.info("mix")["engine_reason"]


def test_columns_come_as_objects_or_as_mlservers_tensors(stack, models):
    people = PEOPLE.dropna()[:20]
    assert_equal(stack.answer(records(people), "churn"), models.churn.predict(people))
    datatypes = {"shop": "INT64", "plan": "BYTES", "age in years": "FP64"}
    columns = [tensor(name, people[[name]].to_numpy(), each) for name, each in datatypes.items()]
    asked = {
        "parameters": {"content_type": "pd"},
        "outputs": [{"name": "predict"}, {"name": "predict_proba"}],
    }
    found = infer(stack, "churn", *columns, **asked)
    assert_equal(found["predict"], models.churn.predict(people))
    assert_equal(found["predict_proba"], models.churn.predict_proba(people))


def test_tritons_client_sends_binary_rows_with_nan(stack, models):
    rows = np.where(ROWS > 1, np.nan, ROWS)
    given = triton.InferInput("input__0", rows.shape, "FP32").set_data_from_numpy(rows)
    with triton.InferenceServerClient(f"127.0.0.1:{stack.port}") as client:
        labels = client.infer("forest", [given]).as_numpy("predict")
    assert [each.decode() for each in labels] == models.forest.predict(rows).tolist()


def test_null_among_floats_is_a_missing_value_for_a_tabular_model_only(stack, models):
    rows = np.where(ROWS > 1, None, ROWS)
    assert_equal(
        infer(stack, "forest", tensor("x", rows))["predict"], models.forest.predict(rows.astype(float))
    )
    response = stack.post("/v2/models/linear/infer", json={"inputs": [tensor("x", rows)]})
    assert refusal(response) == (400, "malformed_request", "the input 'x' has a value that is not FP32")


def test_a_bad_row_among_many_callers_fails_alone(stack, models):
    bad = {3: ([1, 2, 3], "has 3 values, but the model takes 4"), 9: ([1e300, 0, 0, 0], "too large")}
    rows = [bad[at][0] if at in bad else row for at, row in enumerate(ROWS.tolist())]
    with ThreadPoolExecutor(20) as threads:
        responses = list(threads.map(lambda row: stack.ask([row], "forest"), rows))
    for at, response in enumerate(responses):
        if at in bad:
            status, _, message = refusal(response)
            assert status == 422 and bad[at][1] in message
        else:
            assert response.json() == [models.expected["forest"][at]]


def test_a_script_gives_each_of_many_callers_its_own_rows(stack, models):
    parts = [slice(at, at + 1 + at % 3) for at in range(30)]
    with ThreadPoolExecutor(15) as threads:
        answers = list(threads.map(lambda part: infer(stack, "scripted", tensor("input", ROWS[part])), parts))
    for part, answer in zip(parts, answers, strict=True):
        assert_equal(answer["output"], models.expected["scripted"][part])


def test_a_damaged_file_fails_before_any_caller_comes(stack):
    assert "cut.ubj is cut short" in eventually(lambda: stack.info("cut")["error"])
    assert stack.info("cut")["state"] == "failed"


def test_serve_takes_a_file_in_place_of_yaml(models):
    with serving(models.folder / "linear.onnx") as stack:
        assert_equal(stack.answer(ROWS[:1].tolist(), "linear")[0]["y"], models.expected["linear"][0])


def test_serve_tells_model_files_from_resources(models, stack, tmp_path):
    (tmp_path / "resources.json").write_text('{"kind": "List"}')
    files = [
        *models.folder.iterdir(),
        tmp_path / "resources.json",
        *(tmp_path / f"m{each}" for each in SUFFIXES),
    ]
    assert {each.name for each in files if not documents.is_model_file(each)} == {
        "models.yaml",
        "resources.json",
    }
