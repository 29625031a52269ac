"""Implements `batchyard predict`, which sends inputs concurrently and writes the results in input order.

One thread reads the inputs, and groups them into requests. On the event loop, `--concurrency` tasks send
those, and the main task writes the results. Only so many requests are read ahead, which bounds the memory.
"""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from batchyard.errors import SetupError
from batchyard.tools import predict_records as records
from batchyard.tools.client import UNREADABLE_INPUT, ApiClient, ModelSummary, RequestFailed
from batchyard.tools.inputs import InputReader, NamedInput
from batchyard.tools.predict_file import ResultFile
from batchyard.tools.predict_output import ResultPrinter
from batchyard.tools.predict_requests import InputResult, PendingInput, RequestSender
from batchyard.tools.terminal import print_notice

READ_AHEAD = 4
"""How many requests may be read but not yet written, for each concurrent request.

It is also how many chunks of one stream may wait to be printed.
"""
MAX_LIST_BYTES = 2**17
"""A list ends once its inputs and their other columns are this large."""
LOAD_SECONDS = 300
"""How long to wait for a model that must be loaded before it can say what it takes."""


class PredictOptions(NamedTuple):
    """The command's options, apart from those that say how inputs are read."""

    concurrency: int
    stream: bool = False
    as_json: bool = False
    output: Path | None = None
    resume: bool = False


class PendingRequest(NamedTuple):
    """The inputs that are sent together."""

    inputs: list[PendingInput]
    events: "asyncio.Queue[InputResult | Exception | None]"
    """Receives a stream's chunks, and then None once every input has its result, or what ends the run."""


async def predict(client: ApiClient, name: str, inputs: InputReader, options: PredictOptions) -> int:
    """Send every input and write its result. Returns the exit code, which is 1 if any input failed."""
    if options.resume and not options.output:
        raise SetupError("--resume needs the --output of the run that it goes on with")
    if options.stream and options.output:
        raise SetupError("--stream prints chunks as they come, so it cannot be used with --output")
    file = ResultFile(options.output, resume=options.resume) if options.output else None
    if file:
        await client.describe(name, LOAD_SECONDS)  # A checksum needs a revision, which a new model lacks.
    model = await client.fit_inputs(name, inputs, LOAD_SECONDS)
    with (
        file or contextlib.nullcontext(),
        ResultPrinter(
            inputs, model.revision, file, as_json=options.as_json, stream=options.stream
        ) as printer,
    ):
        wraps_answers = bool(inputs.model.task and inputs.model.task.answers_in_list)
        sender = RequestSender(client, model.name, printer.note_once, wraps_answers=wraps_answers)

        def groups() -> Iterator[list[PendingInput]]:
            pending: Iterator[PendingInput]
            pending = (_read(each, inputs, options) for each in inputs.read(print_notice))
            if file:
                pending = _resume(pending, file, inputs, model, printer)
            yield from _group(pending, inputs, lambda: 1 if options.stream else sender.list_length)

        await _run(groups(), sender, printer, options)
    if not printer.ended:
        raise SetupError("there was no input")
    return 1 if printer.failures else 0


