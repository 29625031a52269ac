"""The Open Inference Protocol over gRPC, with Triton's and KServe's clients and with hand-made messages."""

import json
import subprocess
from pathlib import Path

import pytest

from batchyard.gateway.grpc.messages import message_class
from batchyard.gateway.grpc.streams import FINAL, MAX_IN_FLIGHT
from tests.clients.external import ExternalClientError, external_client
from tests.gateway.grpc_client import failure, text_request
from tests.gateway.over_grpc.conftest import MIB, metric
from tests.servers import eventually

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def triton(gateway):
    with external_client("mlserver", "triton_grpc") as process:
        yield lambda name, *arguments, **options: process.call(
            name, gateway.grpc_address, *arguments, **options
        )


def texts(*values):
    return {"text_input": ["object", list(values)]}


def answer_of(response):
    return json.loads(response.raw_output_contents[0][4:])


def test_the_compiled_descriptors_are_those_of_the_proto_file(tmp_path):
    subprocess.run([ROOT / "scripts/compile-proto", tmp_path / "compiled"], check=True)
    checked_in = ROOT / "services/batchyard/gateway/grpc/inference.binpb"
    assert (tmp_path / "compiled").read_bytes() == checked_in.read_bytes(), "run scripts/compile-proto"


def test_tritons_client_gets_every_datatype_back(triton):
    numbers = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    tensors = {each: [each, [[1, 2], [3, 127]]] for each in [*numbers, "float16", "float32", "float64"]}
    tensors |= {"flags": ["bool", [True, False]], "words": ["object", [["a", ""], ["b", "cd"]]]}
    assert triton("infer", "mirror", tensors) == tensors
    assert triton("infer", "mirror", tensors, ["flags"], model_version="1") == {"flags": tensors["flags"]}
    assert triton("infer", "mirror", tensors, compression_algorithm="gzip") == tensors
    requests = [{"x": ["int32", [number]]} for number in range(40)]
    assert triton("async_infer", "mirror", requests) == requests


def test_tritons_client_reaches_a_processor_with_its_parameters_and_its_key(triton):
    parameters = {"word": "a", "number": -1, "share": 0.5, "flag": False}
    options = {"parameters": parameters, "priority": 3, "headers": {"authorization": "Bearer sesame"}}
    _, (answer,) = triton("infer", "locked", texts("hello"), **options)["output"]
    assert json.loads(answer) == {"sent": "hello", "parameters": parameters}


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        ("absent", {}, r"NOT_FOUND.*absent"),
        ("mirror", {"model_version": "2"}, r"NOT_FOUND.*no version '2'"),
        ("locked", {}, r"UNAUTHENTICATED"),
        ("mirror", {"outputs": ["y"]}, r"INVALID_ARGUMENT.*no output 'y'"),
        ("mirror", {"sequence_id": 1}, r"INVALID_ARGUMENT.*no sequences"),
        ("mirror", {"headers": {"batchyard-speed": "1"}}, r"INVALID_ARGUMENT.*batchyard-speed"),
        ("spell", {}, r"INVALID_ARGUMENT.*this model streams"),
        ("mirror", {"parameters": {"fail": True}}, r"INTERNAL.*it was told to fail"),
        ("unserved", {"timeout": 100_000}, r"DEADLINE_EXCEEDED.*no answer in 0.1 s"),
    ],
)
def test_tritons_client_gets_a_status_and_the_cause(triton, model, options, error):
    with pytest.raises(ExternalClientError, match=error):
        triton("infer", model, texts("a"), **options)


