"""Every way of writing a body gives the same result as plain JSON, or an error that names the cause."""

import base64
import codecs
import gzip
import hashlib
import json
import re
import zlib

import pytest

from tests.gateway.harness import head, request
from tests.stacks import refusal

TEXT = '{"inputs": ["café \\"[", "b"], "parameters": {"k": {"a": 1}}}'
CLEAN = TEXT.encode()
ANSWER = [{"sent": each, "parameters": {"k": {"a": 1}}} for each in ('café "[', "b")]
JSON, FORM = "application/json", "application/x-www-form-urlencoded"
PHOTO = b"\xff\xd8\xff\r\n--" + bytes(range(256)) * 300
SEEN = {"sent": hashlib.sha256(PHOTO).hexdigest(), "parameters": {}}


def post(gateway, body, kind=JSON, coding=None):
    headers = {"content-type": kind, "content-encoding": coding}
    return gateway.post("/models/echo", content=body, headers={k: v for k, v in headers.items() if v})


def form(*parts, boundary="b"):
    start = f"--{boundary}\r\nContent-Disposition: form-data; ".encode()
    joined = b"".join(b"%b%b\r\n\r\n%b\r\n" % (start, lines.encode(), content) for lines, content in parts)
    return joined + f"--{boundary}--\r\n".encode()


def by_name(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


@by_name(
    {
        "Out-File": (TEXT.encode("utf-16"), JSON),
        "Out-File by curl": (TEXT.encode("utf-16"), FORM),
        "big-endian": (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), None),
        "UTF-16 with no mark": (TEXT.encode("utf-16-le"), "text/plain; charset=utf-16"),
        "UTF-32": (TEXT.encode("utf-32"), "text/json"),
        "a declared charset": (TEXT.encode("cp1252"), 'APPLICATION/JSON;Charset="Windows-1252"'),
        "a library's default charset": (CLEAN, "text/plain; charset=ISO-8859-1"),
        "a suffix": (CLEAN, "application/vnd.api+json"),
        "cmd.exe's quotes": (b"'%b' \r\n" % CLEAN, FORM),
        "a C string": (CLEAN + b"\0", JSON),
        "one key twice alike": (b'{"parameters": {"k": {"a": 1}}, ' + CLEAN[1:], JSON),
        "gzip": (gzip.compress(CLEAN), JSON, "GZIP"),
        "gzip in members": (gzip.compress(CLEAN[:9]) + gzip.compress(CLEAN[9:]), None, "x-gzip"),
        "deflate": (zlib.compress(CLEAN), JSON, "deflate"),
        "bare deflate": (zlib.compress(CLEAN, wbits=-15), JSON, "deflate"),
        "gzip undone by a proxy": (CLEAN, JSON, "gzip"),
        "deflate undone by a proxy": (CLEAN, JSON, "deflate"),
        "a charset as the coding": (CLEAN, JSON, "UTF-8"),
        "chunked": ([CLEAN[:15], CLEAN[15:]], JSON),
        "text parts": (
            form(
                ('name="inputs"', 'café "['.encode()),
                ("name=inputs", b"b"),
                ('name="parameters"; filename="p.json"', '{"k": {"a": 1}}'.encode("utf-16")),
            ),
            "multipart/form-data; boundary=b",
        ),
    }
)
def test_json_gives_the_same_result_however_it_is_encoded(gateway, case):
    assert post(gateway, *case).json() == ANSWER


FILE = ('name="file"; filename="a.jpg"', PHOTO)
MULTIPART = "multipart/form-data; boundary=b"


