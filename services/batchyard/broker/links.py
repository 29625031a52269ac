"""The commands that every request needs, sent straight over redis-py's connections.

Its client spends more on a command, in its pool, hooks and metrics, than Redis does on one of our scripts.
"""

import hashlib
from contextlib import suppress
from functools import cache
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.exceptions import NoScriptError

from batchyard.broker import connection


@cache
def _digest(script: str) -> str:
    return hashlib.sha1(connection.script(script).encode(), usedforsecurity=False).hexdigest()


class Link:
    """Threads may share it. A command is never repeated, and an error leaves no answer unread."""

    def __init__(self, client: redis.Redis) -> None:
        self._pool, self._idle = client.connection_pool, list[Any]()

    def run(self, script: str, *arguments: object) -> Any:
        try:
            return self.call("EVALSHA", _digest(script), 0, *arguments)
        except NoScriptError:
            return self.call("EVAL", connection.script(script), 0, *arguments)

    def call(self, *command: Any) -> Any:
        connection = self._take()
        try:
            connection.send_packed_command([hiredis.pack_command(command)], check_health=False)
            return connection.read_response()
        finally:
            self._idle.append(connection)

    def _take(self) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            return self._pool.get_connection()
        with suppress(redis.ConnectionError):
            if not connection.is_connected or not connection.can_read():
                return connection
        connection.disconnect()  # Redis closed it while it was idle. It connects again as it sends
        return connection


class AsyncLink:
    """The same, for coroutines."""

    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._pool, self._idle = client.connection_pool, list[Any]()

    async def run(self, script: str, *arguments: object) -> Any:
        try:
            return await self.call("EVALSHA", _digest(script), 0, *arguments)
        except NoScriptError:
            return await self.call("EVAL", connection.script(script), 0, *arguments)

    async def call(self, *command: Any) -> Any:
        connection = await self._take()
        try:
            await connection.send_packed_command(hiredis.pack_command(command), check_health=False)
            return await connection.read_response()
        finally:
            self._idle.append(connection)

    async def _take(self) -> Any:
        if not self._idle:
            return await self._pool.get_connection()
        connection = self._idle.pop()
        with suppress(redis.ConnectionError):
            if not connection.is_connected or not await connection.can_read():
                return connection
        await connection.disconnect(nowait=True)
        return connection