def test_tritons_client_describes_and_loads_models_as_it_does_over_rest(triton, gateway):
    assert [triton("ask", "is_server_live"), triton("ask", "is_server_ready")] == [True, True]
    assert [triton("ask", "is_model_ready", name) for name in ("spell", "absent")] == [True, False]
    assert triton("ask", "get_server_metadata", as_json=True) == gateway.get("/v2").json()
    outputs = triton("ask", "get_model_metadata", "spell", as_json=True)["outputs"]
    assert outputs[1] == {"name": "at", "datatype": "INT16", "shape": ["-1", "2"]}
    config = triton("ask", "get_model_config", "spell", as_json=True)["config"]
    assert config["input"] == [{"name": "text_input", "data_type": "TYPE_STRING"}]
    assert config["output"][1] == {"name": "at", "data_type": "TYPE_INT16", "dims": ["2"]}
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert config["max_batch_size"] == gateway.get("/v2/models/spell/config").json()["max_batch_size"]
    index = triton("ask", "get_model_repository_index", as_json=True)["models"]
    assert {"name": "spell", "version": "1", "state": "READY"} in index
    assert "locked" not in [each["name"] for each in index]
    with pytest.raises(ExternalClientError, match=r"INVALID_ARGUMENT.*'config' is not supported"):
        triton("ask", "load_model", "terse", config="{}")


def test_tritons_stream_answers_in_order_and_goes_on_after_an_error(triton):
    count = 2 * MAX_IN_FLIGHT
    requests = [["absent" if at == 5 else "mirror", {"x": ["int32", [at]]}] for at in range(count)]
    events = triton("stream", requests)
    assert "absent" in events.pop(5)
    assert events == [[str(at), {"x": ["int32", [at]]}, True] for at in range(count) if at != 5]


def test_tritons_stream_gets_each_chunk_as_typed_tensors(triton):
    def chunks(text):
        return [
            ["0", {"text_output": ["object", [letter]], "at": ["int16", [[at, len(text)]]]}, False]
            for at, letter in enumerate(text)
        ]

    assert triton("stream", [["spell", texts("abc")]]) == chunks("abc")
    ended = triton("stream", [["spell", texts("abc")]], enable_empty_final_response=True)
    assert ended == [*chunks("abc"), ["0", {}, True]]
    assert triton("stream", [["spell", texts("ab!")]]) == [*chunks("ab!")[:2], "it cannot spell that"]
    assert "the first dimension must be 1, not 2" in triton("stream", [["spell", texts("a", "b")]])[0]
    from_processor = [outputs["output"][1] for _, outputs, _ in triton("stream", [["twice", texts("a 2")]])]
    assert from_processor == [['"aa"'], ['"aa"'], ['"end"']]


def test_kserves_client_sends_raw_and_typed_contents(gateway):
    with external_client("kserve", "kserve_grpc") as kserve:
        address, rows = gateway.grpc_address, [[0.5, 1], [2, 3]]
        assert kserve.call("health", address, "mirror") == [True, True, True]
        assert kserve.call("infer", address, "mirror", "FP32", rows, "float32") == ["7", "FP32", rows]
        typed = {"BOOL": [True], "INT8": [-1], "UINT64": [2**63], "FP64": [0.1], "BYTES": ["a", "b"]}
        for datatype, values in typed.items():
            assert kserve.call("infer", address, "mirror", datatype, values) == ["7", datatype, values]
        with pytest.raises(ExternalClientError, match=r"(?s)INVALID_ARGUMENT.*a value that is not INT8"):
            kserve.call("infer", address, "mirror", "INT8", [300])
        with pytest.raises(ExternalClientError, match="NOT_FOUND"):
            kserve.call("infer", address, "absent", "INT8", [1])