@by_name(
    {
        "an odd boundary": (
            form(FILE, boundary="a'(+_,./:=?) b"),
            'Multipart/Form-Data; BOUNDARY="a\'(+_,./:=?) b"',
        ),
        "no boundary": (form(FILE, boundary="--x1"), "multipart/form-data"),
        "another boundary": (form(FILE, boundary="x1"), MULTIPART),
        "a preamble and an epilogue": (b"This is MIME\r\n" + form(FILE) + b"bye", MULTIPART),
        "no last line end": (form(FILE)[:-2], MULTIPART),
        "no file name": (form(('name="file"', PHOTO)), MULTIPART),
        "only a type": (form(('name="inputs"\r\ncontent-type: image/jpeg', PHOTO)), MULTIPART),
        "filename*": (form(("name=inputs; filename*=utf-8''%C3%A9.jpg", PHOTO)), MULTIPART),
        "empty fields": (form(FILE, ('name="more"; filename=""', b""), ("name=parameters", b"")), MULTIPART),
        "base64": (
            form((FILE[0] + "\r\nContent-Transfer-Encoding: BASE64", base64.encodebytes(PHOTO))),
            MULTIPART,
        ),
        "a compressed form": (gzip.compress(form(FILE)), MULTIPART, "gzip"),
        "compressed bytes": (gzip.compress(PHOTO), "image/jpeg", "gzip"),
    }
)
def test_an_upload_arrives_unchanged(gateway, case):
    assert post(gateway, *case).json() == SEEN


@by_name(
    {
        "no NaN or Infinity": (json.dumps({"inputs": [float("nan")]}).encode(),),
        "JSON has no NaN": (b'{"inputs": 1, "parameters": {"a": -Infinity}}',),
        "half of a surrogate pair": (json.dumps({"inputs": "cut \ud83d"}).encode(),),
        "a surrogate pair": (json.dumps({"inputs": ["\ud83d and more words", "b" * 50]}).encode(),),
        "middle of an emoji": (json.dumps({"inputs": "\ude00"}).encode(),),
        "key 'inputs' twice": (b'{"inputs": "a", "\\u0069nputs": "b"}',),
        "the key 'inputs' twice": (b'{"inputs":0,"inputs":1}',),
        "key 'k' twice": (b'{"inputs": "a", "parameters": {"k": 1, "k": 2}}',),
        "'inputs' or 'parameters' twice": (b'{"inputs": 1, "inputs": "%b"}' % (b"a" * 2**20),),
        "send one object": (b'{"inputs": "a"}\n{"inputs": "b"}\n',),
        "cmd.exe does not take single quotes": (b"'{inputs:", FORM),
        "shell has removed the double quotes": (b"'{inputs:a}'", FORM),
        "has removed the double quotes": (b"{inputs: a}", FORM),
        "kept the backslashes": (rb"{\"inputs\": \"a\"}", FORM),
        "plain double quotes": ("{“inputs”: “a”}".encode(),),
        "in lower case": (b'{"inputs": True}',),
        "no comments": (b'{"inputs": 1 // one\n}',),
        "JSON has no comments": (b"// a request\n" + CLEAN, FORM),
        "Markdown fence": (b"```json\n%b\n```" % CLEAN, FORM),
        "32 semicolons": (form(("name=file" + "; a" * 1000, PHOTO)), MULTIPART),
        "trailing comma": (b'{"inputs": [1,]}',),
        "a line break or a tab": (b'{"inputs": "a\nb"}',),
        "a backslash": (rb'{"inputs": "C:\Users"}',),
        "encoded twice": (json.dumps(TEXT).encode(),),
        "out of range": (b'{"inputs": 1, "parameters": {"a": 1e999}}',),
        "URL-encoded": (b"inputs=a&inputs=b", FORM),
        "not UTF-8 (byte 16)": (TEXT.encode("cp1252"),),
        "seems to be UTF-16": (TEXT.encode("utf-16")[:-1],),
        "add the header Content-Encoding": (gzip.compress(CLEAN),),
        "gzip body was cut short": (gzip.compress(CLEAN)[:-5], JSON, "gzip"),
        "gzip body is damaged": (gzip.compress(CLEAN)[:-8] + bytes(8), JSON, "gzip"),
        "labelled JSON": (form(FILE),),
        "no closing boundary": (form(FILE, FILE)[:-100], MULTIPART),
        "it is cut short": (form(FILE).rstrip().removesuffix(b"--") + b"\r\n", MULTIPART),
        "may be meant as text": (form(("name=inputs", b'[\n  "a"\n]')), MULTIPART),
        "CR LF": (form(FILE).replace(b"\r\n", b"\n"), MULTIPART),
        "mixes files and texts": (form(FILE, ("name=inputs", b"a")), MULTIPART),
        "as text or as JSON": (form(("name=inputs", b'["a"]')), MULTIPART),
        "'top_k' is not a file": (form(FILE, ("name=top_k", b"1")), MULTIPART),
        "'parameters' twice": (form(FILE, ("name=parameters", b"{}"), ("name=parameters", b"1")), MULTIPART),
    }
)
def test_a_broken_or_ambiguous_body_is_refused_with_the_cause(gateway, case, request):
    status, _, message = refusal(post(gateway, *case))
    assert status == 400
    assert request.node.callspec.id in message