async def _run(
    groups: Iterator[list[PendingInput]],
    sender: RequestSender,
    printer: ResultPrinter,
    options: PredictOptions,
) -> None:
    to_send: asyncio.Queue[PendingRequest] = asyncio.Queue()
    to_print: asyncio.Queue[PendingRequest | Exception | None] = asyncio.Queue()
    read_ahead = threading.Semaphore(options.concurrency * READ_AHEAD)
    loop = asyncio.get_running_loop()

    def enqueue(request: PendingRequest | Exception | None) -> None:
        to_print.put_nowait(request)
        if isinstance(request, PendingRequest):
            to_send.put_nowait(request)

    def read() -> None:
        error_or_end = None
        try:
            while read_ahead.acquire() and (group := next(groups, None)):
                loop.call_soon_threadsafe(enqueue, PendingRequest(group, asyncio.Queue(READ_AHEAD)))
        except Exception as error:
            error_or_end = error
        with contextlib.suppress(RuntimeError):  # The loop is closed if the run was stopped.
            loop.call_soon_threadsafe(enqueue, error_or_end)

    async def call() -> None:
        while True:
            inputs, events = await to_send.get()
            try:
                await (sender.stream(inputs[0], events.put) if options.stream else sender.send(inputs))
            except Exception as error:
                await events.put(error)
            else:
                await events.put(None)

    # Reading a pipe can block for ever. A daemon thread holds up neither the answers nor the exit.
    threading.Thread(target=read, daemon=True).start()
    callers = [asyncio.create_task(call()) for _ in range(options.concurrency)]
    try:
        while request := await to_print.get():
            if isinstance(request, Exception):
                raise request
            while isinstance(event := await request.events.get(), InputResult):
                printer.chunk(request.inputs[0].named.name, event)
            if event:
                raise event
            printer.finish(request.inputs)
            read_ahead.release()
    finally:
        for caller in callers:
            caller.cancel()
        await asyncio.wait(callers)


def _read(named: NamedInput, inputs: InputReader, options: PredictOptions) -> PendingInput:
    if options.stream and named.cells is not None:
        raise SetupError(f"{named.name}: --stream cannot keep a table's rows in line: leave it out")
    try:
        pending = PendingInput(named, inputs.read_request(named))
    except SetupError as error:
        failure = RequestFailed(str(error).removeprefix(f"{named.name}: "), UNREADABLE_INPUT)
        pending = PendingInput(named, None, result=InputResult(failure=failure))
    if options.output:
        pending.digest = records.digest(named.cells, pending.request)
    return pending


def _resume(
    pending: Iterator[PendingInput],
    file: ResultFile,
    inputs: InputReader,
    model: ModelSummary,
    printer: ResultPrinter,
) -> Iterator[PendingInput]:
    """Begin the output file, and yield the inputs that it has no record of."""
    if not (first := next(pending, None)):
        return
    columns = dict.fromkeys(records.own_fields(first.named))
    if inputs.can_read_twice:  # A later row may have a column with the name of one of the result's fields.
        with contextlib.suppress(SetupError):  # The run reports it, after the rows that come before it.
            for each in inputs.with_distinct_columns():
                columns |= dict.fromkeys(records.own_fields(each))
    has_labels = bool(inputs.model.task and inputs.model.task.comparison == "labels")
    file.begin(columns, [(model.name, model.revision), inputs.parameters], has_labels=has_labels)
    for current in itertools.chain([first], pending):
        if not (record := file.skip(current)):
            if printer.ended:
                print_notice(f"{file.path} has {printer.ended} rows: going on from {current.named.name}")
            yield current
            yield from pending
            return
        printer.count(has_failed=record.has_failed)
    file.skip(None)
    print_notice(f"{file.path} already has all {printer.ended} rows")


def _group(
    pending: Iterable[PendingInput], inputs: InputReader, max_length: Callable[[], int]
) -> Iterator[list[PendingInput]]:
    """Yield the inputs of each request. The group so far is yielded before an error in reading is raised."""
    group: list[PendingInput] = []
    size = 0
    try:
        for each in pending:
            if not _fits_in_list(each, inputs):
                yield from filter(None, (group, [each]))
                group, size = [], 0
                continue
            group.append(each)
            size += len(msgspec.json.encode((each.named.cells, each.request and each.request.inputs)))
            if len(group) >= max_length() or size >= MAX_LIST_BYTES:
                yield group
                group, size = [], 0
    except SetupError:
        yield from filter(None, [group])
        raise
    yield from filter(None, [group])


def _fits_in_list(pending: PendingInput, inputs: InputReader) -> bool:
    """Return whether an input may share a request. A list of several, or a whole body, is its own request."""
    request = pending.request
    if not pending.named.may_share_request or request is None or pending.is_row:
        return pending.named.may_share_request
    return request.parameters is inputs.parameters and not isinstance(request.inputs, list)
