"""Implements `batchyard predict`, which sends inputs concurrently and prints the results in input order.

One thread reads the inputs. On the event loop, `--concurrency` tasks send them, and the main task prints.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from batchyard.errors import Overloaded, SetupError
from batchyard.tools.client import UNREADABLE_INPUT, ApiAnswer, ApiClient, ConnectionDropped, RequestFailed
from batchyard.tools.inputs import InputReader, RequestContent
from batchyard.tools.predict_output import ResultPrinter

READ_AHEAD = 4
"""How many inputs may be read but not yet printed, for each concurrent request.

It is also how many chunks of one stream may wait to be printed.
"""


class PendingInput(NamedTuple):
    """An input that has been read, and whose result has not been printed yet."""

    name: str
    request: RequestContent | SetupError
    events: "asyncio.Queue[ApiAnswer | Exception | None]"
    """Receives the answer or its chunks, and then None for success or an exception for failure."""


async def predict(
    client: ApiClient,
    model: str,
    inputs: InputReader,
    concurrency: int,
    *,
    stream: bool,
    as_json: bool,
) -> int:
    """Send every input and print its result. Returns the exit code, which is 1 if any input failed."""
    model = (await client.model(model)).name
    to_send: asyncio.Queue[PendingInput] = asyncio.Queue()
    to_print: asyncio.Queue[PendingInput | Exception | None] = asyncio.Queue()
    read_ahead = threading.Semaphore(concurrency * READ_AHEAD)

    def enqueue(pending: PendingInput | Exception | None) -> None:
        to_print.put_nowait(pending)
        if isinstance(pending, PendingInput):
            to_send.put_nowait(pending)

    async def call() -> None:
        while True:
            await _send(client, model, await to_send.get(), stream, printer)

    with ResultPrinter(inputs, as_json=as_json, stream=stream) as printer:
        # Reading a pipe can block for ever. A daemon thread holds up neither the answers nor the exit.
        reading = (inputs, read_ahead, asyncio.get_running_loop(), enqueue)
        threading.Thread(target=_read_inputs, args=reading, daemon=True).start()
        callers = [asyncio.create_task(call()) for _ in range(concurrency)]
        try:
            while pending := await to_print.get():
                if isinstance(pending, Exception):
                    raise pending
                await _print_result(pending, printer)
                read_ahead.release()
        finally:
            for caller in callers:
                caller.cancel()
            await asyncio.wait(callers)
    if not printer.ended:
        raise SetupError("there was no input")
    return 1 if printer.failures else 0


def _read_inputs(
    inputs: InputReader,
    read_ahead: threading.Semaphore,
    loop: asyncio.AbstractEventLoop,
    enqueue: Callable[[PendingInput | Exception | None], None],
) -> None:
    """Pass each input to `enqueue` on the event loop, and then None, or the error that ended the reading."""
    error_or_end = None
    try:
        for each in inputs:
            read_ahead.acquire()
            request: RequestContent | SetupError
            try:
                request = inputs.read_request(each)
            except SetupError as error:
                request = error
            loop.call_soon_threadsafe(enqueue, PendingInput(each.name, request, asyncio.Queue(READ_AHEAD)))
    except Exception as error:
        error_or_end = error
    with contextlib.suppress(RuntimeError):  # The loop is closed if the run was stopped.
        loop.call_soon_threadsafe(enqueue, error_or_end)


async def _send(
    client: ApiClient, model: str, pending: PendingInput, stream: bool, printer: ResultPrinter
) -> None:
    """Send one input, and put the outcome in its `events`.

    A 429 is retried after the time that the server asks for. A dropped connection is retried once, unless a
    chunk has already arrived.
    """
    if isinstance(pending.request, SetupError):
        return await pending.events.put(
            RequestFailed(str(pending.request).removeprefix(f"{pending.name}: "), UNREADABLE_INPUT)
        )
    may_retry = True
    while True:
        try:
            if stream:
                async with contextlib.aclosing(client.stream(model, pending.request)) as chunks:
                    async for chunk in chunks:
                        may_retry = False
                        await pending.events.put(chunk)
            else:
                await pending.events.put(await client.predict(model, pending.request))
            return await pending.events.put(None)
        except Overloaded as error:
            printer.note_once("the server is full: waiting as long as it asks")
            await asyncio.sleep(error.retry_after)
        except Exception as error:
            # A gateway that is being replaced closes its connections, and another takes the retry.
            if not (isinstance(error, ConnectionDropped) and may_retry):
                return await pending.events.put(error)
            may_retry = False


async def _print_result(pending: PendingInput, printer: ResultPrinter) -> None:
    """Print one input's result. An error that is not specific to it, such as a revoked key, is raised."""
    while isinstance(event := await pending.events.get(), ApiAnswer):
        printer.answer(pending.name, event)
    if not isinstance(event, RequestFailed | None):
        raise event
    printer.end(pending.name, event)
