"""OpenAI's API for embeddings, with the fields that text-embeddings-inference, Voyage and Infinity add."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Request, Response

from batchyard.errors import MalformedRequest
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.openapi import for_openai, model_route
from batchyard.gateway.http.pieces import Piece
from batchyard.gateway.parsing import bodies
from batchyard.gateway.parsing.limits import too_many_inputs
from batchyard.gateway.protocols.dense_vectors import (
    EmbeddingJob,
    Modality,
    choose_only_embedder,
    prompt_parameters,
    write_vector,
)
from batchyard.gateway.requests import InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.settings import Settings

_USAGE = 'send {"model": "NAME", "input": ["…"]}'


class EmbeddingRequest(msgspec.Struct, forbid_unknown_fields=True):
    input: str | list[str | int | list[int]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    user: str | None = None
    # The remaining fields are not OpenAI's.
    prompt_name: str | None = None
    input_type: str | None = None
    modality: Modality = "text"


_requests = msgspec.json.Decoder(EmbeddingRequest)


def add_routes(router: APIRouter, service: InferenceService) -> None:
    content = openapi.json_body(EmbeddingRequest, {"model": "minilm", "input": "Hello"})

    async def embeddings(request: Request) -> Response:
        """Return vectors of unit length, unless the model's own `parameters` say otherwise."""
        with HttpCall(service, request) as call:
            call.query("api-version")
            context = call.context
            await service.models.require_any_key(context.caller)
            body = await call.read(_parse)
            context.model_name = body.model or await choose_only_embedder(
                service.models, body.modality, context.caller
            )
            return await _answer(call, body, service.settings)

    async def embeddings_of_named_model(name: str, request: Request) -> Response:
        """Return the vectors of the model that the URL names, whatever the body's `model` says."""
        with HttpCall(service, request, name.rstrip("/")) as call:
            call.query("api-version")
            await call.context.precheck()
            return await _answer(call, await call.read(_parse), service.settings)

    for path in ("/v1/embeddings", "/embeddings", "/infinity/embeddings"):
        router.post(path, **for_openai(model_route(content)))(embeddings)
    for path in ("/tei/{name:path}/v1/embeddings", "/tei/{name:path}/embeddings"):
        router.post(path, **for_openai(model_route(content)))(embeddings_of_named_model)


async def _answer(call: HttpCall, body: EmbeddingRequest, settings: Settings) -> Response:
    model = await call.context.precheck_resolved()
    inference = await call.translate(lambda: _to_job(body, settings).to_request(model, settings))

    async def respond(result: InferenceResult) -> Response:
        pieces = _render(body, call.context.model_name, result)
        if body.encoding_format != "base64" and not result.model.is_custom:
            return call.respond(list(pieces), result)  # This only lists the answers.
        return call.respond(await call.render(result, pieces), result)

    return await call.answer(inference, respond)


def _parse(body: bytes, content_type: str, settings: Settings) -> EmbeddingRequest:
    return bodies.parse_json(body, content_type, _requests, _USAGE, settings)


def _to_job(body: EmbeddingRequest, settings: Settings) -> EmbeddingJob:
    sent = [body.input] if isinstance(body.input, str) else body.input
    if not sent:
        raise MalformedRequest("'input' is an empty list: send at least one text")
    texts = [each for each in sent if isinstance(each, str)]
    if len(texts) < len(sent):
        raise MalformedRequest(
            "'input' holds token ids, which mean nothing to this model's tokenizer: send text. "
            "With LangChain, set check_embedding_ctx_length=False"
        )
    if len(texts) > settings.max_items:
        raise too_many_inputs(settings)
    inputs = [(body.modality, each) for each in texts]
    prompt = prompt_parameters(body.input_type, body.prompt_name)
    return EmbeddingJob(inputs, isinstance(body.input, list), body.dimensions, prompt)


def _render(body: EmbeddingRequest, name: str, result: InferenceResult) -> Iterator[Piece]:
    yield b'{"object":"list","data":['
    for index, reply in enumerate(result.replies):
        yield b'%b{"object":"embedding","index":%d,"embedding":' % (b"," if index else b"", index)
        yield from write_vector(reply.answer, body.encoding_format or "float", body.dimensions, result.model)
        yield b"}"
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.tokens)
    yield b"]," + msgspec.json.encode({"model": name, "usage": usage})[1:]
