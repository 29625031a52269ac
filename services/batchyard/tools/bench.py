"""`batchyard bench`: callers who each ask again as soon as they are answered, at a few numbers of them."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from batchyard.errors import BatchyardError, DeadlineExceeded, Overloaded, SetupError, UnknownModel
from batchyard.messages import Stage
from batchyard.telemetry.overview import ModelOverview, PoolOverview
from batchyard.tools import bench_report
from batchyard.tools.bench_advice import Setup, advise, competes
from batchyard.tools.bench_stats import Level, Samples
from batchyard.tools.client import Failed, Server
from batchyard.tools.inputs import Inputs, Question
from batchyard.tools.terminal import amount, json_line, say

MOST_INPUTS = 10_000
MOST_CALLERS = 1000
POLL_SECONDS = 0.5

Named = tuple[str, Question]


class Plan(NamedTuple):
    callers: list[int]
    seconds: float
    wait: float

    @classmethod
    def read(cls, callers: str, seconds: float, wait: float) -> Self:
        try:
            counts = sorted({int(each) for each in callers.split(",")})
        except ValueError:
            counts = [0]
        if counts[0] < 1 or counts[-1] > MOST_CALLERS:
            raise SetupError(f"--callers takes numbers from 1 to {MOST_CALLERS}, such as 1,8,64")
        return cls(counts, seconds, wait)


async def bench(server: Server, model: str, inputs: Inputs, plan: Plan, as_json: bool) -> int:
    questions = [(each.name, inputs.question(each)) for each in itertools.islice(inputs, MOST_INPUTS)]
    if not questions:
        raise SetupError("there was no input")
    trial = Trial(server, (await server.model(model)).name, itertools.cycle(questions))
    await trial.warm(plan.wait)
    levels = []
    for count in plan.callers:
        levels.append(level := await trial.measure(count, plan.seconds))
        say(f"{count} at a time: {amount(level.requests_per_second)} requests a second")
        if level.unanswered or not level.answered:
            break  # more callers would fare no better
    setup = await trial.setup()
    advice = advise(levels, setup)
    if as_json:
        print(json_line({"setup": setup, "levels": levels, "advice": advice}))
    else:
        bench_report.show(levels, advice)
    if fault := next((each.first_error for each in levels if each.first_error), None):
        raise BatchyardError(f"{sum(each.failed for each in levels)} requests failed. The first was {fault}")
    if advice is None:
        raise BatchyardError(f"nothing was answered in {2 * plan.seconds:g} s: raise --seconds")
    return 0


class Trial:
    def __init__(self, server: Server, model: str, questions: Iterator[Named]) -> None:
        self._server, self._model, self._questions = server, model, questions
        self._was_optimizing = False
        self._neighbours: list[str] = []

    async def warm(self, seconds: float) -> None:
        """Waits for a first answer, and then for the engine that is to stay."""
        deadline = time.monotonic() + seconds
        if (await self._look())[0].state != "loaded":
            say(f"waiting up to {seconds:g} s for {self._model} to load")
        try:
            async with asyncio.timeout(seconds):
                await self._first_answer(*next(self._questions))
        except TimeoutError:
            raise BatchyardError(
                f"no first answer in {seconds:g} s: see `batchyard status`, or raise --wait"
            ) from None
        if await self._is_optimizing():
            say(f"waiting up to {deadline - time.monotonic():.0f} s for a faster engine to be built")
            while await self._is_optimizing() and time.monotonic() < deadline:
                await asyncio.sleep(POLL_SECONDS)

    async def measure(self, count: int, seconds: float) -> Level:
        """Requests start for `seconds`, and those that are then open get as long again."""
        self._was_optimizing |= await self._is_optimizing()
        samples, started, cpu = Samples(), time.monotonic(), time.thread_time()
        callers = [asyncio.create_task(self._call(samples, started + seconds)) for _ in range(count)]
        look = asyncio.create_task(self._look(after=0.9 * seconds))
        try:
            ended, still_open = await asyncio.wait(
                callers, timeout=2 * seconds, return_when="FIRST_EXCEPTION"
            )
            took, cpu = time.monotonic() - started, time.thread_time() - cpu
            for caller in ended:
                caller.result()
            for caller in still_open:
                caller.cancel()
            model, pool = await look
        finally:
            for task in (*callers, look):
                task.cancel()
            await asyncio.gather(*callers, look, return_exceptions=True)
        self._neighbours = [each.name for each in pool.models if each is not model and competes(each.traffic)]
        queued = {Stage(name): flow.queued for name, flow in model.traffic.stages.items()}
        return samples.level(count, took, len(still_open), cpu, queued)

    async def setup(self) -> Setup:
        model, pool = await self._look()
        return Setup(
            model=model.name,
            pool=pool.name,
            replicas={
                Stage(name): sum(each.ready for each in crew.replicas) for name, crew in pool.crews.items()
            },
            engine=model.engine,
            optimizing=self._was_optimizing,
            max_batch=model.max_batch,
            neighbours=self._neighbours,
        )

    async def _first_answer(self, name: str, question: Question) -> None:
        while True:
            try:
                await self._server.ask(self._model, question)
                return
            except Overloaded as error:
                await asyncio.sleep(error.retry_after)
            except Failed as error:
                if error.code != DeadlineExceeded.code:  # a load carries on past a request's deadline
                    raise BatchyardError(f"{name}: {error}") from None

    async def _call(self, samples: Samples, until: float) -> None:
        while (started := time.monotonic()) < until:
            name, question = next(self._questions)
            try:
                answer = await self._server.ask(self._model, question)
            except Overloaded as error:
                samples.refused += 1
                await asyncio.sleep(min(error.retry_after, until - time.monotonic()))
            except Failed as error:
                samples.fail(f"{name}: {error}")
            else:
                items = len(question.inputs) if isinstance(question.inputs, list) else 1
                samples.answer(time.monotonic() - started, items, answer.headers.get("Server-Timing", ""))

    async def _is_optimizing(self) -> bool:
        return (await self._server.model(self._model)).optimizing

    async def _look(self, after: float = 0) -> tuple[ModelOverview, PoolOverview]:
        await asyncio.sleep(after)
        for pool in (await self._server.overview()).pools:
            for model in pool.models:
                if model.name == self._model:
                    return model, pool
        raise UnknownModel(f"the model {self._model!r} is served no longer")
