"""The Open Inference Protocol over gRPC, with Triton's and KServe's clients and with hand-made messages."""

import json
import socket
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from batchyard.gateway.grpc.messages import SERVICE, message_class
from batchyard.gateway.grpc.streams import FINAL, MAX_IN_FLIGHT
from batchyard.registry.keys import digest
from tests.clients.external import ExternalClientError, external_client
from tests.gateway.grpc_client import GrpcClient, failure, raw_request, text_request
from tests.gateway.harness import echo, environment
from tests.monitoring.prometheus import total
from tests.servers import eventually, free_port
from tests.stacks import BATCHYARD, resource, served

ROOT = Path(__file__).parents[2]
MIB = 2**20
MAX_BODY = 8 * MIB


def custom(name, folder, model, processor=None, **fields):
    classes = {"model": f"{folder}:{model}"} | ({"processor": f"{folder}:{processor}"} if processor else {})
    source = f"file://{Path(__file__).parent / folder}"
    return served(resource(name, source=source, custom=classes, pool="shared"), **fields)


@pytest.fixture(scope="module")
def gateway(backend):
    backend.publish(
        custom("mirror", "typed", "Mirror"),
        custom("spell", "typed", "Spell"),
        custom("twice", "bulky", "Twice", "Orders"),
        echo("locked", keys=(digest(b"sesame"),)),
        echo("narrow", pool="nobody", max_queued=1),
    )
    limits, monitor_port = {"max_body_bytes": MAX_BODY, "max_queued_bytes": 4 * MAX_BODY}, free_port()
    with backend.start_gateway(grpc=True, monitor_port=monitor_port, **limits) as gateway:
        gateway.metrics_url = f"http://127.0.0.1:{monitor_port}/metrics"  # This one needs no key.
        yield gateway
        assert "Traceback" not in gateway.log()
    backend.publish()


@pytest.fixture
def client(gateway):
    with GrpcClient(gateway.grpc_address) as client:
        yield client
    eventually(lambda: metric(gateway, "gateway_held_bytes") == 0, 30)


@pytest.fixture(scope="module")
def triton(gateway):
    with external_client("mlserver", "triton_grpc") as process:
        yield lambda name, *arguments, **options: process.call(
            name, gateway.grpc_address, *arguments, **options
        )


def metric(gateway, name, **labels):
    return total(gateway.get(gateway.metrics_url).text, name, **labels)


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


def test_a_message_may_be_as_large_as_a_body_and_no_larger(client):
    assert len(client.infer(raw_request("mirror", MAX_BODY - 100)).raw_output_contents[0]) == MAX_BODY - 100
    status, code, details = failure(client.infer, raw_request("mirror", MAX_BODY))
    assert (status, code, str(MAX_BODY) in details) == ("RESOURCE_EXHAUSTED", "too_large", True)
    assert failure(client.infer, raw_request("mirror", 2 * MAX_BODY))[0] == "RESOURCE_EXHAUSTED"


