"""Raw media never waits for the threads that parse other large bodies."""

import asyncio
import threading

import httpx
import pytest
from fastapi import FastAPI

from batchyard.gateway import calls
from batchyard.gateway.http.middleware import StandardHeadersMiddleware
from batchyard.gateway.protocols import native
from batchyard.gateway.service import InferenceService
from batchyard.settings import Settings


@pytest.mark.parametrize("media_type", ["image/jpeg", "Audio/WAV; rate=16000", "application/octet-stream"])
def test_a_large_file_is_answered_while_large_json_waits_for_the_parser(backend, media_type):
    padding, release = b" " * calls.LARGE_BYTES, threading.Event()

    async def scenario():
        app, service = FastAPI(), InferenceService(Settings(redis_url=backend.url))
        native.add_routes(app.router, service)
        transport = httpx.ASGITransport(StandardHeadersMiddleware(app))
        client = httpx.AsyncClient(transport=transport, base_url="http://gateway")

        def post(body, content_type):
            return client.post("/models/terse", content=body, headers={"content-type": content_type})

        async with service.running(), asyncio.timeout(60):
            busy = asyncio.create_task(calls.offload(calls.LARGE_BYTES + 1, release.wait))
            body = b'{"inputs": 1}' + padding
            parsed = [asyncio.create_task(post(body, each)) for each in ("application/json", "image/x+json")]
            try:
                assert (await post(body, media_type)).json() == 1
                assert not any(each.done() for each in parsed)
            finally:
                release.set()
            assert [each.json() for each in await asyncio.gather(*parsed)] == [1, 1]
            await busy

    asyncio.run(scenario())
