"""The path of a request. Every route that runs a model comes through `Pipeline.run`."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import msgspec

from batchyard.broker.intake import Intake, Submission, Whereabouts
from batchyard.errors import BrokerUnavailable, DeadlineExceeded, LoadError, UnknownModel
from batchyard.gateway.directory import Directory
from batchyard.gateway.exchange import Exchange, Pending
from batchyard.messages import ANYWHERE, Payload, Queue, Reply, ServedModel, Timing

WATCH_SECONDS = 2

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


class Pipeline:
    def __init__(self, intake: Intake, directory: Directory, exchange: Exchange) -> None:
        self._intake, self._directory, self._exchange = intake, directory, exchange

    async def run(self, name: str, call: Call) -> Answer:
        clock = asyncio.get_running_loop().time
        model, version = await self._directory.find(name)
        deadline = clock() + model.timeout
        while call.inputs:
            if model.error:
                raise LoadError(f"the model cannot be loaded: {model.error}")
            if clock() >= deadline:
                raise DeadlineExceeded(
                    f"no answer in {model.timeout:g} s: the source is still being resolved"
                )
            if model.revision is None:
                await asyncio.sleep(0.2)
            elif answer := await self._ask(
                model, self._address(model, version, call, deadline - clock()), call
            ):
                return answer
            model, version = await self._directory.find(name, max_age=0)
        return Answer(b"[]", [])

    def _address(self, model: ServedModel, version: str, call: Call, seconds: float) -> Submission:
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
        return Submission(version, model.pool, queue, seconds, items)

    async def _ask(self, model: ServedModel, submission: Submission, call: Call) -> Answer | None:
        """None when the registry has changed, so that the items must be addressed again."""
        pending = self._exchange.send(submission)
        try:
            async with asyncio.timeout(submission.seconds):
                last = await self._watch(model, pending)
        except UnknownModel:
            await self._withdraw(pending)
            raise UnknownModel(f"the model {model.name!r} was removed before it answered") from None
        except TimeoutError:
            where = _in_words(await self._withdraw(pending))
            raise DeadlineExceeded(f"no answer in {model.timeout:g} s{where}") from None
        finally:
            self._exchange.forget(pending)
        if last is None:
            return None
        if last.failure:
            await self._withdraw(pending)
            place = f"inputs[{list(submission.items).index(last.item)}]: " if call.is_list else ""
            raise last.failure.as_error(place if last.failure.status != LoadError.status else "")
        return _joined([pending.replies[item] for item in submission.items], last, call.is_list)

    async def _watch(self, model: ServedModel, pending: Pending) -> Reply | None:
        """Waits for the end, and makes sure now and then that it can still come."""
        while not (await asyncio.wait([pending.done], timeout=WATCH_SECONDS))[0]:
            with contextlib.suppress(BrokerUnavailable):
                await self._directory.find(model.name, max_age=WATCH_SECONDS)
        return pending.done.result()

    async def _withdraw(self, pending: Pending) -> Whereabouts | None:
        with contextlib.suppress(BrokerUnavailable):  # then they expire
            if items := pending.unanswered():
                return await self._intake.cancel(items)
        return None


def _joined(replies: list[Reply], last: Reply, is_list: bool) -> Answer:
    text = b",".join(reply.answer for reply in replies)
    return Answer(b"[%b]" % text if is_list else text, last.timings)


def _in_words(where: Whereabouts | None) -> str:
    if where is None:
        return ""
    if where.claimed:
        return f": it was still running in {where.stage}"
    return f": it was still waiting for {where.stage}, which is loading the model, busy or not running"
