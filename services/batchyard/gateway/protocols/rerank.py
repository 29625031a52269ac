"""Reranking, as Cohere, Jina and text-embeddings-inference have it. Each document is an item."""

import secrets
from typing import Annotated, Any, NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response

from batchyard.errors import InvalidInput, MalformedRequest, ModelError, TooLarge
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import Desk, Visit
from batchyard.gateway.http.openapi import model_route
from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.native import query
from batchyard.gateway.service import InferenceResult
from batchyard.messages import ServedModel
from batchyard.settings import Settings

_SHAPE = 'send {"model": "NAME", "query": "…", "documents": ["…"]}'
_TASK = "text-ranking"

Count = Annotated[int, msgspec.Meta(ge=1)]


class RerankRequest(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    model: str | None = None
    documents: list[str | dict[str, Any]] | None = None
    top_n: Count | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Count | None = None
    """Always kept to, since a document is never split."""
    priority: int | None = None
    """It has no effect: Cohere's default is its highest."""
    # Those of text-embeddings-inference
    texts: list[str] | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None


class _Asked(NamedTuple):
    request: RerankRequest
    texts: list[str]
    echoes: list[msgspec.Raw]
    """The documents, if they are to be returned."""
    copies: int
    """The bytes that the query takes, once each document has it."""


_requests = msgspec.json.Decoder(RerankRequest)
_scores = msgspec.json.Decoder(float)


def routes(desk: Desk) -> APIRouter:
    router = APIRouter(tags=["Rerank"])
    example = {"model": "reranker", "query": "What purrs?", "documents": ["Dogs bark.", "Cats purr."]}

    async def rerank(request: Request) -> Response:
        """Best first. With `texts` for `documents`, the answer is a bare list of `index` and `score`."""
        with Visit(desk, request) as visit:
            named = query(request.scope["query_string"], "model").get("model")
            await desk.directory.require_some_key(visit.terms)
            asked = await visit.read(_read)
            if named and asked.request.model not in (None, named):
                raise MalformedRequest("the query and the body name different models")
            name = named or asked.request.model
            name = name or await desk.directory.only_one(_ranks, "rerank", "documents", visit.terms)
            model = await visit.expect_checked(name)
            parsed = await visit.translate(lambda: _call(asked, model, desk.settings), asked.copies)
            answer = await visit.run(name, parsed)
            return visit.respond(await visit.translate(lambda: _render(asked, name, answer)), answer)

    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        router.post(path, **model_route(openapi.json_body(RerankRequest, example), model=False))(rerank)
    return router


def _ranks(model: ServedModel) -> bool:
    return model.task == _TASK


def _read(body: bytes, content_type: str, settings: Settings) -> _Asked:
    request = bodies.read_fields(body, content_type, _requests, _SHAPE, settings)
    if (request.documents is None) == (request.texts is None):
        raise MalformedRequest(f"give either 'documents' or 'texts': {_SHAPE}")
    documents = request.texts or request.documents or []
    fields = list(dict.fromkeys(request.rank_fields or ["text"]))
    if len(documents) > settings.max_items:
        raise bodies.too_many(settings)
    copies = len(documents) * len(msgspec.json.encode(request.query))
    if copies > (most := settings.max_body_bytes):
        raise TooLarge(f"each document carries the query, and all copies may have {most} bytes")
    echoes = []
    if request.return_documents or request.return_text:
        objects = ({"text": each} if isinstance(each, str) else each for each in documents)
        echoes = [msgspec.Raw(msgspec.json.encode(each)) for each in objects]
    texts = [_text(each, at, fields) for at, each in enumerate(documents)]
    request.documents = None  # as objects, they take many times their size
    return _Asked(request, texts, echoes, copies)


def _call(asked: _Asked, model: ServedModel, settings: Settings) -> bodies.Parsed:
    if not _ranks(model):
        raise InvalidInput(f"the model {model.name!r} does not rerank: that takes one whose task is {_TASK}")
    request = asked.request
    parameters = {
        "function_to_apply": "none" if request.raw_scores else None,
        "max_tokens_per_doc": request.max_tokens_per_doc,
        "truncate": request.truncate,
        "truncation_direction": request.truncation_direction,
    }
    if "function_to_apply" in model.parameters and not request.raw_scores:
        parameters["function_to_apply"] = "sigmoid"
    given = {name: value for name, value in parameters.items() if value is not None}
    pairs = [{"text": request.query, "text_pair": text} for text in asked.texts]
    return bodies.call_of_values(pairs, True, given, settings)


def _text(document: str | dict[str, Any], at: int, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    for name in fields:
        if not isinstance(document.get(name), str):
            raise MalformedRequest(f"documents[{at}] has no text under {name[:80]!r}")
    return "\n".join(document[name] for name in fields)


def _render(asked: _Asked, name: str, answer: InferenceResult) -> bytes:
    try:
        scores = [_scores.decode(reply.answer) for reply in answer.replies]
    except msgspec.ValidationError:
        raise ModelError("on this route, the model must answer each pair with one number") from None
    request, texts, echoes, _ = asked
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.top_n]
    if request.texts is not None:
        return msgspec.json.encode(
            [{"index": at, "score": scores[at]} | ({"text": texts[at]} if echoes else {}) for at in best]
        )
    results = [
        {"index": at, "relevance_score": scores[at]} | ({"document": echoes[at]} if echoes else {})
        for at in best
    ]
    usage = {"total_tokens": answer.tokens}
    return msgspec.json.encode(
        {"id": secrets.token_hex(8), "model": name, "results": results, "usage": usage}
    )
