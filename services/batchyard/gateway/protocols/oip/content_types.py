"""MLServer's content types, which say what the elements of a tensor stand for.

The parameter `content_type` may be on an input, on a requested output, or on the request. A custom model and
its callers may give it any meaning, so their tensors are never converted or refused because of it.
"""

import base64
import dataclasses
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from batchyard.errors import InvalidInput, MalformedRequest, TooLarge
from batchyard.gateway.parsing import json_scan, json_text
from batchyard.gateway.parsing.limits import max_json_values
from batchyard.gateway.protocols.oip import outputs, tensors
from batchyard.gateway.protocols.oip.outputs import OutputTensor, TensorResponse
from batchyard.gateway.protocols.oip.tensors import BASE64, JSON, TEXT, TensorRequest
from batchyard.messages import ServedModel, Signature, WireTensor
from batchyard.settings import Settings
from batchyard.tensors.datatypes import BYTES, join_strings, split_strings

_PARAMETER = "content_type"
_FRAME, _DATETIME = "pd", "datetime"
_OF_ANY_TENSOR, _OF_STRINGS = ("np", _FRAME), (TEXT, BASE64, _DATETIME, JSON)
_KNOWN = (*_OF_ANY_TENSOR, *_OF_STRINGS)
_MEANINGS = {TEXT: "UTF-8 text", BASE64: "base64", _DATETIME: "an ISO 8601 date", JSON: "JSON in UTF-8"}

_values = msgspec.json.Decoder[Any]()


def are_used(request: TensorRequest) -> bool:
    return any(each.get(_PARAMETER) for each in (request.parameters, *request.input_parameters.values()))


def decode(request: TensorRequest, model: ServedModel, settings: Settings) -> TensorRequest:
    """Check every content type of a request, and return the request with its inputs decoded."""
    if model.is_custom:
        return request
    parameters = dict(request.parameters)
    if (default := parameters.pop(_PARAMETER, None)) not in (None, "", *_KNOWN):
        raise MalformedRequest(
            f"the request has the content type {str(default)[:40]!r}: use one of {', '.join(_KNOWN)}"
        )
    if parameters.get("headers") is None:  # MLServer's class for parameters has this field too.
        parameters.pop("headers", None)
    found = {}
    for tensor in request.tensors:
        what = f"the input {tensor.name[:80]!r}"
        own = _of_tensor(request.input_parameters.get(tensor.name, {}))
        if own in _OF_STRINGS and tensor.datatype != BYTES:
            raise MalformedRequest(f"{what} has the content type {own!r}, so its datatype must be BYTES")
        if tensor.datatype == BYTES and (kind := own or default) in _OF_STRINGS:
            found[tensor.name] = str(kind)
    _check_json_size([each for each in request.tensors if found.get(each.name) == JSON], settings)
    decoded = [_decode_input(each, found.get(each.name), model) for each in request.tensors]
    if not (model.is_raw or request.is_whole) and all(map(_is_column, decoded)):
        decoded = list(map(_as_vector, decoded))
    return dataclasses.replace(request, tensors=decoded, parameters=parameters, content_types=found)


def fit(request: TensorRequest, signature: Signature) -> TensorRequest:
    """Undo what MLServer's codecs make up, where that contradicts the inputs that a model declares.

    They call a request's only tensor `input-1`, and give a vector the shape `[N, 1]`.
    """
    ranks = {each.name: len(each.shape) + (not signature.is_whole) for each in signature.inputs}
    given, parameters = request.tensors, request.input_parameters
    if len(given) == len(ranks) == 1:
        (name,) = ranks
        given, parameters = [replace(given[0], name=name)], {name: parameters.get(given[0].name, {})}
    fitted = [_as_vector(each) if _is_column(each) and ranks.get(each.name) == 1 else each for each in given]
    return dataclasses.replace(request, tensors=fitted, input_parameters=parameters)


def encode(
    request: TensorRequest, response: TensorResponse, model: ServedModel, settings: Settings
) -> TensorResponse:
    """Give each output the content type that was asked for. `request` is as the caller sent it.

    A custom model's output is only labelled, and only if it has that content type already.
    """
    # With this label, MLServer's pandas codec parses a built-in task's answers.
    has_json = not (model.is_raw or model.is_custom) and request.parameters.get(_PARAMETER) == _FRAME
    encoded = []
    for tensor in response.outputs:
        kind = _of_tensor((request.outputs or {}).get(tensor.name, {}))
        kind = kind or (JSON if has_json and tensor.datatype == BYTES else None)
        if kind and _has_content_type(tensor, kind, model):
            tensor = tensor._replace(parameters={_PARAMETER: kind})
        elif kind and not model.is_custom:
            tensor = _convert_output(tensor, kind, settings)._replace(parameters={_PARAMETER: kind})
        encoded.append(tensor)
    return response._replace(outputs=encoded)


