"""Tests KServe's v1 protocol and MLServer's content types, with those projects' own clients."""

import base64
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.authoring.declared import counter, custom
from tests.checkpoints import photo, tiny_classifier, tiny_encoder
from tests.clients.external import ExternalClientError, external_client
from tests.files import helpers
from tests.files.helpers import CHURNED, PEOPLE, WEIGHTS, X, churn_pipeline, records
from tests.gateway.harness import ECHO
from tests.servers import free_port
from tests.stacks import model_pool, refusal, resource, save, serving

ROWS = X[:3].astype(np.float32)
KNOWN = PEOPLE.dropna()[:6]
TEXTS = ["the cat sat", "a dog"]
MIXING = "g (float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis = 0>(x) }"
TOTALS = "g (float[N] a, int64[M] b) => (float[N] c, int64[1] d) { c = Softmax(a) d = ReduceSum(b) }"
COPY = "g (string[N] x, float[N] n) => (string[N] y, float[N] m) { y = Identity(x) m = Identity(n) }"
EMPTY_FILE_HASH = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"


@pytest.fixture(scope="module")
def clients():
    with (
        external_client("kserve", "kserve_rest") as kserve,
        external_client("mlserver", "mlserver_codecs") as mlserver,
    ):
        yield SimpleNamespace(kserve=kserve, mlserver=mlserver)


@pytest.fixture(scope="module")
def churn():
    return churn_pipeline().fit(PEOPLE, CHURNED)


@pytest.fixture(scope="module")
def grpc_port():
    return free_port()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, clients, churn, grpc_port):
    folder = tmp_path_factory.mktemp("kserve")
    files = {
        "churn": helpers.save_skops(churn, folder / "churn.skops"),
        "linear": helpers.linear_onnx(folder / "linear.onnx"),
        "mix": helpers.save_onnx(MIXING, folder / "mix.onnx"),
        "copy": helpers.save_onnx(COPY, folder / "copy.onnx"),
        "totals": helpers.save_onnx(TOTALS, folder / "totals.onnx"),
    }
    checkpoints = [
        tiny_encoder(folder / "vectors"),
        tiny_encoder(folder / "labels", "BertForSequenceClassification"),
        tiny_classifier(folder / "pictures"),
    ]
    file = save(
        folder / "models.yaml",
        model_pool(),
        *(resource(name, source=f"file://{at}", pool="shared") for name, at in files.items()),
        *(resource(at.name, source=f"file://{at}", pool="shared", engine="torch") for at in checkpoints),
        counter(),
        custom("same", "tensors:Same"),
        custom("affine", "tensors:Affine", aliases=["org/affine"]),
        custom("echo", "echo:Same", "echo:Echo", source=f"file://{ECHO}"),
    )
    with serving(file, "--grpc-port", grpc_port, preload_torch=True) as stack:
        yield stack


@pytest.fixture
def url(stack):
    return f"http://127.0.0.1:{stack.port}"


@pytest.fixture
def predict(clients, url):
    return lambda model, **body: clients.kserve.call("call", "infer", url, body, model)


@pytest.fixture(params=["REST", "gRPC"])
def address(request, url, grpc_port):
    return url if request.param == "REST" else f"127.0.0.1:{grpc_port}"


@pytest.fixture
def infer(clients, address):
    return partial(clients.mlserver.call, "infer", address)


@pytest.fixture
def infer_by_input(clients, address):
    return partial(clients.mlserver.call, "infer_by_input", address)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.shape(found) == np.shape(expected)


def names(answers):
    return [[each["label"] for each in answer] for answer in answers]


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def strings(name, values, content_type):
    parameters = {"content_type": content_type}
    return {
        "name": name,
        "datatype": "BYTES",
        "shape": [len(values), 1],
        "data": values,
        "parameters": parameters,
    }


@pytest.mark.parametrize(
    "instances",
    [
        KNOWN.astype(object).to_numpy().tolist(),
        records(KNOWN),
        [records(KNOWN[:4]), records(KNOWN[4:])],
        [KNOWN[:4].to_dict("list"), KNOWN[4:].to_dict("list")],
        [KNOWN.to_dict()],
    ],
    ids=["lists", "objects", "frames of records", "frames of lists", "an indexed frame"],
)
def test_v1_takes_rows_in_each_form_that_kserves_runtimes_do(predict, churn, instances):
    assert predict("churn", instances=instances) == {"predictions": churn.predict(KNOWN).tolist()}
    found = predict("churn", inputs=instances, parameters={"probabilities": True})
    assert_close(found["predictions"], churn.predict_proba(KNOWN))


