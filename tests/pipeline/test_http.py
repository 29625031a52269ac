"""Checks bodies as clients send them, the errors for bad ones, and the routes that run no model."""

import asyncio
import codecs
import hashlib

import aiohttp
import pytest

from tests.stacks import refusal

PHOTO = b"\xff\xd8\xff" + bytes(range(256)) * 300
DIGEST = hashlib.sha256(PHOTO).hexdigest()
FORM = "application/x-www-form-urlencoded"


def post(stack, body, kind):
    return stack.post("/models/probe", content=body, headers={"content-type": kind} if kind else {})


@pytest.mark.parametrize(
    "kind", ["application/json", "Application/JSON; charset=utf-8", "text/plain", FORM, None]
)
@pytest.mark.parametrize("start", [b"", b" \r\n", codecs.BOM_UTF8])
def test_json_is_read_whatever_its_label(stack, kind, start):
    assert post(stack, start + b'{"inputs" : [ "a" ], "parameters": null}', kind).json()[0]["say"] == "a"


@pytest.mark.parametrize("kind", ["image/jpeg", "image/x-image", "application/octet-stream", FORM, None])
def test_raw_bytes_arrive_unchanged(stack, kind):
    assert post(stack, PHOTO, kind).json()["say"] == DIGEST


def test_a_form_holds_one_file_or_a_list_of_them(stack):
    one = stack.post("/models/probe", files={"file": PHOTO}, data={"parameters": '{"b": 5}'}).json()
    assert (one["say"], one["parameters"]["b"]) == (DIGEST, 5)
    two = stack.post("/models/probe", files=[("file", b"first"), ("file", PHOTO)]).json()
    assert [each["say"] == DIGEST for each in two] == [False, True]


@pytest.mark.parametrize(
    ("body", "kind", "cause"),
    [
        (b'{"inputs": "a"', "application/json", "not valid JSON: Input data was truncated"),
        (b"{'inputs': 'a'}", FORM, "not valid JSON: object keys must be strings (byte 1)"),
        (b'{"inputs": "caf\xe9"}', "application/json", "not UTF-8 (byte 15)"),
        (b"", "application/json", "the body is empty"),
        (b'["a"]', "application/json", "Expected `object`, got `array`"),
        (b"{}", "application/json", "missing required field `inputs`"),
        (b'{"inputs": "a", "steam": true}', "application/json", "unknown field `steam`"),
        (b'{"inputs": "a", "parameters": 1}', "application/json", "'parameters' has the wrong shape"),
        (b'{"inputs": ' + b"[" * 100_000, "application/json", "nested too deeply"),
        (b"rubbish", "multipart/form-data", "the form cannot be read"),
        (b"rubbish", "multipart/form-data; boundary=b", "the form cannot be read"),
        (b"--b--\r\n", "multipart/form-data; boundary=b", "the form holds no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused_with_the_cause(stack, body, kind, cause):
    status, code, message = refusal(post(stack, body, kind))
    assert (status, code) == (400, "malformed_request")
    assert cause in message
    assert stack.answer("next")["say"] == "next"


def test_a_files_name_in_place_of_the_file_is_refused(stack):
    assert "-F file=@PATH" in refusal(stack.post("/models/probe", files={"file": (None, "cat.jpg")}))[2]


def test_limits_are_named(stack):
    too_long = (413, "too_large", "a body may have 2000000 bytes: send fewer or smaller inputs")
    assert refusal(post(stack, bytes(2_000_001), None)) == too_long
    assert refusal(post(stack, iter([bytes(1_000_001)] * 2), None)) == too_long
    assert post(stack, bytes(2_000_000), None).status_code == 200
    assert refusal(stack.ask([1] * 1001))[2] == "a request may hold 1000 inputs: send them in several"
    assert "carries the parameters" in refusal(stack.ask([1] * 1000, parameters={"a": "a" * 2000}))[2]


def test_an_unknown_model_is_a_404_with_a_hint(stack):
    expected = (404, "unknown_model", "there is no model 'probes': did you mean 'probe'?")
    assert refusal(stack.ask(1, "probes")) == refusal(stack.get("/models/probes")) == expected


def test_other_mistakes_have_the_same_shape(stack):
    assert refusal(stack.get("/nowhere"))[:2] == (404, "not_found")
    assert refusal(stack.get("/embed-text"))[:2] == (405, "method_not_allowed")
    assert refusal(stack.post("/embed-text"))[2] == "the query parameter 'text': Field required"
    assert refusal(stack.post("/embed-text?text=a"))[:2] == (404, "unknown_model")
    assert refusal(stack.post("/embed-text?text=a&model=probe"))[2] == "the model 'probe' does not embed text"


def test_models_are_listed_with_their_state(stack):
    hasty, probe = stack.get("/models").json()["models"]
    assert hasty["name"] == "hasty"
    assert probe == stack.info("org/Probe")
    assert probe == {
        "name": "probe",
        "aliases": ["org/Probe"],
        "task": None,
        "pool": "probe",
        "state": "loaded",
        "error": None,
        "engine": None,
        "engine_reason": None,
        "optimizing": False,
        "memory_bytes": 1024,
        "base": None,
        "base_memory_bytes": None,
        "queued": 0,
        "loads": 1,
        "revision": stack.ask(1).headers["batchyard-revision"],
        "rollout": None,
    }


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/docs", "/openapi.json", "/nowhere"])
def test_every_answer_has_an_id_and_timing(stack, path):
    first, second = stack.get(path), stack.get(path)
    assert first.status_code == (404 if path == "/nowhere" else 200)
    assert first.headers["x-request-id"] != second.headers["x-request-id"]
    assert first.headers["server-timing"].startswith("total;dur=")


def test_a_callers_request_id_is_kept_only_if_it_is_plain(stack):
    assert stack.get("/healthz", headers={"x-request-id": "trace-1"}).headers["x-request-id"] == "trace-1"
    assert stack.get("/healthz", headers={"x-request-id": "a <b>"}).headers["x-request-id"].isalnum()


def test_what_would_have_no_effect_is_refused(stack):
    assert "unknown query parameter 'top_k'" in refusal(stack.post("/models/probe?top_k=1", content=PHOTO))[2]
    assert "takes text and model" in refusal(stack.post("/embed-text?text=a&modle=probe"))[2]
    assert "takes no body" in refusal(stack.post("/embed-text?text=a", json={}))[2]
    hurried = stack.post("/models/probe", content=PHOTO, headers={"Batchyard-Timeuot": "1"})
    assert refusal(hurried) == (400, "malformed_request", "the header batchyard-timeuot is not supported")


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("Batchyard-Priority", "urgent"),
        *(("Batchyard-Timeout", each) for each in ("0", "-1", "nan", "5s", "")),
    ],
)
def test_a_header_with_a_wrong_value_is_named(stack, header, value):
    status, _, message = refusal(stack.ask(1, headers={header: value}))
    assert (status, message.startswith(f"{header} must be")) == (400, True)


def test_hundreds_of_callers_of_an_unknown_model_share_few_connections_to_redis(stack):
    async def statuses():
        async with aiohttp.ClientSession(
            str(stack.base_url), connector=aiohttp.TCPConnector(limit=0)
        ) as session:
            calls = (session.post(f"/models/{name}", json={"inputs": 1}) for name in ["typo", "probe"] * 300)
            return [response.status for response in await asyncio.gather(*calls)]

    assert asyncio.run(statuses()) == [404, 200] * 300
    (gateway,) = stack.children("gateway")
    assert len(gateway.net_connections("unix")) < 40
