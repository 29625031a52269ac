"""Connects a tool to a server, runs it, and turns its outcome into an exit code."""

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
from batchyard.tools.client import ApiClient, ServerUnreachable

EXIT_CODES: dict[type[BatchyardError], int] = {
    SetupError: 2,
    UnknownModel: 2,
    ServerUnreachable: 3,
    Unauthorized: 4,
}
COMPLETION_SECONDS = 1


def run(
    url: str, key: str | None, tool: Callable[[ApiClient], Awaitable[int]], priority: str | None = None
) -> NoReturn:
    """Run a tool with a client for the server, and exit the process."""
    # Standard input is closed. The event loop would reuse descriptor 0, and abort on closing it.
    if sys.stdin is None:
        os.open(os.devnull, os.O_RDONLY)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale.
    sys.exit(_exit_code(url, key, tool, priority))


def _exit_code(
    url: str, key: str | None, tool: Callable[[ApiClient], Awaitable[int]], priority: str | None
) -> int:
    # Importing this here keeps Rich out of shell completion.
    from batchyard.tools.terminal import print_notice

    async def run_with_client() -> int:
        async with ApiClient(url, key, priority) as client:
            return await tool(client)

    try:
        code = uvloop.run(run_with_client())
        sys.stdout.flush()
    except BatchyardError as error:
        print_notice(str(error))
        return EXIT_CODES.get(type(error), 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Standard output is redirected, because the exit would otherwise flush it and fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        print_notice(f"{error.filename or 'cannot write the output'}: {error.strerror}")
        return 1
    return code


def model_names(url: str, key: str | None) -> list[str]:
    """Return the server's model names for shell completion.

    A failure gives an empty list, because a shell cannot show an error. Only plain names are returned,
    because a shell would expand any other.
    """

    async def fetch_names() -> list[str]:
        async with asyncio.timeout(COMPLETION_SECONDS), ApiClient(url, key) as client:
            return await client.model_names()

    try:
        return [name for name in uvloop.run(fetch_names()) if re.fullmatch(r"[a-z0-9][a-z0-9-]*", name)]
    except (BatchyardError, TimeoutError):
        return []
