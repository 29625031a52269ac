"""Adapts one HTTP request to the inference service."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from batchyard.errors import BatchyardError
from batchyard.gateway.calls import INLINE_BYTES, ModelCall, offload
from batchyard.gateway.http.headers import read_caller, read_options, read_query, truncation_header
from batchyard.gateway.http.pieces import Piece, take
from batchyard.gateway.http.responses import AnswerResponse, EventFormat, EventStreamResponse
from batchyard.gateway.http.uploads import read_body
from batchyard.gateway.requests import InferenceRequest, InferenceResult, Render
from batchyard.gateway.service import InferenceService
from batchyard.settings import Settings

T = TypeVar("T")

RENDER_STEP_BYTES = 2**20
"""Other requests get a turn on the threads after each step of this size."""


class HttpCall(ModelCall):
    """One HTTP request that runs a model. Every such route has this form:

        with HttpCall(service, request, name) as call:
            await call.context.precheck()

            async def respond(result):
                return call.respond(await call.render(result, write(result)), result)

            return await call.answer(await call.read(parse), respond)

    An exception closes the request's context as it leaves the block. Otherwise the response closes it, so the
    block must return what `respond` or `stream` gave.
    """

    def __init__(self, service: InferenceService, request: Request, model_name: str = "") -> None:
        self._settings, self._request, scope = service.settings, request, request.scope
        context = service.begin(read_caller(scope["headers"]), model_name, scope["state"]["telemetry"])
        head_bytes = sum([len(value) for _, value in scope["headers"]]) + len(scope["query_string"])
        super().__init__(service, context, head_bytes)

    def __enter__(self) -> Self:
        try:
            self.context.options = read_options(self._request.scope["headers"])
        except BatchyardError as error:
            self.context.close(error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self.context.close(error)

    def query(self, *known: str) -> dict[str, str]:
        """Return the query parameters, and refuse any that is not `known`."""
        return read_query(self._request.scope["query_string"], *known)

    async def read(
        self, parse: Callable[[bytes, str, Settings], T], is_opaque: Callable[[str], bool] = lambda _: False
    ) -> T:
        """Read the body, and call `parse` with it, its Content-Type and the settings.

        A large body is parsed on a thread, unless `is_opaque` says that `parse` does not look into a body
        of that Content-Type. Such a body does not wait for the threads behind other requests.
        """
        body = await read_body(self._request, self.context.reservation, self._settings)
        self._body_bytes, content_type = len(body), self._request.headers.get("content-type", "")
        parsed_bytes = 0 if len(body) > INLINE_BYTES and is_opaque(content_type) else len(body)
        return await offload(parsed_bytes, parse, body, content_type, self._settings)

    async def render(self, result: InferenceResult, pieces: Iterator[Piece]) -> list[Piece]:
        """Run a generator that writes the answers in another form, and reserve memory as its output grows.

        The whole body is made before any of it is sent, so that an error still gets its status.
        """
        nbytes, body, has_more = min(result.answer_bytes, RENDER_STEP_BYTES), list[Piece](), True
        while has_more:
            taken, has_more = await offload(nbytes, take, pieces, RENDER_STEP_BYTES)
            made = sum([len(each) for each in taken if isinstance(each, bytes)])
            self.context.reservation.reserve_answers(made)
            body += taken
        return body

    async def infer(self, request: InferenceRequest) -> InferenceResult:
        self._watch_for_disconnect()
        return await self.context.infer(request)

    async def answer(self, request: InferenceRequest, respond: Render[T]) -> T:
        """Run the model and `respond`. Use this, not `infer`, if some answers do not fit the route's form."""
        self._watch_for_disconnect()
        return await super().answer(request, respond)

    async def stream(self, request: InferenceRequest, format: EventFormat) -> Response:
        self._watch_for_disconnect()
        return EventStreamResponse(await self.context.stream(request), format, self.context)

    def respond(
        self, body: Sequence[Piece], result: InferenceResult, headers: Mapping[str, str] | None = None
    ) -> Response:
        headers = {**(headers or {}), **truncation_header(result.truncated)}
        return AnswerResponse(body, headers or None, self.context)

    def _watch_for_disconnect(self) -> None:
        """Tell the context how to learn that the caller has left. The body must have been read.

        Our connection layer provides a future for this. On any other server it costs a task, which ends when
        the response has been sent.
        """
        provided = self._request.scope["state"].get("disconnected")
        self.context.disconnected = provided or asyncio.create_task(_disconnect(self._request.receive))


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
