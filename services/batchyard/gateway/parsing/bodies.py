"""Parses a body that holds JSON, raw media or a form. Any fault in it is reported as a 4xx error."""

import json
import re
from typing import NamedTuple, TypeVar

import msgspec

from batchyard.errors import MalformedRequest, TooLarge
from batchyard.gateway.parsing import forms, json_scan, json_text
from batchyard.gateway.parsing.compression import GZIP_MAGIC
from batchyard.gateway.parsing.json_text import USAGE
from batchyard.gateway.parsing.limits import body_too_large, build_request, max_json_values, too_many_inputs
from batchyard.gateway.requests import InferenceRequest, ItemInput
from batchyard.settings import Settings

SPARE_PARTS = 8
"""How many parts a form may have besides its inputs."""

_MAX_REPARSED_BYTES = 2**20
"""The size of the longest body that is parsed a second time, to look for a repeated key."""
_MAX_UNCOUNTED_BYTES = 128
"""How much of a body each input may keep in memory besides itself, such as commas and indentation."""
_MEDIA = ("image/", "audio/", "video/", "application/octet-stream")
_UPLOAD_ADVICE = "with curl, write -F file=@PATH"
_OBJECT = re.compile(r"""\s*(?:\{|(?:'|(?:```|//|#).*\n\s*)\{\s*\\?"?(?:inputs|parameters)\b)""")
"""This also matches our JSON after a shell's quote, a Markdown fence or a comment, which cannot be media."""
_WIDE_OBJECT = re.compile(r'\ufeff?\s*\{\s*"')
_LIST_OR_OBJECT = re.compile(rb'\s*[\[{]\s*"')
_URL_ENCODED = re.compile(rb"(?:inputs|parameters)(?:=|\[|%5B)|%7B(?:\+|%20|%0A)*%22", re.IGNORECASE)


class ParsedBody(NamedTuple):
    request: InferenceRequest
    wants_stream: bool = False


class _NativeBody(msgspec.Struct, forbid_unknown_fields=True):
    inputs: msgspec.Raw
    parameters: msgspec.Raw = msgspec.Raw()
    stream: bool | msgspec.UnsetType | None = msgspec.UNSET
    options: msgspec.Raw = msgspec.Raw()
    """This is ignored. Hugging Face's older clients ask here to wait for a load and to use no cache."""
    # InferenceClient.feature_extraction puts these parameters at the top level.
    normalize: msgspec.Raw = msgspec.Raw()
    truncate: msgspec.Raw = msgspec.Raw()
    truncation_direction: msgspec.Raw = msgspec.Raw()
    prompt_name: msgspec.Raw = msgspec.Raw()
    dimensions: msgspec.Raw = msgspec.Raw()
    encoding_format: msgspec.Raw = msgspec.Raw()


T = TypeVar("T")

_TOP_LEVEL_PARAMETERS = _NativeBody.__struct_fields__[4:]

_bodies = msgspec.json.Decoder(_NativeBody)
_lists = msgspec.json.Decoder(list[msgspec.Raw])


def parse(body: bytes, content_type: str, settings: Settings) -> ParsedBody:
    """Parse a body of the native API.

    The content decides the format along with the Content-Type, because `curl -d` calls everything a form.
    """
    kind, options = forms.parse_header(content_type.encode("latin-1"))
    if not body:
        raise MalformedRequest(f"the body is empty: {USAGE}, or a file's bytes")
    if kind == "multipart/form-data":
        parts = forms.split(body, options.get(b"boundary", b""), settings.max_items + SPARE_PARTS)
        return ParsedBody(_from_form(parts, settings))
    if kind.endswith("json") or (not _is_media_type(kind) and _starts_as_json(body)):
        return _from_json(body, options.get(b"charset", b"").decode("latin-1"), settings)
    if kind == "application/x-www-form-urlencoded" and _URL_ENCODED.match(body[:100]):
        raise MalformedRequest(f"the body is URL-encoded: {USAGE} as JSON. In Python, write json= for data=")
    return ParsedBody(build_request([body], False, b"", settings))


def is_media(content_type: str) -> bool:
    """Return whether `parse` takes a body of this Content-Type as one file, without looking into it."""
    kind, _ = forms.parse_header(content_type.encode("latin-1"))
    return _is_media_type(kind)


def _is_media_type(kind: str) -> bool:
    return kind.startswith(_MEDIA) and not kind.endswith("json")


def _starts_as_json(body: bytes) -> bool:
    encoding = json.detect_encoding(body)
    start = body[:1024].decode(encoding, errors="replace")
    return bool((_OBJECT if encoding.startswith("utf-8") else _WIDE_OBJECT).match(start))


def parse_json(
    body: bytes, content_type: str, decoder: "msgspec.json.Decoder[T]", usage: str, settings: Settings
) -> T:
    """Decode the JSON body of another protocol. `usage` tells the caller what to send instead."""
    if not body:
        raise MalformedRequest(f"the body is empty: {usage}")
    _, options = forms.parse_header(content_type.encode("latin-1"))
    text = _json_as_utf8(body, options.get(b"charset", b"").decode("latin-1"), settings)
    if json_scan.count_values(text) > (limit := max_json_values(settings)):
        raise TooLarge(f"the JSON may hold {limit} values: send fewer, or send tensors in binary")
    fields = json_text.decode(decoder, text, "the body", usage)
    if len(text) <= _MAX_REPARSED_BYTES // 16:
        json_text.reject_conflicting_keys(text, "the body")
    return fields


