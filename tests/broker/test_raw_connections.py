"""A large argument is sent to Redis without being copied."""

import tracemalloc

import pytest
import redis
import uvloop

from batchyard.broker.connection_group import ConnectionGroup
from batchyard.broker.raw_connections import AsyncRawConnections, RawConnections

BODY = bytes(range(256)) * 2**16


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_stage_does_not_copy_a_view(broker):
    group = ConnectionGroup(broker.url, None)
    raw = RawConnections(group, group.client())
    assert peak_of(lambda: raw.execute("SET", "body", memoryview(BODY))) < len(BODY) / 4
    assert broker.redis().get("body") == BODY


def test_a_gateway_does_not_copy_a_body(broker):
    async def send():
        group = ConnectionGroup(broker.url, None)
        async with group.async_client() as client:
            await AsyncRawConnections(group, client).execute("SET", "body", BODY, "EX", 60)

    assert peak_of(lambda: uvloop.run(send())) < len(BODY) / 4
    assert broker.redis().get("body") == BODY


def test_an_error_among_several_writes_leaves_no_response_unread(broker):
    async def send():
        group = ConnectionGroup(broker.url, None)
        async with group.async_client() as client:
            raw = AsyncRawConnections(group, client)
            before = await raw.execute("CLIENT", "ID")
            with pytest.raises(redis.ResponseError, match=r"^WRONGTYPE"):
                await raw.execute_all([("SET", "a", "1"), ("HSET", "a", "b", "secret"), ("SET", "c", "2")])
            assert await raw.execute("CLIENT", "ID") == before  # An unread response would end the connection.
            assert await raw.execute("GET", "c") == b"2"

    uvloop.run(send())
