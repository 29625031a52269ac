"""`batchyard predict`: several requests at a time, and their results in the order of the inputs."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from batchyard.errors import Overloaded, SetupError
from batchyard.tools.client import UNREADABLE, Answer, Dropped, Failed, Server
from batchyard.tools.inputs import Inputs, Question
from batchyard.tools.predict_output import Results

WINDOW = 4
"""For each request at a time, how many inputs may have been read and not yet printed."""


class Job(NamedTuple):
    name: str
    question: Question | SetupError
    news: "asyncio.Queue[Answer | Exception | None]"
    """Its answer or its chunks, and then an error or None."""


async def predict(
    server: Server,
    model: str,
    inputs: Inputs,
    concurrency: int,
    *,
    stream: bool,
    as_json: bool,
) -> int:
    model = (await server.model(model)).name
    to_send: asyncio.Queue[Job] = asyncio.Queue()
    to_print: asyncio.Queue[Job | Exception | None] = asyncio.Queue()
    room = threading.Semaphore(concurrency * WINDOW)

    def enter(job: Job | Exception | None) -> None:
        to_print.put_nowait(job)
        if isinstance(job, Job):
            to_send.put_nowait(job)

    async def call() -> None:
        while True:
            await _send(server, model, await to_send.get(), stream, results)

    with Results(inputs, as_json=as_json, stream=stream) as results:
        # A pipe may keep its reader waiting for ever, which must hold up neither the answers nor the exit.
        reading = (inputs, room, asyncio.get_running_loop(), enter)
        threading.Thread(target=_read, args=reading, daemon=True).start()
        callers = [asyncio.create_task(call()) for _ in range(concurrency)]
        try:
            while job := await to_print.get():
                if isinstance(job, Exception):
                    raise job
                await _print(job, results)
                room.release()
        finally:
            for caller in callers:
                caller.cancel()
            await asyncio.wait(callers)
    if not results.ended:
        raise SetupError("there was no input")
    return 1 if results.failures else 0


def _read(
    inputs: Inputs,
    room: threading.Semaphore,
    loop: asyncio.AbstractEventLoop,
    enter: Callable[[Job | Exception | None], None],
) -> None:
    ending = None
    try:
        for each in inputs:
            room.acquire()
            question: Question | SetupError
            try:
                question = inputs.question(each)
            except SetupError as error:
                question = error
            loop.call_soon_threadsafe(enter, Job(each.name, question, asyncio.Queue(WINDOW)))
    except Exception as error:
        ending = error
    with contextlib.suppress(RuntimeError):  # the run was stopped, and its loop is closed
        loop.call_soon_threadsafe(enter, ending)


async def _send(server: Server, model: str, job: Job, stream: bool, results: Results) -> None:
    if isinstance(job.question, SetupError):
        return await job.news.put(Failed(str(job.question).removeprefix(f"{job.name}: "), UNREADABLE))
    may_repeat = True
    while True:
        try:
            if stream:
                async with contextlib.aclosing(server.stream(model, job.question)) as chunks:
                    async for chunk in chunks:
                        may_repeat = False
                        await job.news.put(chunk)
            else:
                await job.news.put(await server.ask(model, job.question))
            return await job.news.put(None)
        except Overloaded as error:
            results.note_once("the server is full: waiting as long as it asks")
            await asyncio.sleep(error.retry_after)
        except Exception as error:
            # A gateway that is replaced closes its connections, and another one takes the next.
            if not (isinstance(error, Dropped) and may_repeat):
                return await job.news.put(error)
            may_repeat = False


async def _print(job: Job, results: Results) -> None:
    """An error that is not this input's own, such as a key that was revoked, ends the run here."""
    while isinstance(news := await job.news.get(), Answer):
        results.answer(job.name, news)
    if not isinstance(news, Failed | None):
        raise news
    results.end(job.name, news)
