"""The rerank API of Cohere, Jina, Infinity and text-embeddings-inference. Each document is one item."""

import secrets
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from batchyard.errors import InvalidInput, MalformedRequest, ModelError, TooLarge
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.openapi import model_route
from batchyard.gateway.parsing import bodies
from batchyard.gateway.parsing.limits import request_from_values, too_many_inputs
from batchyard.gateway.requests import InferenceRequest, InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.messages import ServedModel
from batchyard.settings import Settings
from batchyard.tasks import catalog

_USAGE = 'send {"model": "NAME", "query": "…", "documents": ["…"]}'
_INFINITY_PATH = "/infinity/rerank"
"""Infinity's clients send what Cohere's do but expect another answer, so only a path can tell them apart."""

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]


class RerankRequest(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    model: str | None = None
    documents: list[str | dict[str, Any]] | None = None
    top_n: PositiveInt | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: PositiveInt | None = None
    max_chunks_per_doc: PositiveInt | None = None
    """Any value is satisfied, because a document is never split."""
    priority: int | None = None
    """This is ignored, because Cohere's default is already its highest priority."""
    # The remaining fields come from text-embeddings-inference.
    texts: list[str] | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None


class RerankBody(NamedTuple):
    request: RerankRequest
    texts: list[str]
    returned_documents: list[msgspec.Raw]
    """The documents as JSON, if the caller asked to have them back."""
    query_bytes: int
    """The size of all the copies of the query, of which each document gets one."""
    is_for_infinity: bool = False
    """Whether a returned document is its bare text, and the usage has `prompt_tokens`."""


_requests = msgspec.json.Decoder(RerankRequest)
_scores = msgspec.json.Decoder(float)


def routes(service: InferenceService) -> APIRouter:
    router = APIRouter(tags=["Rerank"])
    example = {"model": "reranker", "query": "What purrs?", "documents": ["Dogs bark.", "Cats purr."]}
    content = openapi.json_body(RerankRequest, example)

    async def rerank(request: Request) -> Response:
        """Rank documents, best first. With `texts`, the answer is a bare list of `index` and `score`."""
        with HttpCall(service, request) as call:
            in_query, caller = call.query("model").get("model"), call.context.caller
            await service.models.require_any_key(caller)
            body = await call.read(parse_rerank)
            body = body._replace(is_for_infinity=request.scope["path"].endswith(_INFINITY_PATH))
            if in_query and body.request.model not in (None, in_query):
                raise MalformedRequest("the query and the body name different models")
            name = in_query or body.request.model
            name = name or await service.models.choose_only(can_rerank, "rerank", "documents", caller)
            call.context.model_name = name
            return await answer_rerank(call, body, await call.context.precheck_resolved(), service.settings)

    for path in ("/rerank", "/v1/rerank", "/v2/rerank", _INFINITY_PATH):
        router.post(path, **model_route(content, model=False))(rerank)

    @router.post("/tei/{name:path}/rerank", **model_route(content))
    async def rerank_with_named_model(name: str, request: Request) -> Response:
        """Rank documents with the model that the URL names, whatever the body's `model` says."""
        with HttpCall(service, request, name.rstrip("/")) as call:
            call.query()
            model = await call.context.precheck_resolved()
            return await answer_rerank(call, await call.read(parse_rerank), model, service.settings)

    return router


async def answer_rerank(call: HttpCall, body: RerankBody, model: ServedModel, settings: Settings) -> Response:
    """Rank the documents of a body that `parse_rerank` has read, with the model of the call's precheck."""
    inference = await call.translate(lambda: _to_request(body, model, settings), body.query_bytes)

    async def respond(result: InferenceResult) -> Response:
        content = await call.translate(lambda: _render(body, call.context.model_name, result))
        call.context.reservation.resize(0)  # The answer replaces the documents that it repeats.
        call.context.reservation.reserve_answers(len(content))
        return call.respond([content], result)

    return await call.answer(inference, respond)


def can_rerank(model: ServedModel) -> bool:
    task = catalog.find(model.task)
    return task is not None and task.answer == "score"


def parse_rerank(body: bytes, content_type: str, settings: Settings) -> RerankBody:
    request = bodies.parse_json(body, content_type, _requests, _USAGE, settings)
    if (request.documents is None) == (request.texts is None):
        raise MalformedRequest(f"give either 'documents' or 'texts': {_USAGE}")
    documents = request.texts or request.documents or []
    fields = list(dict.fromkeys(request.rank_fields or ["text"]))
    if len(documents) > settings.max_items:
        raise too_many_inputs(settings)
    query_bytes = len(documents) * len(msgspec.json.encode(request.query))
    if query_bytes > (limit := settings.max_body_bytes):
        raise TooLarge(f"each document carries the query, and all copies may have {limit} bytes")
    returned_documents = []
    if request.return_documents or request.return_text:
        objects = ({"text": each} if isinstance(each, str) else each for each in documents)
        returned_documents = [msgspec.Raw(msgspec.json.encode(each)) for each in objects]
    texts = [_document_text(each, at, fields) for at, each in enumerate(documents)]
    request.documents = None  # As Python objects, they take many times their size as text.
    return RerankBody(request, texts, returned_documents, query_bytes)


def _to_request(body: RerankBody, model: ServedModel, settings: Settings) -> InferenceRequest:
    if not can_rerank(model):
        tasks = " or ".join(task.name for task in catalog.TASKS.values() if task.answer == "score")
        raise InvalidInput(f"the model {model.name!r} does not rerank: that takes one whose task is {tasks}")
    request = body.request
    parameters = {
        "function_to_apply": "none" if request.raw_scores else None,
        "max_tokens_per_doc": request.max_tokens_per_doc,
        "truncate": request.truncate,
        "truncation_direction": request.truncation_direction,
    }
    given = {name: value for name, value in parameters.items() if value is not None}
    parameters_for = partial(_parameters, given)
    pairs = [{"text": request.query, "text_pair": text} for text in body.texts]
    inference = request_from_values(pairs, True, parameters_for(model), settings)
    return replace(inference, parameters_for=parameters_for)


def _parameters(given: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    """Return the parameters. A score is a sigmoid unless raw ones are asked for, whatever the defaults."""
    return {"function_to_apply": "sigmoid"} | given if "function_to_apply" in model.parameters else given


def _document_text(document: str | dict[str, Any], at: int, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    for name in fields:
        if not isinstance(document.get(name), str):
            raise MalformedRequest(f"documents[{at}] has no text under {name[:80]!r}")
    return "\n".join(document[name] for name in fields)


def _render(body: RerankBody, name: str, result: InferenceResult) -> bytes:
    try:
        scores = [_scores.decode(reply.answer) for reply in result.replies]
    except msgspec.ValidationError:
        raise ModelError("on this route, the model must answer each pair with one number") from None
    request, texts, returned_documents = body.request, body.texts, body.returned_documents
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.top_n]
    if request.texts is not None:
        return msgspec.json.encode(
            [
                {"index": at, "score": scores[at]} | ({"text": texts[at]} if returned_documents else {})
                for at in best
            ]
        )
    documents = texts if body.is_for_infinity else returned_documents
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({"document": documents[at]} if returned_documents else {})
        for at in best
    ]
    usage = {"total_tokens": result.tokens} | (
        {"prompt_tokens": result.tokens} if body.is_for_infinity else {}
    )
    return msgspec.json.encode(
        {"id": secrets.token_hex(8), "model": name, "results": results, "usage": usage}
    )