def test_v1_answers_texts_and_files_as_the_native_route_does(predict, stack):
    expected = stack.answer(TEXTS, "vectors", parameters={"dimensions": 4})
    for instances in (TEXTS, [{"data": each} for each in TEXTS], [b64(each.encode()) for each in TEXTS]):
        found = predict("vectors", instances=instances, parameters={"dimensions": 4})
        assert_close(found["predictions"], expected)
    file, expected = b64(photo()), stack.post("/models/pictures", content=photo()).json()
    assert names(predict("pictures", instances=[file, {"image_bytes": file}])["predictions"]) == names(
        [expected] * 2
    )
    assert names(predict("pictures", inputs={"image": [file]})["outputs"]) == names([expected])
    assert predict("vectors", instances=[]) == {"predictions": []}


def test_v1_gives_a_processor_each_instance_as_it_came(predict):
    instances = [{"data": 1}, {"image": b64(b"a")}, [1, None]]
    sent = [each["sent"] for each in predict("echo", instances=[*instances, b64(b"")])["predictions"]]
    assert sent == [*instances, EMPTY_FILE_HASH]


@pytest.mark.parametrize(
    ("model", "expected"), [("linear", ROWS @ WEIGHTS), ("mix", torch.tensor(ROWS).softmax(0))]
)
def test_v1_takes_tensors_by_row_or_by_column_even_if_the_model_mixes_rows(predict, model, expected):
    rows = ROWS.tolist()
    assert_close(predict(model, instances=rows, signature_name="serving_default")["predictions"], expected)
    assert_close(
        predict(f"{model}/versions/1", instances=[{"x": row} for row in rows])["predictions"], expected
    )
    assert_close(predict(model, inputs=rows)["outputs"], expected)
    assert_close(predict(model, inputs={"x": rows})["outputs"], expected)


def test_v1_gives_all_the_chunks_of_a_streaming_model_as_one_prediction(predict, stack):
    instances = [{"name": "a", "count": 3}, {"name": "b", "count": 1}]
    found = predict("count", instances=instances)["predictions"]
    assert list(map(len, found)) == [3, 1]


def test_v1_names_the_outputs_if_there_are_several(predict):
    columns = {"x": [[1, 2], [3, 4]], "name": ["Ada", "Zoë"]}
    assert predict("same", inputs=columns) == {"outputs": columns}
    (found,) = predict("org/affine", instances=[{"x": [1, 2], "name": "Ada"}])["predictions"]
    assert found == {"y": [2, 4], "greeting": "hello Ada", "batch": 1}
    assert predict("totals", inputs={"a": [0, 0], "b": [1, 2, 3]}) == {"outputs": {"c": [0.5, 0.5], "d": [6]}}
    assert predict("totals", instances=[{"a": 3, "b": 4}]) == {"predictions": [{"c": 1, "d": 4}]}


@pytest.mark.parametrize(
    ("model", "body", "status", "cause"),
    [
        ("absent", {"instances": [1]}, 404, "absent"),
        ("echo/versions/2", {"instances": [1]}, 404, "no version '2'"),
        ("echo", {}, 400, "either 'instances' or 'inputs'"),
        ("echo", {"instances": [1], "inputs": [2]}, 400, "either 'instances' or 'inputs'"),
        ("echo", {"instances": "text"}, 400, "$.instances"),
        ("echo", {"instances": [1], "threshold": 2}, 400, "threshold"),
        ("echo", {"instances": [1], "signature_name": "other"}, 400, "signature_name"),
        ("echo", {"instances": [{"b64": "no base64"}]}, 400, "'b64'"),
        ("echo", {"instances": [{"b64": 1}]}, 400, "'b64'"),
        ("echo", {"inputs": {"a": [1], "b": [1, 2]}}, 400, "1 and 2 values"),
        ("echo", {"inputs": {"a": 1}}, 400, "the input 'a'"),
        ("echo", {"inputs": {"a": [0] * 10_001}}, 413, "10000 inputs"),
        ("echo", {"inputs": {"a" * 10_000: [0] * 10_000}}, 413, "as rows"),
        ("vectors", {"instances": TEXTS, "parameters": {"normalise": True}}, 422, "normalise"),
        ("churn", {"instances": [[1, 2]]}, 422, "has 2 values, but the model takes 3"),
        ("churn", {"instances": [{"plan": {"0": "gold"}, "shop": {"1": 7}}]}, 400, "same index"),
        ("mix", {"instances": [[1, 2, 3, 4], [1, 2, 3], [1, 2, 3, 4, 5]]}, 400, "equal lengths"),
        ("mix", {"instances": [{"z": [1, 2, 3, 4]}]}, 400, "takes the inputs ['x']"),
        ("totals", {"instances": [{"a": 1, "b": 2}] * 2}, 422, "'d' does not have a row for each instance"),
    ],
)
def test_kserves_client_shows_the_cause_of_an_error(predict, model, body, status, cause):
    with pytest.raises(ExternalClientError, match=f"HTTPStatusError: .*, '{status} ") as caught:
        predict(model, **body)
    assert cause in caught.value.message


