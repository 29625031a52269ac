"""Translates between the messages of `ModelInfer` and the tensors that `protocols.oip` works on."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from batchyard.errors import MalformedRequest
from batchyard.gateway.grpc.messages import Message
from batchyard.gateway.protocols.oip import tensors
from batchyard.gateway.protocols.oip.outputs import Scalar, TensorResponse
from batchyard.gateway.protocols.oip.tensors import InferRequest, TensorRequest
from batchyard.settings import Settings
from batchyard.tensors.datatypes import BYTES, join_strings

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    BYTES: "bytes_contents",
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def read_request(message: Message, settings: Settings) -> TensorRequest:
    """Check a `ModelInferRequest` by the rules of REST's body, and return its tensors in binary."""
    if max(len(message.inputs), len(message.outputs)) > tensors.MAX_TENSORS:
        raise MalformedRequest(f"a request may have {tensors.MAX_TENSORS} inputs, and as many outputs")
    fields = {
        "id": message.id or None,
        "parameters": _read_parameters(message),
        "inputs": [
            {"name": each.name, "datatype": each.datatype, "shape": list(each.shape)}
            | {"parameters": _read_parameters(each)}
            for each in message.inputs
        ],
        "outputs": [{"name": each.name, "parameters": _read_parameters(each)} for each in message.outputs],
    }
    try:
        request = msgspec.convert(fields, InferRequest)
    except msgspec.ValidationError as error:
        raise MalformedRequest(f"the request is not valid: {error}") from None
    return tensors.build(request, _read_data(message, request), settings)


def write_response(message: Message, response: TensorResponse) -> None:
    """Put the outputs and the parameters into a `ModelInferResponse`. Outputs are always raw."""
    write_parameters(message, response.parameters)
    for tensor in response.outputs:
        output = message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        write_parameters(output, tensor.parameters)
        message.raw_output_contents.append(b"".join(tensor.parts))


def write_parameters(message: Message, parameters: Mapping[str, Scalar]) -> None:
    for name, value in parameters.items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)


def _read_parameters(message: Message) -> dict[str, Any]:
    parameters = {}
    for name, parameter in sorted(message.parameters.items()):  # A map has no fixed order.
        value = next((value for _, value in parameter.ListFields()), None)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            raise MalformedRequest(
                f"the parameter {name[:80]!r} must be a string, a boolean or a finite number"
            )
        parameters[name] = value
    return parameters


def _read_data(message: Message, request: InferRequest) -> list[bytes | None]:
    """Return each input's binary form. For typed numbers, return None and set the input's `data`."""
    typed = [{field.name: values for field, values in each.contents.ListFields()} for each in message.inputs]
    raw, raw_count, untyped_count = (
        iter(message.raw_input_contents),
        len(message.raw_input_contents),
        typed.count({}),
    )
    if raw_count not in (0, untyped_count):
        raise MalformedRequest(
            f"raw_input_contents has {raw_count} entries, for {untyped_count} inputs that have no contents"
        )
    binaries: list[bytes | None] = []
    for given, contents in zip(request.inputs, typed, strict=True):
        wanted = _CONTENTS.get(given.datatype, "raw_input_contents")
        if not contents:
            binaries.append(next(raw, b""))
        elif wrong := contents.keys() - {wanted}:
            raise MalformedRequest(
                f"the input {given.name[:80]!r} has {min(wrong)}, but {given.datatype[:20]} goes in {wanted}"
            )
        elif given.datatype == BYTES:
            binaries.append(join_strings(contents[wanted]))
        else:
            given.data = list(contents[wanted])
            binaries.append(None)
    return binaries
