"""These seeded property tests check that the parsers agree with a reference, or refuse with a 4xx."""

import contextlib
import gzip
import json
import zlib
from unittest import mock

import httpx
import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.errors import BatchyardError
from batchyard.gateway.http.headers import read_caller, read_options, read_query
from batchyard.gateway.parsing import bodies, compression, json_scan
from batchyard.settings import Settings

SETTINGS = Settings(max_items=8)
seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)

texts = st.text('\\"[]{},: aé\n\U0001f600', max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | texts,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=15,
)
documents = st.fixed_dictionaries(
    {"inputs": values, "parameters": st.dictionaries(texts, values, max_size=2)}
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
junk = st.binary(max_size=6) | st.sampled_from(
    [
        b"\r\n",
        b"--",
        b'"',
        b"\\",
        b"\\ud800",
        b"1e999",
        b"9" * 5000,
        b'"inputs":0,',
        b"; filename*=",
        b"\xff\xfe",
    ]
)
latin = st.binary(max_size=12).map(lambda each: each.decode("latin-1"))


@st.composite
def damaged(draw, bodies):
    body = draw(bodies)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(body)))
        body = body[:at] + draw(junk) + body[at + draw(st.sampled_from([0, 1, 3, len(body)])) :]
    return body


@contextlib.contextmanager
def only_4xx():
    try:
        yield
    except BatchyardError as error:
        assert 400 <= error.status < 500
        assert str(error).isprintable() and len(str(error)) < 1200


def form(files, **data):
    kind = {"content-type": "multipart/form-data; boundary=a1b2"}
    return httpx.Request(
        "POST", "/", files=[("file", each) for each in files], data=data, headers=kind
    ).read()


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@seeded
@given(st.lists(values, min_size=2, max_size=6), st.integers(1, 9))
def test_the_json_scan_agrees_with_a_parser_wherever_its_pieces_end(array, piece):
    text = json.dumps(array, ensure_ascii=False).encode()
    with mock.patch.object(json_scan, "_PIECE", piece):
        assert (json_scan.is_deeper(text, depth(array) - 1), json_scan.is_deeper(text, depth(array))) == (
            True,
            False,
        )
        assert (json_scan.is_longer(text, len(array) - 1), json_scan.is_longer(text, len(array))) == (
            True,
            False,
        )


@seeded
@given(documents, encodings, st.booleans(), st.sampled_from(["", "application/json", "text/plain"]))
def test_json_in_any_encoding_gives_what_was_sent(document, encoding, as_ascii, kind):
    request = bodies.parse(
        json.dumps(document, ensure_ascii=as_ascii).encode(encoding), kind, SETTINGS
    ).request
    inputs = [msgspec.json.decode(each) for each in request.inputs]
    assert {"inputs": inputs if request.is_list else inputs[0], "parameters": request.parameters} == document


@seeded
@given(damaged(st.builds(str.encode, documents.map(json.dumps), encodings | st.just("utf-8"))), latin)
def test_damaged_json_is_read_or_refused(body, charset):
    with only_4xx():
        bodies.parse(body, f"application/json; charset={charset}", SETTINGS)


@seeded
@given(st.lists(st.lists(junk | st.just(b"\r\n--a1b"), max_size=4).map(b"".join), min_size=1, max_size=4))
def test_a_forms_files_arrive_unchanged(files):
    assert bodies.parse(form(files), "multipart/form-data; boundary=a1b2", SETTINGS).request.inputs == files


@seeded
@given(damaged(st.just(form([b"one", b"\xff"], parameters='{"a": 1}'))), latin | st.just("boundary=a1b2"))
def test_a_damaged_form_is_read_or_refused(body, options):
    with only_4xx():
        bodies.parse(body, f"multipart/form-data; {options}", SETTINGS)


packers = st.sampled_from(
    [lambda body: gzip.compress(body, mtime=0), zlib.compress, lambda body: zlib.compress(body, wbits=-15)]
)


@seeded
@given(st.binary(min_size=1, max_size=50), st.sampled_from([1, 50_000]), packers)
def test_a_compressed_body_is_restored(unit, times, pack):
    assert b"".join(compression.decompress(pack(unit * times), "deflate")) == unit * times


@seeded
@given(damaged(packers.map(lambda pack: pack(b"words " * 50))), st.sampled_from(["gzip", "deflate"]))
def test_a_damaged_compressed_body_is_read_or_refused(body, coding):
    with only_4xx():
        b"".join(compression.decompress(body, coding))


@seeded
@given(
    st.sampled_from([b"authorization", b"batchyard-priority", b"batchyard-timeout", b"batchyard-x"]),
    damaged(st.sampled_from([b"Bearer key", b"high", b"1.5", b"gzip, br", b"text=%C3%A9&model=a"])),
)
def test_any_header_or_query_is_read_or_refused(name, value):
    with only_4xx():
        read_caller([(name, value)])
        assert read_options([(name, value)]).timeout > 0
    with only_4xx():
        compression.read_content_encoding(value.decode("latin-1"))
    with only_4xx():
        read_query(value, "text", "model")
    with only_4xx():
        bodies.parse(b'{"inputs": "\xe9"}', value.decode("latin-1"), SETTINGS)