def test_explain_is_refused(clients, url):
    with pytest.raises(ExternalClientError, match=":explain is not supported"):
        clients.kserve.call("call", "explain", url, "churn", {"instances": [[1]]})


def test_kserves_client_finds_the_server_live_and_a_model_ready(clients, stack, url):
    call = partial(clients.kserve.call, "call")
    assert call("is_server_live", url, headers={"Accept": "application/json"}) is True
    assert call("is_model_ready", url, "org/affine") is True
    with pytest.raises(ExternalClientError, match="404"):
        call("is_model_ready", url, "absent")
    assert stack.get("/").headers["content-type"].startswith("text/html")
    assert call("is_server_live", url, protocol="v2") is call("is_server_ready", url, protocol="v2") is True
    assert call("is_model_ready", url, "echo", protocol="v2") is True
    assert call("is_model_ready", url, "absent", protocol="v2") is False


@pytest.mark.parametrize("binary", [False, True])
def test_kserves_client_speaks_v2(clients, stack, url, churn, binary):
    infer = partial(clients.kserve.call, "infer_v2", url, binary=binary)
    assert_close(infer("linear", {"x": ("float32", ROWS.tolist())}, "y"), ROWS @ WEIGHTS)
    texts = {"input-0": ("object", TEXTS)}
    found = infer("vectors", texts, "output", parameters={"content_type": "str"})
    assert_close(found, stack.answer(TEXTS, "vectors"))
    columns = {name: (each.to_numpy().dtype.name, each.tolist()) for name, each in KNOWN.items()}
    assert (
        infer("churn", columns, "predict", parameters={"content_type": "pd"}) == churn.predict(KNOWN).tolist()
    )
    with pytest.raises(ExternalClientError, match=r"has no output 'z'.*422"):
        infer("linear", {"x": ("float32", ROWS.tolist())}, "z")


def test_mlservers_codecs_call_the_built_in_tasks(infer, infer_by_input, stack):
    vectors = stack.answer(TEXTS, "vectors")
    assert_close(infer("vectors", "str", TEXTS, "np"), vectors)
    assert_close(infer("vectors", "pd", {"review": TEXTS}, "pd", {"output": "pd_json"})["output"], vectors)
    assert names(map(json.loads, infer("labels", "str", TEXTS, "str"))) == names(
        stack.answer(TEXTS, "labels")
    )
    pairs = [{"text": each, "text_pair": "a mat"} for each in TEXTS]
    found = infer("labels", "pd", {"text": TEXTS, "text_pair": ["a mat"] * 2}, "pd")["output"]
    assert_close(
        [each[0]["score"] for each in found], [each[0]["score"] for each in stack.answer(pairs, "labels")]
    )
    found = infer_by_input("pictures", {"image": ("base64", [photo().hex()])}, {"output": "str"})["output"]
    assert names(map(json.loads, found)) == names([stack.post("/models/pictures", content=photo()).json()])


@pytest.mark.parametrize("codec", ["pd", "pd of objects"])
def test_a_frame_gets_a_tabular_models_predictions(infer, churn, codec):
    columns = KNOWN.to_dict("list")
    assert infer("churn", codec, columns, "pd") == {"predict": churn.predict(KNOWN).tolist()}
    found = infer("churn", codec, columns, "pd", {"predict": "np", "predict_proba": "pd_json"})
    assert_close(found["predict_proba"], churn.predict_proba(KNOWN))


