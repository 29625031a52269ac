"""Splits tensors into items along their first dimension.

A raw model is one with no processor: it takes and returns tensors. Any other model takes and returns JSON.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from batchyard.errors import InvalidInput, MalformedRequest, TooLarge
from batchyard.gateway.parsing.limits import build_request, max_json_values, request_from_values
from batchyard.gateway.protocols.oip.tensors import BASE64, JSON, TEXT, TensorRequest, element_size, elements
from batchyard.gateway.requests import InferenceRequest
from batchyard.messages import PROBABILITIES, TABULAR, ServedModel, WireTensor
from batchyard.settings import Settings
from batchyard.tasks import catalog
from batchyard.tensors.datatypes import BYTES, join_strings, split_strings

OUTPUT = "output"
"""The name of the only output of a model that has a processor."""
MAX_GROWTH_BYTES = 16 * 2**20


def is_tabular(model: ServedModel) -> bool:
    return model.is_file and model.task == TABULAR


def takes_tensors(model: ServedModel) -> bool:
    """Return whether a model's inputs and outputs are named tensors. A tabular model's are rows."""
    return model.is_raw and not is_tabular(model)


def for_model(request: TensorRequest, model: ServedModel, is_whole: bool) -> TensorRequest:
    """Adapt a request to a model file. Asking a tabular model for `predict_proba` makes it compute that."""
    if request.null_error and not is_tabular(model):
        raise MalformedRequest(request.null_error)
    if is_tabular(model) and PROBABILITIES in (request.outputs or ()):
        return dataclasses.replace(request, parameters=request.parameters | {"probabilities": True})
    return dataclasses.replace(request, is_whole=True) if is_whole else request


def count_items(request: TensorRequest) -> int | None:
    """Return the shared first dimension, or None if the tensors are one item. A scalar goes to every item."""
    counts = {each.shape[0] for each in request.tensors if each.shape and not request.is_whole}
    if len(counts) > 1:
        sizes = " and ".join(map(str, sorted(counts)[:3]))
        raise MalformedRequest(
            f"the first dimension counts items, so all inputs must agree on it: they have {sizes}"
        )
    return counts.pop() if counts else None


def growth(request: TensorRequest) -> int:
    """Estimate from the shapes how many bytes splitting adds to the tensors' own."""
    if request.is_whole:
        return 0
    items = count_items(request) or 1
    return sum(
        items * (len(each.name) + 64) + _rows_size(each, items) - len(each.data) for each in request.tensors
    )


