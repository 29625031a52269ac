"""Stacks the answers of a request's items into output tensors, and writes the response of `infer`.

A tensor is never joined: it stays a list of views of the answers, which are written one after another.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from batchyard.errors import InvalidInput, LoadError, TooLarge
from batchyard.gateway.http.pieces import Piece
from batchyard.gateway.parsing.limits import max_json_values
from batchyard.gateway.protocols import json_slices
from batchyard.gateway.protocols.oip.rows import OUTPUT, count_items, json_value_count, nested, output_of
from batchyard.gateway.protocols.oip.tensors import HEADER, TensorRequest, element_size
from batchyard.gateway.requests import InferenceResult
from batchyard.messages import STREAMING_MODEL_ERROR, ServedModel
from batchyard.settings import Settings
from batchyard.tensors.datatypes import BYTES, FORMATS

_SLICE_VALUES = 2**14
_LENGTH = struct.Struct("<I")

Scalar = bool | int | float | str
"""The value of a parameter in a response. gRPC can carry no other kind."""


class OutputTensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parts: list[memoryview]
    """The tensor's binary form. A part may end only where an element does, or after a string's length."""
    parameters: Mapping[str, Scalar] = {}


class TensorResponse(NamedTuple):
    """What the response of `infer` holds, whichever transport sends it."""

    outputs: list[OutputTensor]
    parameters: Mapping[str, Scalar] = {}


class _TensorView(msgspec.Struct, array_like=True):
    """A `WireTensor` whose data is not copied out of the answer."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: memoryview


_tensors, _numbers = msgspec.msgpack.Decoder(list[_TensorView]), msgspec.json.Decoder(float)


def stacking_bytes(result: InferenceResult) -> int:
    """Return at most how much memory `stack` takes. It converts only vectors, from JSON to 32-bit floats."""
    if result.model.is_raw or not result.model.embeds:
        return 0
    return sum(4 * (reply.answer.count(b",") + 1) for reply in result.replies)


def stack(request: TensorRequest, result: InferenceResult, is_raw: bool) -> list[OutputTensor]:
    """Return the output tensors, each with one row for each item."""
    count = count_items(request)
    if result.replies and result.model.is_raw != is_raw:
        raise LoadError("the model gained or lost its processor while the request waited: send it again")
    if any(reply.chunks is not None for reply in result.replies):
        raise InvalidInput(STREAMING_MODEL_ERROR)
    if is_raw:
        views = (_tensors.decode(reply.answer) for reply in result.replies)
        rows = [[OutputTensor(t.name, t.datatype, t.shape, [t.data]) for t in row] for row in views]
    else:
        rows = [[each] for each in _as_outputs([reply.answer for reply in result.replies], result.model)]
    if count is None:
        return rows[0]
    if not rows:
        datatype, shape = output_of(result.model)
        return [OutputTensor(OUTPUT, datatype, (0,) * len(shape), [])]
    by_name = [{each.name: each for each in row} for row in rows[:count]]
    forms = [{each.name: (each.datatype, list(each.shape)) for each in row} for row in rows]
    if at := next((at for at, form in enumerate(forms) if form != forms[0]), 0):
        raise InvalidInput(
            f"the outputs cannot be stacked, since item 0 gave {str(forms[0])[:150]} and item {at} "
            f"{str(forms[at])[:150]}: send one item a request"
        )
    return [
        OutputTensor(name, datatype, (count, *shape), [part for row in by_name for part in row[name].parts])
        for name, (datatype, shape) in forms[0].items()
    ]


def select(request: TensorRequest, outputs: Sequence[OutputTensor]) -> TensorResponse:
    """Return the outputs that the caller asked for, in the caller's order."""
    found = {each.name: each for each in outputs}
    for name in request.outputs or ():
        if name not in found:
            raise InvalidInput(f"the model has no output {name!r}: it gave {', '.join(found)[:200]}")
    return TensorResponse([found[name] for name in request.outputs or found])


def choose_encodings(
    request: TensorRequest, response: TensorResponse, settings: Settings
) -> list[tuple[OutputTensor, bool]]:
    """Return each output, and whether REST is to send it in binary. Raise if the others are too much JSON."""
    encoded, values_left = [], max_json_values(settings)
    for tensor in response.outputs:
        is_binary = bool((request.outputs or {}).get(tensor.name, {}).get("binary_data", request.is_binary))
        if not is_binary and (values_left := values_left - math.prod(tensor.shape)) < 0:
            raise TooLarge(f"the output {tensor.name!r} is too large for JSON: ask for it with binary_data")
        encoded.append((tensor, is_binary))
    return encoded