@pytest.mark.parametrize(
    ("tensor", "raw", "message"),
    [
        ({}, [], "has 0 bytes, which do not fit FP32 [1]"),
        ({}, [b"1234", b"1234"], "raw_input_contents has 2 entries, for 1 inputs"),
        ({"contents": {"fp32_contents": [1]}}, [b"1234"], "has 1 entries, for 0 inputs"),
        ({"contents": {"fp32_contents": [1, 2]}}, [], "has 2 values"),
        ({"contents": {"fp64_contents": [1]}}, [], "has fp64_contents, but FP32 goes in fp32_contents"),
        ({"shape": [-1]}, [b"1234"], "$.inputs[0].shape[0]"),
        ({"datatype": "BF16"}, [b"12"], "the datatype 'BF16'"),
        ({"parameters": {"a": {"double_param": float("nan")}}}, [b"1234"], "the parameter 'a'"),
        ({"parameters": {"shared_memory_region": {"string_param": "a"}}}, [], "cannot share memory"),
    ],
)
def test_a_tensor_that_contradicts_itself_is_refused(client, tensor, raw, message):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1]} | tensor]
    request = message_class("ModelInferRequest")(model_name="mirror", inputs=inputs, raw_input_contents=raw)
    status, code, details = failure(client.infer, request)
    assert (status, code) == ("INVALID_ARGUMENT", "malformed_request") and message in details


@pytest.mark.parametrize("data", [b"\xff", b"\xff" * MIB, b"\x2a\xff\xff\x7f" + bytes(MIB)], ids=len)
def test_bytes_that_are_no_message_are_refused(client, data):
    assert failure(client.infer, data)[::2] == (
        "INVALID_ARGUMENT",
        "the message is not a valid ModelInferRequest",
    )


def test_an_answer_names_its_request_its_revision_and_its_truncated_inputs(client, gateway):
    before = metric(gateway, "requests_total", model="echo", outcome="ok")
    request = text_request("org/Echo", "whole", "cut short", id="mine")
    response, call = client.infer.with_call(request, metadata=[("x-request-id", "traced")])
    trailers, revision = dict(call.trailing_metadata()), gateway.info("echo")["revision"]
    assert (response.model_name, response.model_version, response.id) == ("org/Echo", "1", "mine")
    assert "infer;dur=" in trailers.pop("server-timing")
    assert trailers == {"x-request-id": "traced", "batchyard-revision": revision, "batchyard-truncated": "1"}
    with client.stream() as (send, responses):
        send(request)
        parameters = next(responses).infer_response.parameters
    assert [parameters[f"batchyard-{each}"].string_param for each in ("revision", "truncated")] == [
        revision,
        "1",
    ]
    eventually(lambda: metric(gateway, "requests_total", model="echo", outcome="ok") == before + 2, 30)


def test_the_parameters_of_tensors_are_carried_both_ways(client):
    request = text_request("mirror", "hi")
    request.outputs.add(name="text_input", parameters={"content_type": {"string_param": "str"}})
    assert client.infer(request).outputs[0].parameters["content_type"].string_param == "str"


def test_what_mlservers_codecs_send_is_fitted_to_a_streaming_model(client):
    request = text_request("spell", "ab", name="input-1")
    request.inputs[0].shape.append(1)
    request.inputs[0].parameters["content_type"].string_param = "str"
    with client.stream() as (send, responses):
        send(request)
        send(None)
        found = [(each.error_message, each.infer_response.raw_output_contents[0][4:]) for each in responses]
    assert found == [("", b"a"), ("", b"b")]


def test_a_refusal_on_a_stream_waits_for_the_answers_before_it_and_names_its_request(client, gate):
    with client.stream() as (send, responses):
        send(text_request("mirror", "a", id="first", gate=gate.path))
        send(text_request("locked", "b", id="second"))
        gate.reached()
        gate.open()
        send(None)
        first, second = responses
    assert (first.infer_response.id, first.error_message) == ("first", "")
    parameters = second.infer_response.parameters
    assert (second.infer_response.id, parameters[FINAL].bool_param) == ("second", True)
    assert "key" in second.error_message and parameters["batchyard-error-code"].string_param == "unauthorized"


def test_a_stream_ends_at_its_first_error_if_it_asks_to(client):
    with client.stream(metadata=[("triton_grpc_error", "true")]) as (send, responses):
        send(text_request("echo", "a"))
        send(text_request("absent", "b"))
        assert answer_of(next(responses).infer_response)["sent"] == "a"
        assert failure(next, responses)[:2] == ("NOT_FOUND", "unknown_model")