def test_a_message_that_would_swell_is_refused_before_it_does(client, gateway):
    empty_inputs = b"\x2a\x00" * (MAX_BODY // 2)
    zeros = {"name": "x", "contents": {"int64_contents": bytes(2 * MIB)}}
    with gateway.resource_cap(mebibytes=80, cpu_seconds=10):
        for request in (empty_inputs, message_class("ModelInferRequest")(inputs=[zeros])):
            assert "send tensors in raw_input_contents" in failure(client.infer, request)[2]
        packed = failure(client.infer, bytes(100 * MIB), compression=grpc.Compression.Gzip)
        assert packed[0] == "RESOURCE_EXHAUSTED"


def test_a_flood_of_large_messages_stays_within_the_budget_and_is_told_when_to_retry(client, gateway):
    request = raw_request("unserved", 0)
    request.inputs[0].datatype, request.inputs[0].shape[:] = "BYTES", [1]
    request.raw_input_contents[0] = (6 * MIB).to_bytes(4, "little") + b"\xff" * 6 * MIB
    data = request.SerializeToString()
    with gateway.resource_cap(mebibytes=200, cpu_seconds=30), ExitStack() as exits:
        clients = [exits.enter_context(GrpcClient(gateway.grpc_address)) for _ in range(10)]
        calls = [each.infer.future(data) for each in clients * 6]
        eventually(lambda: sum(not call.done() for call in calls) <= 2)
        refused = [call for call in calls if call.done()]
    assert {failure(call.result)[:2] for call in refused} == {("RESOURCE_EXHAUSTED", "queue_full")}
    trailers = dict(refused[0].trailing_metadata())
    assert (trailers["retry-after"], trailers["grpc-retry-pushback-ms"]) == ("1", "1000")


def test_every_call_of_a_burst_is_answered(client):
    calls = [client.infer.future(text_request("absent", "a")) for _ in range(1500)]
    # Calls that wait for their turn count against the small budget, so some may find it full.
    assert {failure(call.result)[1] for call in calls} - {"queue_full"} == {"unknown_model"}


def test_one_key_cannot_take_every_stream(client, gateway):
    def open_stream(key):
        send, responses = exits.enter_context(client.stream(metadata=[("authorization", f"Bearer {key}")]))
        send(text_request("absent", "a"))
        return next(responses).error_message

    refused = metric(gateway, "requests_total", outcome="queue_full")
    with ExitStack() as exits:
        assert all("absent" in open_stream("greedy") for _ in range(192))
        assert failure(open_stream, "greedy")[:2] == ("RESOURCE_EXHAUSTED", "queue_full")
        assert "absent" in open_stream("other")
    eventually(lambda: metric(gateway, "requests_total", outcome="queue_full") == refused + 1, 30)


def test_one_key_cannot_stall_every_upload(client, gateway):
    never, key = threading.Event(), [("authorization", "Bearer greedy")]
    with ExitStack() as exits:
        exits.callback(never.set)
        stalled = []
        for _ in range(4):  # The budget has room for four messages at their largest.
            channel = exits.enter_context(GrpcClient(gateway.grpc_address)).channel
            unsent = channel.stream_unary(f"/{SERVICE}/ModelInfer")
            stalled.append(unsent.future(iter(never.wait, True), metadata=key))
        eventually(lambda: metric(gateway, "gateway_held_bytes"), 20)  # The last one waits for its turn.
        assert failure(client.infer, text_request("absent", "a"))[0] == "NOT_FOUND"
        assert not any(call.done() for call in stalled)


@pytest.mark.parametrize("is_stream", [False, True], ids=["unary", "stream"])
def test_a_deadline_or_a_cancellation_withdraws_the_items(client, gateway, is_stream):
    request = raw_request("narrow", 1)

    def count(outcome):
        return metric(gateway, "requests_total", model="narrow", outcome=outcome)

    left, missed = count("caller_left"), count("deadline_exceeded")
    with client.stream() as (send, stream):
        call = stream if is_stream else client.infer.future(request)
        if is_stream:
            send(request)
        eventually(lambda: metric(gateway, "gateway_held_bytes"))
        call.cancel()
    eventually(lambda: count("caller_left") == left + 1, 30)

    def misses_its_deadline():
        # The model has room for one item, so this would be refused if the first were still there.
        status = failure(client.infer, request, timeout=1)[0]
        return status == "DEADLINE_EXCEEDED" and count("deadline_exceeded") > missed

    if not is_stream:
        eventually(misses_its_deadline, 30)  # A call that reaches a busy gateway late looks like a hang-up.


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


def test_health_checks_know_the_server_and_its_one_service(client):
    check = HealthStub(client.channel).Check
    assert {check(HealthCheckRequest(service=each)).status for each in ("", SERVICE)} == {
        HealthCheckResponse.SERVING
    }
    assert failure(check, HealthCheckRequest(service="other"))[0] == "NOT_FOUND"


def test_keys_stalled_callers_and_the_drain(backend, gateway, gate):
    """These share one gateway, because it has settings of its own and is stopped."""
    key, never = [("authorization", "Bearer root")], threading.Event()
    with (
        backend.start_gateway(grpc=True, api_keys="root", stuck_seconds=2, lame_duck_seconds=4) as keyed,
        GrpcClient(keyed.grpc_address) as client,
    ):
        # Without a key, the refusal does not wait for the message.
        unsent = client.channel.stream_unary(f"/{SERVICE}/ModelInfer")
        assert failure(unsent, iter(never.wait, True))[:2] == ("UNAUTHENTICATED", "unauthorized")
        assert failure(unsent, iter(never.wait, True), metadata=key)[:2] == (
            "DEADLINE_EXCEEDED",
            "request_timeout",
        )
        never.set()
        assert failure(client.call, "RepositoryIndex")[0] == "UNAUTHENTICATED"
        for method, state in (("RepositoryModelLoad", "loaded"), ("RepositoryModelUnload", "cold")):
            client.call(method, key, model_name="terse")
            assert gateway.info("terse")["state"] == state

        watch = HealthStub(client.channel).Watch(HealthCheckRequest())
        assert next(watch).status == HealthCheckResponse.SERVING
        with client.stream(metadata=key) as (send, busy), client.stream(metadata=key) as (_, idle):
            send(text_request("mirror", "streamed", gate=gate.path))
            gate.reached()
            unary = client.infer.future(text_request("mirror", "unary"), metadata=key)
            keyed.process.terminate()
            assert next(watch).status == HealthCheckResponse.NOT_SERVING
            assert not client.call("ServerReady").ready  # Calls are still taken during the lame duck period.
            for stream in (idle, watch):
                assert failure(next, stream)[:2] == ("UNAVAILABLE", "gateway_stopping")
            assert failure(client.call, "ServerLive")[0] == "UNAVAILABLE"
            gate.open()
            assert unary.result().raw_output_contents[0].endswith(b"unary")
            assert next(busy).infer_response.raw_output_contents[0].endswith(b"streamed")
            assert failure(next, busy)[:2] == ("UNAVAILABLE", "gateway_stopping")
        keyed.process.wait(20)  # This is less than the drain may take.
        assert "Traceback" not in keyed.log()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="it needs IPv6")
def test_a_gateway_on_every_ipv4_address_serves_no_caller_over_ipv6(backend):
    with (
        backend.start_gateway(grpc=True, host="0.0.0.0", api_keys="root") as wide,
        GrpcClient(wide.grpc_address) as over_ipv4,
        GrpcClient(f"[::1]:{wide.grpc_port}") as over_ipv6,
    ):
        assert over_ipv4.call("ServerLive").live
        # A machine whose loopback has no IPv6 address cannot even connect.
        status, _, details = failure(over_ipv6.call, "ServerLive")
        assert status == "UNAVAILABLE" or "serves only IPv4" in details


def test_a_port_that_is_taken_is_named_and_not_shared(backend):
    with socket.create_server(("127.0.0.1", taken := free_port()), reuse_port=True):
        command = [BATCHYARD, "gateway", "--port", str(free_port()), "--grpc-port", str(taken)]
        ended = subprocess.run(
            command, env=environment(redis_url=backend.url), capture_output=True, text=True
        )
    assert ended.returncode == 1
    assert (
        ended.stderr == f"batchyard: port {taken} is in use on 127.0.0.1: choose another with --grpc-port\n"
    )
