"""Reads and writes the bodies of the Open Inference Protocol's `generate` and `generate_stream`."""

from typing import Any, NamedTuple

import msgspec

from batchyard.errors import MalformedRequest
from batchyard.gateway.parsing import bodies
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.protocols.oip import tensors
from batchyard.gateway.requests import InferenceRequest
from batchyard.messages import Reply
from batchyard.settings import Settings

BODY = {
    "application/json": {
        "schema": {
            "type": "object",
            "required": ["text_input"],
            "properties": {
                "text_input": {"type": "string"},
                "id": {"type": "string"},
                "parameters": {"type": "object"},
            },
        },
        "example": {"text_input": "Once upon a time", "parameters": {}},
    }
}

_USAGE = 'send {"text_input": "…", "parameters": {…}}'
_objects = msgspec.json.Decoder(dict[str, Any])


class Prompt(NamedTuple):
    text: str
    parameters: dict[str, Any]
    id: object


def read(body: bytes, content_type: str, settings: Settings) -> Prompt:
    """Parse a prompt. Unknown fields are parameters too, but only the route decides whether to stream."""
    fields = bodies.parse_json(body, content_type, _objects, _USAGE, settings)
    text, parameters, id = (fields.pop(name, None) for name in ("text_input", "parameters", "id"))
    if not isinstance(text, str) or not isinstance(parameters, dict | None) or not isinstance(id, str | None):
        raise MalformedRequest(f"'text_input' and 'id' must be strings, and 'parameters' an object: {_USAGE}")
    if id and len(id) > tensors.MAX_ID_LENGTH:  # Every event repeats the id.
        raise MalformedRequest(f"'id' may have {tensors.MAX_ID_LENGTH} characters")
    parameters = fields | tensors.check_parameters(parameters)
    parameters.pop("stream", None)
    return Prompt(text, parameters, id)


def to_request(prompt: Prompt, is_raw: bool, settings: Settings) -> InferenceRequest:
    sent = {"text_input": prompt.text} if is_raw else prompt.text
    return request_from_values([sent], False, prompt.parameters, settings)


def write_chunk(common: dict[str, Any], chunk: bytes) -> bytes:
    return msgspec.json.encode(_fields(msgspec.json.decode(chunk)) | common)


def write_whole(common: dict[str, Any], reply: Reply) -> bytes:
    """Write one answer. A stream's texts are joined, and each other field keeps its last value."""
    answer = msgspec.json.decode(reply.answer)
    parts = list(map(_fields, [answer] if reply.chunks is None else answer))
    others = {name: value for part in parts for name, value in part.items()}
    text = "".join(part["text_output"] for part in parts)
    return msgspec.json.encode(others | common | {"text_output": text})


def _fields(answer: object) -> dict[str, Any]:
    """Return an answer's fields. One that is not text and has no `text_output` becomes JSON text."""
    fields = answer if isinstance(answer, dict) and "text_output" in answer else {"text_output": answer}
    text = fields["text_output"]
    if isinstance(text, list) and len(text) == 1 and isinstance(text[0], str):  # It is a tensor of shape [1].
        text = text[0]
    return fields | {"text_output": text if isinstance(text, str) else msgspec.json.encode(text).decode()}
