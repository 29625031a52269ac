"""Tests the Open Inference Protocol with `tritonclient.http` on default settings, and with raw requests."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.authoring.code.tensors import assortment
from tests.authoring.declared import custom
from tests.stacks import model_pool, probe, refusal, save, serving

DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
X, NAMES = np.array([[1, 2], [3, 4]], "f4"), np.array([b"Ada", "Zoë".encode()], object)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    file = save(
        tmp_path_factory.mktemp("models") / "models.yaml",
        model_pool(),
        custom("same", "tensors:Same"),
        custom("affine", "tensors:Affine", aliases=["org/affine"], batching={"maxWaitMilliseconds": 20}),
        custom("positive", "tensors:Positive"),
        custom("shout", "tensors:Shout"),
        custom("assorted", "tensors:Same", "tensors:Assorted"),
        custom("echo", "tensors:Same", "tensors:Echo"),
        custom("vectors", "tensors:Same", "tensors:Echo", parameters={"vector": True}),
        custom("broken", "tensors:Missing"),
        probe(pool="shared"),
    )
    with serving(file, env={"BATCHYARD_MAX_BODY_BYTES": str(65 * 2**20)}) as stack:
        yield stack


@pytest.fixture
def client(stack):
    with triton.InferenceServerClient(f"127.0.0.1:{stack.port}") as client:
        yield client


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def assert_unchanged(found, sent):
    assert (found.dtype, found.shape) == (sent.dtype, sent.shape)
    assert found.tolist() == sent.tolist() if sent.dtype == object else found.tobytes() == sent.tobytes()


def failure(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return int(caught.value.status()), caught.value.message()


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype_makes_the_round_trip(client, binary):
    arrays = {dtype: np.arange(12).reshape(2, 3, 2).astype(dtype) for dtype in DTYPES}
    arrays["u8"][0], arrays["i8"][0], arrays["f4"][0] = 2**64 - 1, -(2**63), 0.1
    if binary:
        arrays["bytes"] = np.array([[b"", b"\xff\0"], [b"\0", b"a" * 5000]], object)
    outputs = [triton.InferRequestedOutput(name, binary_data=binary) for name in arrays]
    result = client.infer("same", inputs(binary, **arrays), outputs=outputs, request_id="mine")
    for name, array in arrays.items():
        assert_unchanged(result.as_numpy(name), array)
    assert (result.get_response()["id"], result.get_response()["model_name"]) == ("mine", "same")


@pytest.mark.parametrize(
    "shape", [(1, 2**24), (64, 512, 512), (), (1,), (0,), (0, 3), (1, 0), (3, 0, 2)], ids=str
)
def test_a_tensor_of_64_mib_an_empty_one_and_a_scalar_come_back_unchanged(client, shape):
    sent = np.random.default_rng(0).integers(2**32, size=shape, dtype="u4").view("f4")  # Some are NaNs.
    assert_unchanged(client.infer("same", inputs(x=sent)).as_numpy("x"), sent)


def test_rows_are_items_that_share_a_batch_and_a_scalar_goes_to_each(client):
    result = client.infer("org/affine", inputs(x=X, name=NAMES), model_version="1", parameters={"offset": 1})
    assert_unchanged(result.as_numpy("y"), 2 * X + 1)
    assert result.as_numpy("greeting").tolist() == [b"hello Ada", "hello Zoë".encode()]
    assert (
        client.infer("affine", inputs(x=np.ones((32, 1), "f4"), name=NAMES[:1].reshape(())))
        .as_numpy("batch")
        .max()
        > 1
    )


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_and_a_choice_of_outputs(client, algorithm):
    wanted = [triton.InferRequestedOutput("greeting", binary_data=False), triton.InferRequestedOutput("y")]
    options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    result = client.infer(
        "affine", inputs(x=X, name=NAMES), outputs=wanted, priority=1, timeout=10**8, **options
    )
    assert (result.as_numpy("greeting")[0], result.as_numpy("batch")) == ("hello Ada", None)
    assert_unchanged(result.as_numpy("y"), 2 * X)


@pytest.mark.parametrize(
    ("arrays", "status", "message"),
    [
        ({"x": X}, 422, "declares the inputs ['name', 'x'], but got ['x']"),
        ({"x": X.astype("f8"), "name": NAMES}, 422, "the input 'x' is float64, but is declared as float32"),
        ({"x": X[:, 0], "name": NAMES}, 422, "the input 'x' has shape [], but must be [-1]"),
        ({"x": X, "name": X[:, 0]}, 422, "the input 'name' is float32, but is declared as str"),
        (
            {"x": X, "name": np.array([b"a", b"\xff"], object)},
            422,
            "inputs[1]: the input 'name' is not UTF-8",
        ),
        ({"x": X, "name": np.array([b"a", b"nobody"], object)}, 422, "inputs[1]: nobody may ask"),
        ({"x": X, "name": NAMES[:1]}, 400, "the first dimension counts items"),
        ({"x": np.zeros(20_000, "f4")}, 413, "put a 1 in front of its shape"),
        ({"x": np.zeros((1, 17 * 2**20), "f4")}, 413, "a body may have"),
    ],
)
def test_a_wrong_tensor_is_named(client, arrays, status, message):
    found, text = failure(client.infer, "affine", inputs(**arrays))
    assert (found, message in text) == (status, True), text


def test_other_errors_reach_the_client_in_words(client):
    good = inputs(x=X, name=NAMES)
    for status, message, model, options in [
        (404, "afine", "afine", {}),
        (404, "no version '2'", "affine", {"model_version": "2"}),
        (400, "no sequences", "affine", {"sequence_id": 5}),
        (422, "no output 'z'", "affine", {"outputs": [triton.InferRequestedOutput("z")]}),
        (400, "'classification'", "affine", {"outputs": [triton.InferRequestedOutput("y", class_count=2)]}),
        (504, "no answer in", "affine", {"timeout": 1}),
        (503, "has no class Missing", "broken", {}),
    ]:
        found, text = failure(client.infer, model, good, **options)
        assert (found, message in text) == (status, True), text
    shared = triton.InferInput("x", [1], "FP32").set_shared_memory("region", 4)
    assert "share memory" in failure(client.infer, "same", [shared])[1]
    assert (
        "cannot be stacked"
        in failure(client.infer, "positive", inputs(x=np.array([[1, 1], [1, 0]], "i1")))[1]
    )


def test_health_metadata_and_the_repository(client, stack):
    def state(name):
        return next(each["state"] for each in client.get_model_repository_index() if each["name"] == name)

    client.unload_model("affine")
    assert state("affine") == "UNAVAILABLE"
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("affine", "1")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert stack.get("/v2/").json() == stack.get("/v2").json()
    described = client.get_model_metadata("org/affine")
    assert described["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, -1]},
        {"name": "name", "datatype": "BYTES", "shape": [-1]},
    ]
    config = client.get_model_config("affine")
    assert (config["max_batch_size"], config["output"][0]) == (
        32,
        {"name": "y", "data_type": "TYPE_FP32", "dims": [-1]},
    )
    client.unload_model("affine")
    client.load_model("affine")
    assert state("affine") == "READY"
    assert failure(client.load_model, "broken")[0] == 503
    assert not client.is_model_ready("broken") and not client.is_model_ready("absent")
    assert failure(client.get_model_metadata, "absent")[0] == 404
    assert failure(client.load_model, "affine", config="{}")[0] == 400


def test_a_model_with_a_processor_gets_each_row_as_its_input(client):
    def got(**arrays):
        return [json.loads(each) for each in client.infer("echo", inputs(**arrays)).as_numpy("output")]

    assert got(input=np.array([[b"text"], [b"\xff\xd8"]], object)) == ["'text'", "b'\\xff\\xd8'"]
    assert got(x=X, name=NAMES)[1] == "{'x': [3.0, 4.0], 'name': 'Zoë'}"
    assert got(one=NAMES[:1], many=NAMES[:1, None]) == ["{'one': 'Ada', 'many': ['Ada']}"]
    assert got(x=X[:0]) == []
    assert client.get_model_metadata("echo")["outputs"] == [
        {"name": "output", "datatype": "BYTES", "shape": [-1]}
    ]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"data": [1]}, "has 1 values, which do not fit the shape [1, 2]"),
        ({"data": [1, 128]}, "has a value that is not INT8"),
        ({"data": [1, 0.5]}, "has a value that is not INT8"),
        ({"data": [1, [2]]}, "has a value that is not INT8"),
        ({"data": [1, 2], "datatype": "BF16"}, "has the datatype 'BF16'"),
        ({"data": [1, 2], "shape": [-1, 2]}, "Expected `int` >= 0"),
        ({}, "neither data nor a binary_data_size"),
        ({"parameters": {"binary_data_size": 2}}, "beyond the 0 bytes that are left"),
    ],
)
def test_a_malformed_tensor_is_named(stack, tensor, message):
    body = {"inputs": [{"name": "x", "datatype": "INT8", "shape": [1, 2]} | tensor]}
    status, _, text = refusal(stack.post("/v2/models/same/infer", json=body))
    assert (status, message in text) == (400, True), text


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "status", "message"),
    [
        ("INT16", [1], b"abc", 400, "has 3 bytes, which do not fit INT16 [1]"),
        ("BYTES", [1], b"\5\0\0\0a", 400, "longer than the bytes that are left"),
        ("BYTES", [2], b"\1\0\0\0a", 400, "does not have the 2 elements"),
        ("INT8", [0, 2**40], b"", 413, "would take too much room"),
        ("INT8", [1, 2**40, 2**40, 0], b"", 422, "cannot be an array"),
    ],
)
def test_binary_data_must_fit_its_shape(stack, datatype, shape, data, status, message):
    tensor = {
        "name": "x",
        "datatype": datatype,
        "shape": shape,
        "parameters": {"binary_data_size": len(data)},
    }
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    found, _, text = refusal(stack.post("/v2/models/same/infer", content=head + data, headers=headers))
    assert (found, message in text) == (status, True), text


def test_a_model_with_no_processor_takes_plain_json_too(stack):
    answer = stack.answer({"x": [1, 2.5], "name": "Ada"}, "affine")
    assert (answer["y"], answer["greeting"]) == ([2, 5], "hello Ada")
    assert stack.answer({"x": [2**63 + 1, 1]}, "same") == {"x": [2**63 + 1, 1]}
    assert stack.answer({"x": [True, 2**60 + 1]}, "same") == {"x": [1, 2**60 + 1]}
    assert stack.answer([[1, -1], [2]], "positive") == [{"y": [1]}, {"y": [2]}]
    for model, sent, message in [
        ("positive", {"x": [300]}, "the input 'x' has a value that int8 cannot hold"),
        ("positive", {"x": [[1], [1, 2]]}, "lists of equal lengths"),
        ("positive", {"x": [1, "2"]}, "must be numbers of 64 bits, or strings"),
        ("affine", 5, 'send {"inputs": {"x": […]}}'),
    ]:
        status, _, text = refusal(stack.ask(sent, model))
        assert (status, message in text) == (422, True), text
    shouted = stack.post("/v2/models/shout/generate", json={"text_input": "é", "times": 2}).json()
    assert shouted == {"model_name": "shout", "model_version": "1", "text_output": "ÉÉ"}


@pytest.mark.parametrize("sent", [b"\xff\0\0", b"plain"])
def test_bytes_and_every_dtype_cross_the_stages_whole(stack, sent):
    expected = {name: np.asarray(value).tolist() for name, value in assortment(sent).items()}
    expected |= {"sent": sent, "parts": [sent, b"", b"\0"]}
    found = stack.post("/models/assorted", content=sent).json()
    assert found == {name: repr(value) for name, value in expected.items()}


def test_shapes_and_ids_cannot_amplify_a_small_request(stack, client):
    def empty(name, *shape):
        return {"name": name, "datatype": "INT8", "shape": shape, "data": []}

    for model, body, status, message in [
        ("echo/infer", {"inputs": [empty("x", 1, 4_000_000, 0)]}, 413, "would be 4000002 values"),
        ("same/infer", {"inputs": [empty(f"x{n}", 10_000, 0) for n in range(100)]}, 413, "too much room"),
        ("echo/generate_stream", {"text_input": "a", "id": "x" * 257}, 400, "256 characters"),
    ]:
        found, _, text = refusal(stack.post(f"/v2/models/{model}", json=body))
        assert (found, message in text) == (status, True), text
    as_json = [triton.InferRequestedOutput("x", binary_data=False)]
    assert (
        "binary_data"
        in failure(client.infer, "same", inputs(x=np.zeros((1, 5_000_000), "i1")), outputs=as_json)[1]
    )


def test_a_custom_model_answers_on_the_openai_route_if_it_gives_vectors(stack):
    def embed(model, **more):
        return stack.post("/v1/embeddings", json={"model": model, "input": "a"} | more)

    assert embed("vectors", dimensions=2).json()["data"][0]["embedding"] == [0.6, 0.8]
    assert (embed("echo").status_code, embed("echo").json()["error"]["code"]) == (422, "invalid_input")