def _json_as_utf8(body: bytes, charset: str, settings: Settings) -> bytes:
    if body.startswith(GZIP_MAGIC):
        raise MalformedRequest("the body is compressed: add the header Content-Encoding: gzip")
    if forms.starts_as_form(body):
        raise MalformedRequest("the body is a form, but is labelled JSON: let the client set Content-Type")
    text = json_text.as_utf8(body, charset, "the body")
    if len(text) > settings.max_body_bytes:
        raise body_too_large(settings.max_body_bytes, " as UTF-8")
    return text


def _from_json(body: bytes, charset: str, settings: Settings) -> ParsedBody:
    text = _json_as_utf8(body, charset, settings)
    fields = json_text.decode(_bodies, text, "the body")
    inputs, parameters = memoryview(fields.inputs), bytes(fields.parameters)
    if quotes := _count_other_quotes(text, inputs, parameters):
        parameters = _merge_top_level_parameters(text, fields, quotes)
    is_list = inputs[0] == ord("[")
    if is_list and fields.stream:
        raise MalformedRequest("a stream takes one input, and not a list: send each in a request of its own")
    if is_list and json_scan.is_longer(inputs, settings.max_items):
        raise too_many_inputs(settings)
    views = _lists.decode(inputs) if is_list else [fields.inputs]
    # A view keeps the whole text in memory, and the budget counts only the inputs.
    is_mostly_inputs = len(text) - sum(map(len, views)) <= _MAX_UNCOUNTED_BYTES * len(views) + len(text) // 64
    kept: list[ItemInput] = [*views] if is_mostly_inputs else [each.copy() for each in views]
    return ParsedBody(build_request(kept, is_list, parameters, settings), bool(fields.stream))


def _count_other_quotes(text: bytes, inputs: memoryview, parameters: bytes) -> int:
    """Count the quotes of the body's other fields, which is a cheap way to learn whether it has any."""
    frame = b'{"inputs":,"parameters":}' if parameters else b'{"inputs":}'
    if len(text) - len(inputs) - len(parameters) - len(frame) < len(b',"inputs":0'):  # No field is shorter.
        return 0
    known = json_scan.count(inputs, b'"') + parameters.count(b'"') + frame.count(b'"')
    return json_scan.count(text, b'"') - known


def _merge_top_level_parameters(text: bytes, fields: _NativeBody, quotes: int) -> bytes:
    """Return all the parameters as JSON. `quotes` counts the quotes outside `inputs` and `parameters`."""
    others = {
        name: bytes(value) for name in ("options", *_TOP_LEVEL_PARAMETERS) if (value := getattr(fields, name))
    }
    keys = len(others) + (fields.stream is not msgspec.UNSET)
    if quotes != 2 * keys + sum(value.count(b'"') for value in others.values()):  # A key is repeated.
        if len(text) > _MAX_REPARSED_BYTES:
            raise MalformedRequest("the body has the key 'inputs' or 'parameters' twice, or another")
        json_text.reject_conflicting_keys(text, "the body")
    parameters = bytes(fields.parameters)
    added = [
        b'"%b":%b' % (name.encode(), others[name])
        for name in _TOP_LEVEL_PARAMETERS
        if others.get(name, b"null") != b"null"
    ]
    if not added or (parameters not in (b"", b"null") and not parameters.startswith(b"{")):
        return parameters
    own = parameters[1:-1].strip() if parameters.startswith(b"{") else b""
    return b"{%b}" % b",".join([own, *added] if own else added)


def _from_form(parts: list[forms.FormPart], settings: Settings) -> InferenceRequest:
    """Read a form. Each file is an input, and so is each text named `inputs`. `parameters` is JSON."""
    inputs: list[ItemInput] = []
    parameters = set()
    has_upload = any(part.content and _is_file(part) for part in parts if part.name != "parameters")
    for part in parts:
        what = f"the part {part.name[:80]!r}"
        if part.name == "parameters":
            parameters.add(json_text.as_utf8(part.content, part.charset, what))
        elif part.filename == b"" and not part.content:
            continue  # A browser sends this for a file field that was left empty.
        elif not part.content and not _is_file(part) and (part.name == "file" or has_upload):
            continue  # Swagger UI sends an empty text for each field that was left empty.
        elif _is_file(part):
            inputs.append(part.content)
        elif part.name != "inputs":
            raise MalformedRequest(
                f"{what} is not a file: {_UPLOAD_ADVICE}. "
                "Text goes in a part 'inputs', and options in 'parameters'"
            )
        else:
            text = json_text.as_text(part.content, part.charset, what)
            if part.media_type.endswith("json") or _LIST_OR_OBJECT.match(text):
                raise MalformedRequest(
                    f"{what} may be meant as text or as JSON: {USAGE} as the body, not a form"
                )
            inputs.append(msgspec.Raw(msgspec.json.encode(text.decode())))
    if not inputs:
        raise MalformedRequest(f"the form holds no file: {_UPLOAD_ADVICE}")
    if len(set(map(type, inputs))) > 1:
        raise MalformedRequest("the form mixes files and texts: send each kind in a request of its own")
    if len(inputs) > settings.max_items:
        raise too_many_inputs(settings)
    if len(parameters) > 1:
        raise MalformedRequest("the form has the part 'parameters' twice, with different values")
    return build_request(inputs, len(inputs) > 1, b"".join(parameters), settings)


def _is_file(part: forms.FormPart) -> bool:
    """Return whether a part is an upload. Some clients send one with no file name."""
    if part.filename is not None or part.media_type.startswith(_MEDIA):
        return True
    return part.name != "inputs" and json_text.first_not_utf8(part.content) is not None