def as_lists(tensors: Sequence[OutputTensor], settings: Settings) -> list[Any]:
    """Return each tensor as nested lists of numbers or texts."""
    if sum(json_value_count(each.shape) for each in tensors) > max_json_values(settings):
        raise TooLarge("the outputs are too large for JSON: ask for them on /v2, with binary_data")
    return [nested(_elements(each), each.shape) for each in tensors]


def parameters_field(parameters: Mapping[str, Scalar]) -> dict[str, object]:
    return {"parameters": dict(parameters)} if parameters else {}


def write_json(selected: Sequence[tuple[OutputTensor, bool]], common: dict[str, Any]) -> Iterator[Piece]:
    """Yield the JSON that starts the response. `common` holds the fields that go before the outputs."""
    yield json_slices.open_object(common, "outputs") + b"["
    for at, (tensor, is_binary) in enumerate(selected):
        entry: dict[str, object] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        yield b"," if at else b""
        if is_binary:
            size = sum(map(len, tensor.parts))
            yield msgspec.json.encode(entry | {"parameters": {**tensor.parameters, "binary_data_size": size}})
        else:
            yield json_slices.open_object(entry | parameters_field(tensor.parameters), "data")
            is_text = tensor.datatype == BYTES
            yield from _write_strings(tensor) if is_text else json_slices.write_list(_number_slices(tensor))
            yield b"}"
    yield b"]}"


def add_binary(
    selected: Sequence[tuple[OutputTensor, bool]], json: list[Piece]
) -> tuple[list[Piece], dict[str, str]]:
    """Return the whole body, in which the binary outputs follow the JSON, and its headers."""
    if not (binaries := [tensor for tensor, is_binary in selected if is_binary]):
        return json, {}
    headers = {HEADER: str(sum(map(len, json))), "content-type": "application/octet-stream"}
    return [*json, *(part for tensor in binaries for part in tensor.parts)], headers


def _as_outputs(answers: Sequence[bytes], model: ServedModel) -> list[OutputTensor]:
    datatype, shape = output_of(model)
    if datatype != BYTES:
        # Answers that are not numbers go as JSON, as when an embedding model is asked for labels.
        with suppress(msgspec.DecodeError, OverflowError):
            return [_as_floats(each, is_vector=len(shape) > 1) for each in answers]
    return [
        OutputTensor(OUTPUT, BYTES, (), [memoryview(_LENGTH.pack(len(each))), memoryview(each)])
        for each in answers
    ]


def _as_floats(answer: bytes, *, is_vector: bool) -> OutputTensor:
    slices = json_slices.read_floats(answer) if is_vector else [[_numbers.decode(answer)]]
    parts = [memoryview(struct.pack(f"<{len(numbers)}f", *numbers)) for numbers in slices]
    return OutputTensor(OUTPUT, "FP32", (sum(map(len, parts)) // 4,) if is_vector else (), parts)


def _elements(tensor: OutputTensor) -> list[object]:
    if tensor.datatype != BYTES:
        return [number for numbers in _number_slices(tensor) for number in numbers]
    try:
        return [str(each, "utf-8") for each in strings(tensor)]
    except UnicodeError:
        raise InvalidInput(f"the output {tensor.name!r} is not text, so it cannot be JSON") from None


def _number_slices(tensor: OutputTensor) -> Iterator[Sequence[object]]:
    size, format = element_size(tensor.datatype), FORMATS[tensor.datatype]
    for part in tensor.parts:
        for at in range(0, len(part), _SLICE_VALUES * size):
            data = part[at : at + _SLICE_VALUES * size]
            yield struct.unpack(f"<{len(data) // size}{format}", data)


def strings(tensor: OutputTensor) -> Iterator[memoryview]:
    """Yield the elements of a BYTES tensor."""
    parts = iter(tensor.parts)
    for rest in parts:
        while rest:
            (length,), rest = _LENGTH.unpack_from(rest), rest[_LENGTH.size :]
            if length and not rest:
                rest = next(parts)
            yield rest[:length]
            rest = rest[length:]


def _write_strings(tensor: OutputTensor) -> Iterator[bytes]:
    """Yield the JSON list of a BYTES tensor. Short strings share a piece, which itself takes memory."""
    text, separator = bytearray(b"["), b'"'
    try:
        for string in strings(tensor):
            text += separator
            for escaped in json_slices.escape(string):
                text += escaped
                if len(text) >= json_slices.SLICE_BYTES:
                    yield bytes(text)
                    text.clear()
            text += b'"'
            separator = b',"'
    except UnicodeError:
        raise InvalidInput(f"the output {tensor.name!r} is not text: ask for it with binary_data") from None
    yield bytes(text + b"]")
