"""An unexpected error is logged under its request id, and reaches the server only if the response is cut."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from batchyard.gateway.http import middleware
from batchyard.gateway.http.errors import handle_error
from batchyard.telemetry import logs

app = FastAPI(exception_handlers={Exception: handle_error})


@app.get("/at-once")
async def fail_at_once():
    raise KeyError("secret")


@app.get("/midway")
async def fail_midway():
    return StreamingResponse(str(1 / number) for number in (1, 0))


def get(path):
    transport = httpx.ASGITransport(middleware.StandardHeadersMiddleware(app))
    return asyncio.run(httpx.AsyncClient(transport=transport).get(f"http://gateway{path}"))


def test_a_500_is_logged_under_its_id_and_leaves_the_connection_open(monkeypatch):
    logged = []
    monkeypatch.setattr(middleware.log, "exception", lambda _: logged.append(logs.request_id.get()))
    response = get("/at-once")
    assert (response.status_code, logged) == (500, [response.headers["x-request-id"]])
    assert "secret" not in response.text


def test_an_error_in_the_middle_of_a_response_reaches_the_server():
    with pytest.raises(ZeroDivisionError):
        get("/midway")
