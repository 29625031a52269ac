"""Every error has one shape, and none a traceback."""

from http import HTTPStatus

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from batchyard.errors import BatchyardError, Overloaded


def refusal(error: Exception) -> Response:
    if not isinstance(error, BatchyardError):
        error = BatchyardError("the gateway failed: its log has the cause")
    headers = None
    if error.status == HTTPStatus.TOO_MANY_REQUESTS:
        headers = {"retry-after": str(error.retry_after if isinstance(error, Overloaded) else 1)}
    elif error.status == HTTPStatus.UNAUTHORIZED:
        headers = {"www-authenticate": "Bearer"}
    elif error.status == HTTPStatus.REQUEST_TIMEOUT:
        headers = {"connection": "close"}
    elif error.status == HTTPStatus.UNSUPPORTED_MEDIA_TYPE:
        headers = {"accept-encoding": "gzip, deflate"}
    return Response(_body(str(error), error.code), error.status, headers, "application/json")


async def refuse(request: Request, error: Exception) -> Response:
    """The handler of what FastAPI's routes and its router raise."""
    if not isinstance(error, HTTPException):
        return refusal(error)
    status = HTTPStatus(error.status_code)
    path = repr(request.scope["path"][:200])[1:-1]
    message = f"{request.method} {path}: {status.phrase.lower()}. /docs lists the routes"
    return Response(_body(message, status.name.lower()), status, error.headers, "application/json")


def _body(message: str, code: str) -> bytes:
    return msgspec.json.encode({"error": message.encode(errors="replace").decode(), "code": code})
