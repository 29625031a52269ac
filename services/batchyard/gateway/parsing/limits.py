"""Builds an `InferenceRequest` within the limits on its size, and estimates the memory that it takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from batchyard.errors import InvalidInput, TooLarge
from batchyard.gateway.budget import ITEM_BYTES, VALUE_BYTES
from batchyard.gateway.parsing import json_scan, json_text
from batchyard.gateway.requests import InferenceRequest, ItemInput
from batchyard.settings import Settings
from batchyard.tasks.text.modes import MODE

MAX_PARAMETER_VALUES = 1_000_000

_objects = msgspec.json.Decoder(dict[str, Any])


def request_from_values(
    values: Sequence[object], is_list: bool, parameters: Mapping[str, object], settings: Settings
) -> InferenceRequest:
    """Build a request from inputs that are already Python values. A `bytes` value is a media file."""
    if len(values) > settings.max_items:
        raise too_many_inputs(settings)
    inputs = [each if isinstance(each, bytes) else msgspec.Raw(msgspec.json.encode(each)) for each in values]
    return build_request(inputs, is_list, msgspec.json.encode(parameters), settings)


def build_request(
    inputs: list[ItemInput], is_list: bool, parameters: bytes, settings: Settings
) -> InferenceRequest:
    """Build a request from encoded inputs, whose number has been checked. `parameters` is JSON, or empty."""
    nbytes = sum(map(len, inputs))
    if nbytes > settings.max_body_bytes:
        raise body_too_large(settings.max_body_bytes, " as JSON")
    nbytes += len(inputs) * ITEM_BYTES
    if parameters in (b"", b"null", b"{}"):
        return InferenceRequest(inputs, is_list, {}, nbytes)
    values = json_scan.count_values(parameters)
    if values > MAX_PARAMETER_VALUES:
        raise TooLarge(f"the parameters may hold {MAX_PARAMETER_VALUES} values: put large data in the inputs")
    parsed = json_text.decode(_objects, parameters, "'parameters'")
    if MODE in parsed:
        raise InvalidInput(f"the parameter {MODE!r} is reserved: use the routes under /tei/NAME")
    copies = len(inputs) * len(msgspec.json.encode(parsed))
    if is_list and copies > settings.max_body_bytes:
        raise TooLarge(
            f"each input carries the parameters, and all copies may have {settings.max_body_bytes} bytes"
        )
    if parameters.count(b":") > len(parsed):  # With no more colons than keys, no key can be repeated.
        json_text.reject_conflicting_keys(parameters, "'parameters'")
    return InferenceRequest(inputs, is_list, parsed, nbytes + copies + values * VALUE_BYTES)


def max_json_values(settings: Settings) -> int:
    """Return how many JSON values may become Python objects, which take many times their size as text."""
    return max(MAX_PARAMETER_VALUES, settings.max_body_bytes // 16)


def body_too_large(limit: int, when: str = "") -> TooLarge:
    return TooLarge(f"a body may have {limit} bytes{when}: send fewer or smaller inputs")


def too_many_inputs(settings: Settings) -> TooLarge:
    return TooLarge(f"a request may hold {settings.max_items} inputs: send them in several")
