"""Describes the routes for the OpenAPI document.

FastAPI cannot derive the description, because the routes read their own bodies and headers. The functions
named `*_route` return the keyword arguments for a route's decorator.
"""

from typing import Any

import msgspec
from fastapi import FastAPI
from pydantic import BaseModel

Json = dict[str, Any]


# The names of these three classes are public, as the names of schemas in the document.
class Refusal(BaseModel):
    error: str
    code: str


class OpenAIError(BaseModel):
    message: str
    type: str
    param: None
    code: str


class OpenAIRefusal(BaseModel):
    error: OpenAIError


_TEXT = {"type": "string"}
_FILE = {"type": "string", "format": "binary"}
_PARAMETERS = {"type": "string", "description": "A JSON object", "default": "{}"}

MEDIA = {"application/octet-stream": {"schema": _FILE}}
JSON = {
    "application/json": {
        "schema": {
            "type": "object",
            "required": ["inputs"],
            "properties": {
                "inputs": {"description": "One input, or a list of them"},
                "parameters": {"type": ["object", "null"]},
                "stream": {"type": "boolean", "description": "Answer with server-sent events"},
            },
            "additionalProperties": False,
        },
        "example": {"inputs": "Hello", "parameters": {}},
    }
}


def json_body(kind: object, example: Json) -> Json:
    """Describe a body that is decoded as this `msgspec` type."""
    schema = msgspec.json.schema(kind)
    definitions = schema.pop("$defs", {})

    def inlined(part: Any) -> Any:
        if isinstance(part, dict) and "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]])
        if isinstance(part, dict):
            return {key: inlined(value) for key, value in part.items()}
        return list(map(inlined, part)) if isinstance(part, list) else part

    return {"application/json": {"schema": inlined(schema), "example": example}}


def _form(**parts: Json) -> Json:
    return {"multipart/form-data": {"schema": {"type": "object", "properties": parts}}}


ONE_UPLOAD = _form(file=_FILE, parameters=_PARAMETERS)
# Swagger UI fills a field that has no default or example with the word "string", and sends that.
UPLOADS = _form(
    file={"type": "array", "items": _FILE, "example": [""]},
    inputs={"type": "array", "items": _TEXT, "default": [], "description": "Texts, in place of files"},
    parameters=_PARAMETERS,
)

_CAUSES = {
    400: "The request is malformed",
    401: "The key is missing or does not allow this, or the model is closed",
    404: "There is no such model",
    408: "The request came too slowly",
    409: "The model is pinned",
    413: "The body is too large, or holds too many inputs",
    414: "The URL is too long",
    415: "The compression or the charset is not supported",
    422: "The model cannot take an input or a parameter",
    429: "There is no room for the request now",
    431: "The headers are too large",
    500: "The model raised",
    503: "The model cannot be loaded, or Redis stays away",
    504: "The deadline has passed",
}
_ERRORS_OF_EVERY_ROUTE = (400, 408, 414, 429, 431)
_ERROR_HEADERS: dict[int, Json] = {
    401: {"WWW-Authenticate": {"required": True, "schema": {"type": "string", "enum": ["Bearer"]}}},
    429: {"Retry-After": {"required": True, "description": "In seconds", "schema": {"type": "integer"}}},
}
_STANDARD_HEADERS = {
    "X-Request-Id": {"required": True, "description": "The caller's own, if it is plain", "schema": _TEXT},
    "Server-Timing": {"required": True, "description": "Each stage's wait and work", "schema": _TEXT},
}
_TRUNCATED = {
    "Batchyard-Truncated": {"description": "The positions of the inputs that were cut short", "schema": _TEXT}
}
_REVISION = {"description": "The revision that the request was last sent to", "schema": _TEXT}
_ERRORS_OF_A_REVISION = (404, 413, 422, 429, 500, 503, 504)
"""The errors that can come after a request has been sent to a revision."""
_OPTION_HEADERS = [
    {"in": "header", "name": "Batchyard-Priority", "schema": _TEXT | {"enum": ["high", "normal", "low"]}},
    {
        "in": "header",
        "name": "Batchyard-Timeout",
        "description": "In seconds. It can only shorten the model's",
        "schema": {"type": "number", "exclusiveMinimum": 0},
    },
]
_SECURITY: list[Json] = [{"key": []}, {}]
"""A key is shown as optional, because whether one is needed depends on the model."""


def open_route(*errors: int, meaning_of_503: str = _CAUSES[503]) -> Json:
    """Describe a route that needs no key, and that can answer with these error statuses."""
    responses: dict[int, Json] = {200: {"headers": _STANDARD_HEADERS}}
    for status in sorted({*errors, *_ERRORS_OF_EVERY_ROUTE}):
        headers = _STANDARD_HEADERS | _ERROR_HEADERS.get(status, {})
        cause = meaning_of_503 if status == 503 else _CAUSES[status]
        responses[status] = {"model": Refusal, "description": cause, "headers": headers}
    return {"responses": responses}


def keyed_route(*errors: int, **extra: Any) -> Json:
    """Describe a route that checks the caller's key."""
    return open_route(401, 503, *errors) | {"openapi_extra": {"security": _SECURITY, **extra}}


def load_route(*errors: int) -> Json:
    """Describe a route that loads or unloads a model."""
    return keyed_route(404, 504, *errors, parameters=_OPTION_HEADERS[1:])


def model_route(content: Json | None, **query_is_required: bool) -> Json:
    """Describe a route that runs a model. Each keyword names a query parameter."""
    query = [
        {"in": "query", "name": name, "required": required, "schema": _TEXT}
        for name, required in query_is_required.items()
    ]
    body = {"requestBody": {"required": True, "content": content}} if content else {}
    route = keyed_route(404, 413, 415, 422, 500, 504, parameters=query + _OPTION_HEADERS, **body)
    answered_by = _REVISION | {"description": "The revision that gave the answer, if there was any input"}
    route["responses"][200] = {
        "headers": _STANDARD_HEADERS | _TRUNCATED | {"Batchyard-Revision": answered_by}
    }
    for status in _ERRORS_OF_A_REVISION:
        route["responses"][status]["headers"] |= {"Batchyard-Revision": _REVISION}
    return route


def streaming(route: Json) -> Json:
    route["responses"][200]["content"] = {"text/event-stream": {}}
    return route


def for_openai(route: Json) -> Json:
    for response in route["responses"].values():
        if "model" in response:
            response["model"] = OpenAIRefusal
    return route


class DocumentedApp(FastAPI):
    def openapi(self) -> Json:
        """Add the bearer scheme, and remove FastAPI's validation errors, which no route returns."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for name in ("HTTPValidationError", "ValidationError"):
            document["components"]["schemas"].pop(name, None)
        for operations in document["paths"].values():
            for responses in (operation["responses"] for operation in operations.values()):
                if "headers" not in responses.get("422", {}):
                    responses.pop("422", None)
        return document
