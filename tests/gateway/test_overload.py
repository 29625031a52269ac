"""The gateway survives too many bytes, too many connections, and callers that stall."""

import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress

import pytest
import requests

from batchyard.gateway.connections import MAX_BUFFERING, SPARE_FILES
from tests.gateway.harness import head, request
from tests.monitoring.prometheus import total
from tests.servers import eventually
from tests.stacks import refusal

MIB = 2**20
SMALL = b'{"inputs": 1}'


@pytest.fixture(scope="module")
def small(backend):
    with backend.start_gateway(max_body_bytes=4 * MIB, max_queued_bytes=8 * MIB) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def impatient(backend):
    with backend.start_gateway(stuck_seconds=1, max_body_bytes=4 * MIB, max_queued_bytes=1) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def impatient_for_answers(backend):
    """Yield an impatient gateway whose budget holds one answer of the model `wordy`."""
    with backend.start_gateway(stuck_seconds=1, max_body_bytes=4 * MIB, max_queued_bytes=32 * MIB) as gateway:
        yield gateway


@pytest.fixture
def keep_open():
    with ExitStack() as exits:
        yield exits.enter_context


def queued(gateway):
    return gateway.info("unserved")["queued"]


@pytest.fixture
def flooded(small):
    """Yield a gateway in which the model `unserved` holds its whole share: five requests of over 1 MiB."""
    with ExitStack() as exits:
        for count in range(1, 6):
            exits.enter_context(small.connect(request(bytes(MIB), "/models/unserved")))
            eventually(lambda count=count: queued(small) == count)
        yield small
    eventually(lambda: queued(small) == 0)


def test_a_flood_of_one_model_is_refused_before_its_body_and_leaves_room_for_others(flooded):
    with flooded.connect(head("/models/unserved", MIB)) as caller:
        response = caller.response()
    assert (*refusal(response)[:2], response.headers["retry-after"]) == (429, "queue_full", "1")
    assert flooded.post("/models/unserved", content=iter([bytes(MIB)])).status_code == 429
    assert flooded.ask([0] * 1500, "unserved", {"Batchyard-Timeout": "10"}).status_code == 429
    assert flooded.post("/models/terse", content=bytes(2 * MIB)).json() == 1
    assert flooded.post("/models/terse", content=bytes(3 * MIB)).status_code == 429


def test_ten_times_the_budget_costs_no_memory(flooded, keep_open):
    with flooded.resource_cap(mebibytes=16, cpu_seconds=5):
        callers = [keep_open(flooded.connect(request(bytes(MIB), "/models/unserved"))) for _ in range(80)]
        assert {caller.response().status_code for caller in callers} == {429}


def test_a_refusal_reaches_clients_that_are_still_uploading(flooded, tmp_path):
    url, body = f"http://127.0.0.1:{flooded.port}/models/unserved", bytes(4 * MIB)
    assert flooded.post(url, content=body).status_code == 429
    assert flooded.post(url, content=body * 10, headers={"connection": "close"}).status_code == 413
    with requests.Session() as session:
        session.trust_env = False
        assert session.post(url, body).status_code == 429
    with pytest.raises(urllib.error.HTTPError, match="429"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body)
    (tmp_path / "body").write_bytes(body)
    for expect in ("Expect:", "Expect: 100-continue"):
        command = ["curl", "-sS", "--noproxy", "*", "-H", expect, "--data-binary", "@body", url]
        assert b"queue_full" in subprocess.check_output(command, cwd=tmp_path)


def test_a_connection_serves_its_next_request_after_a_refused_body_has_been_discarded(flooded):
    with flooded.connect(
        request(bytes(4 * MIB), "/models/unserved") + request(SMALL, "/models/terse")
    ) as caller:
        assert [caller.response().status_code for _ in range(2)] == [429, 200]


def test_every_end_of_a_request_releases_its_memory(small):
    for _ in range(3):
        assert small.post("/models/terse", content=b"{" * 3 * MIB).status_code == 400
        late = small.post("/models/unserved", content=bytes(3 * MIB), headers={"Batchyard-Timeout": "0.05"})
        assert late.status_code == 504
        small.connect(head("/models/terse", 4 * MIB) + bytes(3 * MIB)).close()
        eventually(lambda: small.post("/models/terse", content=bytes(4 * MIB)).status_code == 200, 20)


def test_declaring_a_large_body_reserves_no_memory(small, keep_open):
    for _ in range(20):
        caller = keep_open(small.connect(head("/models/terse", 4 * MIB, "Expect: 100-continue")))
        assert caller.response().status_code == 100
    assert small.post("/models/terse", content=bytes(4 * MIB)).json() == 1


