"""The path of a request. Every route that runs a model comes through `Pipeline.run`."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from batchyard.broker.intake import Submission, Whereabouts
from batchyard.errors import BrokerUnavailable, CallerLeft, LoadError, UnknownModel
from batchyard.gateway.directory import Directory, wait_for_revision
from batchyard.gateway.exchange import Exchange, Pending
from batchyard.gateway.terms import Deadline, Terms
from batchyard.messages import ANYWHERE, Failure, Payload, Queue, Reply, ServedModel, Timing
from batchyard.settings import Settings

WATCH_SECONDS = 2
UPDATE_SECONDS = 0.2

Input = msgspec.Raw | bytes
"""One item: a JSON value, still as text, or media."""


@dataclass(frozen=True)
class Call:
    inputs: list[Input]
    is_list: bool
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    json: bytes
    timings: list[Timing]
    """Of the item that ended last."""
    truncated: Sequence[int] = ()
    """The positions of the inputs that were cut short."""


class Pipeline:
    def __init__(self, settings: Settings, directory: Directory, exchange: Exchange) -> None:
        self._intake, self._directory, self._exchange = exchange._intake, directory, exchange

    async def expect(self, name: str, terms: Terms) -> ServedModel:
        """Call before the body is read: it refuses a request that would be refused whatever its body."""
        model, _ = await self._directory.find(name, terms)
        return model

    async def run(self, name: str, call: Call, terms: Terms, hang_up: asyncio.Future[Any]) -> Answer:
        """`hang_up` is done when the caller has left. Its items are then withdrawn."""
        model, version = await self._directory.find(name, terms)
        deadline = Deadline(min(model.timeout, terms.timeout))
        while call.inputs:
            if model.revision is None:
                await wait_for_revision(model, deadline)
            elif answer := await self._ask(
                model, self._address(model, version, call, terms, deadline), call, deadline, hang_up
            ):
                return answer
            model, version = await self._directory.find(name, terms, max_age=0)
        return Answer(b"[]", [])

    def _address(
        self, model: ServedModel, version: str, call: Call, terms: Terms, deadline: Deadline
    ) -> Submission:
        assert model.revision
        parameters = msgspec.json.encode(model.parameters | call.parameters)
        items = {
            self._intake.new_item(): (
                Payload(parameters, media=each)
                if isinstance(each, bytes)
                else Payload(parameters, bytes(each))
            )
            for each in call.inputs
        }
        queue = Queue(ANYWHERE, model.revision.id, "media" if isinstance(call.inputs[0], bytes) else "json")
        return Submission(version, model.pool, queue, deadline.left(), items, terms.priority)

    async def _ask(
        self,
        model: ServedModel,
        submission: Submission,
        call: Call,
        deadline: Deadline,
        hang_up: asyncio.Future[Any],
    ) -> Answer | None:
        """None when the registry has changed, so that the items must be addressed again."""
        pending = self._exchange.send(submission)
        try:
            async with asyncio.timeout(submission.seconds):
                last = await self._watch(model, pending, hang_up)
        except CallerLeft:
            await self._withdraw(pending)
            raise
        except UnknownModel:
            await self._withdraw(pending)
            raise UnknownModel(f"the model {model.name!r} was removed before it answered") from None
        except TimeoutError:
            raise deadline.missed(_in_words(await self._withdraw(pending))) from None
        finally:
            self._exchange.forget(pending)
        if last is None:
            return None
        if last.failure:
            await self._withdraw(pending)
            if last.failure.code == LoadError.code:
                await self._wait_for_update(model, last.failure, deadline)
                return None
            place = f"inputs[{list(submission.items).index(last.item)}]: " if call.is_list else ""
            raise last.failure.as_error(place)
        return _joined([pending.replies[item] for item in submission.items], last, call.is_list)

    async def _wait_for_update(self, failed: ServedModel, failure: Failure, deadline: Deadline) -> None:
        """A revision that cannot be loaded refuses its callers only if no other is on its way."""
        while True:
            model, _ = await self._directory.find(failed.name, Terms(), max_age=0)
            if model.revision != failed.revision:
                return
            if model.error:
                raise LoadError(f"{failure.message}; nor can its update: {model.error}")
            if not (model.draft or model.successor) or deadline.left() < UPDATE_SECONDS:
                raise failure.as_error()
            await asyncio.sleep(UPDATE_SECONDS)

    async def _watch(
        self, model: ServedModel, pending: Pending, hang_up: asyncio.Future[Any]
    ) -> Reply | None:
        """Waits for the end, and makes sure now and then that it can still come."""
        ends = [pending.done, hang_up]
        while not (await asyncio.wait(ends, timeout=WATCH_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
            with contextlib.suppress(BrokerUnavailable):
                await self._directory.find(model.name, Terms(), max_age=WATCH_SECONDS)
        if not pending.done.done():
            raise CallerLeft("the caller hung up")
        return pending.done.result()

    async def _withdraw(self, pending: Pending) -> Whereabouts | None:
        with contextlib.suppress(BrokerUnavailable):  # then they expire
            await self._exchange.recall(pending)
            if items := pending.unanswered():
                return await self._intake.cancel(items)
        return None


def _joined(replies: list[Reply], last: Reply, is_list: bool) -> Answer:
    text = b",".join(reply.answer for reply in replies)
    return Answer(
        b"[%b]" % text if is_list else text,
        last.timings,
        [at for at, reply in enumerate(replies) if reply.truncated],
    )


def _in_words(where: Whereabouts | None) -> str | None:
    if where is None:
        return None
    if where.claimed:
        return f"it was still running in {where.stage}"
    return f"it was still waiting for {where.stage}, which is loading the model, busy or not running"
