"""Implements `batchyard bench`, a closed-loop load test at several levels of concurrency.

A level is a number of callers. Each caller sends its next request as soon as the last one is answered.
"""

import asyncio
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from batchyard.errors import BatchyardError, DeadlineExceeded, Overloaded, SetupError, UnknownModel
from batchyard.messages import Stage
from batchyard.telemetry.overview import ModelOverview, PoolOverview
from batchyard.tools import bench_report
from batchyard.tools.bench_advice import ServingSetup, advise, competes
from batchyard.tools.bench_stats import LevelSamples, LevelStats
from batchyard.tools.client import ApiClient, RequestFailed
from batchyard.tools.inputs import InputReader, RequestContent
from batchyard.tools.terminal import format_number, json_line, print_notice

MAX_INPUTS = 10_000
MAX_CALLERS = 1000
POLL_SECONDS = 0.5

NamedRequest = tuple[str, RequestContent]


class BenchOptions(NamedTuple):
    """The command's `--callers`, `--seconds` and `--wait`."""

    callers: list[int]
    seconds: float
    wait: float

    @classmethod
    def read(cls, callers: str, seconds: float, wait: float) -> Self:
        try:
            counts = sorted({int(each) for each in callers.split(",")})
        except ValueError:
            counts = [0]
        if counts[0] < 1 or counts[-1] > MAX_CALLERS:
            raise SetupError(f"--callers takes numbers from 1 to {MAX_CALLERS}, such as 1,8,64")
        return cls(counts, seconds, wait)


async def bench(
    client: ApiClient, model: str, inputs: InputReader, options: BenchOptions, as_json: bool
) -> int:
    """Measure each level, print the figures and the advice, and return the exit code."""
    model = (await client.fit_inputs(model, inputs, options.wait)).name
    first = itertools.islice(inputs.read(print_notice), MAX_INPUTS)
    requests = [(each.name, request) for each in first if (request := inputs.read_request(each))]
    if not requests:
        raise SetupError("there was no input")
    tester = LoadTester(client, model, itertools.cycle(requests))
    await tester.warm(options.wait)
    levels = []
    for count in options.callers:
        levels.append(level := await tester.measure(count, options.seconds))
        print_notice(f"{count} at a time: {format_number(level.requests_per_second)} requests a second")
        if level.unanswered or not level.answered:
            break  # More callers would do no better.
    setup = await tester.setup()
    advice = advise(levels, setup)
    if as_json:
        print(json_line({"setup": setup, "levels": levels, "advice": advice}))
    else:
        bench_report.show(levels, advice)
    if first_error := next((each.first_error for each in levels if each.first_error), None):
        raise BatchyardError(
            f"{sum(each.failed for each in levels)} requests failed. The first was {first_error}"
        )
    if advice is None:
        raise BatchyardError(f"nothing was answered in {2 * options.seconds:g} s: raise --seconds")
    return 0


class LoadTester:
    """Sends load to one model, and records how the model was served. It runs on one event loop."""

    def __init__(self, client: ApiClient, model: str, requests: Iterator[NamedRequest]) -> None:
        self._client, self._model, self._requests = client, model, requests
        self._was_optimizing = False
        self._neighbours: list[str] = []

    async def warm(self, seconds: float) -> None:
        """Wait up to `seconds` for a first answer, and then for any faster engine that is being built."""
        deadline = time.monotonic() + seconds
        if (await self._fetch_status())[0].state != "loaded":
            print_notice(f"waiting up to {seconds:g} s for {self._model} to load")
        try:
            async with asyncio.timeout(seconds):
                await self._first_answer(*next(self._requests))
        except TimeoutError:
            raise BatchyardError(
                f"no first answer in {seconds:g} s: see `batchyard status`, or raise --wait"
            ) from None
        if await self._is_optimizing():
            print_notice(f"waiting up to {deadline - time.monotonic():.0f} s for a faster engine to be built")
            while await self._is_optimizing() and time.monotonic() < deadline:
                await asyncio.sleep(POLL_SECONDS)

    async def measure(self, count: int, seconds: float) -> LevelStats:
        """Run `count` callers for `seconds`, and give the requests still open as long again to finish."""
        self._was_optimizing |= await self._is_optimizing()
        samples, started, cpu = LevelSamples(), time.monotonic(), time.thread_time()
        callers = [asyncio.create_task(self._call(samples, started + seconds)) for _ in range(count)]
        status = asyncio.create_task(self._fetch_status(after=0.9 * seconds))
        try:
            ended, still_open = await asyncio.wait(
                callers, timeout=2 * seconds, return_when="FIRST_EXCEPTION"
            )
            took, cpu = time.monotonic() - started, time.thread_time() - cpu
            for caller in ended:
                caller.result()
            for caller in still_open:
                caller.cancel()
            model, pool = await status
        finally:
            for task in (*callers, status):
                task.cancel()
            await asyncio.gather(*callers, status, return_exceptions=True)
        self._neighbours = [each.name for each in pool.models if each is not model and competes(each.traffic)]
        queued = {Stage(name): stats.queued for name, stats in model.traffic.stages.items()}
        return samples.summarize(count, took, len(still_open), cpu, queued)

    async def setup(self) -> ServingSetup:
        model, pool = await self._fetch_status()
        return ServingSetup(
            model=model.name,
            pool=pool.name,
            replicas={
                Stage(name): sum(each.ready for each in stage_overview.replicas)
                for name, stage_overview in pool.crews.items()
            },
            engine=model.engine,
            optimizing=self._was_optimizing,
            max_batch=model.max_batch,
            neighbours=self._neighbours,
            faster_precisions=model.faster_precisions,
        )

    async def _first_answer(self, name: str, request: RequestContent) -> None:
        while True:
            try:
                await self._client.predict(self._model, request)
                return
            except Overloaded as error:
                await asyncio.sleep(error.retry_after)
            except RequestFailed as error:
                # A model goes on loading after a request's deadline, so try again.
                if error.code != DeadlineExceeded.code:
                    raise BatchyardError(f"{name}: {error}") from None

    async def _call(self, samples: LevelSamples, until: float) -> None:
        while (started := time.monotonic()) < until:
            name, request = next(self._requests)
            try:
                answer = await self._client.predict(self._model, request)
            except Overloaded as error:
                samples.refused += 1
                await asyncio.sleep(min(error.retry_after, until - time.monotonic()))
            except RequestFailed as error:
                samples.add_failure(f"{name}: {error}")
            else:
                items = len(request.inputs) if isinstance(request.inputs, list) else 1
                samples.add_answer(time.monotonic() - started, items, answer.headers.get("Server-Timing", ""))

    async def _is_optimizing(self) -> bool:
        return (await self._client.model(self._model)).optimizing

    async def _fetch_status(self, after: float = 0) -> tuple[ModelOverview, PoolOverview]:
        await asyncio.sleep(after)
        for pool in (await self._client.overview()).pools:
            for model in pool.models:
                if model.name == self._model:
                    return model, pool
        raise UnknownModel(f"the model {self._model!r} is served no longer")