def test_the_largest_body_fits_the_smallest_budget(impatient):
    assert impatient.post("/models/terse", content=bytes(4 * MIB)).json() == 1


def test_an_unread_answer_holds_memory_until_its_caller_is_dropped(impatient_for_answers):
    gateway = impatient_for_answers
    with gateway.connect(request(SMALL, "/models/wordy")) as caller:
        caller.recv(1, socket.MSG_PEEK)
        assert total(gateway.get("/metrics").text, "gateway_held_bytes") > 30 * MIB
        assert gateway.ask(1, "terse").status_code == 200
        eventually(lambda: total(gateway.get("/metrics").text, "gateway_held_bytes") == 0)
        with suppress(ConnectionError):
            assert len(caller.stream.read()) < 30 * MIB


def test_a_slow_but_steady_caller_is_served(impatient_for_answers):
    with impatient_for_answers.connect(head("/models/wordy", 15 * 4096)) as caller:
        for _ in range(15):
            caller.sendall(bytes(4096))
            time.sleep(0.1)
        for _ in range(30):
            assert len(caller.stream.read(MIB)) == MIB
            time.sleep(0.07)


def test_callers_that_stall_or_drip_get_a_408(impatient, keep_open):
    starts = [b"POST /models/echo HTTP/1.1\r\nCookie: ", head("/models/echo", MIB)]
    stalling, dripping = ([keep_open(impatient.connect(start)) for start in starts] for _ in range(2))
    silent, refused = (
        keep_open(impatient.connect()),
        keep_open(impatient.connect(head("/models/unknown", MIB))),
    )
    assert refused.response().status_code == 404

    def all_are_dropped():
        for caller in (*dripping, refused):
            with suppress(ConnectionError):
                caller.send(b"a")
        return all(caller.is_dropped() for caller in (*stalling, *dripping, silent, refused))

    eventually(all_are_dropped, 30)
    for caller in (*stalling, *dripping):
        assert refusal(caller.response())[:2] == (408, "request_timeout")


def test_a_caller_that_waits_for_a_slow_model_or_between_requests_is_kept(impatient):
    with impatient.connect(request(SMALL, "/models/terse")) as idle:
        assert idle.response().json() == 1
        assert impatient.ask(1, "unserved", {"Batchyard-Timeout": "1.6"}).status_code == 504
        idle.sendall(request(SMALL, "/models/terse"))
        assert idle.response().json() == 1


def test_pipelined_requests_are_answered_in_order(gateway):
    sent = b"".join(request(b'{"inputs": %d}' % number) for number in range(150))
    with gateway.connect(sent + b"rubbish\r\n") as caller:
        assert [caller.response().json()["sent"] for _ in range(150)] == list(range(150))
        eventually(caller.is_dropped)


def test_a_pipeline_that_reads_nothing_costs_little_and_is_dropped(impatient):
    with (
        impatient.resource_cap(mebibytes=16, cpu_seconds=30),
        impatient.connect() as caller,
        pytest.raises(ConnectionError),
    ):
        for _ in range(2000):
            caller.sendall(b"GET /openapi.json HTTP/1.1\r\n\r\n" * 2000)


def test_few_connections_may_keep_long_unfinished_headers(gateway, keep_open):
    start = b"POST /models/echo HTTP/1.1\r\nCookie: " + b"a" * 60_000
    callers = [keep_open(gateway.connect(start)) for _ in range(MAX_BUFFERING + 50)]
    eventually(lambda: sum(caller.is_dropped() for caller in callers) == 50, 20)


def test_idle_connections_are_dropped_for_new_ones_and_busy_ones_are_limited(backend, keep_open):
    limit = 150
    with backend.start_gateway(
        prefix=["sh", "-c", f'ulimit -n {limit + SPARE_FILES}; exec "$@"', "-"]
    ) as gateway:
        idle = []
        for _ in range(10):  # One burst could reach the limit on open files first.
            idle += [keep_open(gateway.connect()) for _ in range(50)]
            assert gateway.get("/healthz").status_code == 200
        eventually(lambda: sum(not caller.is_dropped() for caller in idle) <= limit, 20)
        busy = []
        for _ in range(limit):
            busy.append(keep_open(gateway.connect(head("/models/terse", 1, "Expect: 100-continue"))))
            assert busy[-1].response().status_code == 100
        assert refusal(keep_open(gateway.connect(request(SMALL))).response())[:2] == (429, "queue_full")
        busy[0].sendall(b"x")
        assert busy[0].response().json() == 1
        assert keep_open(gateway.connect(request(SMALL, "/models/terse"))).response().json() == 1
        for caller in busy:
            caller.close()
