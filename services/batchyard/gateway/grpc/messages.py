"""Loads the message classes of `inference.proto`, and parses messages within the limits on their size.

The classes are built from the compiled descriptors in `inference.binpb`. Unlike generated Python, that file
works with any version of protobuf, and it goes into a private pool, where it cannot collide with a client
library's own copy of the package `inference`.
"""

from collections.abc import Iterator
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from batchyard.errors import MalformedRequest, TooLarge
from batchyard.gateway.parsing.limits import body_too_large, max_json_values
from batchyard.settings import Settings

SERVICE = "inference.GRPCInferenceService"
UNCOUNTED_BYTES = 2**16
"""A message of up to this size is parsed without counting its values first."""
VALUES_PER_FIELD = 8
"""A string or a nested message counts as this many numbers, which take about as much memory."""

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
"""The size of a value by wire type, for the types that have one."""
_FLOAT_BYTES = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_DOUBLE: 8}
_TEXT_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
_CONTINUATION_BYTES = bytes(range(128, 256))

Message = Any
"""An instance of a class that is made at run time, so that a type checker cannot know its fields."""

_compiled = resources.files(__package__).joinpath("inference.binpb").read_bytes()
_classes = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(_compiled).file)


def message_class(name: str) -> Any:
    return _classes[f"inference.{name}"]


def parse(kind: Any, data: bytes, settings: Settings) -> Message:
    """Parse a message of the class `kind`.

    Two bytes can make an object of a hundred, and protobuf has no limit on that, so the values of a large
    message are counted first, as those of a JSON body are.
    """
    if len(data) > settings.max_body_bytes:
        raise body_too_large(settings.max_body_bytes)
    try:
        if len(data) > UNCOUNTED_BYTES:
            room = limit = max_json_values(settings)
            for count in _count_values(memoryview(data), kind.DESCRIPTOR):
                if (room := room - count) < 0:
                    raise TooLarge(f"a message may hold {limit} values: send tensors in raw_input_contents")
        return kind.FromString(data)
    except DecodeError:
        raise MalformedRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def _count_values(data: memoryview, descriptor: Any) -> Iterator[int]:
    """Walk an encoded message, and yield how many values each of its fields counts as."""
    at = 0
    while at < len(data):
        yield VALUES_PER_FIELD
        key, at = _read_varint(data, at)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            _, at = _read_varint(data, at)
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(data, at)
            if (at := start + length) > len(data):
                raise DecodeError
            if number < 2**29 and (field := descriptor.fields_by_number.get(number)):
                yield from _count_inside(data[start:at], field)
        else:
            raise DecodeError


def _count_inside(data: memoryview, field: Any) -> Iterator[int]:
    if field.message_type:
        yield from _count_values(data, field.message_type)
    elif field.type in _FLOAT_BYTES:
        yield len(data) // _FLOAT_BYTES[field.type]
    elif field.type not in _TEXT_TYPES:
        yield len(bytes(data).translate(None, _CONTINUATION_BYTES))


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the number that starts at `at`, and the position after it."""
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise DecodeError