def split(request: TensorRequest, is_raw: bool, settings: Settings) -> InferenceRequest:
    """Make one input of each row: its tensors for a raw model, and their values for any other."""
    count = count_items(request)
    # If a raw model is sent no rows, one row of zeros is run, to learn the shapes of the outputs.
    items = 1 if count is None or (is_raw and not count) else count
    if items > settings.max_items:
        raise TooLarge(
            f"the first dimension counts items, and a request may hold {settings.max_items}: "
            "to send one large tensor, put a 1 in front of its shape"
        )
    if growth(request) > max(MAX_GROWTH_BYTES, settings.max_body_bytes // 4):
        raise TooLarge("split into items, these tensors would take too much room: send fewer at a time")
    if not is_raw:
        _check_json_size(request.tensors, settings)
    parts = ([each] if request.is_whole else _rows(each, items) for each in request.tensors)
    rows = list(zip(*parts, strict=True))
    if not is_raw:
        values = [_as_input(row, request.content_types) for row in rows]
        return request_from_values(values, bool(count), request.parameters, settings)
    inputs = list(map(msgspec.msgpack.encode, rows))
    # The size of packed rows was checked above, so empty inputs stand in for them in the remaining checks.
    empty = build_request([b""] * items, bool(count), msgspec.json.encode(request.parameters), settings)
    return replace(empty, inputs=[*inputs], nbytes=empty.nbytes + sum(map(len, inputs)), is_packed=True)


def output_of(model: ServedModel) -> tuple[str, tuple[int, ...]]:
    """Return the datatype and shape of `OUTPUT`. Each element of a BYTES output is one answer's JSON."""
    if model.embeds:
        return "FP32", (-1, -1)
    if (task := catalog.find(model.task)) and task.answer == "score":
        return "FP32", (-1,)
    return BYTES, (-1,)


def _rows_size(tensor: WireTensor, items: int) -> int:
    """Return the bytes of a tensor's rows. A scalar is repeated, and an empty tensor gets rows of zeros."""
    if not tensor.shape:
        return len(tensor.data) * items
    if tensor.shape[0]:
        return len(tensor.data)
    return items * math.prod(tensor.shape[1:]) * element_size(tensor.datatype)


def _check_json_size(tensors: Sequence[WireTensor], settings: Settings) -> None:
    """Raise if the tensors would be too much JSON. Dimensions of 0 or 1 make many lists from few bytes."""
    nodes = sum(json_value_count(each.shape) for each in tensors)
    in_proportion = 4 * sum(len(each.data) for each in tensors) + 2 * settings.max_items
    if nodes > min(max_json_values(settings), in_proportion):
        raise TooLarge(
            f"a model with a processor takes its inputs as JSON, and these would be {nodes} values"
        )


def json_value_count(shape: Sequence[int]) -> int:
    """Count the lists and values that a tensor of this shape makes as JSON."""
    return sum(math.prod(shape[:depth]) for depth in range(len(shape) + 1))


def _rows(tensor: WireTensor, items: int) -> list[WireTensor]:
    if not tensor.shape:
        return [tensor] * items
    shape, per_row = tensor.shape[1:], math.prod(tensor.shape[1:])
    parts: list[Any]
    if not tensor.shape[0]:
        parts = [bytes(_rows_size(tensor, 1)) for _ in range(items)]
    elif tensor.datatype == BYTES:
        strings = list(split_strings(tensor.data))
        parts = [join_strings(strings[at * per_row : (at + 1) * per_row]) for at in range(items)]
    else:
        size, view = len(tensor.data) // items, memoryview(tensor.data)
        parts = [view[at * size : (at + 1) * size] for at in range(items)]
    return [WireTensor(tensor.name, tensor.datatype, shape, part) for part in parts]


def _as_input(row: Sequence[WireTensor], content_types: Mapping[str, str]) -> object:
    """Return a processor's input: the value of a single tensor, or an object of several by name."""
    if len(row) > 1:
        return {each.name: _as_value(each, content_types.get(each.name), is_alone=False) for each in row}
    return _as_value(row[0], content_types.get(row[0].name), is_alone=True)


def _as_value(tensor: WireTensor, content_type: str | None, *, is_alone: bool) -> object:
    flat = elements(tensor)
    if tensor.datatype != BYTES:
        return nested(flat, tensor.shape)
    is_single = is_alone and len(flat) == 1
    if content_type == JSON:
        values = list(map(msgspec.json.decode, flat))
        return values[0] if is_single else nested(values, tensor.shape)
    if is_single and content_type == BASE64:
        return flat[0]
    try:
        texts = [each.decode() for each in flat]
    except UnicodeError:
        if is_single:
            return flat[0]
        raise InvalidInput(
            f"the input {tensor.name!r} is not text: send a file as an item's only input"
        ) from None
    if is_single and content_type != TEXT and "\0" in texts[0]:
        return flat[0]
    return texts[0] if is_single else nested(texts, tensor.shape)


def nested(flat: list[Any], shape: Sequence[int]) -> Any:
    """Return a tensor's elements in nested lists, or the only element of a scalar."""
    if len(shape) <= 1:
        return flat if shape else flat[0]
    size = math.prod(shape[1:])
    return [nested(flat[at * size : (at + 1) * size], shape[1:]) for at in range(shape[0])]
