"""The gateway's health checks, its start and its shutdown."""

import asyncio

import httpx
from starlette.testclient import TestClient

from batchyard.gateway.app import create_app
from batchyard.settings import Settings
from tests.gateway.harness import head
from tests.servers import eventually, free_port, is_listening
from tests.stacks import refusal


def test_health_fails_when_a_loop_has_ended_and_not_because_redis_is_down():
    async def end(name):
        (task,) = [task for task in asyncio.all_tasks() if task.get_name() == name]
        task.cancel()

    settings = Settings(redis_url=f"redis://127.0.0.1:{free_port()}/0")
    with TestClient(create_app(settings)) as client:
        assert refusal(client.get("/readyz"))[:2] == (503, "broker_unavailable")
        assert client.get("/healthz").status_code == 200
        client.portal.call(end, "dispatching items")
        eventually(lambda: client.get("/healthz").status_code == 503, 20)
        assert "has stopped dispatching items" in refusal(client.get("/healthz"))[2]


def test_an_open_request_is_finished_after_sigterm(backend):
    with (
        backend.start_gateway() as gateway,
        gateway.connect(head("/models/terse", 1, "Expect: 100-continue")) as caller,
    ):
        assert caller.response().status_code == httpx.codes.CONTINUE
        gateway.process.terminate()
        eventually(lambda: not is_listening(gateway.port))
        caller.sendall(b"x")
        assert caller.response().json() == 1
        eventually(caller.is_dropped)


def test_a_connection_that_was_refused_does_not_hold_up_sigterm(backend):
    broken = b"POST /models/terse HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"
    with backend.start_gateway() as gateway, gateway.connect(broken) as caller:
        assert caller.response().status_code == 400
        gateway.process.terminate()
        gateway.process.wait(60)
        assert "timeout graceful shutdown" not in gateway.log()


def test_read_only_routes_ignore_the_batchyard_headers(backend):
    headers = {"Batchyard-Trace": "1", "Batchyard-Priority": "high"}
    with backend.start_gateway(api_keys_file="") as gateway:
        assert [gateway.get(path, headers=headers).status_code for path in ("/models", "/models/terse")] == [
            200
        ] * 2
        assert "BATCHYARD_API_KEYS_FILE is empty, and so asks for no key" in gateway.log()


def test_a_gateway_without_a_port_for_grpc_does_not_load_the_library(gateway):
    libraries = [each.path for each in gateway.process.memory_maps()]
    assert any("uvloop" in path for path in libraries) and not any("cygrpc" in path for path in libraries)
