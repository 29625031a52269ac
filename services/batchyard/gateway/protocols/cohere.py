"""Cohere's API for embeddings. Its rerank routes are in `rerank`."""

import secrets
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response

from batchyard.errors import MalformedRequest
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.openapi import model_route
from batchyard.gateway.http.pieces import Piece
from batchyard.gateway.parsing import bodies
from batchyard.gateway.parsing.limits import too_many_inputs
from batchyard.gateway.protocols import json_slices
from batchyard.gateway.protocols.dense_vectors import (
    EmbeddingJob,
    Modality,
    VectorEncoding,
    choose_only_embedder,
    prompt_parameters,
    write_vector,
)
from batchyard.gateway.requests import InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.settings import Settings

_USAGE = 'send {"model": "NAME", "input_type": "search_document", "texts": ["…"]}'
_TRUNCATION: dict[str | None, dict[str, object]] = {
    None: {},
    "NONE": {"truncate": False},
    "START": {"truncate": True, "truncation_direction": "left"},
    "END": {"truncate": True, "truncation_direction": "right"},
}


class _TextContent(msgspec.Struct, tag="text", forbid_unknown_fields=True):
    text: str


class _ImageUrl(msgspec.Struct, forbid_unknown_fields=True):
    url: str


class _ImageContent(msgspec.Struct, tag="image_url", forbid_unknown_fields=True):
    image_url: _ImageUrl


class _ContentInput(msgspec.Struct, forbid_unknown_fields=True):
    content: list[_TextContent | _ImageContent]


class CohereEmbedRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str | None = None
    texts: list[str] | None = None
    images: list[str] | None = None
    inputs: list[_ContentInput] | None = None
    input_type: str | None = None
    embedding_types: list[Literal[VectorEncoding, "int8", "uint8"]] | None = None
    output_dimension: Annotated[int, msgspec.Meta(ge=1)] | None = None
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: int | None = None
    """This is refused, because only the model's own limit can be applied."""
    priority: int | None = None
    """This is ignored, because Cohere's default is already its highest priority."""


class _EmbedBody(NamedTuple):
    model: str | None
    job: EmbeddingJob
    encodings: list[VectorEncoding]
    """The types that the caller listed, which may be none."""


_requests = msgspec.json.Decoder(CohereEmbedRequest)


def routes(service: InferenceService) -> APIRouter:
    router = APIRouter(tags=["Cohere"])
    example = {"model": "minilm", "input_type": "search_document", "texts": ["Hello"]}
    content = openapi.json_body(CohereEmbedRequest, example)

    @router.post("/v2/embed", **model_route(content))
    async def embed_v2(request: Request) -> Response:
        """Return a list of vectors for each of `embedding_types`. `input_type` chooses the model's prompt."""
        return await _embed(service, request, version=2)

    @router.post("/v1/embed", **model_route(content))
    async def embed_v1(request: Request) -> Response:
        """Answer as `/v2/embed` does, but with a plain list of vectors if `embedding_types` is left out."""
        return await _embed(service, request, version=1)

    return router


async def _embed(service: InferenceService, request: Request, version: int) -> Response:
    with HttpCall(service, request) as call:
        call.query()
        context = call.context
        await service.models.require_any_key(context.caller)
        body = await call.read(_parse)
        modality, _ = body.job.inputs[0]
        context.model_name = body.model or await choose_only_embedder(
            service.models, modality, context.caller
        )
        model = await context.precheck_resolved()
        inference = await call.translate(lambda: body.job.to_request(model, service.settings))

        async def respond(result: InferenceResult) -> Response:
            return call.respond(await call.render(result, _render(body, version, result)), result)

        return await call.answer(inference, respond)


def _parse(body: bytes, content_type: str, settings: Settings) -> _EmbedBody:
    request = bodies.parse_json(body, content_type, _requests, _USAGE, settings)
    if request.max_tokens is not None:
        raise MalformedRequest("'max_tokens' is not supported: a text is cut at the model's own limit")
    encodings: list[VectorEncoding] = []
    for each in dict.fromkeys(request.embedding_types or ()):
        if each == "int8" or each == "uint8":
            raise MalformedRequest(
                f"'embedding_types' cannot hold {each}, which needs a range that was calibrated for the"
                " model: ask for float, base64, binary or ubinary"
            )
        encodings.append(each)
    prompt = prompt_parameters(None if request.input_type == "image" else request.input_type)
    parameters = prompt | _TRUNCATION[request.truncate]
    job = EmbeddingJob(_read_inputs(request, settings), True, request.output_dimension, parameters)
    return _EmbedBody(request.model, job, encodings)


def _read_inputs(request: CohereEmbedRequest, settings: Settings) -> list[tuple[Modality, str]]:
    given = [each for each in (request.texts, request.images, request.inputs) if each]
    if len(given) != 1:
        raise MalformedRequest(f"exactly one of 'texts', 'images' and 'inputs' must hold inputs: {_USAGE}")
    if len(given[0]) > settings.max_items:
        raise too_many_inputs(settings)
    if request.images:
        return [("image", each) for each in request.images]
    if request.inputs:
        return [_only_part(each, at) for at, each in enumerate(request.inputs)]
    return [("text", each) for each in request.texts or ()]


def _only_part(sent: _ContentInput, at: int) -> tuple[Modality, str]:
    if len(sent.content) != 1:
        raise MalformedRequest(f"inputs[{at}].content must be one text or one image: parts are not combined")
    (part,) = sent.content
    return ("text", part.text) if isinstance(part, _TextContent) else ("image", part.image_url.url)


def _render(body: _EmbedBody, version: int, result: InferenceResult) -> Iterator[Piece]:
    texts = [sent for modality, sent in body.job.inputs if modality == "text"]
    images = len(body.job.inputs) - len(texts)
    is_by_type = version == 2 or bool(body.encodings)
    units = {"input_tokens": result.tokens} | ({"images": images} if images else {})
    fields: dict[str, object] = {
        "id": secrets.token_hex(8),
        "response_type": "embeddings_by_type" if is_by_type else "embeddings_floats",
        "meta": {"api_version": {"version": str(version)}, "billed_units": units},
    }
    yield json_slices.open_object(fields, "texts")
    yield from json_slices.write_list([text] for text in texts)
    yield b',"embeddings":'
    if is_by_type:
        encodings: list[VectorEncoding] = body.encodings or ["float"]
        for at, encoding in enumerate(encodings):
            yield b'%b"%b":' % (b"," if at else b"{", encoding.encode())
            yield from _write_vectors(encoding, body.job, result)
        yield b"}"
    else:
        yield from _write_vectors("float", body.job, result)
    yield b"}"


def _write_vectors(encoding: VectorEncoding, job: EmbeddingJob, result: InferenceResult) -> Iterator[Piece]:
    return json_slices.join_as_list(
        write_vector(reply.answer, encoding, job.dimensions, result.model) for reply in result.replies
    )
