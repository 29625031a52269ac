"""Tests that another pod reaches the gateway's gRPC port through the Service."""

import shlex

from tests.e2e import cluster

PROGRAM = """
import sys, grpc
from batchyard.gateway.grpc.messages import SERVICE, message_class

def call(method, **fields):
    request = message_class(method + "Request")(**fields).SerializeToString()
    answer = channel.unary_unary(f"/{SERVICE}/{method}")(request, timeout=60, wait_for_ready=True)
    return message_class(method + "Response").FromString(answer)

with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    print(call("ServerReady").ready, call("ServerMetadata").name)
    try:
        call("ModelInfer", model_name="absent")
    except grpc.RpcError as error:
        print(error.code().name)
"""


def test_the_service_leads_to_the_grpc_server():
    host = cluster.get("service", "batchyard")["spec"]["clusterIP"]
    address = f"[{host}]:8001" if ":" in host else f"{host}:8001"
    printed = cluster.execute("hub", shlex.join(["python", "-c", PROGRAM, address]))
    assert printed.split() == ["True", "batchyard", "NOT_FOUND"]
