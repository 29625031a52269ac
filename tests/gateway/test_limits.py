"""Each default limit, just below and at ten times above, with the gateway's memory and CPU time capped."""

import gzip
import itertools
import zlib

import pytest

from batchyard.gateway.parsing.bodies import MAX_PARAMETER_VALUES
from batchyard.gateway.parsing.jsontext import MAX_DEPTH
from batchyard.gateway.server.connections import MAX_HEADER_BYTES, MAX_HEADERS, MAX_URL_BYTES
from batchyard.settings import Settings
from tests.gateway.harness import head, request
from tests.stacks import refusal

MIB = 2**20
BODY, ITEMS = Settings().max_body_bytes, Settings().max_items


def post(door, body, **headers):
    return door.post(
        "/models/terse", content=body, headers={k.replace("_", "-"): v for k, v in headers.items()}
    )


def too_large(response, cause, status=413):
    assert refusal(response)[0] == status and cause in refusal(response)[2]


def test_the_size_of_a_body(door):
    with door.capped(mebibytes=8 * 64, cpu_seconds=10):
        assert post(door, bytes(BODY)).json() == 1
    with door.capped(mebibytes=16, cpu_seconds=10):
        sent = itertools.repeat(bytes(MIB), 10 * BODY // MIB)
        too_large(post(door, sent, content_length=str(10 * BODY)), f"may have {BODY} bytes")
    with door.capped(mebibytes=2 * 64, cpu_seconds=10):
        too_large(post(door, itertools.repeat(bytes(MIB), 10 * BODY // MIB)), f"may have {BODY} bytes")


def test_the_size_of_a_body_once_it_is_decompressed(door):
    with door.capped(mebibytes=8 * 64, cpu_seconds=10):
        assert post(door, gzip.compress(bytes(BODY), 1), content_encoding="gzip").json() == 1
    packer = zlib.compressobj(wbits=-15)
    block = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    with door.capped(mebibytes=2 * 64, cpu_seconds=3):
        too_large(
            post(door, block * (10 * BODY // MIB), content_encoding="deflate"), "once it is decompressed"
        )
    with door.capped(mebibytes=64, cpu_seconds=3):
        too_large(post(door, gzip.compress(b"") * 10**6, content_encoding="gzip"), "members")


def test_the_number_of_inputs(door):
    with door.capped(mebibytes=64, cpu_seconds=10):
        assert door.answer([[",", 0]] * ITEMS, "terse") == [1] * ITEMS
        too_large(door.ask([0] * (ITEMS + 1), "terse"), f"{ITEMS} inputs")
        too_large(door.ask([0] * (ITEMS * 10), "terse"), f"{ITEMS} inputs")
    with door.capped(mebibytes=4 * 64, cpu_seconds=10):
        too_large(post(door, b'{"inputs":[%b0]}' % (b"0," * (BODY // 2 - 9))), f"{ITEMS} inputs")


def test_the_number_of_parts(door):
    def upload(count):
        part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nx\r\n'
        return post(door, part * count + b"--b--", content_type="multipart/form-data; boundary=b")

    with door.capped(mebibytes=64, cpu_seconds=10):
        assert upload(ITEMS).json() == [1] * ITEMS
        too_large(upload(ITEMS + 1), f"{ITEMS} inputs")
        too_large(upload(ITEMS * 10), "parts")


@pytest.mark.parametrize(
    "shape", [b'{"inputs": {"a": %b}}', b'{"inputs": 1, "parameters": {"a": %b, "b": ":"}}']
)
def test_the_nesting_of_json(door, shape):
    def nested(levels):
        return door.post("/models/echo", content=shape % (b"[" * (levels - 2) + b"]" * (levels - 2)))

    with door.capped(mebibytes=16, cpu_seconds=2):
        assert b"[" * (MAX_DEPTH - 2) in nested(MAX_DEPTH).content
        for levels in (MAX_DEPTH + 1, MAX_DEPTH * 10, MIB):
            too_large(nested(levels), f"may have {MAX_DEPTH} levels", 400)


def test_the_number_of_values_in_the_parameters(door):
    def holding(count, value):
        return post(door, b'{"inputs": 1, "parameters": {"a": [%b0]}}' % (value * (count - 3)))

    with door.capped(mebibytes=64, cpu_seconds=5):
        assert holding(MAX_PARAMETER_VALUES, b"0,").json() == 1
        too_large(holding(MAX_PARAMETER_VALUES + 1, b"0,"), f"{MAX_PARAMETER_VALUES} values")
    with door.capped(mebibytes=4 * 30, cpu_seconds=15):  # as objects they would take 700 MiB
        too_large(holding(MAX_PARAMETER_VALUES * 10, b"{},"), f"{MAX_PARAMETER_VALUES} values")


def exchange(door, sent):
    with door.capped(mebibytes=8, cpu_seconds=2), door.connect(sent) as caller:
        return caller.response()


def test_the_length_of_a_url(door):
    def of(length, start="/embed-text?text="):
        return exchange(door, head(start.ljust(length, "a")))

    assert of(MAX_URL_BYTES).json() == {"vector": [1.0]}
    assert refusal(of(MAX_URL_BYTES, "/models/"))[:2] == (404, "unknown_model")
    for length in (MAX_URL_BYTES + 1, MAX_URL_BYTES * 10):
        too_large(of(length), f"a URL may have {MAX_URL_BYTES} bytes", 414)


def test_the_size_and_number_of_headers(door):
    def having(*lines):
        return exchange(door, request(b"x", "/models/terse", *lines))

    assert having("Cookie: " + "a" * (MAX_HEADER_BYTES - 100)).json() == 1
    assert having(*["A: b"] * (MAX_HEADERS - 2)).json() == 1
    for times in (1, 10):
        too_large(having("Cookie: " + "a" * MAX_HEADER_BYTES * times), f"{MAX_HEADER_BYTES} bytes", 431)
        too_large(having(*["A: b"] * MAX_HEADERS * times), f"{MAX_HEADERS} headers", 431)
    endless_trailer = (
        head("/models/terse", None, "Transfer-Encoding: chunked") + b"0\r\nA: " + b"a" * 20 * MIB
    )
    too_large(exchange(door, endless_trailer), "headers", 431)
