"""Makes a call of a body, be it JSON, raw media or a form. It raises only errors for the caller."""

import json
import re
from typing import Any, NamedTuple

import msgspec

from batchyard.errors import MalformedRequest, TooLarge
from batchyard.gateway import forms, jsontext, outline
from batchyard.gateway.attempts import Call, Input
from batchyard.gateway.budget import ITEM_BYTES, VALUE_BYTES
from batchyard.gateway.jsontext import SHAPE
from batchyard.gateway.uploads import GZIP_MAGIC, too_large
from batchyard.settings import Settings

MAX_PARAMETER_VALUES = 1_000_000
SPARE_PARTS = 8
"""What a form may hold besides its inputs."""

_COMPARABLE_BYTES = 2**20
_MEDIA = ("image/", "audio/", "video/", "application/octet-stream")
_UPLOAD = "with curl, write -F file=@PATH"
_OBJECT = re.compile(r"""\s*(?:\{|(?:'|(?:```|//|#).*\n\s*)\{\s*\\?"?(?:inputs|parameters)\b)""")
"""Also one of our bodies behind a shell's quote, a Markdown fence or a comment, which is no one's media."""
_WIDE_OBJECT = re.compile(r'\ufeff?\s*\{\s*"')
_LIST_OR_OBJECT = re.compile(rb'\s*[\[{]\s*"')
_URL_ENCODED = re.compile(rb"(?:inputs|parameters)(?:=|\[|%5B)|%7B(?:\+|%20|%0A)*%22", re.IGNORECASE)


class Parsed(NamedTuple):
    call: Call
    nbytes: int
    """About what the call takes until it is answered."""


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    inputs: msgspec.Raw
    parameters: msgspec.Raw = msgspec.Raw()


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
    return _call([body], False, b"", settings)


def _starts_as_json(body: bytes) -> bool:
    encoding = json.detect_encoding(body)
    start = body[:1024].decode(encoding, errors="replace")
    return bool((_OBJECT if encoding.startswith("utf-8") else _WIDE_OBJECT).match(start))


def _from_json(body: bytes, charset: str, settings: Settings) -> Parsed:
    if body.startswith(GZIP_MAGIC):
        raise MalformedRequest("the body is compressed: add the header Content-Encoding: gzip")
    if forms.starts_as_form(body):
        raise MalformedRequest("the body is a form, but is labelled JSON: let the client set Content-Type")
    text = jsontext.as_utf8(body, charset, "the body")
    if len(text) > settings.max_body_bytes:
        raise too_large(settings.max_body_bytes, " as UTF-8")
    fields = jsontext.decode(_bodies, text, "the body")
    inputs, parameters = bytes(fields.inputs), bytes(fields.parameters)
    # Any quotes but those of the two values and their keys belong to a field that was overwritten.
    if text.count(b'"') != inputs.count(b'"') + parameters.count(b'"') + (4 if parameters else 2):
        if len(text) > _COMPARABLE_BYTES:
            raise MalformedRequest("the body has the key 'inputs' or 'parameters' twice")
        jsontext.refuse_rival_keys(text, "the body")
    if not inputs.startswith(b"["):
        return _call([msgspec.Raw(inputs)], False, parameters, settings)
    if outline.is_longer(inputs, settings.max_items):
        raise _too_many(settings)
    return _call([*_lists.decode(inputs)], True, parameters, settings)


def _from_form(parts: list[forms.Part], settings: Settings) -> Parsed:
    """Each file is an input, and so is each text named `inputs`. A part named `parameters` is JSON."""
    inputs: list[Input] = []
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
        raise _too_many(settings)
    if len(parameters) > 1:
        raise MalformedRequest("the form has the part 'parameters' twice, with different values")
    return _call(inputs, len(inputs) > 1, b"".join(parameters), settings)


def _is_file(part: forms.Part) -> bool:
    """Some clients give an upload no file name."""
    if part.filename is not None or part.kind.startswith(_MEDIA):
        return True
    return part.name != "inputs" and jsontext.first_not_utf8(part.content) is not None


def _too_many(settings: Settings) -> TooLarge:
    return TooLarge(f"a request may hold {settings.max_items} inputs: send them in several")


def _call(inputs: list[Input], is_list: bool, parameters: bytes, settings: Settings) -> Parsed:
    nbytes = sum(map(len, inputs))
    if nbytes > settings.max_body_bytes:
        raise too_large(settings.max_body_bytes, " as JSON")
    nbytes += len(inputs) * ITEM_BYTES
    if parameters in (b"", b"null", b"{}"):
        return Parsed(Call(inputs, is_list, {}), nbytes)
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
    return Parsed(Call(inputs, is_list, parsed), nbytes + copies + values * VALUE_BYTES)
