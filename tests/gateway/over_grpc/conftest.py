"""Starts a gateway that serves gRPC, with small limits and with models of typed tensors."""

from pathlib import Path

import pytest

from batchyard.registry.keys import digest
from tests.gateway.grpc_client import GrpcClient
from tests.gateway.harness import echo
from tests.monitoring.prometheus import total
from tests.servers import eventually, free_port
from tests.stacks import resource, served

MIB = 2**20
MAX_BODY = 8 * MIB


def custom(name, folder, model, processor=None, **fields):
    classes = {"model": f"{folder}:{model}"} | ({"processor": f"{folder}:{processor}"} if processor else {})
    source = f"file://{Path(__file__).parents[1] / folder}"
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


def metric(gateway, name, **labels):
    return total(gateway.get(gateway.metrics_url).text, name, **labels)