def test_an_unknown_compression_or_charset_is_a_415(gateway):
    assert refusal(post(gateway, CLEAN, JSON, "br"))[:2] == (415, "unsupported_encoding")
    assert refusal(post(gateway, CLEAN, JSON, "gzip, gzip"))[:2] == (415, "unsupported_encoding")
    assert "'punycode' is unknown" in refusal(post(gateway, b'{"\xe9', f"{JSON}; charset=punycode"))[2]


@pytest.mark.parametrize("body", [b"plain words", b"[1, 2]", b"\0\0\0{ftyp", b"'{quoted}'", b"a=1"])
def test_bytes_that_only_resemble_json_stay_bytes(gateway, body):
    assert post(gateway, body, FORM).json()["sent"] == hashlib.sha256(body).hexdigest()


def test_a_caller_that_expects_100_continue_gets_it(gateway):
    with gateway.connect(head("/models/echo", len(CLEAN), "Expect: 100-Continue")) as caller:
        assert caller.response().status_code == 100
        caller.sendall(CLEAN)
        assert caller.response().json() == ANSWER


def test_an_offer_of_http2_is_declined_and_the_body_kept(gateway):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    with gateway.connect(request(CLEAN, "/models/echo", *offer) * 2) as caller:
        assert [caller.response().json(), caller.response().json()] == [ANSWER] * 2


def test_a_query_that_could_be_misread_is_refused(gateway):
    assert "not UTF-8" in refusal(gateway.post("/embed-text?text=caf%E9"))[2]
    assert "'text' twice" in refusal(gateway.post("/embed-text?text=a&text=b"))[2]
    assert "takes no body" in refusal(gateway.post("/embed-text?text=a", content=iter([b"{}"])))[2]


def test_truncated_inputs_are_named_in_a_header_of_bounded_size(gateway):
    def header(response):
        assert response.status_code == 200
        return response.headers.get("batchyard-truncated")

    assert header(gateway.ask(["whole"], "echo")) is None
    assert header(gateway.ask("cut", "echo")) == header(gateway.post("/embed-text?text=cut")) == "0"
    assert header(gateway.ask(["cut", "whole", "cut"], "echo")) == "0, 2"
    assert header(gateway.ask(["cut"] * 350, "echo")).endswith(", 98, 99, +250")


def test_nothing_that_a_caller_gets_wrong_is_logged(gateway):
    before = gateway.log()
    assert post(gateway, b"--b\r\nforged\x1b line\r\n\r\n", MULTIPART).status_code == 400
    assert post(gateway, b"--bforged\r\n--b\r\n", MULTIPART).status_code == 400
    assert refusal(gateway.get("/forged%0Aline"))[0] == refusal(gateway.ask(1, "forged%0Aline"))[0] == 404
    for sent in (
        b"forged\r\n\r\n",
        head("/a b"),
        head("/models/echo", None, "Transfer-Encoding: chunked") + b"z",
    ):
        with gateway.connect(sent) as caller:
            response = caller.response()
        assert "not valid HTTP/1.1" in refusal(response)[2]
        assert "x-request-id" in response.headers
    outcome = r".* gateway \[\w+\]: (echo: 400 malformed_request|no model: 404 unknown_model) in \d+ ms\n"
    assert re.sub(outcome, "", gateway.log().removeprefix(before)) == "", "only outcomes are logged"
