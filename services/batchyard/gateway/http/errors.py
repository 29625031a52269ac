"""Writes each error in the form that its route's clients expect. No response holds a traceback.

The path alone decides the form, because the connection layer and the router refuse some requests before any
route has been chosen.
"""

import re
from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from batchyard.errors import BatchyardError, BreakerOpen, Overloaded

_OPENAI_PATHS = re.compile(
    r"/v1/(embeddings|audio/).*|(/tei/.+|/infinity)?/embeddings"
    r"|/v1/models(?!.*:(predict|explain)$).*"  # KServe's verbs share this prefix, and get the native form.
)
_COHERE_AND_TEI_PATHS = re.compile(
    r"(/v[12]|/infinity)?/(rerank|embed)|/tei/.*"
    r"|/(embed_sparse|embed_all|predict|tokenize|decode|similarity|info|invocations)?"
)
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def as_public_error(error: BaseException) -> BatchyardError:
    """Return the error if it was written for callers, or else one that reveals nothing about it."""
    if isinstance(error, BatchyardError):
        return error
    return BatchyardError("the gateway failed: its log has the cause")


def error_response(error: Exception, path: str = "") -> Response:
    error, headers = as_public_error(error), None
    if error.status == HTTPStatus.TOO_MANY_REQUESTS:
        headers = {"retry-after": str(error.retry_after if isinstance(error, Overloaded) else 1)}
    elif isinstance(error, BreakerOpen):
        headers = {"retry-after": str(error.retry_after)}
    elif error.status == HTTPStatus.UNAUTHORIZED:
        headers = {"www-authenticate": "Bearer"}
    elif error.status == HTTPStatus.REQUEST_TIMEOUT:
        headers = {"connection": "close"}
    elif error.status == HTTPStatus.UNSUPPORTED_MEDIA_TYPE:
        headers = {"accept-encoding": "gzip, deflate"}
    return Response(error_body(error, path), error.status, headers, "application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    """Answer an exception from a route, or from FastAPI's router, which raises `HTTPException`."""
    if not isinstance(error, HTTPException):
        return error_response(error, request.scope["path"])
    status = HTTPStatus(error.status_code)
    path = repr(request.scope["path"][:200])[1:-1]
    message = f"{request.method} {path}: {status.phrase.lower()}. /docs lists the routes"
    body = _body(message, status.name.lower(), status, request.scope["path"])
    return Response(body, status, error.headers, "application/json")


def error_body(error: BatchyardError, path: str = "") -> bytes:
    return _body(str(error), error.code, error.status, path)


def _body(message: str, code: str, status: int, path: str) -> bytes:
    message = message.encode(errors="replace").decode()
    if _OPENAI_PATHS.fullmatch(path):
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})
    if _COHERE_AND_TEI_PATHS.fullmatch(path):
        # The clients of Cohere, Jina and text-embeddings-inference each read different fields.
        return msgspec.json.encode(
            {"error": message, "code": code, "message": message, "detail": message, "error_type": code}
        )
    return msgspec.json.encode({"error": message, "code": code})
