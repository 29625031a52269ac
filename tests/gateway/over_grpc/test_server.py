"""The gRPC server's life: where it listens, its health checks, and its drain."""

import socket
import subprocess
import threading

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from batchyard.gateway.grpc.messages import SERVICE
from tests.gateway.grpc_client import GrpcClient, failure, text_request
from tests.gateway.harness import environment
from tests.servers import free_port
from tests.stacks import BATCHYARD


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
