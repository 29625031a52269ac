"""Translates between tensors and a streaming model, whose input and chunks travel as JSON."""

import math
from typing import Any

import msgspec
from msgspec.structs import replace

from batchyard.errors import InvalidInput, MalformedRequest, ModelError
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.protocols.oip import content_types, outputs, rows, tensors
from batchyard.gateway.protocols.oip.outputs import TensorResponse
from batchyard.gateway.protocols.oip.tensors import RequestInput, TensorRequest
from batchyard.gateway.requests import InferenceRequest, InferenceResult
from batchyard.messages import Reply, ServedModel, Signature, WireTensor
from batchyard.settings import Settings
from batchyard.tensors.datatypes import BYTES

_DATATYPES = {bool: "BOOL", int: "INT64", str: BYTES}
"""The datatype of an output that its model does not declare, by its values. Any other is FP64."""


def to_input(request: TensorRequest, model: ServedModel, settings: Settings) -> InferenceRequest:
    """Return the one item that a stream is for."""
    if (count := rows.count_items(request)) not in (None, 1):
        raise MalformedRequest(
            f"this model streams, so a request is one item: the first dimension must be 1, not {count}"
        )
    for_processor = rows.split(request, False, settings)  # This also checks the size of the JSON.
    for each in request.tensors:
        if each.datatype.startswith("FP") and not all(map(math.isfinite, tensors.elements(each))):
            raise InvalidInput(
                f"the input {each.name[:80]!r} has NaN or infinity, which a stream cannot take"
            )
    if not model.is_raw:
        return replace(for_processor, is_list=False)
    named = {each.name: _as_lists(each) for each in request.tensors}
    return request_from_values([named], False, request.parameters, settings)


def to_outputs(
    chunk: bytes, request: TensorRequest, model: ServedModel, signature: Signature, settings: Settings
) -> TensorResponse:
    """Return the outputs that the chunk would have been as the whole answer to the request."""
    if model.is_raw:
        declared = {each.name: each.datatype for each in signature.outputs}
        named = msgspec.json.decode(chunk)
        chunk = msgspec.msgpack.encode([_as_tensor(name, named[name], declared.get(name)) for name in named])
    stacked = outputs.stack(request, InferenceResult([Reply("", chunk)], model), model.is_raw)
    return content_types.encode(request, outputs.select(request, stacked), model, settings)


def _as_lists(tensor: WireTensor) -> Any:
    """Return the only row of a tensor, or a scalar's value."""
    try:
        flat = [each.decode() if isinstance(each, bytes) else each for each in tensors.elements(tensor)]
    except UnicodeError:
        raise InvalidInput(f"the input {tensor.name[:80]!r} is not text, which a stream needs") from None
    return rows.nested(flat, tensor.shape[1:])


def _as_tensor(name: str, value: object, datatype: str | None) -> WireTensor:
    shape, flat = tensors.flatten(name, value)
    datatype = datatype or _DATATYPES.get(type(next(iter(flat), None)), "FP64")
    tensor, has_null = tensors.from_json(RequestInput(name, shape, datatype, flat))
    if has_null:
        raise ModelError(f"the output {name!r} has NaN or infinity, which a stream cannot carry")
    return tensor
