"""Measures what live requests lose while every one of them is shadowed.

A model gets an update in shadow mode that is never promoted, and the rollout's `percent` alternates between 0
and 100, so the same revisions are loaded throughout. Full load is a closed loop of 64 callers.

Half load is an open loop, and is measured in two ways. At half of one caller's rate, the device is idle for
about half of the time. At half of the full rate, it is nearly always busy, but with smaller batches.

One model is MiniLM on the CPU, where the stages, the gateway and the load generator share the cores. The
other is a stand-in device that sleeps for 10 ms a batch and 2 ms an input.
"""

import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

import httpx
import uvloop

from benchmarks import checked_requests, load, stack
from benchmarks.checkpoints import MINILM
from benchmarks.load import CheckedRequest, Sample
from benchmarks.scenario import ScenarioOptions, Target, alternating, latencies, ms, print_row

NAME = "live"
MAX_P99_RATIO, MIN_RATE_RATIO = 1.5, 0.95
PERCENTS = 0, 100
FULL = "full load"
FOLLOW_SECONDS, LOAD_SECONDS = 1, 120
MAX_DRAIN_SECONDS = 10
"""The longest wait for the copies that are still queued when a load ends."""
DEVICE_OPTIONS = {"seconds": 0.01, "item_seconds": 0.002}


def run(options: ScenarioOptions) -> list[Target]:
    device = stack.custom(NAME, "Delayed", "Number", DEVICE_OPTIONS, "delays")
    minilm = stack.model(NAME, f"hf://{MINILM}", engine="onnx")
    return [
        *_measure_locally("the stand-in device", device, numbers(), options),
        *_measure_locally("MiniLM", minilm, checked_requests.for_embedder(NAME, MINILM), options),
    ]


def numbers() -> list[CheckedRequest]:
    """Return the requests for the stand-in device."""
    return [checked_requests.of_json(NAME, each, float(each).__eq__) for each in range(100)]


def _measure_locally(
    name: str, document: stack.Document, requests: Sequence[CheckedRequest], options: ScenarioOptions
) -> list[Target]:
    with stack.serving(stack.pool(), document) as served:
        served.wait_for_engine(NAME)

        def edit(changes: stack.Document) -> None:
            text = stack.as_yaml(stack.pool(), document | {"spec": document["spec"] | changes})
            (draft := served.folder / ".draft").write_text(text)
            draft.replace(served.folder / "models.yaml")

        return measure(name, ShadowedModel(served.port, edit), requests, options)


class ShadowedModel:
    """The model under test. Its candidate differs only in the size of its batches, so the answers agree."""

    def __init__(self, port: int, edit: Callable[[stack.Document], None], host: str = load.LOOPBACK) -> None:
        """`edit` applies the model's first spec again, with these fields added."""
        self.host, self.port, self._edit = host, port, edit
        self._percent = 0

    def shadow(self, percent: int) -> None:
        """Set the share of requests that are copied, and wait until the candidate takes traffic."""
        self._percent = percent
        rollout = {"mode": "shadow", "percent": percent, "minRequests": 10**9}
        self._edit({"batching": {"maxSize": 31}, "rollout": rollout})
        time.sleep(FOLLOW_SECONDS)  # The new share does not show until the rollout has traffic.
        deadline = time.monotonic() + LOAD_SECONDS
        while "traffic" not in self.rollout().get("message", ""):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the candidate takes no traffic: {self.rollout()}")
            time.sleep(0.2)

    def rollout(self) -> dict[str, Any]:
        url = f"http://{self.host}:{self.port}/models/{NAME}"
        return httpx.get(url, trust_env=False).json()["rollout"] or {}

    def measure(self, send: Coroutine[None, None, list[Sample]]) -> tuple[list[Sample], int]:
        """Run a load. Return its samples, and how many copies the candidate answered meanwhile.

        The copies that are left then run before this returns, so that they are no part of the next load.
        """
        before = self.rollout()
        samples = uvloop.run(send)
        now = self.rollout()
        copies = now["requests"] - before["requests"]
        drained = before["requests"] + before["dropped"] + len(samples) * self._percent // 100
        deadline = time.monotonic() + MAX_DRAIN_SECONDS
        while now["requests"] + now["dropped"] < drained and time.monotonic() < deadline:
            time.sleep(0.2)
            now = self.rollout()
        return samples, copies


def measure(
    name: str, model: ShadowedModel, requests: Sequence[CheckedRequest], options: ScenarioOptions
) -> list[Target]:
    rates, samples = defaultdict[int, list[float]](list), defaultdict[tuple[str, int], list[Sample]](list)
    copies, seconds, turn = Counter[str](), options.size(4, 3), itertools.cycle(requests)
    closed_loop = partial(load.closed_loop, model.port, host=model.host)
    open_loop = partial(load.open_loop, model.port, host=model.host)

    async def full_load() -> list[Sample]:
        # A gateway pauses for seconds between groups of copies, so a short load would not show their share.
        return (await closed_loop(turn, options.size(10, 3), warmup=0)).every

    model.shadow(0)
    half_rates = {
        f"half of {whose}": uvloop.run(closed_loop(turn, 2, 1, callers)).rate / 2
        for whose, callers in {"one caller's rate": 1, "the full rate": 64}.items()
    }
    for number in range(options.size(4, 1)):
        for percent in alternating(PERCENTS, number):
            model.shadow(percent)
            full, copied = model.measure(full_load())
            # `ClosedLoopResult.rate` counts whole batches in a fixed time, too coarse for a loss of 5%.
            rate = len(full) / (full[-1].answered - full[0].sent)
            rates[percent].append(rate)
            samples[FULL, percent] += full
            copies[FULL] += copied
            print_row(f"{name}, {percent}% shadowed", f"{rate:,.0f} a second at {FULL}")
            for case, half in half_rates.items():
                some, copied = model.measure(open_loop(requests, half, seconds))
                samples[case, percent] += some
                copies[case] += copied
                print_row(f"  {case}", latencies(some))

    def share(case: str) -> str:
        return f"{copies[case] / len(samples[case, 100]):.1%} of {len(samples[case, 100]):,} requests copied"

    targets = []
    for case, rate in half_rates.items():
        off, on = (load.percentile(samples[case, percent], 99) for percent in PERCENTS)
        measured = f"p99 {on / off:.2f} times its {ms(off)}, with {share(case)}"
        subject = f"{name} at {case} ({rate:.0f} a second)"
        targets.append(Target(subject, measured, f"at most {MAX_P99_RATIO} times", on / off <= MAX_P99_RATIO))
    ratio = statistics.median(on / off for off, on in zip(rates[0], rates[100], strict=True))
    measured = f"{ratio:.3f} of the throughput, with {share(FULL)}"
    wanted = f"at least {MIN_RATE_RATIO}"
    return [*targets, Target(f"{name} at {FULL}", measured, wanted, ratio >= MIN_RATE_RATIO)]
