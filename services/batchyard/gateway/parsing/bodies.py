"""Makes a call of a body, be it JSON, raw media or a form. It raises only errors for the caller."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from batchyard.errors import MalformedRequest, TooLarge
from batchyard.gateway.budget import ITEM_BYTES, VALUE_BYTES
from batchyard.gateway.dispatch.inflight import InferenceRequest, ItemInput
from batchyard.gateway.http.uploads import too_large
from batchyard.gateway.parsing import forms, jsontext, outline
from batchyard.gateway.parsing.codings import GZIP_MAGIC
from batchyard.gateway.parsing.jsontext import SHAPE
from batchyard.settings import Settings

MAX_PARAMETER_VALUES = 1_000_000
SPARE_PARTS = 8
"""What a form may hold besides its inputs."""

_COMPARABLE_BYTES = 2**20
"""The longest body that is parsed again to find a key that it has twice."""
_MEDIA = ("image/", "audio/", "video/", "application/octet-stream")
_UPLOAD = "with curl, write -F file=@PATH"
_OBJECT = re.compile(r"""\s*(?:\{|(?:'|(?:```|//|#).*\n\s*)\{\s*\\?"?(?:inputs|parameters)\b)""")
"""Also one of our bodies behind a shell's quote, a Markdown fence or a comment, which is no one's media."""
_WIDE_OBJECT = re.compile(r'\ufeff?\s*\{\s*"')
_LIST_OR_OBJECT = re.compile(rb'\s*[\[{]\s*"')
_URL_ENCODED = re.compile(rb"(?:inputs|parameters)(?:=|\[|%5B)|%7B(?:\+|%20|%0A)*%22", re.IGNORECASE)


class Parsed(NamedTuple):
    """What a body comes to."""

    call: InferenceRequest
    nbytes: int
    """About what the call takes until it is answered."""
    stream: bool = False


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    inputs: msgspec.Raw
    parameters: msgspec.Raw = msgspec.Raw()
    stream: bool | msgspec.UnsetType | None = msgspec.UNSET
    options: msgspec.Raw = msgspec.Raw()
    """Of Hugging Face's older clients. They ask to wait for a load and for no cache, which always holds."""
    # Parameters that InferenceClient.feature_extraction puts at the top level
    normalize: msgspec.Raw = msgspec.Raw()
    truncate: msgspec.Raw = msgspec.Raw()
    truncation_direction: msgspec.Raw = msgspec.Raw()
    prompt_name: msgspec.Raw = msgspec.Raw()
    dimensions: msgspec.Raw = msgspec.Raw()
    encoding_format: msgspec.Raw = msgspec.Raw()


T = TypeVar("T")

_AT_THE_TOP = _Body.__struct_fields__[4:]

_bodies = msgspec.json.Decoder(_Body)
_lists = msgspec.json.Decoder(list[msgspec.Raw])
_objects = msgspec.json.Decoder(dict[str, Any])


def parse(body: bytes, content_type: str, settings: Settings) -> Parsed:
    """Clients label bodies carelessly: `curl -d` calls everything a form. So the content decides too."""
    kind, options = forms.with_options(content_type.encode("latin-1"))
    if not body:
        raise MalformedRequest(f"the body is empty: {SHAPE}, or a file's bytes")
    if kind == "multipart/form-data":
        parts = forms.split(body, options.get(b"boundary", b""), settings.max_items + SPARE_PARTS)
        return _from_form(parts, settings)
    if kind.endswith("json") or (not kind.startswith(_MEDIA) and _starts_as_json(body)):
        return _from_json(body, options.get(b"charset", b"").decode("latin-1"), settings)
    if kind == "application/x-www-form-urlencoded" and _URL_ENCODED.match(body[:100]):
        raise MalformedRequest(f"the body is URL-encoded: {SHAPE} as JSON. In Python, write json= for data=")
    return call_of([body], False, b"", settings)


def _starts_as_json(body: bytes) -> bool:
    encoding = json.detect_encoding(body)
    start = body[:1024].decode(encoding, errors="replace")
    return bool((_OBJECT if encoding.startswith("utf-8") else _WIDE_OBJECT).match(start))


def read_fields(
    body: bytes, content_type: str, decoder: "msgspec.json.Decoder[T]", shape: str, settings: Settings
) -> T:
    """The JSON of another protocol, whose form `shape` describes."""
    if not body:
        raise MalformedRequest(f"the body is empty: {shape}")
    _, options = forms.with_options(content_type.encode("latin-1"))
    text = _as_json(body, options.get(b"charset", b"").decode("latin-1"), settings)
    if outline.count_values(text) > (most := most_values(settings)):
        raise TooLarge(f"the JSON may hold {most} values: send fewer, or send tensors in binary")
    fields = jsontext.decode(decoder, text, "the body", shape)
    if len(text) <= _COMPARABLE_BYTES // 16:
        jsontext.refuse_rival_keys(text, "the body")
    return fields


def most_values(settings: Settings) -> int:
    """Of those that the gateway makes objects of. Each takes many times its size as text."""
    return max(MAX_PARAMETER_VALUES, settings.max_body_bytes // 16)


def _as_json(body: bytes, charset: str, settings: Settings) -> bytes:
    if body.startswith(GZIP_MAGIC):
        raise MalformedRequest("the body is compressed: add the header Content-Encoding: gzip")
    if forms.starts_as_form(body):
        raise MalformedRequest("the body is a form, but is labelled JSON: let the client set Content-Type")
    text = jsontext.as_utf8(body, charset, "the body")
    if len(text) > settings.max_body_bytes:
        raise too_large(settings.max_body_bytes, " as UTF-8")
    return text


def _from_json(body: bytes, charset: str, settings: Settings) -> Parsed:
    text = _as_json(body, charset, settings)
    fields = jsontext.decode(_bodies, text, "the body")
    inputs, parameters = bytes(fields.inputs), bytes(fields.parameters)
    # Any quotes but those of the two values and their keys belong to another field.
    keys = 2 if parameters else 1
    if quotes := text.count(b'"') - inputs.count(b'"') - parameters.count(b'"') - 2 * keys:
        parameters = _with_other_fields(text, fields, quotes)
    if not inputs.startswith(b"["):
        return call_of([msgspec.Raw(inputs)], False, parameters, settings, stream=bool(fields.stream))
    if fields.stream:
        raise MalformedRequest("a stream takes one input, and not a list: send each in a request of its own")
    if outline.is_longer(inputs, settings.max_items):
        raise too_many(settings)
    return call_of([*_lists.decode(inputs)], True, parameters, settings)


def _with_other_fields(text: bytes, fields: _Body, quotes: int) -> bytes:
    """The parameters, with those from the top level. `quotes` counts those outside the two main fields."""
    others = {name: bytes(value) for name in ("options", *_AT_THE_TOP) if (value := getattr(fields, name))}
    keys = len(others) + (fields.stream is not msgspec.UNSET)
    if quotes != 2 * keys + sum(value.count(b'"') for value in others.values()):  # a field was overwritten
        if len(text) > _COMPARABLE_BYTES:
            raise MalformedRequest("the body has the key 'inputs' or 'parameters' twice, or another")
        jsontext.refuse_rival_keys(text, "the body")
    parameters = bytes(fields.parameters)
    added = [
        b'"%b":%b' % (name.encode(), others[name])
        for name in _AT_THE_TOP
        if others.get(name, b"null") != b"null"
    ]
    if not added or (parameters not in (b"", b"null") and not parameters.startswith(b"{")):
        return parameters
    own = parameters[1:-1].strip() if parameters.startswith(b"{") else b""
    return b"{%b}" % b",".join([own, *added] if own else added)


def _from_form(parts: list[forms.Part], settings: Settings) -> Parsed:
    """Each file is an input, and so is each text named `inputs`. A part named `parameters` is JSON."""
    inputs: list[ItemInput] = []
    parameters = set()
    for part in parts:
        what = f"the part {part.name[:80]!r}"
        if part.name == "parameters":
            parameters.add(jsontext.as_utf8(part.content, part.charset, what))
        elif part.filename == b"" and not part.content:
            continue  # a browser's file field that was left empty
        elif _is_file(part):
            inputs.append(part.content)
        elif part.name != "inputs":
            raise MalformedRequest(
                f"{what} is not a file: {_UPLOAD}. Text goes in a part 'inputs', and options in 'parameters'"
            )
        else:
            text = jsontext.as_text(part.content, part.charset, what)
            if part.kind.endswith("json") or _LIST_OR_OBJECT.match(text):
                raise MalformedRequest(
                    f"{what} may be meant as text or as JSON: {SHAPE} as the body, not a form"
                )
            inputs.append(msgspec.Raw(msgspec.json.encode(text.decode())))
    if not inputs:
        raise MalformedRequest(f"the form holds no file: {_UPLOAD}")
    if len(set(map(type, inputs))) > 1:
        raise MalformedRequest("the form mixes files and texts: send each kind in a request of its own")
    if len(inputs) > settings.max_items:
        raise too_many(settings)
    if len(parameters) > 1:
        raise MalformedRequest("the form has the part 'parameters' twice, with different values")
    return call_of(inputs, len(inputs) > 1, b"".join(parameters), settings)


def _is_file(part: forms.Part) -> bool:
    """Some clients give an upload no file name."""
    if part.filename is not None or part.kind.startswith(_MEDIA):
        return True
    return part.name != "inputs" and jsontext.first_not_utf8(part.content) is not None


def too_many(settings: Settings) -> TooLarge:
    return TooLarge(f"a request may hold {settings.max_items} inputs: send them in several")


def call_of_values(
    values: Sequence[object], is_list: bool, parameters: Mapping[str, object], settings: Settings
) -> Parsed:
    """For inputs that a protocol has already decoded. Bytes are media."""
    if len(values) > settings.max_items:
        raise too_many(settings)
    inputs = [each if isinstance(each, bytes) else msgspec.Raw(msgspec.json.encode(each)) for each in values]
    return call_of(inputs, is_list, msgspec.json.encode(parameters), settings)


def call_of(
    inputs: list[ItemInput], is_list: bool, parameters: bytes, settings: Settings, *, stream: bool = False
) -> Parsed:
    """Every call is made here, within the limits on its size. `parameters` is JSON, or empty."""
    nbytes = sum(map(len, inputs))
    if nbytes > settings.max_body_bytes:
        raise too_large(settings.max_body_bytes, " as JSON")
    nbytes += len(inputs) * ITEM_BYTES
    if parameters in (b"", b"null", b"{}"):
        return Parsed(InferenceRequest(inputs, is_list, {}), nbytes, stream)
    values = outline.count_values(parameters)
    if values > MAX_PARAMETER_VALUES:
        raise TooLarge(f"the parameters may hold {MAX_PARAMETER_VALUES} values: put large data in the inputs")
    parsed = jsontext.decode(_objects, parameters, "'parameters'")
    copies = len(inputs) * len(msgspec.json.encode(parsed))
    if is_list and copies > settings.max_body_bytes:
        raise TooLarge(
            f"each input carries the parameters, and all copies may have {settings.max_body_bytes} bytes"
        )
    if parameters.count(b":") > len(parsed):  # else no key can have been overwritten
        jsontext.refuse_rival_keys(parameters, "'parameters'")
    return Parsed(InferenceRequest(inputs, is_list, parsed), nbytes + copies + values * VALUE_BYTES, stream)
