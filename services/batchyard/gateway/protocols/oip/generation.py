"""The bodies of the Open Inference Protocol's `generate` and `generate_stream`."""

from typing import Any, NamedTuple

import msgspec

from batchyard.errors import MalformedRequest
from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.oip import tensors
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

_SHAPE = 'send {"text_input": "…", "parameters": {…}}'
_objects = msgspec.json.Decoder(dict[str, Any])


class Prompt(NamedTuple):
    text: str
    parameters: dict[str, Any]
    id: object


def read(body: bytes, content_type: str, settings: Settings) -> Prompt:
    """Fields that the protocol does not name are parameters too. The route says whether to stream."""
    fields = bodies.read_fields(body, content_type, _objects, _SHAPE, settings)
    text, parameters, id = (fields.pop(name, None) for name in ("text_input", "parameters", "id"))
    if not isinstance(text, str) or not isinstance(parameters, dict | None) or not isinstance(id, str | None):
        raise MalformedRequest(f"'text_input' and 'id' must be strings, and 'parameters' an object: {_SHAPE}")
    if id and len(id) > tensors.LONGEST_ID:  # each event repeats it
        raise MalformedRequest(f"'id' may have {tensors.LONGEST_ID} characters")
    parameters = fields | tensors.supported(parameters)
    parameters.pop("stream", None)
    return Prompt(text, parameters, id)


def as_call(prompt: Prompt, is_raw: bool, settings: Settings) -> bodies.Parsed:
    sent = {"text_input": prompt.text} if is_raw else prompt.text
    return bodies.call_of_values([sent], False, prompt.parameters, settings)


def write_chunk(head: dict[str, Any], chunk: bytes) -> bytes:
    return msgspec.json.encode(_fields(msgspec.json.decode(chunk)) | head)


def write_whole(head: dict[str, Any], reply: Reply) -> bytes:
    """A stream's texts are joined, and of its other fields the last stand."""
    answer = msgspec.json.decode(reply.answer)
    parts = list(map(_fields, [answer] if reply.chunks is None else answer))
    others = {name: value for part in parts for name, value in part.items()}
    text = "".join(part["text_output"] for part in parts)
    return msgspec.json.encode(others | head | {"text_output": text})


def _fields(answer: object) -> dict[str, Any]:
    """An answer that is neither text nor has a `text_output` is given as its JSON."""
    fields = answer if isinstance(answer, dict) and "text_output" in answer else {"text_output": answer}
    text = fields["text_output"]
    if isinstance(text, list) and len(text) == 1 and isinstance(text[0], str):  # a tensor of shape [1]
        text = text[0]
    return fields | {"text_output": text if isinstance(text, str) else msgspec.json.encode(text).decode()}
