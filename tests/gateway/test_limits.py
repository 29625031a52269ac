"""Tests each default limit just below it and ten times above it, with a cap on memory and CPU time."""

import gzip
import itertools
import zlib

import pytest

from batchyard.gateway.connections import MAX_HEADER_BYTES, MAX_HEADERS, MAX_URL_BYTES
from batchyard.gateway.parsing.json_text import MAX_DEPTH
from batchyard.gateway.parsing.limits import MAX_PARAMETER_VALUES
from batchyard.settings import Settings
from tests.gateway.harness import head, request
from tests.stacks import refusal

MIB = 2**20
BODY, ITEMS = Settings().max_body_bytes, Settings().max_items


def post(gateway, body, **headers):
    return gateway.post(
        "/models/terse", content=body, headers={k.replace("_", "-"): v for k, v in headers.items()}
    )


def assert_refused(response, cause, status=413):
    assert refusal(response)[0] == status and cause in refusal(response)[2]


def test_the_size_of_a_body(gateway):
    with gateway.resource_cap(mebibytes=8 * 64, cpu_seconds=10):
        assert post(gateway, bytes(BODY)).json() == 1
    with gateway.resource_cap(mebibytes=16, cpu_seconds=10):
        sent = itertools.repeat(bytes(MIB), 10 * BODY // MIB)
        assert_refused(post(gateway, sent, content_length=str(10 * BODY)), f"may have {BODY} bytes")
    with gateway.resource_cap(mebibytes=2 * 64, cpu_seconds=10):
        assert_refused(
            post(gateway, itertools.repeat(bytes(MIB), 10 * BODY // MIB)), f"may have {BODY} bytes"
        )


def test_the_size_of_a_body_once_it_is_decompressed(gateway):
    with gateway.resource_cap(mebibytes=8 * 64, cpu_seconds=10):
        assert post(gateway, gzip.compress(bytes(BODY), 1), content_encoding="gzip").json() == 1
    packer = zlib.compressobj(wbits=-15)
    block = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    with gateway.resource_cap(mebibytes=2 * 64, cpu_seconds=3):
        assert_refused(
            post(gateway, block * (10 * BODY // MIB), content_encoding="deflate"), "once it is decompressed"
        )
    with gateway.resource_cap(mebibytes=64, cpu_seconds=3):
        assert_refused(post(gateway, gzip.compress(b"") * 10**6, content_encoding="gzip"), "members")


def test_the_number_of_inputs(gateway):
    with gateway.resource_cap(mebibytes=64, cpu_seconds=10):
        assert gateway.answer([[",", 0]] * ITEMS, "terse") == [1] * ITEMS
        assert_refused(gateway.ask([0] * (ITEMS + 1), "terse"), f"{ITEMS} inputs")
        assert_refused(gateway.ask([0] * (ITEMS * 10), "terse"), f"{ITEMS} inputs")
    with gateway.resource_cap(mebibytes=4 * 64, cpu_seconds=10):
        assert_refused(post(gateway, b'{"inputs":[%b0]}' % (b"0," * (BODY // 2 - 9))), f"{ITEMS} inputs")


def test_the_number_of_parts(gateway):
    def upload(count):
        part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nx\r\n'
        return post(gateway, part * count + b"--b--", content_type="multipart/form-data; boundary=b")

    with gateway.resource_cap(mebibytes=64, cpu_seconds=10):
        assert upload(ITEMS).json() == [1] * ITEMS
        assert_refused(upload(ITEMS + 1), f"{ITEMS} inputs")
        assert_refused(upload(ITEMS * 10), "parts")


@pytest.mark.parametrize(
    "shape", [b'{"inputs": {"a": %b}}', b'{"inputs": 1, "parameters": {"a": %b, "b": ":"}}']
)
def test_the_nesting_of_json(gateway, shape):
    def nested(levels):
        return gateway.post("/models/echo", content=shape % (b"[" * (levels - 2) + b"]" * (levels - 2)))

    with gateway.resource_cap(mebibytes=16, cpu_seconds=2):
        assert b"[" * (MAX_DEPTH - 2) in nested(MAX_DEPTH).content
        for levels in (MAX_DEPTH + 1, MAX_DEPTH * 10, MIB):
            assert_refused(nested(levels), f"may have {MAX_DEPTH} levels", 400)


def test_the_number_of_values_in_the_parameters(gateway):
    def holding(count, value):
        return post(gateway, b'{"inputs": 1, "parameters": {"a": [%b0]}}' % (value * (count - 3)))

    with gateway.resource_cap(mebibytes=64, cpu_seconds=5):
        assert holding(MAX_PARAMETER_VALUES, b"0,").json() == 1
        assert_refused(holding(MAX_PARAMETER_VALUES + 1, b"0,"), f"{MAX_PARAMETER_VALUES} values")
    with gateway.resource_cap(mebibytes=4 * 30, cpu_seconds=15):  # As objects, they would take 700 MiB.
        assert_refused(holding(MAX_PARAMETER_VALUES * 10, b"{},"), f"{MAX_PARAMETER_VALUES} values")


def send_raw(gateway, sent):
    with gateway.resource_cap(mebibytes=8, cpu_seconds=2), gateway.connect(sent) as caller:
        return caller.response()


def test_the_length_of_a_url(gateway):
    def with_url_of(length, start="/embed-text?text="):
        return send_raw(gateway, head(start.ljust(length, "a")))

    assert with_url_of(MAX_URL_BYTES).json() == {"vector": [1.0]}
    assert refusal(with_url_of(MAX_URL_BYTES, "/models/"))[:2] == (404, "unknown_model")
    for length in (MAX_URL_BYTES + 1, MAX_URL_BYTES * 10):
        assert_refused(with_url_of(length), f"a URL may have {MAX_URL_BYTES} bytes", 414)


def test_the_size_and_number_of_headers(gateway):
    def with_headers(*lines):
        return send_raw(gateway, request(b"x", "/models/terse", *lines))

    assert with_headers("Cookie: " + "a" * (MAX_HEADER_BYTES - 100)).json() == 1
    assert with_headers(*["A: b"] * (MAX_HEADERS - 2)).json() == 1
    for times in (1, 10):
        assert_refused(
            with_headers("Cookie: " + "a" * MAX_HEADER_BYTES * times), f"{MAX_HEADER_BYTES} bytes", 431
        )
        assert_refused(with_headers(*["A: b"] * MAX_HEADERS * times), f"{MAX_HEADERS} headers", 431)
    endless_trailer = (
        head("/models/terse", None, "Transfer-Encoding: chunked") + b"0\r\nA: " + b"a" * 20 * MIB
    )
    assert_refused(send_raw(gateway, endless_trailer), "headers", 431)
