"""Runs a tool against a server, and makes an exit code of how it ended."""

import asyncio
import io
import os
import re
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

import uvloop

from batchyard.errors import BatchyardError, SetupError, Unauthorized, UnknownModel
from batchyard.tools.client import Server, Unreachable

EXIT_CODES: dict[type[BatchyardError], int] = {
    SetupError: 2,
    UnknownModel: 2,
    Unreachable: 3,
    Unauthorized: 4,
}
COMPLETION_SECONDS = 1


def run(url: str, key: str | None, tool: Callable[[Server], Awaitable[int]]) -> NoReturn:
    if sys.stdin is None:  # closed. The loop would take its descriptor, and abort when it gave that back
        os.open(os.devnull, os.O_RDONLY)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as JSON is, whatever the locale
    sys.exit(_exit_code(url, key, tool))


def _exit_code(url: str, key: str | None, tool: Callable[[Server], Awaitable[int]]) -> int:
    from batchyard.tools.terminal import say  # not above, so that completion is spared Rich

    async def connected() -> int:
        async with Server(url, key) as server:
            return await tool(server)

    try:
        code = uvloop.run(connected())
        sys.stdout.flush()
    except BatchyardError as error:
        say(str(error))
        return EXIT_CODES.get(type(error), 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit would flush it again
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        say(f"{error.filename or 'cannot write the output'}: {error.strerror}")
        return 1
    return code


def model_names(url: str, key: str | None) -> list[str]:
    """For a shell, which can show no error, and which would expand whatever is not a plain name."""

    async def ask() -> list[str]:
        async with asyncio.timeout(COMPLETION_SECONDS), Server(url, key) as server:
            return await server.names()

    try:
        return [name for name in uvloop.run(ask()) if re.fullmatch(r"[a-z0-9][a-z0-9-]*", name)]
    except (BatchyardError, TimeoutError):
        return []
