"""Sends the commands that every request needs directly over redis-py's connections, bypassing its client.

The client spends more time on a command, in its pool, hooks and metrics, than Redis does on one of our
scripts.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import hiredis
import redis
import redis.asyncio
from redis.connection import PythonRespSerializer
from redis.exceptions import NoScriptError

from batchyard.broker.connection import script_source
from batchyard.broker.connection_group import ConnectionGroup

MAX_COPIED_BYTES = 2 * 2**20
_JOINED_BYTES = 4096
"""In a large command, shorter arguments are joined, and longer ones are sent as they are."""


@cache
def _digest(script: str) -> str:
    return hashlib.sha1(script_source(script).encode(), usedforsecurity=False).hexdigest()


def _pack(command: tuple[Any, ...], connection: Any, *, is_large: bool) -> Any:
    """Return the pieces of a command. hiredis is quicker, but makes up to three copies of each argument."""
    if not is_large:
        return [hiredis.pack_command(command)]
    return PythonRespSerializer(_JOINED_BYTES, connection.encoder.encode).pack(*command)


class RawConnections:
    """A set of connections that are taken from a client's pool and never returned to it.

    Any thread may call it. A command is never retried, and an error leaves no response unread.
    """

    def __init__(self, group: ConnectionGroup, client: redis.Redis) -> None:
        self._pool, self._idle, self._awaited = client.connection_pool, list[Any](), group.awaited

    def run_script(self, script: str, *arguments: object) -> Any:
        try:
            return self.execute("EVALSHA", _digest(script), 0, *arguments)
        except NoScriptError:
            return self.execute("EVAL", script_source(script), 0, *arguments)

    def execute(self, *command: Any, blocks_for: float = 0) -> Any:
        connection = self._take_connection()
        try:
            packed = _pack(command, connection, is_large=type(command[-1]) is memoryview)
            connection.send_packed_command(packed, check_health=False)
            self._awaited[connection] = blocks_for
            return connection.read_response()
        finally:
            self._awaited.pop(connection, None)
            self._idle.append(connection)

    def _take_connection(self) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            return self._pool.get_connection()
        with suppress(redis.ConnectionError):
            if not connection.is_connected or not connection.can_read():
                return connection
        connection.disconnect()  # Redis closed it while it was idle. It reconnects when it next sends.
        return connection


class AsyncRawConnections:
    """The equivalent of `RawConnections` for the coroutines of one event loop."""

    def __init__(self, group: ConnectionGroup, client: redis.asyncio.Redis) -> None:
        self._pool, self._idle, self._awaited = client.connection_pool, list[Any](), group.awaited

    async def run_script(self, script: str, *arguments: object) -> Any:
        try:
            return await self.execute("EVALSHA", _digest(script), 0, *arguments)
        except NoScriptError:
            return await self.execute("EVAL", script_source(script), 0, *arguments)

    async def execute(self, *command: Any, blocks_for: float = 0) -> Any:
        connection = await self._take_connection()
        try:
            is_large = sum([len(each) for each in command if type(each) is bytes]) > MAX_COPIED_BYTES
            packed = _pack(command, connection, is_large=is_large)
            await connection.send_packed_command(packed, check_health=False)
            self._awaited[connection] = blocks_for
            return await connection.read_response()
        finally:
            self._awaited.pop(connection, None)
            self._idle.append(connection)

    async def execute_all(self, commands: Sequence[tuple[Any, ...]]) -> None:
        """Send writes in one round trip, without copying their values. Raise the first error of any."""
        connection, errors = await self._take_connection(), []
        try:
            packed = [piece for each in commands for piece in _pack(each, connection, is_large=True)]
            await connection.send_packed_command(packed, check_health=False)
            self._awaited[connection] = 0
            for _ in commands:
                try:
                    await connection.read_response()
                except redis.ResponseError as error:  # After any other, redis-py has closed the connection.
                    errors.append(error)
        finally:
            self._awaited.pop(connection, None)
            self._idle.append(connection)
        if errors:
            raise errors[0]

    async def _take_connection(self) -> Any:
        if not self._idle:
            return await self._pool.get_connection()
        connection = self._idle.pop()
        with suppress(redis.ConnectionError):
            if not connection.is_connected or not await connection.can_read():
                return connection
        await connection.disconnect(nowait=True)
        return connection
