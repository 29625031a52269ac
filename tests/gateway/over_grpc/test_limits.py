"""The limits on gRPC calls: their size, their number, each key's share, and their deadlines."""

import threading
from contextlib import ExitStack

import grpc
import pytest

from batchyard.gateway.grpc.messages import SERVICE, message_class
from tests.gateway.grpc_client import GrpcClient, failure, raw_request, text_request
from tests.gateway.over_grpc.conftest import MAX_BODY, MIB, metric
from tests.servers import eventually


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
