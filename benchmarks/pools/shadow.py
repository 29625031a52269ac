"""Measures what live requests lose while every one of them is shadowed.

A model gets an update in shadow mode that is never promoted, and the rollout's `percent` alternates between 0
and 100, so the same revisions are loaded throughout. Full load is a closed loop of 64 callers. Half load is
an open loop at half of the rate that the device reaches on single requests, which is where it is busy for
about half of the time. One model is MiniLM on the CPU, where the stages, the gateway and the load generator
share the cores. The other is a stand-in device that sleeps for 10 ms a batch and 2 ms an input.
"""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

import uvloop

from benchmarks import checked_requests, load, stack
from benchmarks.checkpoints import MINILM
from benchmarks.load import CheckedRequest, Sample
from benchmarks.scenario import ScenarioOptions, Target, alternating, latencies, print_row

NAME = "live"
MAX_P99_RATIO, MIN_RATE_RATIO = 1.5, 0.95
PERCENTS = 0, 100
WARMUP_SECONDS = 1
FOLLOW_SECONDS = 1.5


def run(options: ScenarioOptions) -> list[Target]:
    device = stack.custom(NAME, "Delayed", "Number", {"seconds": 0.01, "item_seconds": 0.002}, "delays")
    numbers = [checked_requests.of_json(NAME, each, float(each).__eq__) for each in range(100)]
    minilm = stack.model(NAME, f"hf://{MINILM}", engine="onnx")
    return [
        *_measure("the stand-in device", device, numbers, options),
        *_measure("MiniLM", minilm, checked_requests.for_embedder(NAME, MINILM), options),
    ]


class _ShadowedModel:
    """The model under test. Its candidate differs only in the size of its batches, so the answers agree."""

    def __init__(self, served: stack.Stack, document: stack.Document) -> None:
        self._served, self._document = served, document

    def shadow(self, percent: int) -> None:
        """Set the share of requests that are copied, and wait until the gateway has followed."""
        rollout = {"mode": "shadow", "percent": percent, "minRequests": 10**9}
        spec = self._document["spec"] | {"batching": {"maxSize": 31}, "rollout": rollout}
        text = stack.as_yaml(stack.pool(), self._document | {"spec": spec})
        (draft := self._served.folder / ".draft").write_text(text)
        draft.replace(self._served.folder / "models.yaml")
        # The message shows the share only while the rollout has traffic, so the wait is for the next polls.
        time.sleep(FOLLOW_SECONDS)
        self._served.program.wait(self._takes_traffic, "the candidate to be loaded and tested")

    def _takes_traffic(self) -> bool:
        return "traffic" in (self._served.info(NAME)["rollout"] or {}).get("message", "")

    def copies(self) -> int:
        """Return how many copies the candidate has answered, once the gateway has written its counts."""
        time.sleep(0.5)
        return int(self._served.info(NAME)["rollout"]["requests"])


def _measure(
    name: str, document: stack.Document, requests: Sequence[CheckedRequest], options: ScenarioOptions
) -> list[Target]:
    rates, half_load = defaultdict[int, list[float]](list), defaultdict[int, list[Sample]](list)
    copied, sent = defaultdict[str, int](int), defaultdict[str, int](int)
    seconds, turn = options.size(5, 3), itertools.cycle(requests)
    with stack.serving(stack.pool(), document) as served:
        served.wait_for_engine(NAME)
        model = _ShadowedModel(served, document)
        model.shadow(0)
        half_rate = uvloop.run(load.closed_loop(served.port, turn, 2, WARMUP_SECONDS, callers=1)).rate / 2
        for number in range(options.size(4, 1)):
            for percent in alternating(PERCENTS, number):
                model.shadow(percent)
                before = model.copies()
                full = uvloop.run(load.closed_loop(served.port, turn, seconds - 1, WARMUP_SECONDS))
                between = served.info(NAME)["rollout"]["requests"]
                settled = model.copies()
                samples = uvloop.run(load.open_loop(served.port, requests, half_rate, seconds))
                rates[percent].append(full.rate)
                half_load[percent] += samples
                print_row(f"{name}, {percent}% shadowed", f"{full.rate:,.0f} a second; {latencies(samples)}")
                if percent:
                    copied["full"], sent["full"] = (
                        copied["full"] + between - before,
                        sent["full"] + len(full.every),
                    )
                    copied["half"] += model.copies() - settled
                    sent["half"] += len(samples)
    off, on = (load.percentile(half_load[percent], 99) for percent in PERCENTS)
    ratio = statistics.median(on / off for off, on in zip(*(rates[each] for each in PERCENTS), strict=True))
    shares = {each: f"{copied[each] / sent[each]:.1%} of {sent[each]:,} requests copied" for each in sent}
    return [
        Target(
            f"{name} at half load ({half_rate:.0f} a second)",
            f"p99 {on / off:.2f} times its {off * 1000:.1f} ms, with {shares['half']}",
            f"at most {MAX_P99_RATIO} times",
            on / off <= MAX_P99_RATIO,
        ),
        Target(
            f"{name} at full load",
            f"{ratio:.3f} of the throughput, with {shares['full']}",
            f"at least {MIN_RATE_RATIO}",
            ratio >= MIN_RATE_RATIO,
        ),
    ]
