"""Reads and checks a request of the Open Inference Protocol's `infer`, with tensors in JSON or in binary."""

import base64
import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from batchyard.errors import MalformedRequest, TooLarge
from batchyard.gateway.parsing import bodies
from batchyard.gateway.parsing.limits import max_json_values
from batchyard.messages import WireTensor
from batchyard.settings import Settings
from batchyard.tensors.datatypes import BYTES, FORMATS, join_strings, split_strings

HEADER = "inference-header-content-length"
MAX_TENSORS = 1024
MAX_ID_LENGTH = 256
TEXT, BASE64, JSON = "str", "base64", "pd_json"
"""The content types that decide what a processor gets for the elements of a BYTES tensor."""

_USAGE = 'send {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}]}'
_JSON_TYPES: dict[str, set[type]] = {BYTES: {str}, "BOOL": {bool}}
_UNSUPPORTED = {
    "sequence_": "each request stands alone, so there are no sequences",
    "shared_memory_": "callers cannot share memory with the server, so send tensors in the body",
    "classification": "ask for the scores themselves",
}

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Parameters = dict[str, Any] | None


class RequestInput(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=2**40)]], msgspec.Meta(max_length=32)]
    datatype: str
    data: Any = None
    parameters: Parameters = None


class RequestedOutput(msgspec.Struct, forbid_unknown_fields=True):
    name: Name
    parameters: Parameters = None


class InferRequest(msgspec.Struct, forbid_unknown_fields=True):
    inputs: Annotated[list[RequestInput], msgspec.Meta(min_length=1, max_length=MAX_TENSORS)]
    outputs: Annotated[list[RequestedOutput], msgspec.Meta(max_length=MAX_TENSORS)] | None = None
    id: Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)] | None = None
    parameters: Parameters = None
    model_name: str | None = None
    """This is ignored. KServe's client repeats the name from the URL here."""


@dataclass
class TensorRequest:
    """A parsed `InferRequest`, with every tensor converted to binary."""

    tensors: list[WireTensor]
    parameters: dict[str, Any]
    id: str | None
    outputs: dict[str, dict[str, Any]] | None
    """The requested outputs and the parameters of each, or None if all are wanted."""
    is_binary: bool
    """Whether REST sends outputs in binary by default."""
    input_parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The parameters of each input, by its name."""
    content_types: dict[str, str] = field(default_factory=dict)
    """The content type of each BYTES input that has one, once `content_types.decode` has run."""
    is_whole: bool = False
    """Whether the tensors are one item, because the model's first dimension does not count items."""
    null_error: str | None = None
    """If a null among floats was read as NaN, the error for any model that is not tabular."""


_requests = msgspec.json.Decoder(InferRequest)


def read(header_length: str | None, body: bytes, content_type: str, settings: Settings) -> TensorRequest:
    """Parse a body whose first `header_length` bytes are JSON, and whose rest is binary tensors."""
    length = len(body) if header_length is None else _length(header_length, len(body))
    request = bodies.parse_json(body[:length], content_type, _requests, _USAGE, settings)
    binaries, rest = list[bytes | None](), memoryview(body)[length:]
    for each in request.inputs:
        if (size := (each.parameters or {}).get("binary_data_size")) is None:
            binaries.append(None)
            continue
        if type(size) is not int or not 0 <= size <= len(rest):
            raise MalformedRequest(
                f"{_describe(each)} has a binary_data_size beyond the {len(rest)} bytes that are left"
            )
        if each.data is not None:
            raise MalformedRequest(f"{_describe(each)} has both data and a binary_data_size")
        binaries.append(bytes(rest[:size]))
        rest = rest[size:]
    parsed = build(request, binaries, settings)
    if rest:
        raise MalformedRequest(f"{len(rest)} bytes follow the last tensor: check each binary_data_size")
    return parsed


def build(request: InferRequest, binaries: Sequence[bytes | None], settings: Settings) -> TensorRequest:
    """Check a request from either transport. Each input has its binary form, or else None and its `data`."""
    parameters = check_parameters(request.parameters)
    is_binary = bool(parameters.pop("binary_data_output", False))
    input_parameters = {each.name: check_parameters(each.parameters) for each in request.inputs}
    if len(input_parameters) < len(request.inputs):
        raise MalformedRequest("two inputs have the same name")
    tensors, null_error = [], None
    for each, data in zip(request.inputs, binaries, strict=True):
        tensor, has_null = from_json(each) if data is None else (_from_binary(each, data, settings), False)
        tensors.append(tensor)
        null_error = null_error or (_wrong_value(each) if has_null else None)
    outputs = {each.name: check_parameters(each.parameters) for each in request.outputs or ()}
    return TensorRequest(
        tensors, parameters, request.id, outputs or None, is_binary, input_parameters, null_error=null_error
    )


