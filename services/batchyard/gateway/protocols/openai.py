"""OpenAI's API for embeddings and for listing models, under `/v1`."""

import base64
import math
import struct
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from batchyard.errors import BrokerUnavailable, InvalidInput, MalformedRequest, ModelError
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.headers import read_caller
from batchyard.gateway.http.openapi import for_openai, keyed_route, model_route
from batchyard.gateway.http.pieces import Piece
from batchyard.gateway.parsing import bodies
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.protocols import json_slices
from batchyard.gateway.protocols.oip.metadata import why_not_ready
from batchyard.gateway.requests import InferenceRequest, InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.messages import ServedModel
from batchyard.settings import Settings
from batchyard.tasks import catalog

_USAGE = 'send {"model": "NAME", "input": ["…"]}'


class EmbeddingRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    user: str | None = None


_requests = msgspec.json.Decoder(EmbeddingRequest)


def routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    content = openapi.json_body(EmbeddingRequest, {"model": "minilm", "input": "Hello"})

    @router.post("/embeddings", **for_openai(model_route(content)))
    async def embeddings(request: Request) -> Response:
        """Return vectors of unit length, unless the model's own `parameters` say otherwise."""
        with HttpCall(service, request) as call:
            call.query("api-version")
            await service.models.require_any_key(call.context.caller)
            body = await call.read(_parse)
            call.context.model_name = body.model
            model = await call.context.precheck_resolved()
            inference = await call.translate(lambda: _to_request(body, model, service.settings))

            async def respond(result: InferenceResult) -> Response:
                pieces = _render(body, result)
                if body.encoding_format != "base64" and not result.model.is_custom:
                    return call.respond(list(pieces), result)  # This only lists the answers.
                return call.respond(await call.render(result, pieces), result)

            return await call.answer(inference, respond)

    @router.get("/models", **for_openai(keyed_route()))
    async def list_openai_models(request: Request) -> dict[str, Any]:
        """List the names and aliases of the models that the caller may use. KServe reads `models`."""
        models = await service.models.usable_models(read_caller(request.headers.raw))
        return {
            "object": "list",
            "data": [_entry(id) for each in models for id in (each.name, *each.aliases)],
            "models": [each.name for each in models],
        }

    @router.get("/models/{name:path}", **for_openai(keyed_route(404)))
    async def get_openai_model(name: str, request: Request) -> dict[str, Any]:
        """Describe a model. KServe's v1 protocol has the same path, and reads `name` and `ready`."""
        model = await service.models.find(name, read_caller(request.headers.raw), fresh=True)
        try:
            is_ready = not why_not_ready(model, *await service.models.describe([model]))
        except BrokerUnavailable:
            is_ready = False
        return _entry(name) | {"name": name, "ready": is_ready}

    return router


def _entry(id: str) -> dict[str, Any]:
    return {"id": id, "object": "model", "created": 0, "owned_by": "batchyard"}


def _parse(body: bytes, content_type: str, settings: Settings) -> EmbeddingRequest:
    return bodies.parse_json(body, content_type, _requests, _USAGE, settings)


def _to_request(body: EmbeddingRequest, model: ServedModel, settings: Settings) -> InferenceRequest:
    texts = [body.input] if isinstance(body.input, str) else body.input
    if not texts:
        raise MalformedRequest("'input' is an empty list: send at least one text")
    if not all(isinstance(text, str) for text in texts):
        raise MalformedRequest(
            "'input' holds token ids, which mean nothing to this model's tokenizer: send text. "
            "With LangChain, set check_embedding_ctx_length=False"
        )
    if not _embeds_text(model):
        raise InvalidInput(
            f"the model {model.name!r} does not embed text as one dense vector: its task is {model.task},"
            f" so use POST /models/{model.name}"
        )
    parameters_for = partial(_parameters, body.dimensions)
    request = request_from_values(texts, isinstance(body.input, list), parameters_for(model), settings)
    return replace(request, parameters_for=parameters_for)


def _embeds_text(model: ServedModel) -> bool:
    """Return whether the model may embed text. A custom model that names no task is given the chance."""
    if not model.is_custom:
        return "text" in model.embeds
    task = catalog.find(model.task)
    return model.task is None or (task is not None and "text" in task.embeds)


def _parameters(dimensions: int | None, model: ServedModel) -> dict[str, object]:
    """Return the model's parameters. A custom model gets none, so `_embedding` shortens its vectors."""
    if model.is_custom:
        return {}
    if dimensions:
        return {"dimensions": dimensions, "normalize": True}
    return {} if "normalize" in model.parameters else {"normalize": True}


def _render(body: EmbeddingRequest, result: InferenceResult) -> Iterator[Piece]:
    yield b'{"object":"list","data":['
    for index, reply in enumerate(result.replies):
        yield b'%b{"object":"embedding","index":%d,"embedding":' % (b"," if index else b"", index)
        yield from _embedding(reply.answer, body, result.model)
        yield b"}"
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.tokens)
    yield b"]," + msgspec.json.encode({"model": body.model, "usage": usage})[1:]


def _embedding(text: bytes, body: EmbeddingRequest, model: ServedModel) -> Iterator[Piece]:
    """Yield one vector. A built-in task's JSON is passed on unparsed, unless base64 was asked for."""
    is_vector = not model.is_custom and not text.startswith(b"[{")  # CLIP may answer with labels.
    if is_vector and body.encoding_format != "base64":
        yield memoryview(text)
        return
    dimensions = body.dimensions if model.is_custom else None
    slices = _shorten(text, dimensions) if dimensions else json_slices.read_floats(text)
    try:
        if body.encoding_format == "base64":
            yield from _write_base64(map(_pack, slices))
        else:
            # Packing refuses a number that a 32-bit float cannot hold.
            yield from json_slices.write_list(each for each in slices if _pack(each))
    except (msgspec.DecodeError, OverflowError):
        # A model that names no task never claimed to embed, so the mistake is the caller's.
        error_type = ModelError if model.task else InvalidInput
        raise error_type("on this route, the model must answer each text with a list of numbers") from None


def _pack(numbers: list[float]) -> bytes:
    return struct.pack(f"<{len(numbers)}f", *numbers)


def _write_base64(slices: Iterable[bytes]) -> Iterator[bytes]:
    yield b'"'
    rest = b""
    for each in slices:
        data = rest + each
        end = len(data) - len(data) % 3  # Anything but whole groups of three bytes would be padded.
        yield base64.b64encode(data[:end])
        rest = data[end:]
    yield base64.b64encode(rest) + b'"'


def _shorten(text: bytes, dimensions: int) -> Iterator[list[float]]:
    """Keep the first dimensions and normalize them, as a built-in task does for itself."""
    length = math.hypot(*(math.hypot(*numbers) for numbers in _first_dimensions(text, dimensions))) or 1
    for numbers in _first_dimensions(text, dimensions):
        yield [each / length for each in numbers]


def _first_dimensions(text: bytes, dimensions: int) -> Iterator[list[float]]:
    seen = 0
    for numbers in json_slices.read_floats(text):
        yield numbers[: max(dimensions - seen, 0)]
        seen += len(numbers)
    if dimensions > seen:
        raise InvalidInput(f"dimensions may be {seen} at most for this model")
