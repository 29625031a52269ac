"""Serves the console at `/` and Swagger UI at `/docs`. `static/main.js` is where the console starts.

The files hold no data, so they need no key. Every URL in them is relative, for a proxy that adds a prefix.
"""

from pathlib import Path

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.responses import JSONResponse
from starlette.staticfiles import StaticFiles

from batchyard.tasks import catalog

_OWN_FILES_ONLY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_CONSOLE_POLICY = (
    f"{_OWN_FILES_ONLY}; img-src 'self' blob:; media-src blob:; require-trusted-types-for 'script'"
)
"""A model's output is untrusted. With trusted types, the browser refuses to read any string as markup."""
_DOCS_POLICY = f"{_OWN_FILES_ONLY}; img-src 'self' data:; style-src 'self' 'unsafe-inline'"


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    files = StaticFiles(
        directory=Path(__file__).with_name("static"), packages=[("fastapi_offline", "static")]
    )

    async def serve(path: str, request: Request, policy: str) -> Response:
        response = await files.get_response(path, request.scope)
        response.headers["content-security-policy"] = policy
        response.headers["x-content-type-options"] = "nosniff"
        # With caching, a browser could mix old modules with new ones after an upgrade.
        response.headers["cache-control"] = "no-cache"
        return response

    @router.api_route("/", methods=["GET", "HEAD"])
    async def console(request: Request) -> Response:
        """Send the console. A caller that asks for JSON gets the liveness answer of KServe's v1 protocol."""
        if request.headers.get("accept", "").lower().startswith("application/json"):
            response: Response = JSONResponse({"status": "alive"})
        else:
            response = await serve("index.html", request, _CONSOLE_POLICY)
        response.headers["vary"] = "Accept"
        return response

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def docs(request: Request) -> Response:
        return await serve("docs.html", request, _DOCS_POLICY)

    @router.api_route("/console/tasks.json", methods=["GET", "HEAD"])
    async def tasks() -> Response:
        """Send the built-in tasks' descriptors, from which the console builds its form."""
        body = {"tasks": list(catalog.TASKS.values()), "custom_inputs": catalog.CUSTOM_INPUTS}
        headers = {"cache-control": "no-cache", "x-content-type-options": "nosniff"}
        return Response(msgspec.json.encode(body), headers=headers, media_type="application/json")

    @router.api_route("/console/{path:path}", methods=["GET", "HEAD"])
    async def file(path: str, request: Request) -> Response:
        return await serve(path, request, _CONSOLE_POLICY)

    return router