def _of_tensor(parameters: Mapping[str, Any]) -> str | None:
    """Return a tensor's content type. Callers may have labels of their own, so an unknown one is None."""
    kind = parameters.get(_PARAMETER)
    return kind if kind in _KNOWN else None


def _is_column(tensor: WireTensor) -> bool:
    return tensor.shape[1:] == (1,)


def _as_vector(tensor: WireTensor) -> WireTensor:
    return replace(tensor, shape=tensor.shape[:1])


def _check_json_size(given: list[WireTensor], settings: Settings) -> None:
    count = sum(json_scan.count_values(b",".join(split_strings(each.data))) for each in given)
    if count > (limit := max_json_values(settings)):
        raise TooLarge(f"the inputs of the content type {JSON!r} may hold {limit} values: send fewer")


def _decode_input(tensor: WireTensor, kind: str | None, model: ServedModel) -> WireTensor:
    """Check a tensor's elements, and decode base64. `rows` parses the JSON that is for a built-in task."""
    if kind is None or kind == TEXT:
        return tensor
    what, strings = f"the input {tensor.name[:80]!r}", split_strings(tensor.data)
    try:
        if kind == JSON:
            values = [json_text.decode(_values, each, f"an element of {what}") for each in strings]
            return _as_typed(tensor, values) if model.is_file else tensor
        if kind == BASE64:
            return replace(tensor, data=join_strings(map(tensors.decode_base64, strings)))
        for each in strings:
            _parse_date(each)
    except ValueError:
        raise MalformedRequest(f"{what} has an element that is not {_MEANINGS[kind]}") from None
    return tensor


def _parse_date(text: bytes) -> datetime:
    return datetime.fromisoformat(text.decode())


def _as_typed(tensor: WireTensor, values: list[Any]) -> WireTensor:
    """Return the tensor that a column of Python objects stands for. A model file takes no JSON."""
    shape, flat = tensors.flatten(tensor.name, values)
    kinds = frozenset(map(type, flat))
    datatype = BYTES if str in kinds else "BOOL" if kinds == {bool} else "INT64" if kinds == {int} else "FP64"
    outer = tensor.shape[:1] if _is_column(tensor) and len(shape) > 1 else tensor.shape
    typed, has_null = tensors.from_json(
        tensors.RequestInput(tensor.name, [*outer, *shape[1:]], datatype, flat)
    )
    if has_null:
        raise MalformedRequest(f"the input {tensor.name[:80]!r} has a null: send it as a column of floats")
    return typed


def _has_content_type(tensor: OutputTensor, kind: object, model: ServedModel) -> bool:
    """Return whether an output has the content type without being converted."""
    if tensor.datatype != BYTES or kind not in (JSON, TEXT, _DATETIME):
        return kind in _OF_ANY_TENSOR
    if kind == JSON:
        return not model.is_raw
    check: Callable[[bytes], object] = _parse_date if kind == _DATETIME else bytes.decode
    try:
        for each in outputs.strings(tensor):
            check(bytes(each))
    except ValueError:
        return False
    return True


def _convert_output(tensor: OutputTensor, kind: str, settings: Settings) -> OutputTensor:
    """Convert an output to a content type that it does not have, or raise if that cannot be done."""
    if kind == JSON:
        (values,) = outputs.as_lists([tensor], settings)
        data = join_strings(map(msgspec.json.encode, values if tensor.shape else [values]))
        return OutputTensor(tensor.name, BYTES, tensor.shape[:1], [memoryview(data)])
    what = f"the output {tensor.name!r}"
    if tensor.datatype != BYTES:
        raise InvalidInput(f"{what} is {tensor.datatype}, so it cannot have the content type {kind!r}")
    if kind != BASE64:
        raise InvalidInput(f"{what} has an element that is not {_MEANINGS[kind]}")
    return tensor._replace(parts=[memoryview(join_strings(map(base64.b64encode, outputs.strings(tensor))))])
