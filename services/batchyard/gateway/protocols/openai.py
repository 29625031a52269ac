"""OpenAI's embeddings and list of models."""

import base64
import math
import struct
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from batchyard.errors import InvalidInput, MalformedRequest, ModelError
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import Desk, Visit
from batchyard.gateway.http.openapi import for_openai, keyed_route, model_route
from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.native import query
from batchyard.gateway.requests import RequestOptions
from batchyard.gateway.service import InferenceResult
from batchyard.messages import ServedModel
from batchyard.settings import Settings

_SHAPE = 'send {"model": "NAME", "input": ["…"]}'
_TEXT_TASKS = (None, "feature-extraction", "sentence-similarity")


class EmbeddingRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    user: str | None = None


_requests = msgspec.json.Decoder(EmbeddingRequest)
_vectors = msgspec.json.Decoder(list[float])


def routes(desk: Desk) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    body = openapi.json_body(EmbeddingRequest, {"model": "minilm", "input": "Hello"})

    @router.post("/embeddings", **for_openai(model_route(body)))
    async def embeddings(request: Request) -> Response:
        """Vectors of unit length, unless the model's own `parameters` say otherwise."""
        with Visit(desk, request) as visit:
            query(request.scope["query_string"], "api-version")
            await desk.directory.require_some_key(visit.terms)
            asked = await visit.read(_read)
            model = await visit.expect_checked(asked.model)
            answer = await visit.run(
                asked.model, await visit.translate(lambda: _call(asked, model, desk.settings))
            )
            return visit.respond(await visit.render(answer, lambda: _render(asked, answer)), answer)

    @router.get("/models", **for_openai(keyed_route()))
    async def list_openai_models(request: Request) -> dict[str, Any]:
        """Each name and alias that the caller's key reaches."""
        models = await desk.directory.reachable(RequestOptions.key_of(request.headers.raw))
        return {
            "object": "list",
            "data": [_entry(id) for each in models for id in (each.name, *each.aliases)],
        }

    @router.get("/models/{name:path}", **for_openai(keyed_route(404)))
    async def get_openai_model(name: str, request: Request) -> dict[str, Any]:
        await desk.directory.find(name, RequestOptions.key_of(request.headers.raw), fresh=True)
        return _entry(name)

    return router


def _entry(id: str) -> dict[str, Any]:
    return {"id": id, "object": "model", "created": 0, "owned_by": "batchyard"}


def _read(body: bytes, content_type: str, settings: Settings) -> EmbeddingRequest:
    return bodies.read_fields(body, content_type, _requests, _SHAPE, settings)


def _call(asked: EmbeddingRequest, model: ServedModel, settings: Settings) -> bodies.Parsed:
    texts = [asked.input] if isinstance(asked.input, str) else asked.input
    if not texts:
        raise MalformedRequest("'input' is an empty list: send at least one text")
    if not all(isinstance(text, str) for text in texts):
        raise MalformedRequest(
            "'input' holds token ids, which mean nothing to this model's tokenizer: send text. "
            "With LangChain, set check_embedding_ctx_length=False"
        )
    embeds_text = model.task in _TEXT_TASKS if model.is_custom else "text" in model.embeds
    if not embeds_text:
        raise InvalidInput(f"the model {model.name!r} does not embed text: its task is {model.task}")
    return bodies.call_of_values(texts, isinstance(asked.input, list), _parameters(asked, model), settings)


def _parameters(asked: EmbeddingRequest, model: ServedModel) -> dict[str, object]:
    """A custom model may know none of these, so `_embedding` cuts its vectors."""
    if model.is_custom:
        return {}
    if asked.dimensions:
        return {"dimensions": asked.dimensions, "normalize": True}
    return {} if "normalize" in model.parameters else {"normalize": True}


def _render(asked: EmbeddingRequest, answer: InferenceResult) -> bytes:
    data = [
        {"object": "embedding", "index": index, "embedding": _embedding(reply.answer, asked, answer.model)}
        for index, reply in enumerate(answer.replies)
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.tokens)
    return msgspec.json.encode({"object": "list", "data": data, "model": asked.model, "usage": usage})


def _embedding(text: bytes, asked: EmbeddingRequest, model: ServedModel) -> object:
    """A built-in task's vector goes out as it came, unless it is to be packed."""
    is_vector = not model.is_custom and not text.startswith(b"[{")  # CLIP may give labels
    if is_vector and asked.encoding_format != "base64":
        return msgspec.Raw(text)
    try:
        vector = _vectors.decode(text)
        if model.is_custom and asked.dimensions:
            vector = _cut(vector, asked.dimensions)
        packed = struct.pack(f"<{len(vector)}f", *vector)
    except (msgspec.ValidationError, OverflowError):
        fault = ModelError if model.task else InvalidInput  # one that names no task may be no embedder
        raise fault("on this route, the model must answer each text with a list of numbers") from None
    return base64.b64encode(packed).decode() if asked.encoding_format == "base64" else vector


def _cut(vector: list[float], dimensions: int) -> list[float]:
    """What a built-in task does for itself."""
    if dimensions > len(vector):
        raise InvalidInput(f"dimensions may be {len(vector)} at most for this model")
    length = math.hypot(*vector[:dimensions]) or 1
    return [each / length for each in vector[:dimensions]]
