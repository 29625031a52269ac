"""Measures how long a loaded model pauses while another one loads.

One caller sends requests to MiniLM back to back, and a request to a cold model starts that model's load. The
result is the longest gap between two of MiniLM's answers, from a second before that request to a second after
its answer.

Each kind of load gets a fresh stack, so that it pays for its own imports. The first imports transformers, and
then keeps the CPU busy for 10 s by loading MiniLM and ResNet-50 repeatedly. The second sleeps for 10 s. The
next two are ResNet-50's real load, on torch and on the engine that `auto` chose earlier. Last, the first is
repeated with MiniLM on torch, which needs the GIL for every operation.
"""

import asyncio
import itertools
from collections.abc import Sequence

import uvloop

from benchmarks import checked_requests, hub, load, stack
from benchmarks.checkpoints import MINILM, RESNET
from benchmarks.load import BenchmarkError, CheckedRequest, Sample
from benchmarks.scenario import ScenarioOptions, Target, latencies, ms, print_row

LONGEST_PAUSE_SECONDS = 0.5


def run(options: ScenarioOptions) -> list[Target]:
    seconds, texts = options.size(10, 2), checked_requests.for_embedder("loaded", MINILM)
    slow = {"seconds": seconds, "checkpoints": [str(hub.folder(repo)) for repo in (MINILM, RESNET)]}
    numbers = checked_requests.of_json("cold", [[1, 2, 6]], lambda answer: answer == [3])
    photo, resnet = checked_requests.for_resnet("cold", 1), stack.model("cold", f"hf://{RESNET}")
    with stack.serving(stack.pool(), resnet) as served:
        chosen = served.wait_for_engine("cold")
    cases = {
        "a load that works": (stack.custom("cold", "Working", "Numbers", slow), numbers),
        "a load that sleeps": (stack.custom("cold", "Sleeping", "Numbers", slow), numbers),
        "ResNet-50 on torch": (stack.model("cold", f"hf://{RESNET}", engine="torch"), photo),
        f"ResNet-50 on auto ({chosen})": (resnet, photo),
    }
    targets = [_measure(name, cold, first, texts, "auto") for name, (cold, first) in cases.items()]
    return [
        *targets,
        _measure("a load that works, beside torch", *cases["a load that works"], texts, "torch"),
    ]


def _measure(
    name: str, cold: stack.Document, first: CheckedRequest, texts: Sequence[CheckedRequest], engine: str
) -> Target:
    with stack.serving(stack.pool(), stack.model("loaded", f"hf://{MINILM}", engine=engine), cold) as served:
        engine = served.wait_for_engine("loaded")
        served.send(*texts[:10])
        if served.info("cold")["state"] != "cold":
            raise BenchmarkError("the model was loaded before its first request")
        answers, waited = uvloop.run(_send_during_load(served.port, texts, first))
    pause = max(later.answered - earlier.answered for earlier, later in itertools.pairwise(answers))
    print_row(name, f"first answer after {waited.latency:.1f} s")
    print_row(f"MiniLM meanwhile ({engine})", latencies(answers))
    wanted = f"at most {ms(LONGEST_PAUSE_SECONDS)}"
    return Target(name, f"longest pause {ms(pause)}", wanted, pause <= LONGEST_PAUSE_SECONDS)


async def _send_during_load(
    port: int, texts: Sequence[CheckedRequest], first: CheckedRequest
) -> tuple[list[Sample], Sample]:
    async def start_the_load() -> Sample:
        await asyncio.sleep(1)
        waited = await load.send(session, first)
        await asyncio.sleep(1)
        return waited

    answers, turn = [], itertools.cycle(texts)
    async with load.connect(port) as session, asyncio.TaskGroup() as group:
        loading = group.create_task(start_the_load())
        while not loading.done():
            answers.append(await load.send(session, next(turn)))
    return answers, loading.result()
