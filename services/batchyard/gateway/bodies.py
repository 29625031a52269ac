"""Reads a request's body as JSON, as raw media or as a form."""

import codecs
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from batchyard.errors import MalformedRequest, TooLarge
from batchyard.gateway.pipeline import Call, Input
from batchyard.settings import Settings

SHAPE = 'send {"inputs": …, "parameters": {…}}'


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    inputs: msgspec.Raw
    parameters: dict[str, Any] | None = None


_bodies = msgspec.json.Decoder(_Body)
_lists = msgspec.json.Decoder(list[msgspec.Raw])
_parameters = msgspec.json.Decoder(dict[str, Any])


async def read_call(request: Request, settings: Settings) -> Call:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    stream = _limited(request, settings.max_body_bytes)
    if kind == "multipart/form-data":
        call = await _from_form(MultiPartParser(request.headers, stream, max_files=settings.max_items))
    else:
        call = _from_bytes(b"".join([chunk async for chunk in stream]), kind)
    if len(call.inputs) > settings.max_items:
        raise TooLarge(f"a request may hold {settings.max_items} inputs, and this has {len(call.inputs)}")
    if (
        call.is_list
        and len(call.inputs) * len(msgspec.json.encode(call.parameters)) > settings.max_body_bytes
    ):
        raise TooLarge(
            f"each input carries the parameters, and all copies may have {settings.max_body_bytes} bytes"
        )
    return call


def _from_bytes(body: bytes, kind: str) -> Call:
    """Clients label bodies carelessly: `curl -d` calls everything a form. So the content decides too."""
    if not body:
        raise MalformedRequest(f"the body is empty: {SHAPE}, or a file's bytes")
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and kind.endswith("json"):
        raise MalformedRequest("the body is UTF-16: send JSON as UTF-8")
    text = body.removeprefix(codecs.BOM_UTF8)
    is_media = kind.startswith(("image/", "audio/", "video/", "application/octet-stream"))
    if not kind.endswith("json") and (is_media or not text[:1024].lstrip().startswith(b"{")):
        return Call([body], False, {})
    parsed = _decode(_bodies, text, "the body")
    is_list = memoryview(parsed.inputs)[0] == ord("[")
    inputs = _decode(_lists, parsed.inputs, "the body") if is_list else [parsed.inputs]
    return Call(inputs, is_list, parsed.parameters or {})


def _decode(decoder: "msgspec.json.Decoder[Any]", text: Input, what: str) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise MalformedRequest(f"{what} has the wrong shape ({error}): {SHAPE}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        raise MalformedRequest(f"{what} is not valid JSON: {reason}") from None
    except RecursionError:
        raise MalformedRequest(f"{what} is nested too deeply") from None


async def _from_form(parser: MultiPartParser) -> Call:
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise MalformedRequest(f"the form cannot be read: {getattr(error, 'message', error)}") from None
    try:
        return await _read_parts(form)
    finally:
        await form.close()


async def _read_parts(form: FormData) -> Call:
    """Each uploaded file is an input, and a part named `parameters` is JSON."""
    inputs: list[Input] = []
    parameters = {}
    for name, part in form.multi_items():
        content = await part.read() if isinstance(part, UploadFile) else part.encode()
        if name == "parameters":
            parameters = _decode(_parameters, content, "the part 'parameters'")
        elif isinstance(part, UploadFile):
            inputs.append(content)
        else:
            raise MalformedRequest(f"the part {name[:80]!r} is not a file: with curl, write -F file=@PATH")
    if not inputs:
        raise MalformedRequest("the form holds no file: with curl, write -F file=@PATH")
    return Call(inputs, len(inputs) > 1, parameters)


async def _limited(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    declared, received = int(request.headers.get("content-length", 0)), 0
    if declared <= limit:
        async for chunk in request.stream():
            if (received := received + len(chunk)) > limit:
                break
            yield chunk
    if max(declared, received) > limit:
        raise TooLarge(f"a body may have {limit} bytes: send fewer or smaller inputs")
