import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio

from batchyard.broker import connection
from batchyard.broker.links import AsyncLink, Link


@pytest.fixture(params=["threads", "coroutines"])
def call(request, redis_url, run):
    """Calls a link's method by name."""
    if request.param == "threads":
        link = Link(connection.connect(redis.Redis, redis_url, None, seconds=2))
        yield lambda method, *arguments: getattr(link, method)(*arguments)
    else:
        link = AsyncLink(client := connection.connect(redis.asyncio.Redis, redis_url, None, seconds=2))
        yield lambda method, *arguments: run(getattr(link, method)(*arguments))
        run(client.aclose())


def test_a_script_that_redis_has_forgotten_is_sent_again(call):
    call("call", "SCRIPT", "FLUSH")
    assert call("run", "pool_snapshot", "pool", "infer")[0] == [[0, 0]]
    assert call("run", "pool_snapshot", "pool", "infer")[0] == [[0, 0]]


def test_a_connection_that_was_closed_while_idle_fails_no_command(call, redis_url, run):
    first = call("call", "CLIENT", "ID")
    with redis.Redis.from_url(redis_url) as other:
        assert other.client_kill_filter(_id=first) == 1
    run(asyncio.sleep(0.01))  # a loop hears of it only while it runs
    assert call("call", "CLIENT", "ID") != first


def test_after_an_error_or_a_timeout_each_command_gets_its_own_answer(call):
    with pytest.raises(redis.ResponseError):
        call("call", "NO-SUCH-COMMAND")
    with pytest.raises(redis.TimeoutError):
        call("call", "BRPOP", "empty", 2.5)
    assert call("call", "ECHO", "mine") == b"mine"


def test_threads_get_their_own_answers(redis_url):
    link = Link(connection.connect(redis.Redis, redis_url, None))
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: int(link.call("ECHO", n)), range(2000))) == list(range(2000))
