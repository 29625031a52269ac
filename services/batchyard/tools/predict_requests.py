"""Sends the inputs of `batchyard predict`. Rows travel in lists, and yet each one succeeds or fails alone."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgspec

from batchyard.errors import DeadlineExceeded, InvalidInput, ModelError, Overloaded
from batchyard.tools.client import ApiAnswer, ApiClient, ConnectionDropped, RequestFailed
from batchyard.tools.inputs import NamedInput, RequestContent

T = TypeVar("T")

MAX_LIST_LENGTH = 64
LIST_SECONDS = 1.0
"""Lists are kept so short that each is answered in about this long, which bounds the server's queue."""
LOW_PRIORITY_DEADLINES = 10
"""How many deadlines a request at low priority may miss while it waits behind other traffic."""

_BLAME = re.compile(r"inputs\[(\d+)\]: ")
_answer_list = msgspec.json.Decoder(list[msgspec.Raw])


class InputResult(NamedTuple):
    """One input's answer or failure. An empty input has neither."""

    answer: msgspec.Raw | None = None
    failure: RequestFailed | None = None
    is_truncated: bool = False
    revision: str | None = None


@dataclass(slots=True)
class PendingInput:
    """An input that has been read, and whose result has not been written yet."""

    named: NamedInput
    request: RequestContent | None
    """The request that sends it alone, or None if it is empty or could not be read."""
    digest: str = ""
    """What `--resume` knows the input by."""
    result: InputResult = field(default_factory=InputResult)

    @property
    def is_row(self) -> bool:
        return self.named.cells is not None

    @property
    def list_item(self) -> Any:
        assert self.request
        return self.request.inputs[0] if self.is_row else self.request.inputs


class RequestSender:
    """Sends inputs to one model, and fills in their results. Tasks on one event loop may share it.

    A failure that is specific to an input becomes its result. Any other, such as a revoked key, is raised.
    """

    def __init__(
        self, client: ApiClient, model: str, notify: Callable[[str], None], *, wraps_answers: bool
    ) -> None:
        """`wraps_answers` means that the server puts the answer to a lone input in a list."""
        self._client, self._model, self._notify = client, model, notify
        self._wraps_answers = wraps_answers
        self.list_length = 1
        """How many inputs the next list should have. The reading thread reads it."""

    async def send(self, inputs: Sequence[PendingInput]) -> None:
        """Send one input, or several that have the same parameters."""
        if not (inputs := [each for each in inputs if each.request]):
            return
        started, first = time.monotonic(), inputs[0]
        assert first.request
        if len(inputs) > 1 or first.is_row:
            await self._send_list(inputs, first.request.parameters)
        else:
            first.result = await self._send_alone(first.request)
        growth = min(LIST_SECONDS / max(time.monotonic() - started, 1e-3), 4)
        self.list_length = min(max(int(len(inputs) * growth), 1), MAX_LIST_LENGTH)

    async def stream(self, pending: PendingInput, on_chunk: Callable[[InputResult], Awaitable[None]]) -> None:
        """Pass each chunk of an input's answer to `on_chunk`. A stream that has begun is never repeated."""
        has_begun = False

        async def read_chunks() -> None:
            nonlocal has_begun
            assert pending.request
            async with contextlib.aclosing(self._client.stream(self._model, pending.request)) as chunks:
                async for chunk in chunks:
                    has_begun = True
                    await on_chunk(_whole_result(chunk))

        try:
            if pending.request:
                await self._retrying(read_chunks, lambda: not has_begun)
        except RequestFailed as failure:
            pending.result = InputResult(failure=failure)

    async def _send_alone(self, request: RequestContent) -> InputResult:
        try:
            return _whole_result(await self._retrying(lambda: self._client.predict(self._model, request)))
        except RequestFailed as failure:
            return InputResult(failure=failure)

    async def _send_list(self, inputs: Sequence[PendingInput], parameters: dict[str, Any]) -> None:
        """Send a list. One bad input fails a whole list, so the others are sent again, in two halves."""
        request = RequestContent([each.list_item for each in inputs], parameters)
        try:
            answer = await self._retrying(lambda: self._client.predict(self._model, request))
        except RequestFailed as failure:
            others, blame = list(inputs), _BLAME.match(str(failure))
            if len(inputs) == 1 or (blame and failure.code in (InvalidInput.code, ModelError.code)):
                own = RequestFailed(str(failure)[blame.end() if blame else 0 :], failure.code)
                others.pop(int(blame[1]) if blame else 0).result = InputResult(failure=own)
            for half in filter(None, (others[: len(others) // 2], others[len(others) // 2 :])):
                await self._send_list(half, parameters)
            return
        truncated = answer.headers.get("Batchyard-Truncated", "").split(", ")
        revision = answer.headers.get("Batchyard-Revision")
        for at, (each, raw) in enumerate(zip(inputs, _answer_list.decode(answer.json), strict=True)):
            if self._wraps_answers and not each.is_row:
                raw = msgspec.Raw(b"[%b]" % raw)
            each.result = InputResult(raw, None, str(at) in truncated, revision)

    async def _retrying(
        self, attempt: Callable[[], Awaitable[T]], may_repeat: Callable[[], bool] = lambda: True
    ) -> T:
        """Make a request until it is not refused with a 429. A dropped connection is retried once."""
        # A gateway that is being replaced closes its connections, and another takes the retry.
        drops, deadlines = 1, LOW_PRIORITY_DEADLINES if self._client.priority == "low" else 0
        while True:
            try:
                return await attempt()
            except Overloaded as error:
                self._notify("the server is full: waiting as long as it asks")
                await asyncio.sleep(error.retry_after)
            except ConnectionDropped:
                if not (drops and may_repeat()):
                    raise
                drops -= 1
            except RequestFailed as failure:
                if not (failure.code == DeadlineExceeded.code and deadlines and may_repeat()):
                    raise
                self._notify("a request at low priority has missed its deadline: sending it again")
                deadlines -= 1


def _whole_result(answer: ApiAnswer) -> InputResult:
    is_truncated = "Batchyard-Truncated" in answer.headers
    return InputResult(answer.json, None, is_truncated, answer.headers.get("Batchyard-Revision"))
