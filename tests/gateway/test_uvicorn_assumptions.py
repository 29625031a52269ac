"""The connection layer relies on behaviour that uvicorn does not document. Run this before an upgrade."""

import ast
import asyncio
import inspect
from unittest import mock

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from batchyard.gateway import connections


def test_uvicorn_queues_pipelined_requests_and_closes_through_the_cycles_transport():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 204, "headers": []})
        await send({"type": "http.response.body"})

    async def scenario():
        config = uvicorn.Config(app, log_config=None, ws="none")
        server = uvicorn.Server(config)
        protocol = HttpToolsProtocol(config=config, server_state=server.server_state, app_state={"given": 1})
        transport = mock.Mock(**{"get_extra_info.return_value": None, "is_closing.return_value": False})
        protocol.connection_made(transport)
        protocol.data_received(b"GET /1 HTTP/1.1\r\n\r\n")
        assert not protocol.pipeline and protocol.cycle.scope["state"] == {"given": 1}
        protocol.data_received(b"GET /2 HTTP/1.1\r\n\r\nGET /3 HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert [cycle.scope["path"] for cycle, _ in protocol.pipeline] == ["/3", "/2"]
        protocol.cycle.transport = stand_in = mock.Mock()
        while server.server_state.tasks:
            await asyncio.sleep(0)
        assert stand_in.close.called and not transport.close.called
        assert isinstance(protocol.timeout_keep_alive_task, asyncio.TimerHandle)

    asyncio.run(scenario())


def test_the_layer_neither_uses_nor_overrides_a_private_member_of_uvicorn():
    def private_names(source):
        nodes = ast.walk(ast.parse(inspect.getsource(source)))
        names = {getattr(node, "attr", None) or getattr(node, "name", None) or "" for node in nodes}
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    theirs = private_names(inspect.getmodule(HttpToolsProtocol)) | private_names(connections.FlowControl)
    assert theirs and not theirs & private_names(connections)