def check_parameters(parameters: Parameters) -> dict[str, Any]:
    """Return the parameters, or raise if one asks for a feature of Triton that Batchyard lacks."""
    for name in parameters or ():
        for start, why in _UNSUPPORTED.items():
            if name == start or (start.endswith("_") and name.startswith(start)):
                raise MalformedRequest(f"the parameter {name[:80]!r} is not supported: {why}")
    return parameters or {}


def elements(tensor: WireTensor) -> list[Any]:
    """Return a tensor's elements as one flat list."""
    if tensor.datatype == BYTES:
        return list(split_strings(tensor.data))
    return list(struct.unpack(f"<{math.prod(tensor.shape)}{FORMATS[tensor.datatype]}", tensor.data))


def flatten(name: str, value: object) -> tuple[list[int], list[Any]]:
    """Return the shape of an input's nested lists, and their elements. Raise if the lists are ragged."""
    shape, flat = list[int](), list[Any]([value])
    while set(map(type, flat)) == {list}:
        if len(set(map(len, flat))) > 1:
            raise MalformedRequest(f"the input {name[:80]!r} must be in lists of equal lengths")
        shape.append(len(flat[0]))
        flat = list(itertools.chain.from_iterable(flat))
    return shape, flat


def decode_base64(text: bytes) -> bytes:
    """Decode base64, which may be URL-safe or split into lines. Raise `ValueError` for anything else."""
    return base64.b64decode(text.translate(None, b"\r\n"), b"-_", validate=True)


def element_size(datatype: str) -> int:
    """Return the bytes of one element. For BYTES, that is the length prefix of an empty string."""
    return struct.calcsize(f"<{FORMATS.get(datatype, 'I')}")


def _length(text: str, limit: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 0 < int(text) <= limit):
        raise MalformedRequest(
            "Inference-Header-Content-Length must be the length of the JSON that starts the body"
        )
    return int(text)


def _describe(given: RequestInput) -> str:
    return f"the input {given.name[:80]!r}"


def _element_count(given: RequestInput) -> int:
    """Return how many elements the shape has, or raise if the datatype is unknown."""
    if given.datatype != BYTES and given.datatype not in FORMATS:
        known = ", ".join([*FORMATS, BYTES])
        raise MalformedRequest(
            f"{_describe(given)} has the datatype {given.datatype[:20]!r}: use one of {known}"
        )
    return math.prod(given.shape)


def _from_binary(given: RequestInput, data: bytes, settings: Settings) -> WireTensor:
    count = _element_count(given)
    if given.datatype != BYTES:
        if len(data) != count * element_size(given.datatype):
            raise MalformedRequest(
                f"{_describe(given)} has {len(data)} bytes, which do not fit {given.datatype} {given.shape}"
            )
    elif count > (limit := max_json_values(settings)):
        raise TooLarge(f"a BYTES tensor may have {limit} elements")
    else:
        try:
            found = sum(1 for _ in itertools.islice(split_strings(data), count + 1))
        except ValueError as error:
            raise MalformedRequest(
                f"{_describe(given)} is not BYTES, each after its 4-byte length: {error}"
            ) from None
        if found != count:
            raise MalformedRequest(
                f"{_describe(given)} does not have the {count} elements of the shape {given.shape}"
            )
    return WireTensor(given.name, given.datatype, tuple(given.shape), data)


def _wrong_value(given: RequestInput) -> str:
    return f"{_describe(given)} has a value that is not {given.datatype}"


def from_json(given: RequestInput) -> tuple[WireTensor, bool]:
    """Return the tensor, and whether it has floats that were null. JSON has no other way to write NaN."""
    count, datatype = _element_count(given), given.datatype
    if given.data is None:
        raise MalformedRequest(f"{_describe(given)} has neither data nor a binary_data_size")
    flat = given.data if isinstance(given.data, list) else [given.data]
    while (kinds := set(map(type, flat))) == {list}:
        flat = list(itertools.chain.from_iterable(flat))
    if len(flat) != count:
        raise MalformedRequest(
            f"{_describe(given)} has {len(flat)} values, which do not fit the shape {given.shape}"
        )
    if has_null := type(None) in kinds and datatype.startswith("FP"):
        flat = [math.nan if each is None else each for each in flat]
        kinds.remove(type(None))
    try:
        if not kinds <= _JSON_TYPES.get(datatype, {int, float}):
            raise TypeError
        if datatype == BYTES:
            data = join_strings(each.encode() for each in flat)
        else:
            data = struct.pack(f"<{count}{FORMATS[datatype]}", *flat)
    except (TypeError, OverflowError, struct.error):
        raise MalformedRequest(_wrong_value(given)) from None
    return WireTensor(given.name, datatype, tuple(given.shape), data), has_null