def test_the_codecs_names_and_columns_are_fitted_to_the_inputs_that_a_model_declares(infer, infer_by_input):
    assert_close(infer("linear", "np", ROWS.tolist(), "np"), ROWS @ WEIGHTS)
    assert_close(infer("mix", "np", ROWS.tolist(), "np"), torch.tensor(ROWS).softmax(0))
    inputs = {"x": ("np", [1, 3]), "name": ("str", ["Ada", "Zoë"])}
    found = infer_by_input("affine", inputs, {"y": "np", "greeting": "str"})
    assert found == {"y": [[2], [6]], "greeting": ["hello Ada", "hello Zoë"]}


def test_a_model_file_gets_decoded_inputs_and_its_outputs_are_converted(infer_by_input):
    def copy(codec, values, wanted):
        return infer_by_input("copy", {"x": (codec, values), "n": ("np", [0] * len(values))}, {"y": wanted})[
            "y"
        ]

    dates = ["2026-12-25T08:30:00+01:00", "2027-01-01T00:00:00"]
    assert copy("datetime", dates, "datetime") == dates
    assert copy("str", ["é", ""], "str") == ["é", ""]
    assert copy("base64", [b"abc".hex()], "str") == ["abc"]
    assert copy("str", ["abc"], "base64") == [b"abc".hex()]


@pytest.mark.parametrize("kind", ["base64", "pd_json", "datetime", "str", "image/png", ["own"]], ids=str)
def test_a_custom_model_gets_and_gives_its_tensors_unchanged_whatever_their_content_type(stack, kind):
    """A model may decode base64 itself, or have labels of its own."""

    def run(model, output):
        label = {"parameters": {"content_type": kind}}
        body = {"inputs": [strings("x", ["aGk="], kind)], "outputs": [{"name": output} | label]} | label
        return stack.post(f"/v2/models/{model}/infer", json=body).json()["outputs"][0]

    (answer,) = run("echo", "output")["data"]
    assert json.loads(answer) == {"sent": "aGk=", "parameters": {"content_type": kind}}
    copied = run("same", "x")
    assert copied["data"] == ["aGk="]
    assert copied.get("parameters") == ({"content_type": kind} if kind == "str" else None)


def test_the_pandas_codec_parses_a_processors_answers(infer):
    (found,) = infer("echo", "pd", {"age": [41], "plan": ["gold"]}, "pd", {"output": "pd_json"})["output"]
    assert found == {"sent": {"age": [41], "plan": ["gold"]}, "parameters": {"content_type": "pd"}}


@pytest.mark.parametrize("label", ["text/plain", ["str"]])
def test_a_callers_own_label_on_a_tensor_has_no_effect(stack, label):
    output = {"name": "output", "parameters": {"content_type": label}}
    bodies = (
        {"inputs": [strings("x", ["a"], None)]},
        {"inputs": [strings("x", ["a"], label)], "outputs": [output]},
    )
    plain, labelled = (stack.post("/v2/models/vectors/infer", json=each).json()["outputs"] for each in bodies)
    assert labelled == plain


@pytest.mark.parametrize(
    ("model", "given", "more", "status", "cause"),
    [
        ("vectors", strings("x", ["a"], None), {"parameters": {"content_type": "xml"}}, 400, "type 'xml'"),
        ("vectors", strings("x", ["a!"], "base64"), {}, 400, "not base64"),
        ("vectors", strings("x", ["noon"], "datetime"), {}, 400, "not an ISO 8601 date"),
        ("vectors", strings("x", ["{"], "pd_json"), {}, 400, "not valid JSON"),
        ("vectors", strings("x", ["\ufeff1"], "pd_json"), {}, 400, "not valid JSON"),
        ("vectors", strings("x", [1], "str") | {"datatype": "INT8"}, {}, 400, "must be BYTES"),
        ("churn", strings("plan", ['"gold"', "1"], "pd_json"), {}, 400, "'plan' has a value that is not"),
    ],
)
def test_a_wrong_content_type_of_an_input_is_refused(stack, model, given, more, status, cause):
    found = refusal(stack.post(f"/v2/models/{model}/infer", json={"inputs": [given], **more}))
    assert found[0] == status and cause in found[2]


@pytest.mark.parametrize(
    ("output", "kind", "cause"),
    [
        ("m", "str", "the output 'm' is FP32"),
        ("y", "datetime", "not an ISO 8601 date"),
    ],
)
def test_a_content_type_that_an_output_cannot_have_is_refused(infer_by_input, output, kind, cause):
    with pytest.raises(ExternalClientError, match=cause):
        infer_by_input("copy", {"x": ("str", ["noon"]), "n": ("np", [1])}, {output: kind})
